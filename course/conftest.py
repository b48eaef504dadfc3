"""Turns pytest's results into marks: a line for each exercise, and a hint for each that fails."""

import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest
import torch

from course.exercises import EXERCISES, ROOT, SECONDS
from course.loading import load
from stochflow import cli


@contextmanager
def time_limit() -> Iterator[None]:
    def stop(*_: object) -> None:
        if not sys.gettrace():  # a debugger may take its time
            raise TimeoutError(f"still running after {SECONDS} s. Is there an endless loop?")

    alarm = getattr(signal, "SIGALRM", signal.SIGTERM)  # Windows lacks the first
    signal.signal(alarm, stop)
    timer = threading.Timer(SECONDS, signal.raise_signal, [alarm])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def pytest_sessionstart() -> None:
    for file in dict.fromkeys(exercise.file for exercise in EXERCISES.values()):  # each imports only earlier ones
        try:
            with time_limit():
                load(ROOT / file)
        except (SyntaxError, OSError) as error:
            cli.note(f"{file} cannot be read: {error}")


@pytest.fixture(autouse=True)
def seeded_and_limited() -> Iterator[None]:
    torch.manual_seed(0)
    with time_limit():
        yield


def verdict(number: str, marks: dict[str, pytest.TestReport]) -> str:
    if (report := marks[number]).passed:
        return "passed"
    if blank := re.search(r"NotImplementedError: exercise (\d\.\d)", report.longreprtext):
        return "to do" if blank[1] == number else f"needs {blank[1]}"
    wrong = [other for other in EXERCISES[number].needs.split() if other in marks and not marks[other].passed]
    return f"needs {wrong[0]}" if wrong else "FAILED"


def pytest_terminal_summary(terminalreporter: Any) -> None:
    marks, outcomes = {}, ("passed", "failed", "skipped", "xfailed")
    for report in (report for outcome in outcomes for report in terminalreporter.stats.get(outcome, [])):
        if found := re.search(r"test_marks.py::test_(\d)_(\d)$", report.nodeid):
            marks[".".join(found.groups())] = report
    if not marks:
        return
    terminalreporter.section("marks")
    for number, report in sorted(marks.items()):
        exercise = EXERCISES[number]
        terminalreporter.line(
            f"{number}  {verdict(number, marks):10}{exercise.file}: {exercise.functions.replace(' ', ', ')}"
        )
        if not report.passed:
            terminalreporter.line(f"     hint: {exercise.hint}")
    terminalreporter.line(f"{sum(report.passed for report in marks.values())} of {len(marks)} exercises passed")
