"""No-data is NaN, in pixels and in latents alike. This finds codes that stand for it, and keeps it out of training."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stochflow import UserError

USUAL_CODES = (-999, -9999, -99999, -32767, -32768, 9999, 32767, 65535)
FAR, REPEATED = 4, 4  # a code lies this many times the other values' range away from them, in this many pixels or more


def mark(image: Tensor, codes: Sequence[float], dtype_is_float: bool) -> None:
    """Put NaN in place of each code. A float's code is often typed with only six digits."""
    for code in torch.tensor(codes, dtype=torch.float32).nan_to_num(math.nan):
        image.masked_fill_(torch.isclose(image, code, rtol=1e-5 * dtype_is_float, atol=0), torch.nan)


def extremes(strips: Sequence[Tensor]) -> list[list[float]]:
    """For each band and each end of its values, turned to be the low end: the extreme, its count and the next value."""

    def of_strip(strip: Tensor) -> Tensor:
        x = torch.cat([strip, -strip]).flatten(1).nan_to_num(math.inf)
        at_end = x == (end := x.amin(dim=1, keepdim=True))
        return torch.stack([end[:, 0], at_end.sum(dim=1), x.masked_fill_(at_end, math.inf).amin(dim=1)], dim=1)

    return torch.stack(combined(torch.stack([of_strip(strip) for strip in strips])), dim=1).tolist()


def combined(parts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The extreme, its count and the next value of a whole, from the `extremes` (parts, 2 bands, 3) of its parts."""
    ends, counts, nexts = parts.unbind(dim=2)
    end = ends.amin(dim=0)
    return end, (counts * (ends == end)).sum(dim=0), ends.where(ends > end, nexts).amin(dim=0)


def refuse_untagged(
    images: Sequence[list[list[float]]], files: Sequence[object], seen: Tensor | None = None, side: str = ""
) -> None:
    """Stop if one value stands far from all the rest of a set, given each image's `extremes`.

    `seen` is the black and white of a run's training images, which count among the rest.
    """
    parts = torch.tensor(images, dtype=torch.float64)
    end, count, rest = combined(parts)
    if seen is not None:
        rest = rest.minimum(torch.cat([seen[0], -seen[1]]).flatten())
    bands = len(end) // 2
    gap, spread = rest - end, -(rest + rest.roll(bands))
    values = torch.cat([end[:bands], -end[bands:]])
    usual = (torch.isin(values, torch.tensor(USUAL_CODES)) | (values.abs() > 1e20)) & (gap > values.abs() / 20)
    usual &= (values < 0) | ((count >= REPEATED) & (gap > values / 2))  # a few hot pixels saturate, and are no code
    for i in torch.where(gap.isfinite() & (usual | ((gap > FAR * spread) & (spread > 0) & (count >= REPEATED))))[0]:
        value, nearest = f"{values[i]:.7g}", rest[i] if i < bands else -rest[i]
        file = files[int(parts[:, i, 0].argmin())]
        only = f"{side}:" if side and values[i] == 0 else ""  # on the other side, 0 may well be a measurement
        raise UserError(
            f"{file} holds {value}, far from all other values (the nearest is {nearest:g}).\n"
            f"If that marks no-data, add --nodata {only}{value}. If it is a measurement, add --nodata none."
        )


def where_missing(pixels: Tensor) -> Tensor:
    """(..., 1, H, W): true where any band of the images (..., C, H, W) has no data."""
    return pixels.isnan().any(dim=-3, keepdim=True)


def mark_latents(latents: Tensor, pixels: Tensor, factor: int) -> Tensor:
    """The latents of those images, with NaN at each position whose block of pixels has any no-data."""
    missing = F.max_pool2d(where_missing(pixels).float(), factor, ceil_mode=True) > 0
    return latents.masked_fill(missing.to(latents.device), torch.nan)


def blank_both(x0: Tensor, x1: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Two batches of latents with 0 wherever either has no data, and a mask that is 1 elsewhere.

    A gap on one side alone would look like part of the change, and be learned with it.
    """
    valid = ~(x0[:, :1] + x1[:, :1]).isnan()
    return x0.where(valid, 0), x1.where(valid, 0), valid.to(x0.dtype)
