"""Which source meets which target?

Any pairing that keeps both distributions gives a flow from one to the other, but each gives a different
flow. A coupling takes a batch of each and returns indices, such that x0[indices][i] meets x1[i].
"""

from collections.abc import Callable

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor


def independent(x0: Tensor, x1: Tensor) -> Tensor:
    """The paper's choice: the two batches were drawn apart, so they are left as they came."""
    return torch.arange(len(x0), device=x0.device)


def ot(x0: Tensor, x1: Tensor) -> Tensor:
    """Minibatch optimal transport: the one-to-one pairing with the least total squared distance.

    Its paths are shorter and cross less often, so an output keeps more of its source.
    """
    cost = torch.cdist(x1.flatten(1), x0.flatten(1)).square()  # (targets, sources)
    _, sources = linear_sum_assignment(cost.cpu().numpy())
    return torch.as_tensor(sources, device=x0.device)


COUPLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"independent": independent, "ot": ot}
