"""Rescaling alone: the control that a translation has to beat.

Each side is normalised by its own statistics, so giving the sources the targets' brightness and contrast needs no
learning. That is often most of the way from doing nothing to a good score.
"""

from dataclasses import replace

import torch
from torch import Tensor

from stochflow.data import Images
from stochflow.nodata import where_missing
from stochflow.normalisation import Scale, denormalise, fit_scale, normalise
from stochflow.transforms import repeat_channels, rounded


def rescaled(sources: Images, targets: Images, scales: dict[str, Scale] | None = None) -> Images:
    """The sources with the targets' mean and deviation in each channel, and with their channels and number type.

    The statistics are a run's `scales`, or else those of the two sets themselves.
    """
    start, end = (scales["source"], scales["target"]) if scales else (scale_of(sources), scale_of(targets))
    if sources.recipe.negative and not scales:  # a run's own scales invert already
        start = replace(start, std=-start.std)

    def read(name: str) -> Tensor:
        image = sources.read(name)
        moved = denormalise(repeat_channels(normalise(image[None], start), targets.shape[0])[0], end)
        return rounded(moved, targets.dtype).masked_fill(where_missing(image), torch.nan)

    return replace(sources, read=read, shape=(targets.shape[0], *sources.shape[1:]), dtype=targets.dtype)


def scale_of(images: Images) -> Scale:
    """A set's plain mean and deviation. A channel that is no-data throughout counts as constant."""
    values = images.summary.double().masked_fill(images.summary.isnan().all(dim=1, keepdim=True), 0)
    scale, mean = fit_scale(values), values.nanmean(dim=1, keepdim=True)
    std = (values - mean).square().nanmean(dim=1).sqrt()[:, None, None]
    return replace(scale, mean=mean[:, None], std=std.where(std > 0, scale.std))
