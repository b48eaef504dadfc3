"""How a script talks to the person who ran it: a mistake ends in a line that names the cause and the cure."""

import argparse
import importlib
import io
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import stochflow
from stochflow import UserError


class Parser(argparse.ArgumentParser):
    """Reports a wrong flag like any other mistake, without a screen of usage above it."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # -3.4e38 is a value too, and no flag

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def run(main: Callable[[Sequence[str]], object]) -> None:
    """Call a script's main on the command line's arguments, and turn a user's mistake into one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # a path is printed as the bytes that it is
    try:
        main(sys.argv[1:])
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:  # torch's allocators raise the second kind
        if isinstance(error, RuntimeError) and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        sys.exit("error: out of memory. Use fewer or smaller images, --accumulate 2 or a smaller --width.")
    except KeyboardInterrupt:
        sys.exit(130)


def note(message: str) -> None:
    """Print a remark on standard error, so that standard output can carry JSON alone."""
    print(message, file=sys.stderr)


def printable(text: str) -> str:
    """A file's name with any bytes that are not UTF-8 spelled out, so that it can be printed and drawn."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def need(package: str, purpose: str) -> ModuleType:
    """Import one of the optional packages."""
    try:
        return importlib.import_module(package)
    except ImportError:
        raise UserError(f"{purpose} needs an optional package: pip install {package.split('.')[0]}") from None


def command(script: str, *arguments: object) -> str:
    """A line to paste into a shell, which starts `script` in the way that the running one was started."""
    running = Path(sys.argv[0])
    home = Path(stochflow.__path__[-1]) if running.with_name("__init__.py").exists() else running.parent  # `python -m`
    start = ["python", str(home / f"{script}.py")] if running.suffix == ".py" else ["stochflow", script]
    return shlex.join([*start, *map(str, arguments)])
