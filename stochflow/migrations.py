"""Reading what earlier releases stored."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stochflow import held_out
from stochflow.cli import UserError
from stochflow.data import Domain, Recipe


def recover_domains(run: Path, checkpoint: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Format 1 describes the two sides in held_out.npz alone. Without that file, the statistics must tell."""
    if (run / held_out.FILE).exists():
        return {side: asdict(images.domain()) for side, images in held_out.load(run, "test").items()}
    options, domains = checkpoint["options"], {}
    if options["root"] or options["bands"]:
        raise UserError(f"{run} is an older run, and only its {held_out.FILE} says how its images were prepared.")
    for side, scale in checkpoint["codec"]["scales"].items():
        shape, dtype = (len(scale["mean"]), options["size"], options["size"]), number_type(scale["low"], scale["high"])
        black_white = (0.0, 255.0) if dtype == "uint8" else (float(scale["low"].min()), float(scale["high"].max()))
        counts = dict.fromkeys(checkpoint["classes"] if side == "target" else [], 1)
        domains[side] = asdict(Domain(shape, dtype, Recipe(), black_white, counts))
    return domains


def number_type(low: Tensor, high: Tensor) -> str:
    """The narrowest usual type for values between those extremes. A small range may be a float's, such as 0 to 1."""
    ends = torch.cat([low, high])
    for dtype in ("uint8", "uint16", "int16"):
        limits = np.iinfo(dtype)
        if ends.equal(ends.round().clamp(limits.min, limits.max)) and ends.max() - ends.min() >= 16:
            return dtype
    return "float32"
