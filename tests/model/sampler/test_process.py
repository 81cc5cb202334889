"""Compiled code and the process around it: Ctrl-C, damaged caches, and Numba's layout."""

import runpy
import signal
from contextlib import suppress

import numba
import numpy as np
import pytest

import fa_pymc as fa
from fa_pymc import progress
from fa_pymc.sampling.kernels import compiler
from tests.helpers import HS, QUIET


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("share_kept", [0, 0.5])
@pytest.mark.parametrize(
    "build",
    [compiler.compiled, lambda f: compiler.c_function(f, numba.int64(numba.int64)).ctypes],
    ids=["called from Python", "called from C"],
)
def test_a_truncated_cache_file_is_written_anew(tmp_path, monkeypatch, build, share_kept, suffix):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    (source := tmp_path / "source.py").write_text("def double(x):\n    return 2 * x\n")

    def load():
        return build(runpy.run_path(source, run_name=__name__)["double"])

    assert load()(3) == 6
    (path,) = tmp_path.rglob(f"*.{suffix}")
    whole = path.read_bytes()
    path.write_bytes(whole[: int(share_kept * len(whole))])
    assert load()(4) == 8
    assert path.stat().st_size > 0.9 * len(whole)


def test_a_compiled_function_takes_keywords(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert compiler.compiled(lambda x, load: x - load)(load=1, x=3) == 2


def test_another_layout_of_arrays_is_refused(monkeypatch):
    models = compiler.cpu_target.target_context.data_model_manager
    model = models[numba.types.Array(numba.float64, 2, "C")]
    monkeypatch.setattr(model, "_fields", model._fields[::-1])
    with pytest.raises(RuntimeError, match="lays out arrays"):
        fa.sample(HS, 1, **QUIET)


def test_another_size_of_arrays_is_refused(monkeypatch):
    words = compiler._array_words
    monkeypatch.setattr(compiler, "_array_words", lambda array: words(array)[1:])
    with pytest.raises(RuntimeError, match="lays out arrays"):
        compiler.compile_density(None, None, (np.ones(2),), 1, 1)


def discard_ctrl_c():
    with suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


@pytest.fixture
def ctrl_c():
    """A task must leave Python's own handler in place."""
    yield
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_discarded_ctrl_c_ends_the_task_at_its_next_step(ctrl_c):
    with pytest.raises(KeyboardInterrupt), progress.task("Working", "steps") as task:
        discard_ctrl_c()
        for _ in range(5):
            task.advance()
    assert task.done == 1


def test_a_ctrl_c_that_became_another_error_is_still_one(ctrl_c):
    with pytest.raises(KeyboardInterrupt), progress.task("Working"):
        discard_ctrl_c()
        raise SystemError("returned a result with an exception set")


def test_ctrl_c_under_nuts_gives_no_posterior(ctrl_c, monkeypatch):
    def tick():
        if any(task.total > 10**6 for task in open_tasks()):
            signal.raise_signal(signal.SIGINT)

    def open_tasks():
        return [task for task in getattr(progress._line.get(), "tasks", []) if task.total]

    monkeypatch.setattr(progress, "tick", tick)
    with pytest.raises(KeyboardInterrupt):
        fa.sample(HS, 1, tune=10**6, chains=1, **QUIET)
