"""Rescaling alone: the control that a translation has to beat.

Each side is normalised by its own statistics, so giving the sources the targets' brightness and contrast needs no
learning. That is often most of the way from doing nothing to a good score.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from stochflow.data import ImageSet
from stochflow.data.transforms import rounded
from stochflow.pixels import repeat_channels, where_missing

Moments = tuple[Tensor, Tensor]  # the mean and the deviation of each channel, both (C, 1, 1)


def moments_of(images: ImageSet) -> Moments:
    """A set's mean and deviation. A channel that is no-data throughout counts as 0."""
    values = images.summary.double()
    mean = values.nanmean(dim=1, keepdim=True)
    std = (values - mean).square().nanmean(dim=1, keepdim=True).sqrt()
    return mean.nan_to_num()[..., None], std.nan_to_num()[..., None]


def rescaled(sources: ImageSet, targets: ImageSet, moments: Sequence[Moments] = ()) -> ImageSet:
    """The sources with the targets' mean and deviation in each channel, and with their channels and number type.

    The statistics are those of the two sets themselves, unless the `moments` of both sides are given.
    """
    (source_mean, source_std), (target_mean, target_std) = moments or map(moments_of, (sources, targets))
    if sources.recipe.negative and not moments:
        source_std = -source_std

    def rescale(image: Tensor) -> Tensor:
        standard = ((image - source_mean) / source_std).nan_to_num(0, 0, 0)  # a constant channel has no deviation
        moved = target_mean + target_std * repeat_channels(standard[None], targets.shape[0])[0]
        return rounded(moved.float(), targets.dtype).masked_fill(where_missing(image), torch.nan)

    return sources.map(rescale, shape=(targets.shape[0], *sources.shape[1:]), dtype=targets.dtype)
