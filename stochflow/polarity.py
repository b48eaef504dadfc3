"""Is one side the other's negative, as bright field is to fluorescence?

A flow between unpaired images keeps bright things bright, so it would then turn objects into background.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from stochflow import UserError
from stochflow.data import Images, Split
from stochflow.latents import affordable
from stochflow.normalisation import valid

FEWEST, MOST = 16, 256  # images a side whose `asymmetries` are compared


def quantiles(images: Images) -> Tensor:
    """The 1st to 99th percentiles of a set's standardised values, over all its bands that vary."""
    levels = torch.linspace(0.01, 0.99, 99, dtype=torch.float64)
    bands = [values.quantile(levels) for values in map(valid, images.summary) if len(values)]
    standard = [(q - q.mean()) / q.std() for q in bands if q[-1] > q[0]]
    return torch.stack(standard).mean(dim=0) if standard else torch.zeros_like(levels)


def asymmetries(images: Images) -> Tensor:
    """(N, 3): three statistics of each image that change sign in its negative, and that a blur hardly moves.

    In a thumbnail, they are the skew of the values, the skew of the detail, and whether detail goes with brightness.
    """

    def standard(x: Tensor) -> Tensor:
        x = x - x.nanmean(dim=(0, 2, 3), keepdim=True)
        return (x / x.square().nanmean(dim=(0, 2, 3), keepdim=True).sqrt()).clamp(-3, 3)

    thumbnail = standard(F.avg_pool2d(affordable(images, MOST).pixels(), 4))
    inner = thumbnail[..., 1:-1, 1:-1]
    detail = standard(inner - F.avg_pool2d(thumbnail, 3, stride=1))
    odd = [inner**3 - 3 * inner, detail**3, inner * (detail**2 - 1)]
    return torch.stack([x.nanmean(dim=(1, 2, 3)) for x in odd], dim=1).nan_to_num()


def matches_when_negated(train: Split) -> bool:
    """Whether the two sides' asymmetries clearly differ, and come close once one side is negated."""
    if any(len(images) < FEWEST or images.shape[-1] < 12 for images in train.values()):
        return False
    a, b = asymmetries(train["source"]), asymmetries(train["target"])
    standard_error = (a.var(dim=0) / len(a) + b.var(dim=0) / len(b)).sqrt()
    apart, negated = (((a.mean(0) - sign * b.mean(0)) / standard_error).square().mean().sqrt() for sign in (1, -1))
    return bool(apart > 4 and negated < max(1.5, float(apart) / 6))  # chance alone gives about 1


def refuse_opposite(train: Split) -> None:
    """Stop if the sides' values lean opposite ways, strongly or as mirror images, or if one is like a negative."""
    source, target = quantiles(train["source"]), quantiles(train["target"])
    skews = torch.stack([(source**3).mean(), (target**3).mean()])
    mirrored = (source + target.flip(0)).abs().mean() < 0.25 * (source - target).abs().mean()
    if skews.prod() < 0 and skews.abs().min() > (0.25 if mirrored else 1):
        kinds = ("bright on dark", "dark on bright")[:: 1 if skews[0] > 0 else -1]
        problem = f"the sources look {kinds[0]} and the targets {kinds[1]}"
    elif matches_when_negated(train):
        problem = "the targets look like negatives of the sources"
    else:
        return
    raise UserError(
        f"{problem}, and a flow keeps bright things bright.\n"
        "Add --invert if what is dark on one side is bright on the other, or else --no-invert."
    )
