"""Every baseline takes the flags of train.py, trains or resumes, and then translates a split."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from stochflow import class_labels, config, devices, held_out, latents, outputs, sample, train
from stochflow.data import Images
from stochflow.latents import Codec
from stochflow.runs import Run

Move = Callable[[Tensor, Tensor, sample.Noise], Tensor]  # (x0, label, noise) -> x1, between latents


def parser(description: str | None, without: Iterable[str]) -> argparse.ArgumentParser:
    """A baseline's flags: those of train.py, less the options in `without`, which mean nothing to it."""
    flags = train.parser(description, without={*without, "out", "init", "plain", "path", "weighting", "network"})
    flags.add_argument("--out", type=Path, required=True, metavar="DIR", help="where the images go")
    flags.add_argument("--run", help="where the networks go (default: under runs/, named after the options)")
    flags.add_argument("--split", choices=["test", "val"], default="test", help="compare settings on val")
    return flags


def typed(args: argparse.Namespace) -> dict[str, Any]:
    """The options of a training run that were given."""
    given = {name: value for name, value in vars(args).items() if name in config.Config.__dataclass_fields__}
    return {name: value for name, value in given.items() if value is not None} | {"out": args.run}


def translate_split(
    run: Run, codec: Codec, move: Move, out: Path, record: dict[str, Any], classes: bool = False
) -> None:
    """Write the output folder of the split that the record names, with a baseline's `move` in place of Algorithm 2."""
    split, seed = held_out.load_for_sampling(run.folder, record["split"]), run.config.seed
    sources, target = class_labels.assign_to_split(split, None, seed) if classes else split["source"], split["target"]

    def translate(batch: Images) -> Images:
        x1 = move(*sample.encode_batch(codec, batch, run.checkpoint["classes"], seed))
        return latents.decode_batch(codec, x1, batch, target.dtype)

    generated = map(translate, sources.batches(devices.batch_size(sources.shape)))
    outputs.write_split(out, run.folder, record, sources, generated, target.domain(), split)
