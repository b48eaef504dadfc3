"""Do the generated images look like the targets, and does each still resemble its own source?

FID and KID compare two sets of images through Inception's features; lower is closer. MSE and `matched` compare
each output with its source. No score means much alone, so each stands beside two controls: doing nothing, which
hands in the sources unchanged, and rescaling alone, which gives them the targets' mean and deviation in each channel.
Where the right answers are known, PSNR, SSIM and LPIPS compare with them.

    python metrics.py DIR                             a folder that sample.py wrote
    python metrics.py DIR DIR ...                     several in one table, with the options in which they differ
    python metrics.py --generated G --target T [--source S]
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from stochflow import cli, scored
from stochflow.data import Images
from stochflow.pretrained.features import feature_extractor, lpips_function
from stochflow.score_table import KEY_ENDINGS, Scores, print_scores
from stochflow.scored import Sets, mean_over_pairs, pixels_of_both

KID_BLOCK = 4096  # images a side in one kernel matrix
SSIM_WINDOW = 11  # pixels a side
# The assignment takes cubic time and holds its images, so a larger set is judged on a seeded sample.
MATCH_IMAGES, MATCH_VALUES = 4096, 2**28


# Between two sets.


def fid(x: Tensor, y: Tensor) -> float:
    """The Frechet distance between Gaussians fitted to the features x (n, d) and y (m, d).

    |mean_x - mean_y|^2 + tr(Cx) + tr(Cy) - 2 tr((Cx Cy)^1/2). With Cx = A'A and Cy = B'B, the last trace is the
    sum of the singular values of AB'. That needs no matrix square root, and stays exact when n < d.
    """

    def factor(features: Tensor) -> Tensor:  # A, of only (min(n, d), d), so that the cost is linear in n
        return torch.linalg.qr((features - features.mean(0)) / (len(features) - 1) ** 0.5, mode="r").R

    x, y = x.double(), y.double()
    a, b = factor(x), factor(y)
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return max(0.0, float((x.mean(0) - y.mean(0)).square().sum() + spread))


def kid(x: Tensor, y: Tensor) -> float:
    """KID: the unbiased squared MMD of two sets of features, under the kernel (x.y / d + 1)^3.

    Unlike FID, it does not drift with n. Large sets are dealt into blocks. The mean over those is unbiased too, and
    its cost is linear in n.
    """
    blocks, generator = math.ceil(max(len(x), len(y)) / KID_BLOCK), torch.Generator().manual_seed(0)
    x, y = (z[torch.randperm(len(z), generator=generator)] for z in (x, y))
    xs, ys = (z.tensor_split(min(blocks, len(z) // 2)) for z in (x, y))  # the smaller set's may repeat

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return (a.double() @ b.double().T / a.shape[1] + 1) ** 3

    def within(a: Tensor) -> float:
        return float(kernel(a, a).fill_diagonal_(0).sum()) / (len(a) * (len(a) - 1))  # no image meets itself

    between = fmean(float(kernel(xs[i % len(xs)], ys[i % len(ys)]).mean()) for i in range(blocks))
    return fmean(map(within, xs)) + fmean(map(within, ys)) - 2 * between


def pairwise_mse(x: Tensor, y: Tensor) -> Tensor:
    """(n, m): the mean squared error between each image of x and each of y, over the pixels that are valid in both."""
    total, count = torch.zeros(2, len(x), len(y), dtype=torch.float64)
    for a, b in zip(x.flatten(1).split(4096, dim=1), y.flatten(1).split(4096, dim=1), strict=True):  # to save memory
        valid_a, valid_b = a.isfinite().double(), b.isfinite().double()
        a, b = a.nan_to_num().double(), b.nan_to_num().double()
        total += a**2 @ valid_b.T + valid_a @ (b**2).T - 2 * a @ b.T
        count += valid_a @ valid_b.T
    errors = (total / count).clamp(min=0)
    return errors.nan_to_num(float(errors.nanmean().nan_to_num()))  # a pair with no pixel in common is an average one


def matched(source: Tensor, generated: Tensor) -> float:
    """The share of outputs that the cheapest assignment returns to their source (the paper's footnote 4)."""
    # Shuffling one side keeps ties, as among identical outputs, from being settled in the right answer's favour.
    order = torch.randperm(len(source), generator=torch.Generator().manual_seed(1))
    rows, partners = linear_sum_assignment(pairwise_mse(source, generated)[:, order].sqrt().numpy())
    return float((order.numpy()[partners] == rows).mean())


# Between counterparts. Each takes two batches of images in [-1, 1], and gives one number for each pair.
# No-data is NaN, and is left out.


def mse(x: Tensor, y: Tensor) -> Tensor:
    """The mean squared error of each pair of images."""
    return (x - y).square().nanmean(dim=(1, 2, 3))


def psnr(x: Tensor, y: Tensor) -> Tensor:
    """The peak signal-to-noise ratio in decibels: the full range against the error. Equal images get 100."""
    return 10 * (4 / mse(x, y).clamp(min=4e-10)).log10()


def ssim(x: Tensor, y: Tensor) -> Tensor:
    """Structural similarity (Wang et al. 2004): 1 if brightness, contrast and pattern agree in every window."""
    x, y = (x.double() + 1) / 2, (y.double() + 1) / 2
    bell = (-((torch.arange(SSIM_WINDOW, dtype=x.dtype) - SSIM_WINDOW // 2) ** 2) / (2 * 1.5**2)).softmax(dim=0)

    def local_mean(z: Tensor) -> Tensor:
        return (z.unfold(2, SSIM_WINDOW, 1) @ bell).unfold(3, SSIM_WINDOW, 1) @ bell

    mx, my = local_mean(x), local_mean(y)
    variances, covariance = local_mean(x**2 + y**2) - mx**2 - my**2, local_mean(x * y) - mx * my
    brightness = (2 * mx * my + 0.01**2) / (mx**2 + my**2 + 0.01**2)
    return (brightness * (2 * covariance + 0.03**2) / (variances + 0.03**2)).nanmean(dim=(1, 2, 3))


# From folders of images to scores.


def correspondence(sets: Sets) -> Scores:
    """How much the outputs, and the rescaled sources, keep of the sources: the MSE between them, and `matched`."""
    source, generated = sets["source"], sets["generated"]
    count = min(MATCH_IMAGES, max(2, MATCH_VALUES // max(math.prod(source.shape), math.prod(generated.shape))))
    chosen = torch.randperm(len(source), generator=torch.Generator().manual_seed(0))[:count].tolist()
    scores: Scores = {"n_matched": len(chosen)}
    for kind in ("generated", "rescaled"):
        scores["mse" + KEY_ENDINGS[kind]] = mean_over_pairs(mse, source, sets[kind])
        scores["matched" + KEY_ENDINGS[kind]] = matched(*pixels_of_both(source.take(chosen), sets[kind].take(chosen)))
    return scores


def against_truth(sets: Sets) -> Scores:
    """The outputs, and the controls, against their true counterparts. SSIM and LPIPS are left out of tiny images."""
    side = min(sets["truth"].shape[1:])
    lpips = lpips_function() if side >= 16 else None
    functions = {"mse_truth": mse, "psnr": psnr, "ssim": ssim if side >= SSIM_WINDOW else None, "lpips": lpips}
    return {
        name + ending: mean_over_pairs(function, sets[kind], sets["truth"])
        for name, function in functions.items()
        for kind, ending in KEY_ENDINGS.items()
        if function and kind in sets
    }


def distances(features: dict[str, Tensor]) -> Scores:
    """FID and KID from the generated features, and from the controls', to the targets'."""
    ours, real = features["generated"], features["target"]
    scores: Scores = {"n_generated": len(ours), "n_target": len(real)}
    if min(len(ours), len(real)) >= 2:
        for kind, ending in KEY_ENDINGS.items():
            if kind in features:
                scores |= {"fid" + ending: fid(features[kind], real), "kid" + ending: kid(features[kind], real)}
    return scores


def score_sets(sets: Sets, extract: Callable[[Images], Tensor]) -> Scores:
    """Every score that applies to the sets, with `extract` for their features."""
    compared = scored.with_shared_gaps({kind: images for kind, images in sets.items() if kind != "truth"})
    features = {kind: extract(images) for kind, images in compared.items()}
    scores = distances(features)
    if "source" in sets:
        scores |= correspondence(sets)
    if "truth" in sets:
        scores |= against_truth(sets)
    for name, members in scored.class_members(sets).items():  # each class's outputs against that class's targets
        own = {kind: x[members[kind]] for kind, x in features.items()}
        scores.setdefault("classes", {})[name] = distances(own)
    return {name: value for name, value in scores.items() if value == value}  # NaN: no valid pixels to score


def main(argv: Sequence[str]) -> None:
    args = scored.make_parser(__doc__).parse_intermixed_args(argv)
    folders = scored.read_given(args)  # all are checked before any is scored
    extract = feature_extractor(args.inception)
    print_scores({out: score_sets(sets, extract) for out, sets in folders.items()}, args.inception, args.json)


if __name__ == "__main__":
    cli.run(main)
