"""Translate images with a trained run (Algorithm 2).

Encode the source, add the noise that training added to it, follow the learned field from t = 0 to 1, and decode.

    python sample.py RUN --out DIR                  the test split, ready for metrics.py
    python sample.py RUN --out DIR --input IMAGES   your own file or folder
"""

import argparse
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import autoencoders
import cli
import data
import devices
import guidance
import held_out
import latents
import outputs
import runs
import solvers
import survey
from cli import UserError, note
from config import AMOUNT, COUNT, number
from data import Images, Split
from interpolants import Schedule, make_gamma, perturb_source
from latents import Codec
from storage import seed_from
from unet import UNet

Move = Callable[[Tensor, Tensor, solvers.Noise], Tensor]  # (x0, label, noise) -> x1, in the flow's space


@dataclass(frozen=True)
class Flow:
    """A trained model, with all that sampling needs to know about it."""

    model: UNet
    codec: Codec
    gamma: Schedule
    source_noise: float  # epsilon
    classes: Sequence[str] = ()
    stage_one: bool = False  # so far it has only learned to start from noise
    sigma_scale: float = 1.0  # multiplies the paper's sigma_t; Equation 12 holds for any sigma


@dataclass(frozen=True)
class Sampler:
    solver: str = "heun"
    steps: int = 50
    seed: int = 0
    guidance: float = 1.0
    kappa: float = 0.0  # of the sigmoid time grid; 0 is the linear one
    reverse: bool = False

    @property
    def nfe(self) -> int:
        return self.steps * (2 if self.solver.endswith("heun") else 1)


@torch.no_grad()
def follow(flow: Flow, sampler: Sampler, x: Tensor, label: Tensor, grid: Tensor, noise: solvers.Noise) -> Tensor:
    """Solve the ODE or the SDE over a grid of times, and return the last state."""

    def velocity(x: Tensor, t: Tensor) -> Tensor:
        return guidance.guided(flow.model, x, t, label, sampler.guidance)[0]

    def drift(x: Tensor, t: Tensor) -> Tensor:
        v, eta = guidance.guided(flow.model, x, t, label, sampler.guidance)
        return solvers.sde_drift(v, flow.sigma_scale**2 * eta, flow.gamma(t)[0], t)

    if sampler.solver in solvers.ODE_SOLVERS:
        states = solvers.ODE_SOLVERS[sampler.solver](velocity, x, grid.to(x.device))
    else:
        states = solvers.SDE_SOLVERS[sampler.solver](drift, x, grid.to(x.device), lambda x: flow.sigma_scale * noise(x))
    with devices.mixed_precision():  # of the network alone: the state stays float32
        return deque(states, maxlen=1).pop()


def transport(flow: Flow, sampler: Sampler, x0: Tensor, label: Tensor, noise: solvers.Noise) -> Tensor:
    """Algorithm 2, in the flow's own space."""
    grid = solvers.sigmoid_grid(sampler.steps, sampler.kappa)
    if sampler.reverse:  # an ODE can be followed either way
        return follow(flow, sampler, x0, label, grid.flip(0), noise)
    x = perturb_source(x0, noise(x0), flow.source_noise, flow.stage_one)  # lines 1 to 3
    return follow(flow, sampler, x, label, grid, noise)


def noise_for(names: Sequence[str], seed: int) -> solvers.Noise:
    """Each image draws from a generator of its own, so its result does not depend on its batch or the device."""
    generators = [torch.Generator().manual_seed(seed_from(seed, name)) for name in names]
    return lambda x: devices.send(torch.stack([torch.randn(x.shape[1:], generator=g) for g in generators]))


def translate(flow: Flow, source: Images, dtype: str, sampler: Sampler, move: Move | None = None) -> Iterator[Images]:
    """Batches in the target's units and number type. A source's label is the class to turn it into."""
    move = move or partial(transport, flow, sampler)
    start, end = ("target", "source") if sampler.reverse else ("source", "target")
    for batch in source.batches(devices.batch_size(source.shape)):
        x0, label = latents.encode(flow.codec, batch.pixels(), start), guidance.numbers(batch, flow.classes)
        x1 = move(x0, devices.send(label), noise_for(batch.names, sampler.seed))
        yield data.in_memory(latents.decode(flow.codec, x1, source.shape[1:], end), batch.names, dtype)


def make_flow(model: UNet, codec: Codec, checkpoint: runs.Plain, stage_one: bool = False) -> Flow:
    options = checkpoint["options"]
    # The paper's sigma suits a = 1. Under a smaller gamma it would shake points out of where the score was learned.
    a = options["gamma_scale"]
    gamma = make_gamma(options["gamma"], a)
    return Flow(model, codec, gamma, options["source_noise"], checkpoint["classes"], stage_one, sigma_scale=min(a, 1))


def load_flow(run: Path, checkpoint: runs.Plain) -> Flow:
    if checkpoint["options"]["method"] != "flow":
        raise UserError(f"{run} belongs to a baseline, whose own command samples it.")
    if checkpoint["step"] <= checkpoint["stage_one"]:
        raise UserError(f"{run} is still in stage 1, and has seen no source image. Run its training command again.")
    model, autoencoder = UNet(**checkpoint["unet"]), runs.load_autoencoder(run, checkpoint["options"])
    model.load_state_dict(checkpoint["ema"])
    codec = latents.from_plain(checkpoint["codec"], autoencoders.build(autoencoder) if autoencoder else None)
    return make_flow(devices.place(model), codec, checkpoint)


def aim(sources: list[Images], targets: Images, classes: Sequence[str], chosen: str | None, seed: int) -> list[Images]:
    """Give each source the class to become: the chosen one, its partner's, or one of the targets' at random."""
    if not classes:
        return sources
    names = [name for images in sources for name in images.names]
    if chosen:
        labels = dict.fromkeys(names, chosen)
    elif targets.paired and set(names) <= set(targets.names):
        labels = dict(targets.labels)
    else:
        labels = guidance.in_proportion(names, targets, seed)
    return [replace(images, labels=labels) for images in sources]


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
    parser.add_argument("--seed", type=number(int, 0), default=Sampler.seed, help="of the noise (default: %(default)s)")


def choose_sampler(options: runs.Plain, flags: dict[str, Any]) -> Sampler:
    """The run's own way of sampling, under the flags that were given."""
    given = {field.name: flags[field.name] for field in fields(Sampler) if flags.get(field.name) is not None}
    sampler = replace(Sampler(options["solver"], options["solver_steps"], kappa=options["kappa"]), **given)
    if sampler.solver in solvers.SDE_SOLVERS and options["gamma_scale"] == 0:
        raise UserError("an SDE needs the score, which a run with --gamma-scale 0 does not have. Use --solver heun.")
    if sampler.reverse and options["source_noise"]:
        raise UserError("--reverse would end on noisy sources, where this flow starts. Train with --source-noise 0.")
    if sampler.reverse and sampler.solver in solvers.SDE_SOLVERS:
        raise UserError("--reverse follows the ODE. Use --solver heun or euler.")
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
    parser.add_argument("--reverse", action="store_true", help="from the targets to the sources")
    parser.add_argument("--class", dest="label", metavar="NAME", help="default: all, in the targets' proportions")
    parser.add_argument("--guidance", type=AMOUNT, default=1.0, metavar="W", help="towards the class; 1 is off")
    parser.add_argument("--keep-duplicates", action="store_true", help="keep held-out images that were trained on")
    return parser.parse_args(argv)


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    outputs.check(args.out, args.input)
    checkpoint = runs.load_checkpoint(args.run)
    sampler = choose_sampler(checkpoint["options"], vars(args))
    if (args.label is not None or sampler.guidance != 1) and not checkpoint["classes"]:
        raise UserError("--class and --guidance need a run that was trained with --classes.")
    flow, split = load_flow(args.run, checkpoint), held_out.load(args.run, args.split or "test")
    label = None if args.label is None else find_class(args.label, flow.classes)
    if not (args.input or args.keep_duplicates):
        split = held_out.without_duplicates(split)
    if sampler.reverse:
        split = {"source": split["target"], "target": split["source"]}
    if label and not args.input:
        split = of_class(split, label)
    sources = read_inputs(args.input, split["source"]) if args.input else [split["source"]]
    sources = aim(sources, split["target"], flow.classes, label, sampler.seed)

    generated = (batch for images in sources for batch in translate(flow, images, split["target"].dtype, sampler))
    record = asdict(sampler) | {"nfe": sampler.nfe, "noise": flow.source_noise, "class": label}
    record |= {"split": None if args.input else args.split or "test", "training_step": checkpoint["step"]}
    outputs.write_all(args.out, args.run, record, sources, generated, split)


if __name__ == "__main__":
    cli.run(main)
