"""Do the generated images look like the targets, and does each still resemble its own source?

FID and KID compare two sets of images through Inception's features; lower is closer. MSE and `matched` compare
each output with its source. No score means much alone, so each stands beside the score of doing nothing, that
is, of handing in the sources unchanged.

    python metrics.py DIR                             a folder that sample.py wrote
    python metrics.py --generated G --target T [--source S]
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from tqdm import tqdm

import cli
import data
import storage
import weights
from cli import UserError, note
from data import Images
from features import Inception
from runs import pick_device
from scales import display_range, to_unit

MATCH_LIMIT = 4096  # the assignment takes cubic time, so a larger set is judged on a seeded sample of this size
BLOCK = 1024  # rows of a kernel matrix in memory at once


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
    """The unbiased squared MMD under the kernel (x.y / d + 1)^3. Unlike FID, it does not drift with n."""
    x, y = x.double(), y.double()
    (n, d), m = x.shape, len(y)

    def total(a: Tensor, b: Tensor) -> float:
        return sum(float(((rows @ b.T / d + 1) ** 3).sum()) for rows in a.split(BLOCK))

    def within(a: Tensor) -> float:
        return total(a, a) - float(((a.square().sum(1) / d + 1) ** 3).sum())  # no image is paired with itself

    return within(x) / (n * (n - 1)) + within(y) / (m * (m - 1)) - 2 * total(x, y) / (n * m)


def mse(x: Tensor, y: Tensor) -> float:
    return float((x - y).square().mean())


def matched(source: Tensor, generated: Tensor) -> float:
    """The share of outputs that the cheapest one-to-one assignment gives back to their own source (footnote 4)."""
    chosen = torch.randperm(len(source), generator=torch.Generator().manual_seed(0))[:MATCH_LIMIT]
    # Shuffling one side keeps ties, as among identical outputs, from being settled in the right answer's favour.
    order = torch.randperm(len(chosen), generator=torch.Generator().manual_seed(1))
    cost = torch.cdist(source[chosen].flatten(1).double(), generated[chosen[order]].flatten(1).double())
    rows, columns = linear_sum_assignment(cost.numpy())
    return float((order.numpy()[columns] == rows).mean())


def to_signed(images: Images, like: Images) -> Tensor:
    """Pixels in [-1, 1], on the brightness scale of `like` and with at least its channels."""
    x = 2 * to_unit(images.pixels, display_range(like.pixels, like.dtype)) - 1
    return data.repeat_channels(x, max(x.shape[1], like.pixels.shape[1]))


def feature_extractor(inception: str) -> Callable[[Tensor], Tensor]:
    """A function from images in [-1, 1] to features, which remembers the sets that it has seen."""
    network, device = Inception(standard=inception == "standard"), pick_device()
    network.load_state_dict(weights.inception(inception))
    network.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    identity = storage.digest(network.state_dict())

    @torch.no_grad()
    def compute(x: Tensor) -> Tensor:
        batches = tqdm(x.split(4 if device.type == "cpu" else 64), "Inception", unit="batch", leave=False)
        return torch.cat([network(data.repeat_channels(batch, 3).to(device)).cpu() for batch in batches])

    return lambda x: storage.cached("features", storage.digest(x, identity), lambda: compute(x))


def read_set(folder: Path) -> Images:
    """A folder's images as they are. Nothing is resized: a resampled set differs from a sharp one by that alone."""
    files = data.find_images(folder)
    if len(files) < 2:
        raise UserError(f"{folder} has one image, and a distribution needs at least two.")
    loaded = data.read_all(list(files.values()), data.load)
    sizes = Counter(f"{image.shape[2]} x {image.shape[1]}" for image, _ in loaded.values())
    if len(sizes) > 1:
        first, second, *_ = sizes
        raise UserError(f"{folder} mixes sizes, such as {first} and {second}. Score a split that sample.py prepared.")
    pixels, dtype = data.alike(loaded)
    return Images(torch.stack(list(pixels.values())), list(files), dtype)


def describe(images: Images) -> str:
    _, channels, height, width = images.pixels.shape
    return f"{width} x {height} px, {channels} x {data.depth(images.dtype)}"


def same_units(images: Images, target: Images) -> bool:
    """The number type does not tell decibels from reflectances, or 12 bits from 16. The ranges of the values do."""
    lows, highs = zip(*(display_range(x.pixels, x.dtype) for x in (images, target)), strict=True)
    overlap = (min(highs) - max(lows)) / (max(highs) - min(lows))
    return data.depth(images.dtype) == data.depth(target.dtype) and overlap > 0.1


def on_one_scale(sets: dict[str, Images]) -> dict[str, Tensor]:
    """All the sets in [-1, 1]. Only the source may be another kind of image than the target, as radar is to optical."""
    target, scaled = sets["target"], {}
    for kind, images in sets.items():
        difference = f"the {kind} images are {describe(images)} but the targets are {describe(target)}"
        other_size = images.pixels.shape[2:] != target.pixels.shape[2:]
        if other_size or (kind != "source" and describe(images) != describe(target)):
            raise UserError(f"{difference}. Prepare them alike, as sample.py does without --input.")
        if same_units(images, target):
            scaled[kind] = to_signed(images, target)
        elif kind == "source":
            note("Note: the sources are in other units than the targets, so each set has its own brightness scale.")
            scaled[kind] = to_signed(images, images)
        else:
            raise UserError(
                f"the values of the {kind} images, {float(images.pixels.nanmean()):g} on average, hardly overlap the "
                f"targets', {float(target.pixels.nanmean()):g}. Save both in the same units and depth."
            )
    return scaled


def partners(generated: Images, others: Images, kind: str) -> Images:
    """The image that goes with each generated one, by name."""
    index = {name: i for i, name in enumerate(data.output_names(others.names))}
    wanted = [name.rpartition(".")[0] for name in generated.names]
    if missing := [name for name in wanted if name not in index]:
        raise UserError(f"{len(missing)} generated images have no {kind} image of the same name, such as {missing[0]}.")
    return others.take([index[name] for name in wanted])


def score(folders: dict[str, Path], inception: str) -> dict[str, Any]:
    sets = {kind: read_set(folder) for kind, folder in folders.items()}
    sets |= {kind: partners(sets["generated"], sets[kind], kind) for kind in ("source", "truth") if kind in sets}
    target = sets["target"]
    x = on_one_scale(sets)
    if target.dtype != "uint8" or target.pixels.shape[1] > 3:
        black, white = display_range(target.pixels, target.dtype)
        note(
            f"Note: values from {black:g} to {white:g} are scored as black to white. Inception sees 3 channels at most."
        )

    features = feature_extractor(inception)
    ours, real = features(x["generated"]), features(x["target"])
    scores = {"fid": fid(ours, real), "kid": kid(ours, real), "n_generated": len(ours), "n_target": len(real)}
    if "source" in x:
        nothing, channels = features(x["source"]), max(x["source"].shape[1], x["generated"].shape[1])
        pair = [data.repeat_channels(x[kind], channels) for kind in ("source", "generated")]
        scores |= {"fid_source": fid(nothing, real), "kid_source": kid(nothing, real)}
        scores |= {"mse": mse(*pair), "matched": matched(*pair)}
    if "source" in x and "truth" in x:
        scores |= {"mse_truth": mse(x["generated"], x["truth"]), "mse_truth_source": mse(x["source"], x["truth"])}
    return scores | {"inception": inception, "comparable_with_published_fid": inception == "standard"}


def table(scores: dict[str, Any]) -> str:
    rows = [
        ("FID", "fid", ".1f"),
        ("KID", "kid", ".4f"),
        ("MSE to source", "mse", ".4f"),
        ("matched", "matched", ".2f"),
    ]
    values = scores | {"mse_source": 0, "matched_source": 1}  # by definition
    lines = [f"{'':14}{'generated':>10}{'doing nothing':>15}"]
    for label, key, style in [*rows, ("MSE to truth", "mse_truth", ".4f")]:
        if key in values:
            nothing = format(values[f"{key}_source"], style) if f"{key}_source" in values else "needs --source"
            lines.append(f"{label:14}{values[key]:>10{style}}{nothing:>15}")
    lines.append(
        f"{scores['n_generated']} generated and {scores['n_target']} target images. Compare FIDs at equal counts."
    )
    return "\n".join(lines)


def folders_of(args: argparse.Namespace) -> dict[str, Path]:
    kinds = ("generated", "target", "source", "truth")
    folders = {kind: args.dir / kind for kind in kinds if args.dir and (args.dir / kind).is_dir()}
    folders |= {kind: folder for kind in kinds if (folder := getattr(args, kind, None))}
    for kind in ("generated", "target"):
        if kind not in folders:
            raise UserError(f"no {kind} images. Give a folder in which sample.py wrote a split, or --{kind} FOLDER.")
    return folders


def main(argv: Sequence[str]) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("dir", type=Path, nargs="?", metavar="DIR", help="holds generated/, target/ and source/")
    parser.add_argument("--generated", type=Path, help="a folder of outputs")
    parser.add_argument("--target", type=Path, help="a folder of real target images")
    parser.add_argument("--source", type=Path, help="the inputs, under the same names as the outputs")
    parser.add_argument(
        "--inception", choices=["standard", "torchvision"], default="standard", help="default: standard"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(argv)
    scores = score(folders_of(args), args.inception)
    print(json.dumps(scores) if args.json else table(scores))
    if args.inception == "torchvision":
        (note if args.json else print)("With torchvision's Inception weights: not comparable with published FID.")


if __name__ == "__main__":
    cli.run(main)
