"""What the baselines that work on pixels share: their settings, their batches, and saving and resuming.

A method is one function, fit(run, channels, width). It loops over `steps`, and returns its translator.
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from stochflow import UserError, devices, optim, tasks, train, vae
from stochflow.config import Config
from stochflow.latents import Latents
from stochflow.run.encoding import encode_split
from stochflow.run.start import open_run
from stochflow.run.training import TrainingRun
from stochflow.translate import folder

from . import command, networks
from .command import Move

PAPER = {"width": 64, "batch": 1, "lr": 2e-4, "steps": 200_000}  # FlowEO's appendix C
LAPTOP = {"width": 8, "batch": 4, "lr": 2e-3, "steps": 3000}  # ours
NO_FLOW: dict[str, Any] = {
    "vae": "none", "vae_steps": 0, "vae_width": None, "two_stage": 0.0, "source_noise": 0.0, "gamma": "sqrt",
    "gamma_scale": 0.0, "times": "uniform", "weight_decay": 0.0, "accumulate": 1,
}  # fmt: skip
SIZES = """
The networks and the training are a laptop's. With --size or --patch above 64, and for the papers' datasets at their own
size, they are the paper's. --width, --batch, --lr and --steps override either: see LAPTOP and PAPER in the code.
"""


def parser(description: str | None, coupling: bool = True) -> argparse.ArgumentParser:
    flags = command.parser(f"{description}{SIZES}", {*NO_FLOW, "classes", "coupling", *PAPER})
    if coupling:
        flags.add_argument("--coupling", choices=["independent", "paired"], help="default: paired, if the data are")
    for name in PAPER:
        flags.add_argument(f"--{name}", type=Config.__dataclass_fields__[name].metadata["type"])
    return flags


def settings(flags: dict[str, Any], paper: dict[str, Any], laptop: dict[str, Any]) -> dict[str, Any]:
    """The method's own options, which replace the flow's. The task still says which images."""
    task = tasks.configure(flags)
    size = task.patch or task.size
    small = size <= 64 if size else task.data not in tasks.TASKS
    own: dict[str, Any] = {"coupling": "paired" if task.paired else "independent", "epochs": None, "crop": 0.0}
    return NO_FLOW | own | (laptop if small else paper)


def training_images(run: TrainingRun) -> tuple[Latents, Latents]:
    """The training sources and targets, in [-1, 1]."""
    return encode_split(vae.prepare_codec(run), run.dataset["train"], classes=())


def steps(run: TrainingRun, **state: Any) -> Iterator[tuple[Tensor, Tensor, float]]:
    """(sources, targets, learning rate) for each step that is left. The `state` is restored first, and saved often.

    The rate falls to nothing over the second half.
    """
    batches = train.training_batches(*training_images(run), run.config, run.step)
    for step in run.steps("baseline", state):
        a, b, *_ = next(batches)  # no-data in either is blank in both, so no network has cause to draw it
        with devices.mixed_precision():  # as the flow trains
            yield a, b, run.config.lr * optim.linear_decay(step, run.config.steps)


def main(
    args: argparse.Namespace,
    name: str,
    fit: Callable[[TrainingRun, int, int], Move],
    fixed: dict[str, Any] | None = None,
    paper: dict[str, Any] = PAPER,
    laptop: dict[str, Any] = LAPTOP,
    nfe: int = 1,
) -> None:
    """Train the named baseline with `fit`, or find it trained, and then translate a split."""
    folder.check(args.out, None)
    flags = command.typed(args) | (fixed or {})
    with open_run(flags, name, settings(flags, paper, laptop), fixed_range=True) as run:
        config = run.config  # with a resumed run's own options
        assert config.width
        if (size := run.dataset["train"]["target"].shape[-1]) < (least := networks.smallest_size(config.width)):
            raise UserError(
                f"{name} needs training images or patches of {least} px, not {size}. Raise --size or --patch."
            )
        codec = vae.prepare_codec(run)
        torch.manual_seed(config.seed)
        move = torch.no_grad()(fit(run, codec.channels, config.width))
        record = {"method": name, "nfe": nfe, "split": args.split}
        command.translate_split(run, codec, move, args.out, record)
