"""Reading what earlier releases stored."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stochflow import UserError
from stochflow.data import Domain, Recipe
from stochflow.data.brightness import band_ranges
from stochflow.run import held_out


def from_format_1(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Format 1 in the form of format 2, with each later option set so that the run goes on as it began.

    The checkpoint leaves two things open: `recover_domains` and `options.recover_carved` find them later.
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
    """Format 2 in the form of format 3. It had none of the safeguards, and goes on without them."""
    codec = checkpoint["codec"] | {"kernel": None, "keeps_brightness": False, "keeps_tails": False}
    return checkpoint | {"options": checkpoint["options"] | {"plain": True}, "codec": codec}


def from_format_3(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Format 3 in today's form. It keeps the images and the split that it had, and its gaps stay unfilled."""
    codec = checkpoint["codec"] | {"fills_gaps": False}
    return checkpoint | {"options": checkpoint["options"] | {"headers": False}, "codec": codec}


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
