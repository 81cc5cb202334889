import sys
import threading

import pytest

from fa_pymc import progress


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    return now


def work(clock, seconds):
    with progress.task("Outer", "parts", total=2) as outer:
        outer.advance()
        with progress.task("Inner", "steps") as inner:
            for _ in range(seconds):
                clock[0] += 1
                inner.advance()


def test_short_work_is_silent(clock, capsys):
    work(clock, 2)
    assert capsys.readouterr() == ("", "")


def test_a_log_gets_a_line_now_and_then(clock, capsys):
    work(clock, 15)
    out, err = capsys.readouterr()
    assert out == ""
    assert err.splitlines() == [
        "Outer: 1 of 2 parts; Inner: 3 steps (3 s)",
        "Outer: 1 of 2 parts; Inner: 13 steps (13 s)",
    ]


def test_a_terminal_gets_one_line_that_is_erased(clock, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    work(clock, 4)
    *_, last, blank, rest = capsys.readouterr().err.split("\r")
    assert last == "Outer: 1 of 2 parts; Inner: 4 steps (4 s)"
    assert (blank, rest) == (" " * len(last), "")


def test_silencing_holds_for_everything_within(clock, capsys):
    with progress.silenced(), progress.silenced(False):
        work(clock, 15)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("progressbar", [True, False])
def test_a_call_that_never_ticks_is_shown_all_the_same(clock, monkeypatch, progressbar):
    lines, has_shown = [], threading.Event()
    monkeypatch.setattr(progress, "TERMINAL_INTERVAL", 0.001)
    monkeypatch.setattr(sys.stderr, "write", lambda text: (lines.append(text), has_shown.set()))

    @progress.shown("Inverting")
    def invert(progressbar):
        clock[0] += 4
        has_shown.wait(30 if progressbar else 0.1)

    invert(progressbar=progressbar)
    assert lines[:1] == (["Inverting (4 s)"] if progressbar else [])
