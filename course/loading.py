"""Import a student's script so that a mistake in one function or statement leaves the others working."""

import ast
import re
import sys
from collections.abc import Container
from pathlib import Path
from types import ModuleType

from stochflow import cli

FUNCTION = re.compile(r"^def (\w+).*\n(?:[ \t#)].*\n|\n)*", re.M)  # up to the next unindented statement


def mended(source: str, file: str) -> str:
    """The source, in which each function that has a syntax error raises it when called. Line numbers stay."""

    def mend(function: re.Match[str]) -> str:
        try:
            compile("\n" * source.count("\n", 0, function.start()) + function[0], file, "exec")
        except SyntaxError as error:
            return f"def {function[1]}(*_, **__): raise SyntaxError({str(error)!r})" + "\n" * function[0].count("\n")
        return function[0]

    try:
        compile(source, file, "exec")
    except SyntaxError:
        return FUNCTION.sub(mend, source)
    return source


def load(path: Path, without: Container[str] = ()) -> None:
    """Run a script as stochflow's module of that name, without the named functions and past statements that fail."""
    module = sys.modules.setdefault(f"stochflow.{path.stem}", ModuleType(f"stochflow.{path.stem}"))
    source = mended(path.read_text("utf-8-sig", errors="replace") + "\n", path.name)
    for statement in ast.parse(source, path.name).body:
        try:
            if getattr(statement, "name", "") not in without:
                exec(compile(ast.Module([statement], []), path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            cli.note(f"{path.name}, line {statement.lineno}: {error!r}")
