"""Translate images with a trained run. This file picks the images and the solver; `flows.py` is Algorithm 2.

python sample.py RUN --out DIR                  the test split, ready for metrics.py
python sample.py RUN --out DIR --input IMAGES   your own file or folder
python sample.py RUN --out DIR --fast           four evaluations of the network in place of a hundred
"""

import argparse
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import animation
import cli
import flows
import guidance
import runs
import solvers
from cli import UserError, note
from config import AMOUNT, COUNT, number
from data import Images, Split
from files import held_out, outputs, survey
from flows import Sampler


def find_class(name: str, classes: Sequence[str]) -> str:
    for known in classes:
        if known.casefold() == name.strip().casefold():
            return known
    raise UserError(f"--class {name} is not one of the run's: {', '.join(classes)}.")


def of_class(split: Split, name: str) -> Split:
    """Outputs of one class are compared with the targets of that class."""
    targets = split["target"]
    if not (names := [n for n in targets.names if targets.labels[n] == name]):
        raise UserError(f"this split has no target of class {name}. Try the other --split, or --input.")
    sides = ["source", "target"] if targets.paired else ["target"]
    return split | {side: replace(split[side], names=names) for side in sides}


def read_inputs(path: Path, like: Images) -> list[Images]:
    sources = survey.whole(path, like)
    note(f"Each image is translated whole, with its shorter side at the run's {like.shape[-1]} px.")
    return sources


def add_sampler_flags(parser: argparse.ArgumentParser) -> None:
    names = [*solvers.ODE_SOLVERS, *solvers.SDE_SOLVERS]
    parser.add_argument("--solver", choices=names, help="default: heun, or euler for a paired run")
    parser.add_argument("--steps", type=COUNT, help="of the solver (default: 50, or 10 for a paired folder)")
    parser.add_argument(
        "--kappa", type=AMOUNT, help="of the sigmoid time grid (default: 0, linear; 10 for a paired run)"
    )
    parser.add_argument("--fast", action="store_true", help="4 NFE: two midpoint steps, or four of Euler for pairs")
    parser.add_argument("--seed", type=number(int, 0), default=Sampler.seed, help="of the noise (default: %(default)s)")


def choose_sampler(options: runs.Plain, flags: dict[str, Any]) -> Sampler:
    """The run's own way of sampling, under the flags that were given."""
    given = {field.name: flags[field.name] for field in fields(Sampler) if flags.get(field.name) is not None}
    if flags.get("fast"):
        if given.keys() & {"solver", "steps"}:
            raise UserError("--fast chooses the solver and its steps. Leave out --solver and --steps, or --fast.")
        given["solver"], given["steps"] = ("euler", 4) if options["coupling"] == "paired" else ("midpoint", 2)
    sampler = replace(Sampler(options["solver"], options["solver_steps"], kappa=options["kappa"]), **given)
    if sampler.solver in solvers.SDE_SOLVERS and options["gamma_scale"] == 0:
        raise UserError("an SDE needs the score, which a run with --gamma-scale 0 does not have. Use --solver heun.")
    if sampler.reverse and options["source_noise"]:
        raise UserError("--reverse would end on noisy sources, where this flow starts. Train with --source-noise 0.")
    if sampler.reverse and sampler.solver in solvers.SDE_SOLVERS:
        raise UserError("--reverse follows the ODE. Use --solver heun, midpoint or euler.")
    if sampler.reverse and options["classes"]:
        raise UserError("--reverse does not know each image's class. Train without --classes.")
    return sampler


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    parser.add_argument("run", type=Path, help="the folder that train.py wrote")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="where the images go")
    images = parser.add_mutually_exclusive_group()
    images.add_argument("--input", type=Path, metavar="FILE|FOLDER", help="translate these in place of a split")
    images.add_argument("--split", choices=["test", "val"], help="default: test. Compare settings on val")
    add_sampler_flags(parser)
    parser.add_argument("--noise", type=AMOUNT, metavar="EPSILON", help="on the sources (default: as in training)")
    parser.add_argument("--reverse", action="store_true", help="from the targets to the sources")
    parser.add_argument("--class", dest="label", metavar="NAME", help="default: all, in the targets' proportions")
    parser.add_argument("--guidance", type=AMOUNT, default=1.0, metavar="W", help="towards the class; 1 is off")
    parser.add_argument("--animate", action="store_true", help="also film the first images' way, as DIR/flow.gif")
    parser.add_argument("--keep-duplicates", action="store_true", help="keep held-out images that were trained on")
    return parser.parse_args(argv)


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    outputs.check(args.out, args.input)
    checkpoint = runs.load_checkpoint(args.run)
    sampler = choose_sampler(checkpoint["options"], vars(args))
    if (args.label is not None or sampler.guidance != 1) and not checkpoint["classes"]:
        raise UserError("--class and --guidance need a run that was trained with --classes.")
    flow, split = flows.load_flow(args.run, checkpoint), held_out.load(args.run, args.split or "test")
    flow = flow if args.noise is None else replace(flow, source_noise=args.noise)
    label = None if args.label is None else find_class(args.label, flow.classes)
    if not (args.input or args.keep_duplicates):
        split = held_out.without_duplicates(split)
    if sampler.reverse:
        split = {"source": split["target"], "target": split["source"]}
    if label and not args.input:
        split = of_class(split, label)
    sources = read_inputs(args.input, split["source"]) if args.input else [split["source"]]
    sources = guidance.aim(sources, split["target"], flow.classes, label, sampler.seed)

    generated = (batch for images in sources for batch in flows.translate(flow, images, split["target"].dtype, sampler))
    record = asdict(sampler) | {"method": "flow", "nfe": sampler.nfe, "noise": flow.source_noise, "class": label}
    record |= {"split": None if args.input else args.split or "test", "training_step": checkpoint["step"]}
    outputs.write_all(args.out, args.run, record, sources, generated, split)
    if args.animate:
        animation.draw(args.out / outputs.FILM, flow, sampler, sources[0], split)
        print(f"Film:    {args.out / outputs.FILM}")


if __name__ == "__main__":
    cli.run(main)
