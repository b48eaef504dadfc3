"""Reading what earlier releases stored."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stochflow import UserError, held_out, tasks
from stochflow.config import Config
from stochflow.data import Domain, Recipe
from stochflow.normalisation import band_ranges
from stochflow.tasks import folder, splits


def from_format_1(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Format 1 in the form of format 2, with each later option set so that the run goes on as it began.

    Two things cannot be told from the checkpoint alone: `recover_domains` and `recover_carved` find them when needed.
    """
    later = {
        "nodata": "none",
        "invert": False,
        "split_by": "image",
        "carved": None,
        "pages": "bands",
        "channel_files": (),
    }
    code: list[dict[str, Any]] = [{"version": "0.1.0", "commit": None, "files": {}}]
    return checkpoint | {"options": checkpoint["options"] | later, "domains": {}, "code": code}


def from_format_2(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Format 2 in today's form. It had none of the safeguards, and goes on without them."""
    codec = checkpoint["codec"] | {"kernel": None, "keeps_brightness": False, "keeps_tails": False}
    return checkpoint | {"options": checkpoint["options"] | {"plain": True}, "codec": codec}


def recover_carved(run: Path, config: Config) -> tuple[str, ...]:
    """Format 1 always took its validation images from the training folders, and its test images if it had no others."""
    carved, root = ["valA", "valB"], Path(config.data)
    if config.data not in tasks.TASKS and root.is_dir() and (run / held_out.FILE).exists():
        train = folder.list_split(root, "train", config, folder.find_recipes(root, config), {})
        stored, letters = held_out.load(run, "test"), folder.letters(config)
        with suppress(UserError):  # too few images to have given a test split too
            unit = splits.by_name if config.paired else splits.alone
            test = splits.hold_out(train, {"val": tuple(train), "test": tuple(train)}, unit)["test"]
            carved += [f"test{letters[s]}" for s in train if stored[s].names == [entry.name for entry in test[s]]]
    return tuple(carved)


def recover_domains(run: Path, checkpoint: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Format 1 describes the two sides in held_out.npz alone. Without that file, the statistics must tell."""
    if (run / held_out.FILE).exists():
        return {side: asdict(with_pages(images.domain())) for side, images in held_out.load(run, "test").items()}
    options, domains = checkpoint["options"], {}
    if options["root"] or options["bands"]:
        raise UserError(f"{run} is an older run, and only its {held_out.FILE} says how its images were prepared.")
    for side, scale in checkpoint["codec"]["scales"].items():
        shape, dtype = (len(scale["mean"]), options["size"], options["size"]), number_type(scale["low"], scale["high"])
        extremes = torch.stack([scale["low"], scale["high"].maximum(scale["low"] + 1e-6)]).float()
        black_white = band_ranges((0, 255), shape[0]) if dtype == "uint8" else extremes
        counts = dict.fromkeys(checkpoint["classes"] if side == "target" else [], 1)
        domains[side] = asdict(Domain(shape, dtype, Recipe(pages="bands"), black_white, counts))
    return domains


def with_pages(domain: Domain) -> Domain:
    """Format 1 took any untagged pages for bands."""
    return replace(domain, recipe=replace(domain.recipe, pages="bands"))


def number_type(low: Tensor, high: Tensor) -> str:
    """The narrowest usual type for values between those extremes. A small range may be a float's, such as 0 to 1."""
    ends = torch.cat([low, high])
    for dtype in ("uint8", "uint16", "int16"):
        limits = np.iinfo(dtype)
        if ends.equal(ends.round().clamp(limits.min, limits.max)) and ends.max() - ends.min() >= 16:
            return dtype
    return "float32"
