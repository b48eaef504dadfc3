"""Is one side the other's negative, as bright field is to fluorescence?

A flow between unpaired images keeps bright things bright, so it would then turn objects into background.
"""

import torch
from torch import Tensor

from stochflow.cli import UserError
from stochflow.data import Images, Split
from stochflow.normalisation import valid


def quantiles(images: Images) -> Tensor:
    """The 1st to 99th percentiles of a set's standardised values, over all its bands that vary."""
    levels = torch.linspace(0.01, 0.99, 99, dtype=torch.float64)
    bands = [values.quantile(levels) for values in map(valid, images.summary) if len(values)]
    standard = [(q - q.mean()) / q.std() for q in bands if q[-1] > q[0]]
    return torch.stack(standard).mean(dim=0) if standard else torch.zeros_like(levels)


def refuse_opposite(train: Split) -> None:
    """Stop if the sides' values lean opposite ways, and either lean strongly or are each other's mirror image."""
    source, target = quantiles(train["source"]), quantiles(train["target"])
    skews = torch.stack([(source**3).mean(), (target**3).mean()])
    mirrored = (source + target.flip(0)).abs().mean() < 0.25 * (source - target).abs().mean()
    if skews.prod() < 0 and skews.abs().min() > (0.25 if mirrored else 1):
        kinds = ("bright on dark", "dark on bright")[:: 1 if skews[0] > 0 else -1]
        raise UserError(
            f"the sources look {kinds[0]} and the targets {kinds[1]}, and a flow keeps bright things bright.\n"
            "Add --invert if what is dark on one side is bright on the other, or else --no-invert."
        )
