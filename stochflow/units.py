"""Are new images in the units that a run was trained in? Their number type cannot tell decibels from linear power."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from stochflow import UserError, formats, survey
from stochflow.data import Domain

ALIKE = 1.1  # sizes that differ by less than this factor are the same
LENGTHS = {"m": 1, "mm": 1e-3, "µm": 1e-6}


def spelled(metres: float) -> str:
    unit, size = next(((unit, size) for unit, size in LENGTHS.items() if metres >= size / 10), ("nm", 1e-9))
    return f"{metres / size:.3g} {unit}"


def require_same_pixels(name: object, header: formats.Header, domain: Domain, resized: bool) -> None:
    """Refuse a file whose pixels are known to be of another size than the run's files had.

    If it is to be `resized`, it is enough that the whole image covers as much as theirs did.
    """
    if not (header.pixel_size and domain.recipe.pixel_sizes):
        return
    own, (least, greatest) = header.pixel_size[0], domain.recipe.pixel_sizes
    sizes = [own, own * min(header.height, header.width) / (domain.recipe.file_side or 1)][: 1 + resized]
    if not any(least / ALIKE < size < greatest * ALIKE for size in sizes):
        theirs = " to ".join(dict.fromkeys(map(spelled, (least, greatest))))
        raise UserError(
            f"{name} has pixels of {spelled(own)}, and the run was trained on {theirs}. "
            "Resample it, or add --any-units if the file is wrong."
        )


def require_same(images: Iterable[tuple[object, Tensor]], domain: Domain) -> None:
    """Refuse named images (C, H, W) whose values plainly lie outside what the run has seen. 8 bits have one unit."""
    if domain.dtype == "uint8":
        return
    black, white = domain.black_white.flatten(1)  # nearly all of the training values lie between them
    width, far_off, too_flat = white - black, list[str](), list[str | None]()
    for name, image in images:
        x = image.flatten(1)
        low, high = x.nan_to_num(math.inf).amin(dim=1), x.nan_to_num(-math.inf).amax(dim=1)
        median = x.nanmedian(dim=1).values
        spread, varies = (x - median[:, None]).abs().nanmedian(dim=1).values, high > low  # a blank is in no units
        shifted = ((median - (black + white) / 2).abs() > width) | (spread > 10 * width)
        flat = (
            ((low >= -1) & (high <= 1) & (width > 50))  # scaled to 1, for a run in counts
            | ((low >= 0) & (high <= 255) & (width > 5000))  # scaled to 8 bits
            | ((low >= 0) & (black + white < 0) & (spread < width / 50))  # linear, for a run in decibels
        )
        complaints = [
            f"{name}: band {band} runs from {low[band]:.4g} to {high[band]:.4g}, and the run has seen "
            f"{black[band]:.4g} to {white[band]:.4g}. Convert it to those units, or add --any-units if it is in them."
            for band in torch.where(varies & (shifted | flat))[0][:1]
        ]
        if (varies & shifted).any():
            far_off += complaints
        elif varies.any():
            too_flat += complaints or [None]
    # One flat image among others is a calm scene. Only if all are flat is it a matter of units.
    survey.refuse(far_off + ([str(complaint) for complaint in too_flat] if all(too_flat) else []))
