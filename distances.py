"""How far is one cloud of points from another? x is (n, d) and y is (m, d) throughout."""

import math

import torch
from scipy.stats import wasserstein_distance
from torch import Tensor


def sinkhorn(x: Tensor, y: Tensor, regularisation: float = 0.1, tolerance: float = 1e-3) -> float:
    """The mean squared distance that points travel under the entropy-regularised optimal plan.

    In high dimensions all points are far from each other, and nearest to the origin. So this is large for a
    perfect sample and smaller for a shrunken one: read it as a gap to the score of a fresh sample.
    """
    cost = torch.cdist(x.double(), y.double()).square()
    log_kernel = -cost / regularisation  # its exponential would underflow, so the scalings stay logarithms
    log_u = torch.zeros(len(x), 1, dtype=cost.dtype)
    for _ in range(500):  # rescale the columns, then the rows, until both carry equal masses
        log_v = -math.log(len(y)) - (log_kernel + log_u).logsumexp(dim=0, keepdim=True)
        log_rows = (log_kernel + log_u + log_v).logsumexp(dim=1, keepdim=True)
        log_u = log_u - math.log(len(x)) - log_rows
        if (log_rows.exp() - 1 / len(x)).abs().sum() < tolerance:  # the mass that was out of place
            break
    return float(((log_kernel + log_u + log_v).exp() * cost).sum())


def radial_w1(x: Tensor, y: Tensor) -> float:
    """The 1-Wasserstein distance between the two distributions of lengths. It sees shrinking, but no direction."""
    return float(wasserstein_distance(x.norm(dim=1).numpy(), y.norm(dim=1).numpy()))


def energy(x: Tensor, y: Tensor) -> float:
    """2 E|X - Y| - E|X - X'| - E|Y - Y'|. Unbiased: it averages 0 for equal distributions, and for no others."""
    x, y = x.double(), y.double()
    return float(2 * torch.cdist(x, y).mean() - torch.pdist(x).mean() - torch.pdist(y).mean())
