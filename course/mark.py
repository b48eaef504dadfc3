"""Mark submissions with this repository's checks, and write a table with a row for each.

    python -m course mark SUBMISSION ... --out marks.csv

This runs the students' code with your permissions, and is no sandbox. Use a container or a spare account.
"""

import csv
import importlib
import io
import os
from collections.abc import Sequence
from pathlib import Path

from course.exercises import EXERCISES, ROOT, SECONDS
from course.isolated import marker_error, verdict
from stochflow import UserError, cli, config, storage


def require_working_checks(seconds: float) -> None:
    """Mark the repository's own code first. A check that it fails would cost every student a mark."""
    cli.need("pytest", "marking")
    try:
        importlib.import_module("course.test_marks")
    except Exception as error:
        raise marker_error(repr(error)) from error
    for number in EXERCISES:
        found = verdict(ROOT, number, seconds)
        if found != "passed":
            cure = "Raise --seconds." if found == "out of time" else "Make `python -m pytest course` pass here."
            raise UserError(f"this repository's own code loses exercise {number} ({found}). Nothing was marked. {cure}")


def marks(submission: Path, seconds: float) -> list[int | str]:
    """1 or 0 for each exercise, their total, and a note on the marks that were lost."""
    if not any(os.access(submission / exercise.file, os.R_OK) for exercise in EXERCISES.values()):
        return [*[""] * len(EXERCISES), "", "not a handout: give the unpacked folder that holds interpolants.py"]
    verdicts = {number: verdict(submission, number, seconds) for number in EXERCISES}
    points = [int(found == "passed") for found in verdicts.values()]
    reasons = sorted(set(verdicts.values()) - {"passed"})
    notes = [f"{reason}: {' '.join(n for n in verdicts if verdicts[n] == reason)}" for reason in reasons]
    return [*points, sum(points), " | ".join(notes)]


def main(argv: Sequence[str]) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("submissions", nargs="+", type=Path, metavar="SUBMISSION", help="a student's folder")
    parser.add_argument("--out", type=Path, required=True, help="a new CSV file")
    parser.add_argument(
        "--seconds", type=config.number(int, 1), default=SECONDS, help="an exercise's limit: %(default)s"
    )
    args = parser.parse_args(argv)
    if not __debug__:
        raise UserError("the checks are assertions, which Python is set to ignore. Drop -O and PYTHONOPTIMIZE.")
    if args.out.exists():
        raise UserError(f"{args.out} exists, and may hold earlier marks. Move it, or choose another --out.")
    if missing := [path for path in args.submissions if not path.exists()]:
        raise UserError(f"there is no submission {missing[0]}. Check the path.")
    require_working_checks(args.seconds)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    folders = dict.fromkeys(Path(os.path.normpath(path.absolute())) for path in args.submissions)
    shared = os.path.commonpath([folder.parent for folder in folders])
    table = csv.writer(text := io.StringIO())
    table.writerow(["submission", *(f"ex {number}" for number in EXERCISES), "total", "notes"])
    for folder in folders:
        # After "./", a spreadsheet reads no name as a formula, a number or a date.
        row = [cli.printable(f"./{folder.relative_to(shared).as_posix()}"), *marks(folder, args.seconds)]
        table.writerow(row)
        print(row[0], *row[-2:], sep="  ", flush=True)
    storage.write(args.out, text.getvalue().encode("utf-8-sig"))  # Excel knows UTF-8 by its byte-order mark
    print(f"Marks:   {args.out}")
