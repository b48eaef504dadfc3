"""Between a domain's own units and the network's, and from any units to what a screen can show.

Counts, decibels and reflectances all become zero mean and unit variance, channel by channel, and come back
as they were. The statistics are fitted on one domain's training images and stored with the run.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stochflow import devices
from stochflow.cli import UserError

LINEAR_RANGE = 8.0  # standard deviations; values farther out are compressed
SAMPLE = 2**21  # values that statistics are taken from


def summarise(batches: Iterable[Tensor], values: int) -> Tensor:
    """(C, K): a seeded sample of the pixels of a stream of that many values, with each channel's extremes."""
    generator, columns, extremes = torch.Generator().manual_seed(0), [], list[Tensor]()
    for batch in batches:
        pixels = batch.transpose(0, 1).flatten(1)
        if values > SAMPLE:
            both = torch.cat([pixels, *extremes], dim=1).numpy()
            extremes = [torch.from_numpy(f.reduce(both, axis=1, keepdims=True)) for f in (np.fmin, np.fmax)]
            count = pixels.shape[1]
            pixels = pixels[:, torch.randint(count, (count * SAMPLE // values + 1,), generator=generator)]
        columns.append(pixels)
    return torch.cat(columns + extremes, dim=1)


def valid(values: Tensor) -> Tensor:
    return values[~values.isnan()].double()


@dataclass(frozen=True)
class Scale:
    """One domain's statistics, each (C, 1, 1)."""

    mean: Tensor
    std: Tensor
    low: Tensor
    high: Tensor

    def to(self, device: torch.device) -> "Scale":
        return Scale(*(devices.send(x, device) for x in vars(self).values()))


def fit_scale(summary: Tensor, black_white: tuple[float, float] | None = None) -> Scale:
    """Zero mean and unit variance; or, as published autoencoders expect, `black_white` at -1 and 1."""
    rows = []
    for number, values in enumerate(map(valid, summary)):
        if len(values) == 0:
            raise UserError(f"channel {number} is no-data in all the training images. Leave it out with --bands.")
        core = values.clamp(values.quantile(0.01), values.quantile(0.99))  # hot pixels must not set the scale
        # A few spots on an empty field have a constant core; a constant channel has no scale at all.
        mean, std = float(core.mean()), next((float(v.std()) for v in (core, values) if v.max() > v.min()), 1.0)
        if black_white:
            black, white = black_white
            mean, std = (white + black) / 2, (white - black) / 2
        rows.append([mean, std, float(values.min()), float(values.max())])
    return Scale(*torch.tensor(rows, dtype=torch.float64).T[:, :, None, None])


def normalise(pixels: Tensor, scale: Scale) -> Tensor:
    """Standardise. Far tails go through a logarithm, which tames outliers and, unlike a clip, can be undone."""
    scale = scale.to(pixels.device)
    x = ((pixels - scale.mean) / scale.std).nan_to_num()  # no-data: the mean
    core = x.clamp(-LINEAR_RANGE, LINEAR_RANGE)
    return (core + x.sign() * (x - core).abs().log1p()).float()


def denormalise(x: Tensor, scale: Scale) -> Tensor:
    """The inverse of `normalise`, kept within the range of the training images."""
    mean, std, low, high = (statistic.to(x.device) for statistic in (scale.mean, scale.std, scale.low, scale.high))
    core = x.double().clamp(-LINEAR_RANGE, LINEAR_RANGE)
    x = core + x.sign() * (x - core).abs().expm1()
    return (x * std + mean).clamp(low, high).float()


def display_range(summary: Tensor) -> tuple[float, float]:
    """The 0.1 and 99.9 percentiles of the first three channels."""
    values = valid(summary[:3])
    if len(values) == 0:
        return 0.0, 1.0
    low, high = float(values.quantile(0.001)), float(values.quantile(0.999))
    return (low, high) if high > low else (low, max(float(values.max()), low + 1))


def to_unit(pixels: Tensor, black_white: tuple[float, float]) -> Tensor:
    """To [0, 1], with no-data black."""
    black, white = black_white
    return ((pixels - black) / (white - black)).clamp(0, 1).nan_to_num()


def to_signed(pixels: Tensor, black_white: tuple[float, float]) -> Tensor:
    return 2 * to_unit(pixels, black_white) - 1
