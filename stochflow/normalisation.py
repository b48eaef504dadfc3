"""Between a domain's own units and the network's, and from any units to what a screen can show.

Counts, decibels and reflectances all become zero mean and unit variance, channel by channel, and come back
as they were. The statistics are fitted on one domain's training images and stored with the run.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stochflow import UserError, devices

LINEAR_RANGE = 8.0  # standard deviations; values farther out are compressed
LARGEST = torch.finfo(torch.float32).max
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
    std: Tensor  # negative for a side that is inverted
    low: Tensor  # outputs stay between these. Only a constant channel, or a run of format 1, has narrow ones.
    high: Tensor

    def to(self, device: torch.device) -> "Scale":
        return Scale(*(devices.send(x, device) for x in vars(self).values()))


def core_of(values: Tensor) -> Tensor:
    """The values, held between their 1st and 99th percentiles."""
    return values.clamp(values.quantile(0.01), values.quantile(0.99))


def fit_scale(summary: Tensor, black_white: Tensor | None = None, unfiltered: Tensor | None = None) -> Scale:
    """Zero mean and unit variance; or, as published autoencoders expect, `black_white` at -1 and 1.

    If the pixels have passed a filter, `unfiltered` is their summary from before.
    """
    rows = []
    for number, values in enumerate(map(valid, summary)):
        if len(values) == 0:
            raise UserError(f"channel {number} is no-data in all the training images. Leave it out with --bands.")
        core = core_of(values)  # hot pixels must not set the scale
        # A few spots on an empty field have a constant core; a constant channel has no scale at all.
        mean, std = float(core.mean()), next((float(v.std()) for v in (core, values) if v.max() > v.min()), 1.0)
        if unfiltered is not None and core_of(valid(unfiltered[number])).std() == 0 < values.std():
            std = float(values.std())  # the filter's faint ripples on that empty field are no core
        if black_white is not None:
            black, white = black_white[:, number].flatten().tolist()
            mean, std = (white + black) / 2, (white - black) / 2
        limits = (-LARGEST, LARGEST) if values.max() > values.min() else (float(values[0]), float(values[0]))
        rows.append([mean, std, *limits])
    return Scale(*torch.tensor(rows, dtype=torch.float64).T[:, :, None, None])


def normalise(pixels: Tensor, scale: Scale) -> Tensor:
    """Standardise. Far tails go through a logarithm, which tames outliers and, unlike a clip, can be undone."""
    scale = scale.to(pixels.device)
    x = (pixels - scale.mean).div_(scale.std).nan_to_num_()  # no-data: the mean
    core = x.clamp(-LINEAR_RANGE, LINEAR_RANGE)
    if x.is_cpu and core.equal(x):  # the usual case. A GPU would have to be waited for.
        return x.float()
    return (core + x.sign() * (x - core).abs().log1p()).float()


def tails_of(pixels: Tensor, scale: Scale) -> Tensor:
    """What the logarithm in `normalise` takes off each pixel, in standard deviations. For most pixels, that is 0."""
    scale = scale.to(pixels.device)
    x = (pixels - scale.mean).div_(scale.std).nan_to_num_()
    beyond = (x.abs() - LINEAR_RANGE).clamp(min=0)
    return x.sign() * (beyond - beyond.log1p())


def denormalise(x: Tensor, scale: Scale, tails: Tensor | None = None) -> Tensor:
    """The inverse of `normalise`. A channel that was constant in training has no scale, and keeps that value.

    Undoing the logarithm turns a small error in x into a large one. If an input's `tails` are given, they are added
    instead.
    """
    scale, core = scale.to(x.device), x.double().clamp(-LINEAR_RANGE, LINEAR_RANGE)
    x = core + x.sign() * (x - core).abs().expm1() if tails is None else x + tails
    return (x * scale.std + scale.mean).clamp(scale.low, scale.high).float()


def band_ranges(black_white: tuple[float, float], channels: int) -> Tensor:
    """(2, C, 1, 1): the same black and white in every band."""
    return torch.tensor(black_white).float()[:, None, None, None].repeat(1, channels, 1, 1)


def display_range(summary: Tensor) -> Tensor:
    """(2, C, 1, 1): each band's 0.1 and 99.9 percentiles, to show as black and white."""
    ranges = []
    for values in map(valid, summary):
        low, high = values.quantile(values.new_tensor([0.001, 0.999])).tolist() if len(values) else (0.0, 1.0)
        if high == low:  # a few spots on an empty field, or nothing at all
            low, high = float(values.min()), float(values.max())
        ranges.append((low, high if high > low else low + max(1, abs(low))))
    return torch.tensor(ranges).T[:, :, None, None]


def to_signed(pixels: Tensor, black_white: Tensor) -> Tensor:
    """Each band with its black at -1 and its white at 1. Nothing is clipped, and no-data stays NaN."""
    black, white = black_white
    return 2 * (pixels - black) / (white - black) - 1
