"""A line on standard error for work that turns out to be long. Short work prints nothing.

    with progress.task("Bootstrap", "replicates", total=200) as task:
        for _ in range(200):
            ...
            task.advance()

Tasks nest, and share one line: "Bootstrap: 3 of 200 replicates; Searching: 9 starts (12 s)".
A thread keeps the line going through long calls into libraries, so a function that counts nothing
needs only the decorator `shown`. Ctrl-C within a task always ends it with KeyboardInterrupt.
"""

import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from time import monotonic

SILENT_SECONDS = 3.0  # work that ends sooner shows nothing
TERMINAL_INTERVAL = 0.2  # seconds between redrawings of the line on a terminal
LOG_INTERVAL = 10.0  # seconds between lines in a file or a notebook, where each one stays


@dataclass(eq=False)
class Task:
    """Work under way, of which `done` units are finished, out of `total` if that is known."""

    label: str
    unit: str
    total: int | None = None
    done: int = 0

    def advance(self, amount: int = 1) -> None:
        self.done += amount
        tick()

    def __str__(self) -> str:
        if not self.unit:
            return self.label
        if self.total is None:
            unit = self.unit.removesuffix("s") if self.done == 1 else self.unit
            return f"{self.label}: {self.done:,} {unit}"
        return f"{self.label}: {self.done:,} of {self.total:,} {self.unit}"


class Interruptible:
    """A context that ends in KeyboardInterrupt after Ctrl-C, whatever a library has made of it.

    Numba may discard the exception or turn it into a SystemError, and pandas into a ValueError.
    """

    is_interrupted = False

    def __enter__(self) -> None:
        self._previous = signal.signal(signal.SIGINT, self._interrupt)

    def _interrupt(self, *_: object) -> None:
        self.is_interrupted = True
        raise KeyboardInterrupt

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        signal.signal(signal.SIGINT, self._previous)
        if self.is_interrupted and kind is not KeyboardInterrupt:
            raise KeyboardInterrupt from None


@dataclass(eq=False)
class _Line:
    """The open tasks, outermost first, and when to show them next."""

    began: float
    due: float
    is_silenced: bool
    tasks: list[Task] = field(default_factory=list)
    width: int = 0  # of the text that now stands on the terminal
    watch: Interruptible = field(default_factory=Interruptible)
    ended: threading.Event = field(default_factory=threading.Event)
    writing: threading.Lock = field(default_factory=threading.Lock)

    def keep_showing(self) -> None:
        while not self.ended.wait(TERMINAL_INTERVAL):
            self.show_if_due()

    def show_if_due(self) -> None:
        now = monotonic()
        if now < self.due or self.is_silenced or sys.stderr is None:
            return
        with self.writing:
            if self.ended.is_set() or now < self.due:  # the other thread came first
                return
            parts = dict.fromkeys(str(task) for task in self.tasks[:] if task.label)
            text = f"{'; '.join(parts) or 'Working'} ({now - self.began:.0f} s)"
            if sys.stderr.isatty():
                # A line that wrapped could not be overwritten. A warning is written over this one.
                text = text[: shutil.get_terminal_size().columns - 1]
                print(f"{text:<{self.width}}\r", end="", file=sys.stderr, flush=True)
                self.width = len(text)
                self.due = now + TERMINAL_INTERVAL
            else:
                print(text, file=sys.stderr, flush=True)
                self.due = now + LOG_INTERVAL

    def end(self) -> None:
        self.ended.set()
        with self.writing:
            if self.width:
                print(f"{' ' * self.width}\r", end="", file=sys.stderr, flush=True)


_line: ContextVar[_Line | None] = ContextVar("line", default=None)
_is_silenced: ContextVar[bool] = ContextVar("is_silenced", default=False)


@contextmanager
def task(label: str, unit: str = "", total: int | None = None) -> Iterator[Task]:
    """Open a task, without a unit if it counts nothing. Its clock is the outermost task's."""
    now = monotonic()
    line = _line.get() or _Line(now, now + SILENT_SECONDS, _is_silenced.get())
    token = _line.set(line)
    line.tasks.append(Task(label, unit, total))
    try:
        if len(line.tasks) == 1 and not line.is_silenced:
            threading.Thread(target=line.keep_showing, daemon=True).start()
        # A handler that the program has set is left in place, and so is an outer task's.
        is_main = threading.current_thread() is threading.main_thread()
        is_default = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        with line.watch if is_default else nullcontext():
            yield line.tasks[-1]
    finally:
        line.tasks.pop()
        _line.reset(token)
        if not line.tasks:
            line.end()


def shown[**P, T](label: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make each call of a function a task, unless it is passed `progressbar=False`."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def as_task(*arguments: P.args, **options: P.kwargs) -> T:
            with silenced(when=not options.get("progressbar", True)), task(label):
                return function(*arguments, **options)

        return as_task

    return decorate


def tick() -> None:
    """Show the open tasks if it is time to. For inner loops that finish no unit of their own."""
    if (line := _line.get()) is not None:
        if line.watch.is_interrupted:
            raise KeyboardInterrupt
        line.show_if_due()


def announce(step: str) -> None:
    """Rename the outermost task, and show that at once."""
    line = _line.get()
    assert line is not None
    line.tasks[0].label = step
    if sys.stderr.isatty():
        line.due = line.began
        line.show_if_due()
    else:
        print(step, file=sys.stderr, flush=True)


@contextmanager
def silenced(when: bool = True) -> Iterator[None]:
    """Show no progress within this block."""
    line, before = _line.get(), _is_silenced.get()
    token = _is_silenced.set(when or before)
    if line is not None:
        line.is_silenced = when or before
    try:
        yield
    finally:
        _is_silenced.reset(token)
        if line is not None:
            line.is_silenced = before
