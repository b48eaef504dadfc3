"""Turns pytest's results into marks: a line for each exercise, and a hint for each that fails."""

import re
from typing import Any

import pytest
import torch

from course.exercises import EXERCISES


@pytest.fixture(autouse=True)
def seeded() -> None:
    torch.manual_seed(0)


def verdict(number: str, report: pytest.TestReport) -> str:
    if report.passed:
        return "passed"
    if blank := re.search(r"NotImplementedError: exercise (\d\.\d)", report.longreprtext):
        return "to do" if blank[1] == number else f"needs {blank[1]}"
    return "FAILED"


def pytest_terminal_summary(terminalreporter: Any) -> None:
    marks = {}
    for report in (report for outcome in ("passed", "failed") for report in terminalreporter.stats.get(outcome, [])):
        if found := re.search(r"test_marks.py::test_(\d)_(\d)$", report.nodeid):
            marks[".".join(found.groups())] = report
    if not marks:
        return
    terminalreporter.section("marks")
    for number, report in sorted(marks.items()):
        exercise = EXERCISES[number]
        terminalreporter.line(
            f"{number}  {verdict(number, report):10}{exercise.file}: {exercise.functions.replace(' ', ', ')}"
        )
        if not report.passed:
            terminalreporter.line(f"     hint: {exercise.hint}")
    terminalreporter.line(f"{sum(report.passed for report in marks.values())} of {len(marks)} exercises passed")
