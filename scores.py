"""The mathematics of the scores: between two sets of features, and between images and their counterparts."""

import math
from statistics import fmean

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

BLOCK = 4096  # images a side in one kernel matrix
WINDOW = 11  # pixels a side that SSIM looks at


def fid(x: Tensor, y: Tensor) -> float:
    """The Frechet distance between Gaussians fitted to the features x (n, d) and y (m, d).

    |mean_x - mean_y|^2 + tr(Cx) + tr(Cy) - 2 tr((Cx Cy)^1/2). With Cx = A'A and Cy = B'B, the last trace is the
    sum of the singular values of AB'. That needs no matrix square root, and stays exact when n < d.
    """

    def root(features: Tensor) -> Tensor:  # (min(n, d), d), so that the cost is linear in n
        return torch.linalg.qr((features - features.mean(0)) / (len(features) - 1) ** 0.5, mode="r").R

    x, y = x.double(), y.double()
    a, b = root(x), root(y)
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return max(0.0, float((x.mean(0) - y.mean(0)).square().sum() + spread))


def kid(x: Tensor, y: Tensor) -> float:
    """The unbiased squared MMD under the kernel (x.y / d + 1)^3. Unlike FID, it does not drift with n.

    Large sets are dealt into blocks. The mean over those is unbiased too, and its cost is linear in n.
    """
    blocks, generator = math.ceil(max(len(x), len(y)) / BLOCK), torch.Generator().manual_seed(0)
    x, y = (z[torch.randperm(len(z), generator=generator)] for z in (x, y))
    xs, ys = (z.tensor_split(min(blocks, len(z) // 2)) for z in (x, y))  # a small set is used again

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return (a.double() @ b.double().T / a.shape[1] + 1) ** 3

    def within(a: Tensor) -> float:
        return float(kernel(a, a).fill_diagonal_(0).sum()) / (len(a) * (len(a) - 1))  # no image meets itself

    between = fmean(float(kernel(xs[i % len(xs)], ys[i % len(ys)]).mean()) for i in range(blocks))
    return fmean(map(within, xs)) + fmean(map(within, ys)) - 2 * between


def matched(source: Tensor, generated: Tensor) -> float:
    """The share of outputs that the cheapest one-to-one assignment gives back to their own source (footnote 4)."""
    # Shuffling one side keeps ties, as among identical outputs, from being settled in the right answer's favour.
    order = torch.randperm(len(source), generator=torch.Generator().manual_seed(1))
    columns = zip(source.flatten(1).split(4096, dim=1), generated.flatten(1).split(4096, dim=1), strict=True)
    squared = sum(torch.cdist(a.double(), b[order].double()).square() for a, b in columns)  # float64, a part at a time
    rows, partners = linear_sum_assignment(torch.as_tensor(squared).sqrt().numpy())
    return float((order.numpy()[partners] == rows).mean())


# The rest take two batches of images in [-1, 1], and give one number for each pair.


def mse(x: Tensor, y: Tensor) -> Tensor:
    return (x - y).square().mean(dim=(1, 2, 3))


def psnr(x: Tensor, y: Tensor) -> Tensor:
    """In decibels: the full range against the error. Equal images get 100 in place of infinity."""
    return 10 * (4 / mse(x, y).clamp(min=4e-10)).log10()


def ssim(x: Tensor, y: Tensor) -> Tensor:
    """Do brightness, contrast and pattern agree within each Gaussian window? 1 if so (Wang et al. 2004)."""
    x, y = (x.double() + 1) / 2, (y.double() + 1) / 2
    bell = (-((torch.arange(WINDOW, dtype=x.dtype) - WINDOW // 2) ** 2) / (2 * 1.5**2)).softmax(dim=0)

    def local_mean(z: Tensor) -> Tensor:
        return (z.unfold(2, WINDOW, 1) @ bell).unfold(3, WINDOW, 1) @ bell

    mx, my = local_mean(x), local_mean(y)
    variances, covariance = local_mean(x**2 + y**2) - mx**2 - my**2, local_mean(x * y) - mx * my
    brightness = (2 * mx * my + 0.01**2) / (mx**2 + my**2 + 0.01**2)
    return (brightness * (2 * covariance + 0.03**2) / (variances + 0.03**2)).mean(dim=(1, 2, 3))
