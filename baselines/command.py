"""Every baseline takes the flags of train.py, trains or resumes, and then translates a split."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from stochflow import cli, sample, train, vae
from stochflow.config import Config
from stochflow.run import held_out
from stochflow.run.options import make_parser
from stochflow.run.training import TrainingRun
from stochflow.translate import Translator

Move = Callable[[Tensor, Tensor, sample.Noise], Tensor]  # (x0, label, noise) -> x1, between latents


def parser(description: str | None, without: Iterable[str]) -> argparse.ArgumentParser:
    """A baseline's flags: those of train.py, less the options in `without`, which mean nothing to it."""
    flags = make_parser(description, train.CHOICES, {*without, "out", "init", "plain", "path", "weighting", "network"})
    flags.add_argument("--out", type=Path, required=True, metavar="DIR", help="where the images go")
    flags.add_argument("--run", help="where the networks go (default: under runs/, named after the options)")
    flags.add_argument("--split", choices=["test", "val"], default="test", help="compare settings on val")
    return flags


def typed(args: argparse.Namespace) -> dict[str, Any]:
    """The options of a training run that were given."""
    given = cli.given(args, Config.__dataclass_fields__)
    return {name: value for name, value in given.items() if value is not None} | {"out": args.run}


def translate_split(
    run: TrainingRun, codec: vae.Codec, move: Move, out: Path, record: dict[str, Any], takes_labels: bool = False
) -> None:
    """Write the output folder of the split that the record names, with a baseline's `move` in place of Algorithm 2."""

    def translate(pixels: Tensor, label: Tensor, noise: sample.Noise) -> Tensor:
        return codec.decode(move(codec.encode(pixels), label, noise), pixels)

    translator = Translator(translate, codec, run, record | {"seed": run.config.seed}, takes_labels=takes_labels)
    split = held_out.load_for_sampling(run.folder, record["split"])
    translator.write_split(out, translator.sources_of(split), split)
