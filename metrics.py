"""Do the generated images look like the targets, and does each still resemble its own source?

FID and KID compare two sets of images through Inception's features; lower is closer. MSE and `matched` compare
each output with its source. No score means much alone, so each stands beside the score of doing nothing, that
is, of handing in the sources unchanged. Where the right answers are known, PSNR, SSIM and LPIPS compare with them.

    python metrics.py DIR                             a folder that sample.py wrote
    python metrics.py --generated G --target T [--source S]
"""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import cli
import data
import devices
from cli import UserError, note
from data import Images
from features import Inception, fold_norms
from files import storage, weights
from files.outputs import CLASSES, read_record
from files.scored import KINDS, Sets, folders_of, read_sets
from perceptual import LPIPS
from scores import WINDOW, fid, kid, matched, mse, psnr, ssim

# The assignment takes cubic time and holds its images, so a larger set is judged on a seeded sample.
MATCH_IMAGES, MATCH_VALUES = 4096, 2**28

Scores = dict[str, Any]


def feature_extractor(inception: str) -> Callable[[Images], Tensor]:
    """A function from images in [-1, 1] to features, which remembers the sets that it has seen."""
    network, device = Inception(standard=inception == "standard"), devices.pick()
    network.load_state_dict(weights.inception(inception))
    identity = storage.digest(network.state_dict())
    devices.place(fold_norms(network))

    @torch.no_grad()
    def compute(images: Images) -> Tensor:
        features, size = torch.empty(len(images), 2048), 4 if device.type == "cpu" else 64
        batches = zip(features.split(size), images.batches(size), strict=True)
        for rows, batch in tqdm(batches, "Inception", math.ceil(len(images) / size), leave=False, unit="batch"):
            rows.copy_(network(data.repeat_channels(batch.pixels(), 3).to(device)))
        return features

    def features(images: Images) -> Tensor:
        content = [storage.digest(batch.pixels()) for batch in images.batches()]
        return storage.cached("features", storage.digest(content, identity), lambda: compute(images))

    return features


def side_by_side(a: Images, b: Images) -> list[Tensor]:
    return [data.repeat_channels(images.pixels(), max(a.shape[0], b.shape[0])) for images in (a, b)]


def mean_over_pairs(score: Callable[[Tensor, Tensor], Tensor], a: Images, b: Images) -> float:
    size = devices.batch_size(a.shape) // 4 + 1
    pairs = zip(a.batches(size), b.batches(size), strict=True)
    return sum(float(score(*side_by_side(*pair)).sum()) for pair in pairs) / len(a)


def correspondence(source: Images, generated: Images) -> Scores:
    count = min(MATCH_IMAGES, max(2, MATCH_VALUES // max(math.prod(source.shape), math.prod(generated.shape))))
    chosen = torch.randperm(len(source), generator=torch.Generator().manual_seed(0))[:count].tolist()
    share = matched(*side_by_side(source.take(chosen), generated.take(chosen)))
    return {"mse": mean_over_pairs(mse, source, generated), "matched": share, "n_matched": len(chosen)}


def lpips_function() -> Callable[[Tensor, Tensor], Tensor] | None:
    network = LPIPS()
    try:
        network.load_state_dict(weights.lpips())
    except UserError as error:
        note(f"LPIPS is left out: {error}")
        return None
    devices.place(network)
    return lambda *pair: network(*(data.repeat_channels(x, 3).to(devices.pick()) for x in pair))


def against_truth(sets: Sets) -> Scores:
    """Where each source has a true counterpart. SSIM and LPIPS need images larger than their windows."""
    side = min(sets["truth"].shape[1:])
    lpips = lpips_function() if side >= 16 else None
    functions = {"mse_truth": mse, "psnr": psnr, "ssim": ssim if side >= WINDOW else None, "lpips": lpips}
    return {
        name + ending: mean_over_pairs(function, sets[kind], sets["truth"])
        for name, function in functions.items()
        for kind, ending in [("generated", ""), ("source", "_source")]
        if function and kind in sets
    }


def distances(features: dict[str, Tensor]) -> Scores:
    ours, real = features["generated"], features["target"]
    scores: Scores = {"n_generated": len(ours), "n_target": len(real)}
    if min(len(ours), len(real)) >= 2:
        scores |= {"fid": fid(ours, real), "kid": kid(ours, real)}
        if "source" in features:
            scores |= {"fid_source": fid(features["source"], real), "kid_source": kid(features["source"], real)}
    return scores


def per_class(features: dict[str, Tensor], sets: Sets, classes: dict[str, dict[str, str]]) -> dict[str, Scores]:
    """Each class's outputs, and the sources that they came from, against that class's targets."""
    labels = {kind: [classes[kind].get(name) for name in sets[kind].names] for kind in ("generated", "target")}
    labels["source"] = labels["generated"]
    return {
        name: distances({kind: x[torch.tensor([own == name for own in labels[kind]])] for kind, x in features.items()})
        for name in sorted(set(classes["target"].values()))
    }


def score(folders: dict[str, Path], inception: str, classes: dict[str, dict[str, str]] | None = None) -> Scores:
    sets, extract = read_sets(folders), feature_extractor(inception)
    features = {kind: extract(images) for kind, images in sets.items() if kind != "truth"}
    scores = distances(features)
    if "source" in sets:
        scores |= correspondence(sets["source"], sets["generated"])
    if "truth" in sets:
        scores |= against_truth(sets)
    if classes and "target" in classes:
        scores["classes"] = per_class(features, sets, classes)
    return scores | {"inception": inception, "comparable_with_published_fid": inception == "standard"}


ROWS = {
    "fid": ("FID", ".1f"), "kid": ("KID", ".4f"), "mse": ("MSE to source", ".4f"), "matched": ("matched", ".2f"),
    "mse_truth": ("MSE to truth", ".4f"), "psnr": ("PSNR", ".2f"), "ssim": ("SSIM", ".3f"), "lpips": ("LPIPS", ".3f"),
}  # fmt: skip


def table(scores: Scores) -> str:
    def row(label: str, values: Scores, key: str) -> str:
        style = ROWS[key][1]
        nothing = format(values[f"{key}_source"], style) if f"{key}_source" in values else "needs --source"
        return f"{label:14}{values[key]:>10{style}}{nothing:>15}"

    def counts(values: Scores) -> str:
        return f"{values['n_generated']} generated and {values['n_target']} target images"

    values = scores | {"mse_source": 0, "matched_source": 1}  # by definition
    lines = [f"{'':14}{'generated':>10}{'doing nothing':>15}"]
    lines += [row(label, values, key) for key, (label, _) in ROWS.items() if key in values]
    for name, own in scores.get("classes", {}).items():
        lines.append(
            f"{row('class FID', own, 'fid') if 'fid' in own else 'too few for an FID':39}   {name}: {counts(own)}"
        )
    lines.append(f"{counts(scores)}. Compare FIDs at equal counts.")
    if scores.get("n_matched", math.inf) < scores["n_generated"]:
        lines.append(f"Matching is past its limit, and used a seeded sample of {scores['n_matched']} images.")
    return "\n".join(lines)


def main(argv: Sequence[str]) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("dir", type=Path, nargs="?", metavar="DIR", help="holds generated/, target/ and source/")
    parser.add_argument("--generated", type=Path, help="a folder of outputs")
    parser.add_argument("--target", type=Path, help="a folder of real target images")
    parser.add_argument("--source", type=Path, help="the inputs, under the same names as the outputs")
    parser.add_argument("--truth", type=Path, help="the right answers, under those names too")
    parser.add_argument(
        "--inception", choices=["standard", "torchvision"], default="standard", help="default: standard"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(argv)
    given = {kind: folder for kind in KINDS if (folder := getattr(args, kind))}
    classes = None if args.generated or args.target else read_record(args.dir, CLASSES)
    scores = score(folders_of(args.dir, given), args.inception, classes)
    print(json.dumps(scores) if args.json else table(scores))
    if args.inception == "torchvision":
        (note if args.json else print)("With torchvision's Inception weights: not comparable with published FID.")


if __name__ == "__main__":
    cli.run(main)
