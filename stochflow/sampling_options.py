"""The options of a translation: their flags, and how they combine with a run's own way of sampling."""

import argparse
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from stochflow import UserError
from stochflow.cli import Parser
from stochflow.config import AMOUNT, CHANNEL_FILES, COUNT, PAGES, nodata_value, number

NUMBERS = {"steps": COUNT, "kappa": AMOUNT, "seed": number(int, 0), "noise": AMOUNT, "guidance": AMOUNT}
OPTIONS = ("solver", *NUMBERS, "fast", "reverse")


def add_solver_flags(flags: argparse.ArgumentParser, solvers: Sequence[str]) -> None:
    """The flags that every command has which follows a flow."""
    flags.add_argument("--solver", choices=solvers, help="default: midpoint, or euler for a paired run")
    flags.add_argument(
        "--steps",
        type=COUNT,
        help="of the solver (default: as few as the run's noise allows; 50 with another --solver)",
    )
    flags.add_argument("--kappa", type=AMOUNT, help="of the sigmoid time grid (default: 0, which is linear)")
    flags.add_argument("--fast", action="store_true", help="at most 4 NFE: two midpoint steps, or Euler for pairs")
    flags.add_argument("--seed", type=NUMBERS["seed"], help="of the noise (default: 0)")


def add_input_flags(flags: argparse.ArgumentParser) -> None:
    """The flags that say how to take new images."""
    flags.add_argument("--nodata", type=nodata_value, metavar="VALUE", help="in new images (default: as in training)")
    flags.add_argument("--any-units", action="store_true", help="accept other values or pixel sizes than in training")
    flags.add_argument("--scene", action="store_true", help="for a run with --size: keep each image's size and scale")
    flags.add_argument("--pages", **PAGES)
    flags.add_argument("--channel-files", **CHANNEL_FILES)


def make_parser(description: str | None, solvers: Sequence[str]) -> Parser:
    """The flags of sample.py."""
    flags = Parser(description)
    flags.add_argument("run", type=Path, help="the folder that train.py wrote")
    flags.add_argument("--out", type=Path, required=True, metavar="DIR", help="where the images go")
    images = flags.add_mutually_exclusive_group()
    images.add_argument("--input", type=Path, metavar="FILE|FOLDER", help="translate these in place of a split")
    images.add_argument("--split", choices=["test", "val"], help="default: test. Compare settings on val")
    add_solver_flags(flags, solvers)
    flags.add_argument("--noise", type=AMOUNT, metavar="EPSILON", help="on the sources (default: as in training)")
    add_input_flags(flags)
    flags.add_argument("--reverse", action="store_true", help="from the targets to the sources")
    flags.add_argument("--class", dest="label", metavar="NAME", help="default: all, in the targets' proportions")
    flags.add_argument("--guidance", type=AMOUNT, metavar="W", help="towards the class (default: 1, which is off)")
    flags.add_argument("--animate", action="store_true", help="also film the first images' way, as DIR/flow.gif")
    flags.add_argument("--keep-duplicates", action="store_true", help="keep held-out images that were trained on")
    return flags


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    """The sampling options among a command's flags."""
    return {name: value for name, value in vars(args).items() if name in OPTIONS}


def resolve_options(
    trained: Mapping[str, Any], given: Mapping[str, Any], solvers: Sequence[str], sde_solvers: Collection[str]
) -> dict[str, Any]:
    """The fields of a Sampler: the `given` options, from flags or keywords, over the defaults of a run's training."""
    options = {name: checked(name, value, solvers) for name, value in given.items() if value is not None}
    if options.pop("fast", False):
        if options.keys() & {"solver", "steps"}:
            raise UserError("--fast chooses the solver and its steps. Leave out --solver and --steps, or --fast.")
        for_pairs = "euler", min(4, trained["solver_steps"])
        options["solver"], options["steps"] = for_pairs if trained["coupling"] == "paired" else ("midpoint", 2)
    refuse_unsuited(trained, options, stochastic=options.get("solver", trained["solver"]) in sde_solvers)
    if options.get("solver", trained["solver"]) != trained["solver"]:  # the run's few steps suit only its own solver
        options.setdefault("steps", 50)
    own = {"solver": trained["solver"], "steps": trained["solver_steps"], "kappa": trained["kappa"], "reverse": False}
    as_trained = all(options.get(name, value) == value for name, value in own.items())
    return own | {"noise": trained["source_noise"], "leap": trained["leap"] if as_trained else 0.0} | options


def refuse_unsuited(trained: Mapping[str, Any], options: Mapping[str, Any], stochastic: bool) -> None:
    """Refuse options that the way a run was trained rules out. `stochastic` says that the solver is an SDE's."""
    if options.get("guidance", 1) != 1 and not trained["classes"]:
        raise UserError("--guidance needs a run that was trained with --classes.")
    if stochastic and trained["gamma_scale"] == 0:
        raise UserError("an SDE needs the score, which a run with --gamma-scale 0 does not have. Use --solver heun.")
    if options.get("reverse") and trained["source_noise"]:
        raise UserError("--reverse would end on noisy sources, where this flow starts. Train with --source-noise 0.")
    if options.get("reverse") and stochastic:
        raise UserError("--reverse follows the ODE. Use --solver heun, midpoint or euler.")
    if options.get("reverse") and trained["classes"]:
        raise UserError("--reverse does not know each image's class. Train without --classes.")


def checked(name: str, value: Any, solvers: Sequence[str]) -> Any:
    """An option's value, held to the rules of its flag."""
    if name not in OPTIONS:
        raise UserError(
            f"{name} is no option of a translation. These are: label, scene, nodata, any_units, {', '.join(OPTIONS)}."
        )
    if name == "solver" and value not in solvers:
        raise UserError(f"solver {value!r} is not one of {', '.join(solvers)}.")
    try:
        return NUMBERS[name](str(value)) if name in NUMBERS else value
    except argparse.ArgumentTypeError as error:
        raise UserError(f"{name} {error}.") from None
