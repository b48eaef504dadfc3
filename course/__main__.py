"""Write a student's copy of the repository: the real files, with the exercises' function bodies taken out.

    python -m course OUT [--only 1 2]

In the copy, `python -m pytest course` marks the work. course/README.md describes the assignments.
To mark a class, which runs the students' code, see `python -m course mark --help`.
"""

import ast
import shutil
from collections.abc import Sequence
from pathlib import Path

from course.exercises import EXERCISES, PAGES, ROOT
from stochflow import UserError, cli

# Not tests/ or course/teachers/, which would give answers away, and no history or compiled code.
COPIED = ["*.py", "*.md", "LICENSE", "pyproject.toml", ".gitignore", "docs/*", "course/*.md", "course/*.ini"]
PACKAGES = ["stochflow", "stochflow/*", "floweo", "baselines", "experiments", "course"]
WELCOME = "> **This is a student's copy**, with functions left to write. Begin at [the course](course/README.md).\n\n"


def blank(source: str, number: str) -> str:
    """A file's text without the bodies of that exercise's functions. Their signatures and docstrings stay."""
    exercise = EXERCISES[number]
    for name in exercise.functions.split():
        found = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef) and node.name == name]
        if not found:
            raise UserError(
                f"{exercise.file} has no function {name}. Correct exercise {number} in course/exercises.py."
            )
        body, lines = found[0].body, source.splitlines(keepends=True)
        first = body[bool(ast.get_docstring(found[0])) + exercise.given].lineno - 1
        while lines[first - 1].lstrip().startswith("#"):  # a comment on the answer is part of it
            first -= 1
        lines[first : found[0].end_lineno] = [
            f'    raise NotImplementedError("exercise {number}: course/{PAGES[number[0]]}")\n'
        ]
        source = "".join(lines)
    return source


def main(argv: Sequence[str]) -> None:
    if argv and argv[0] == "mark":
        if (ROOT / "README.md").read_text("utf-8").startswith(WELCOME):
            raise UserError("only the teacher's repository can mark others. In this copy, run: python -m pytest course")
        from course import mark  # only here, since it imports torch

        return mark.main(argv[1:])
    parser = cli.Parser(__doc__)
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
    parser.add_argument("--only", nargs="+", choices=PAGES, default=PAGES, help="the assignments to leave blank")
    args = parser.parse_args(argv)
    if args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        raise UserError(f"{args.out} is not empty, and may hold someone's work. Choose a new folder.")
    texts = {"README.md": WELCOME + (ROOT / "README.md").read_text("utf-8")}
    for number, exercise in EXERCISES.items():
        if number[0] in args.only:
            texts[exercise.file] = blank(texts.get(exercise.file) or (ROOT / exercise.file).read_text("utf-8"), number)
    patterns = [*COPIED, *(f"{package}/*.py" for package in PACKAGES)]
    for path in [path for pattern in patterns for path in ROOT.glob(pattern) if path.is_file()]:
        name = path.relative_to(ROOT).as_posix()
        (args.out / name).parent.mkdir(parents=True, exist_ok=True)
        if name in texts:
            (args.out / name).write_text(texts[name], "utf-8")
        else:
            shutil.copyfile(path, args.out / name)
    print(f"Copy:    {args.out}\nIn it:   python -m pytest course")


if __name__ == "__main__":
    cli.run(main)
