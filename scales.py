"""Between a domain's own units and the network's, and from any units to what a screen can show.

Counts, decibels and reflectances all become zero mean and unit variance, channel by channel, and come back
as they were. The statistics are fitted on one domain's training images and stored with the run.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cli import UserError

LINEAR_RANGE = 8.0  # standard deviations; values farther out are compressed


def valid_sample(pixels: Tensor, limit: int = 1_000_000) -> Tensor:
    """Up to `limit` values that are not NaN, always the same ones."""
    values = pixels.flatten()
    if len(values) > limit:
        values = values[torch.randint(len(values), (limit,), generator=torch.Generator().manual_seed(0))]
    return values[~values.isnan()].double()


@dataclass(frozen=True)
class Scale:
    """One domain's statistics, each (C, 1, 1)."""

    mean: Tensor
    std: Tensor
    low: Tensor
    high: Tensor


def fit_scale(pixels: Tensor) -> Scale:
    rows = []
    for number, channel in enumerate(pixels.unbind(1)):
        values = valid_sample(channel)
        if len(values) == 0:
            raise UserError(f"channel {number} is no-data in all the training images. Leave it out with --bands.")
        core = values.clamp(values.quantile(0.01), values.quantile(0.99))  # hot pixels must not set the scale
        # A few spots on an empty field have a constant core; a constant channel has no scale at all.
        std = next((float(v.std()) for v in (core, values) if v.max() > v.min()), 1.0)
        rows.append([float(core.mean()), std, float(np.nanmin(channel.numpy())), float(np.nanmax(channel.numpy()))])
    return Scale(*torch.tensor(rows, dtype=torch.float64).T[:, :, None, None])


def normalise(pixels: Tensor, scale: Scale) -> Tensor:
    """Standardise. Far tails go through a logarithm, which tames outliers and, unlike a clip, can be undone."""
    x = ((pixels - scale.mean) / scale.std).nan_to_num()  # no-data is filled with the mean
    core = x.clamp(-LINEAR_RANGE, LINEAR_RANGE)
    return (core + x.sign() * (x - core).abs().log1p()).float()


def denormalise(x: Tensor, scale: Scale) -> Tensor:
    """The inverse of `normalise`, kept within the range of the training images."""
    core = x.double().clamp(-LINEAR_RANGE, LINEAR_RANGE)
    x = core + x.sign() * (x - core).abs().expm1()
    return (x * scale.std + scale.mean).clamp(scale.low, scale.high).float()


def display_range(pixels: Tensor, dtype: str) -> tuple[float, float]:
    """The values to show as black and white: all of 8 bits, or else the set's 0.1 and 99.9 percentiles."""
    values = valid_sample(pixels[:, :3])
    if dtype == "uint8" or len(values) == 0:
        return 0.0, 255.0
    low, high = float(values.quantile(0.001)), float(values.quantile(0.999))
    return (low, high) if high > low else (low, max(float(values.max()), low + 1))


def to_unit(pixels: Tensor, black_white: tuple[float, float]) -> Tensor:
    """To [0, 1], with no-data black."""
    black, white = black_white
    return ((pixels - black) / (white - black)).clamp(0, 1).nan_to_num()
