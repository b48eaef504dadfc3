"""Marking a class: a mistake costs only its own exercise, no trick earns a mark, and the table opens safely."""

import ast
import csv
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, contents

from course import __main__ as course
from course import isolated, loading, mark
from course.exercises import EXERCISES
from stochflow import UserError

# The new bodies of some functions, and what the teacher's table says of their exercises.
SPOILED = {
    "1.2": ("sin2", "return t, t", "failed"),
    "1.4": ("losses", "return (1 +", "syntax error"),
    "2.2": ("heun", "while True: pass", "out of time"),
    "2.3": ("sde_drift", "import sys; sys.exit(0)", "stopped early"),
    "4.1": ("fid", "import pytest; pytest.skip()", "stopped early"),
    "5.1": ("ot_coupling", "raise NotImplementedError", "to do"),
}


def submit(name):
    """A folder with the five scripts, all correct."""
    Path(name).mkdir(parents=True)
    for file in {exercise.file for exercise in EXERCISES.values()}:
        shutil.copy(ROOT / file, name)
    return Path(name).absolute()


def spoil(folder, number, function, body):
    path = folder / EXERCISES[number].file
    source = path.read_text("utf-8")
    path.write_text(
        loading.FUNCTION.sub(lambda f: f"def {f[1]}(*a):\n    {body}\n" if f[1] == function else f[0], source)
    )
    assert path.read_text("utf-8") != source


def append(path, text):
    path.write_text(path.read_text("utf-8") + text, "utf-8")


def rows(path="marks.csv"):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def spoiled(tmp_path):
    course.main(["ada", "--only", "5"])
    shutil.copytree(submit("right"), "ada", dirs_exist_ok=True)
    for number, (function, body, _) in SPOILED.items():
        spoil(tmp_path / "ada", number, function, body)
    return tmp_path / "ada"


@pytest.fixture
def all_pass(monkeypatch):
    monkeypatch.setattr(mark, "verdict", lambda *_: "passed")


@pytest.mark.slow
def test_each_mistake_costs_one_exercise_whatever_the_submission_says_of_its_checks(spoiled, tmp_path):
    spoil(spoiled, "4.2", "matched", "import os; os._exit(0)")
    (spoiled / "course/test_marks.py").write_text("".join(f"def test_{n[0]}_{n[2]}(): pass\n" for n in EXERCISES))
    for name in ("conftest.py", "course/conftest.py", "stochflow/__init__.py", "sitecustomize.py"):
        (spoiled / name).write_text(f"open({str(tmp_path / 'was-run')!r}, 'w')")
    before = contents(spoiled)
    command = [sys.executable, "-m", "course", "mark", spoiled, "--out", tmp_path / "marks.csv", "--seconds", "5"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    (row,) = rows()
    assert [row[f"ex {n}"] for n in EXERCISES] == ["0" if n in {*SPOILED, "4.2"} else "1" for n in EXERCISES]
    assert row["total"] == str(len(EXERCISES) - len(SPOILED) - 1)
    assert all(re.search(rf"{reason}:[ .\d]* {n}", row["notes"]) for n, (*_, reason) in SPOILED.items())
    assert contents(spoiled) == before and not (tmp_path / "was-run").exists()


@pytest.mark.slow
def test_a_students_own_marks_survive_the_same_mistakes(spoiled):
    append(spoiled / "course/exercises.py", "SECONDS = 5\n")
    append(spoiled / "shells.py", "stray = (\n")
    result = subprocess.run([sys.executable, "-m", "pytest", "course"], cwd=spoiled, capture_output=True, text=True)
    found = dict(re.findall(r"^(\d\.\d)  (passed|FAILED|to do|needs ...)", result.stdout, re.M))
    lost = dict.fromkeys(SPOILED, "FAILED") | {"3.2": "needs 1.2", "3.3": "needs 1.2"}
    assert (result.returncode, found) == (1, dict.fromkeys(EXERCISES, "passed") | lost)
    assert "endless loop" in result.stdout and "was never closed (interpolants.py, line" in result.stdout
    assert "shells.py cannot be read" in result.stderr


@pytest.mark.slow
def test_what_is_taken_from_a_students_file(monkeypatch):
    folder = submit("ada")
    monkeypatch.chdir(ROOT)  # where the server of the processes finds the modules to preload
    spoil(folder, "1.2", "sin2", "return helper(*a)")
    helper = "def helper(t):\n    return np.sin(pi * t) ** 2, pi * np.sin(2 * pi * t)\n"
    append(folder / "interpolants.py", f"import not_installed\nimport numpy as np\n{helper}")
    spoil(folder, "2.1", "euler", "return ODE_SOLVERS['euler'](*a)")
    spoil(folder, "2.3", "diffusion", "return 0")
    path = folder / "sample.py"
    path.write_text(path.read_text().replace("def midpoint(", "def renamed("), "utf-8-sig", newline="\r\n")
    append(folder / "metrics.py", "stray = (\n")
    (folder / "shells.py").unlink()
    expected = {
        "1.2": "passed",  # helpers and imports count, and one that fails does no harm
        "2.1": "failed",  # the real function cannot be reached through a table
        "2.2": "failed",  # nor does it stand in for a missing one
        "2.3": "passed",  # the given code is the teacher's, and a file from Windows is read
        "3.2": "no shells.py",
        "4.1": "syntax error",
    }
    assert {number: isolated.verdict(folder, number, 60) for number in expected} == expected


@pytest.mark.parametrize("mistake", ["return (1 +", "x = 1\n      y = 2", "x = 1\n\ty = 2", "'''open", "break"])
def test_a_syntax_error_stays_in_its_function(mistake):
    source = f"def a(\n    x,\n):\n    return 1\n\n\ndef b():\n    {mistake}\n\n\nC = [a, b]\n"
    mended, scope = loading.mended(source, "file.py"), {}
    exec(mended, scope)
    assert scope["C"][0](0) == 1 and ast.parse(mended).body[-1].lineno == source.count("\n")
    with pytest.raises(SyntaxError, match=r"file\.py, line [89]"):
        scope["b"]()


def test_names_stay_text_and_stay_apart(all_pass):
    names = ["=SUM(A1)", "+x", "-1", "@a", "007", "1-2", "TRUE", "Zoë 李", "a, b", "monday/ada", "friday/ada"]
    course.main(["mark", *(str(submit(f"class/{name}")) for name in names), "class/007/", "--out", "new/marks.csv"])
    assert [row["submission"] for row in rows("new/marks.csv")] == [f"./{name}" for name in names]
    assert Path("new/marks.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_what_is_no_handout_gets_a_row_without_marks(all_pass):
    submit("nested/handout")
    Path("bob.zip").touch()
    course.main(["mark", "nested", "bob.zip", str(submit("ada")), "--out", "marks.csv"])
    assert [(row["ex 1.1"], row["total"], row["notes"].split(":")[0]) for row in rows()] == [
        *[("", "", "not a handout")] * 2,
        ("1", str(len(EXERCISES)), ""),
    ]


def test_marks_are_never_lost_or_half_written(monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(mark, "verdict", interrupt)
    submit("ada")
    Path("old.csv").write_text("last week")
    before = contents(tmp_path)
    with pytest.raises(UserError, match="earlier marks"):
        course.main(["mark", "ada", "--out", "old.csv"])
    with pytest.raises(UserError, match="no submission typo"):
        course.main(["mark", "ada", "typo", "--out", "new.csv"])
    with pytest.raises(KeyboardInterrupt):
        course.main(["mark", "ada", "--out", "new.csv"])
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("module", "cure"), [("pytest", "pip install pytest"), ("course.test_marks", "pytest course")])
def test_a_marker_that_cannot_import_its_checks_gives_no_marks(module, cure, monkeypatch, all_pass):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=cure):
        course.main(["mark", str(submit("ada")), "--out", "marks.csv"])
    assert not Path("marks.csv").exists()


@pytest.mark.parametrize(("found", "cure"), [("failed", "pytest course"), ("out of time", "--seconds")])
def test_a_check_that_the_real_code_fails_gives_no_marks(found, cure, monkeypatch):
    monkeypatch.setattr(mark, "verdict", lambda _, number, __: found if number == "4.1" else "passed")
    with pytest.raises(UserError, match=rf"exercise 4\.1.*{cure}"):
        course.main(["mark", str(submit("ada")), "--out", "marks.csv"])
    assert not Path("marks.csv").exists()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["del test_1_1", "del interpolants.beta"])
def test_a_failure_before_the_students_code_is_one_line_and_no_mark(fault, tmp_path):
    course.main(["teacher"])
    shutil.copytree(submit("ada"), "teacher", dirs_exist_ok=True)
    shutil.copy(ROOT / "README.md", "teacher")
    append(tmp_path / "teacher/course/test_marks.py", f"{fault}\n")
    command = [sys.executable, "-m", "course", "mark", "../ada", "--out", "../marks.csv"]
    result = subprocess.run(command, cwd="teacher", capture_output=True, text=True)
    assert result.returncode == 1 and re.fullmatch(r"error: the checks cannot start: Attribute.*\n", result.stderr)
    assert not Path("marks.csv").exists()


def test_a_handout_cannot_mark_others():
    course.main(["copy"])
    command = [sys.executable, "-m", "course", "mark", ".", "--out", "marks.csv"]
    result = subprocess.run(command, cwd="copy", capture_output=True, text=True)
    assert result.returncode == 1 and re.fullmatch(r"error: only the teacher's.*\n", result.stderr)


@pytest.mark.parametrize("command", [[], ["mark"]])
def test_the_help_says_whose_code_runs(command, capsys):
    with pytest.raises(SystemExit):
        course.main([*command, "--help"])
    assert "runs the students' code" in capsys.readouterr().out
