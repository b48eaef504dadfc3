"""Every baseline takes the flags of train.py, trains or resumes, and then translates a split."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import config
import tasks


def parser(description: str | None, without: Iterable[str]) -> argparse.ArgumentParser:
    """`without` names the options that mean nothing to this method."""
    flags = config.parser(description, list(tasks.TASKS), without={*without, "out"})
    flags.add_argument("--out", type=Path, required=True, metavar="DIR", help="where the images go")
    flags.add_argument("--run", help="where the networks go (default: under runs/, named after the options)")
    flags.add_argument("--split", choices=["test", "val"], default="test", help="compare settings on val")
    return flags


def typed(args: argparse.Namespace) -> dict[str, Any]:
    """The options of a training run that were given."""
    given = {name: value for name, value in vars(args).items() if name in config.Config.__dataclass_fields__}
    return {name: value for name, value in given.items() if value is not None} | {"out": args.run}
