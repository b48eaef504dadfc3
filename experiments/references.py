"""Three FIDs to read a run's FID against, all measured on the same held-out targets.

floor        other real targets, taken from the training set: what a perfect method would score
autoencoder  the same images after a trip through the run's autoencoder: what a perfect flow would score
rescaled     the sources with the targets' mean and deviation in each channel: what normalisation gives with no flow

    python -m experiments.references RUN
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from stochflow import cli, held_out, latents, metrics, sample, scored, start, tasks
from stochflow.data import Images
from stochflow.nodata import where_missing
from stochflow.normalisation import denormalise, normalise
from stochflow.transforms import repeat_channels, rounded

from . import common


def main(argv: Sequence[str]) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("run", type=Path, help="a run whose training data is still where it was")
    common.add_scoring_flags(parser)
    args = parser.parse_args(argv)
    flow, split = sample.load(args.run), held_out.load_for_sampling(args.run, args.split)
    codec = flow.codec
    source, target = split["source"], split["target"]
    real = tasks.load(start.stored_config(args.run, flow.options))["train"]["target"]
    real = real.spread(len(source))  # as many as sample.py makes: FID depends on that

    def copy(name: str) -> Tensor:
        return latents.decode(codec, latents.encode(codec, real.read(name)[None], "target"), real.shape[1:])[0]

    def rescale(name: str) -> Tensor:
        standard = repeat_channels(normalise(source.read(name)[None], codec.scales["source"]), real.shape[0])
        return denormalise(standard, codec.scales["target"])[0].masked_fill(where_missing(source.read(name)), torch.nan)

    def as_saved(read: Callable[[str], Tensor], names: list[str]) -> Images:
        return scored.signed(replace(real, read=lambda name: rounded(read(name), real.dtype), names=names), target)

    sets = {"floor": as_saved(real.read, real.names), "autoencoder": as_saved(copy, real.names)}
    sets["rescaled"] = as_saved(rescale, source.names)
    features = metrics.feature_extractor(args.inception)
    compared = scored.with_shared_gaps(sets | {"target": scored.signed(target, target)})
    scores = {name: metrics.fid(features(compared[name]), features(compared["target"])) for name in sets}
    if "truth" in split:
        truth = scored.signed(split["truth"], target)
        scores["mse_truth_rescaled"] = metrics.mean_over_pairs(metrics.mse, sets["rescaled"], truth)
    print(json.dumps(scores | {"n": len(real), "n_target": len(target), "inception": args.inception}))


if __name__ == "__main__":
    cli.run(main)
