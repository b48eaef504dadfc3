"""Every option of a training run, in one place. The flags are made from these fields.

Options resolve as default < the task's preset < the run being resumed < flag. The defaults are ours, chosen on
validation splits (docs/method.md); the paper's values are given in the help.
"""

import argparse
import math
import re
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from stochflow.cli import Parser


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """A flag's type, which refuses anything outside low <= value < high before work begins."""

    def convert(text: str) -> Any:
        try:
            if low <= kind(text) < high:
                return kind(text)
        except ValueError:
            pass
        bounds = f"of at least {low}" + (f" and below {high}" if high < math.inf else "")
        raise argparse.ArgumentTypeError(f"needs {'a whole' if kind is int else 'a'} number {bounds}, not {text!r}")

    return convert


def band_list(text: str) -> tuple[int, ...]:
    return tuple(number(int, 0)(band) for band in text.split(","))


def ending_list(text: str) -> tuple[str, ...]:
    """The value of --channel-files."""
    endings = tuple(ending.strip() for ending in text.split(","))
    if not all(endings) or len({ending.lower() for ending in endings}) < len(endings):
        raise argparse.ArgumentTypeError(f"needs different endings with commas between, such as w1,w2, not {text!r}")
    return () if text.strip().lower() == "none" else endings


def nodata_codes(text: str | None, side: str) -> tuple[float, ...] | None:
    """The codes that a --nodata such as `-9999,target:0` or `none` gives one side. None if it says nothing of it."""
    items = [item.strip().lower().rpartition(":") for item in text.split(",")] if text else []
    if unknown := {prefix for prefix, _, _ in items} - {"", "source", "target"}:
        raise ValueError(f"{min(unknown)} is neither source nor target")
    own = [value for prefix, _, value in items if prefix in ("", side)]
    return tuple(float(value) for value in own if value not in ("none", "nan")) if own else None


def nodata_value(text: str) -> str:
    """The type of --nodata."""
    for side in ("source", "target"):
        nodata_codes(text, side)
    return text


def split_rule(text: str) -> str:
    """The value of --split-by: `image`, or a regular expression."""
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def option(default: Any, help: str, **flag: Any) -> Any:
    """A field of Config, with the arguments of its flag."""
    return field(default=default, metadata={"help": help, **flag})


TWO_STAGE = 0.5  # what --two-stage means without a number
SAFEGUARDED_STEPS = 2100  # the default --steps with the safeguards, whose steps take a little longer
COUNT, AMOUNT, FRACTION, SIDE = number(int, 1), number(float, 0), number(float, 0, 1), number(int, 4, 2049)

# Flags that several commands have.
INCEPTION: dict[str, Any] = {"help": "default: standard", "choices": ["standard", "torchvision"], "default": "standard"}
PAGES: dict[str, Any] = {"help": "what the pages of an untagged TIFF are", "choices": ["bands", "slices"]}
CHANNEL_FILES: dict[str, Any] = {
    "help": "the endings of the names of one image's channel files, in order; or `none`",
    "type": ending_list,
    "metavar": "END,END",
}

# The default --vae-steps for each --vae.
VAE_STEPS = {"linear": 0, "train": 600, "compact": 600, "kl-f4-scratch": 100_000, "kl-f4": 0, "taesd3": 0}


@dataclass(frozen=True)
class Config:
    """The options of a training run. `tasks.configure` makes one from flags and a task's preset."""

    data: str = option("", "a folder with trainA/ and trainB/, or a task: {tasks}", metavar="NAME|FOLDER")
    root: str | None = option(None, "where a published dataset was unpacked", metavar="DIR")
    out: str | None = option(None, "the run folder (default: under runs/, named after the options)", metavar="RUN")
    classes: bool = option(False, "the subfolders of trainB/ are classes to condition on", action="store_true")
    paired: bool = option(
        False, "files with one stem show one scene; implied by --coupling paired", action="store_true"
    )
    size: int | None = option(None, "resize each image's shorter side to this", type=SIDE, metavar="PX")
    patch: int | None = option(
        None, "train on random squares of this side (default: 64, for images over 128 px)", type=SIDE, metavar="PX"
    )
    swap: bool = option(False, "translate from B to A", action="store_true")
    bands: tuple[int, ...] | None = option(None, "bands to use, counted from 0", type=band_list, metavar="I,J,K")
    source_bands: tuple[int, ...] | None = option(None, "the same, for the sources", type=band_list, metavar="I,J")
    target_bands: tuple[int, ...] | None = option(None, "the same, for the targets", type=band_list, metavar="I,J")
    channel_files: tuple[str, ...] | None = option(None, **CHANNEL_FILES)
    pages: str | None = option(None, **PAGES)
    nodata: str | None = option(
        None, "a value that marks no-data, or `none`; also as in -9999,target:0", type=nodata_value, metavar="VALUE"
    )
    invert: bool | None = option(
        None, "the targets are bright where the sources are dark", action=argparse.BooleanOptionalAction
    )
    split_by: str | None = option(
        None,
        "images whose paths have the same match stay in one split (default: whole subfolders)",
        type=split_rule,
        metavar="PATTERN|image",
    )
    flips: bool = option(False, "train on turned and mirrored images too", action=argparse.BooleanOptionalAction)
    max_train: int | None = option(None, "train on at most this many images a side", type=COUNT)

    two_stage: float = option(
        0.0, "injection 1: share of the steps that start from noise; half if no number follows",
        type=FRACTION, nargs="?", const=True, metavar="FRACTION",
    )  # fmt: skip
    source_noise: float = option(0.02, "injection 2: noise on the source; 1 in the paper", type=AMOUNT)
    gamma: str = option("sin2", "injection 3: shape of the interpolant noise")
    gamma_scale: float = option(0.1, "injection 3: its scale a; 1 in the paper", type=AMOUNT)
    times: str = option(
        "uniform",
        "how t is drawn (default: uniform, or early for pairs outside FlowEO's presets)",
        choices=["uniform", "early"],
    )
    coupling: str = option("ot", "which source meets which target", choices=["independent", "grouped", "paired", "ot"])
    plain: bool = option(
        False,
        "leave out our safeguards against needless changes, as the papers do; pairs and the independent coupling "
        "never have them",
        action=argparse.BooleanOptionalAction,
    )

    vae: str = option("linear", "linear, train, compact, none (pixels), kl-f4, kl-f4-scratch, taesd3 or a file")
    vae_steps: int = option(0, "its training steps (default: 600 for train and compact)", type=number(int, 0))
    vae_width: int | None = option(None, "its channels at full resolution (default: by size)", type=number(int, 4))

    init: str | None = option(None, "start from this run's weights and autoencoder", metavar="RUN")
    steps: int = option(
        2400, f"the flow's steps in both stages (default: {SAFEGUARDED_STEPS}; 2400 without safeguards)", type=COUNT
    )
    epochs: int | None = option(None, "passes over the targets, in place of --steps", type=COUNT)
    width: int | None = option(
        None, "the UNet's finest channels (default: by size); 128 or more gives the papers' kind", type=number(int, 4)
    )
    batch: int = option(64, "images in a step, on all GPUs together", type=COUNT)
    accumulate: int = option(1, "work through each batch in this many parts, to save memory", type=COUNT)
    lr: float = option(2e-3, "AdamW's learning rate", type=number(float, 1e-12))
    weight_decay: float | None = option(
        None, "AdamW's weight decay (default: the fewer the images, the stronger; 0.2 without safeguards)", type=AMOUNT
    )
    save_every: int = option(250, "steps between checkpoints", type=COUNT)
    seed: int = option(0, "seed of the flow's weights, batches and noise", type=number(int, 0))

    path: str = option("linear", "alpha and beta, from interpolants.PATHS")
    weighting: str = option("uniform", "the loss's weight over time, from interpolants.WEIGHTINGS")
    network: str = option("unet", "the network, from unet.NETWORKS")

    # What sample.py uses unless told otherwise. A preset may set them; they have no flags here.
    solver: str = "midpoint"
    solver_steps: int = 4
    kappa: float = 0.0
    leap: float = 0.0

    # Without --patch, small images train as patches of this share of their side, or whole if it is 0.
    crop: float = 0.0

    # The parts of a folder, such as "testA", that were taken from its training images. A resumed run keeps them.
    carved: tuple[str, ...] = ()
    typed: frozenset[str] = field(default=frozenset(), compare=False, repr=False)  # the options that flags gave

    @property
    def safeguards(self) -> bool:
        """Whether the run guards against changes that the data do not call for, as docs/method.md describes."""
        return not (self.plain or self.paired or self.coupling in ("independent", "paired"))

    @property
    def labelled_views(self) -> bool:
        """Whether it trains on turned and shifted images, and tells the network so. A fork's network cannot be told."""
        return self.safeguards and self.network == "unet"

    def steps_per_epoch(self, targets: int) -> int:
        return math.ceil(targets / self.batch)


# How --help groups the flags: the usual ones first, and then each section from the field that begins it.
USUAL, USUAL_OPTIONS = "what most runs need", ("data", "out", "size", "patch", "paired", "two_stage")
SECTIONS = {
    "root": "the images", "two_stage": "the method", "vae": "the autoencoder", "init": "training",
    "path": "for forks, which add choices (docs/forking.md)",
}  # fmt: skip


def make_parser(
    description: str | None, tasks: Sequence[str], choices: Mapping[str, Collection[str]], without: Container[str]
) -> Parser:
    """A flag for each field of Config. It returns only those that were typed, so that a preset can fill in the rest."""
    flags = Parser(description)
    groups = {title: flags.add_argument_group(title) for title in (USUAL, *SECTIONS.values())}
    length = groups[USUAL] if "steps" in without else groups[USUAL].add_mutually_exclusive_group()  # never empty
    group = groups[USUAL]
    for f in (f for f in fields(Config) if f.metadata):
        group = groups[SECTIONS[f.name]] if f.name in SECTIONS else group
        flag: dict[str, Any] = dict(f.metadata) | ({"choices": list(choices[f.name])} if f.name in choices else {})
        flag["help"] = flag["help"].format(tasks=", ".join(tasks)) + (
            f" (default: {f.default})" if f.default and "default" not in flag["help"] else ""
        )
        if f.name not in without:
            own = length if f.name in ("steps", "epochs") else groups[USUAL] if f.name in USUAL_OPTIONS else group
            own.add_argument("--" + f.name.replace("_", "-"), default=argparse.SUPPRESS, **flag)
    return flags
