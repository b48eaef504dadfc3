"""Which source meets which target?

Any pairing that keeps both distributions gives a flow from one to the other, but each gives a different flow.
Two need no code: the independent coupling leaves two random batches as they came, and the paired coupling gives
target i source i. The others return indices, such that x0[indices][i] meets x1[i].
"""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor


def grouped(source_groups: Tensor, target_groups: Tensor, generator: torch.Generator) -> Tensor:
    """A random source from each target's own group, so that the flow learns the treatment and not the plate."""
    groups, sources = source_groups.sort(stable=True)
    first, end = (torch.searchsorted(groups, target_groups, side=side) for side in ("left", "right"))
    return sources[first + torch.randint(2**62, first.shape, generator=generator) % (end - first)]


def ot(x0: Tensor, x1: Tensor, labels: Tensor) -> Tensor:
    """Minibatch optimal transport: the one-to-one pairing with the least total squared distance.

    Its paths are shorter and cross less often, so an output keeps more of its source. It stays within each class of
    the targets. Otherwise a class would meet only the sources that resemble it, and be lost on the others.
    """
    cost = torch.cdist(x1.flatten(1), x0.flatten(1)).square().cpu()  # (targets, sources)
    indices = torch.arange(len(x0))
    for label in labels.unique():
        (members,) = torch.where(labels == label)
        indices[members] = members[linear_sum_assignment(cost[members][:, members].numpy())[1]]
    return indices
