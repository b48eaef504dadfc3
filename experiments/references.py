"""Three FIDs to read a run's FID against, all measured on the same held-out targets.

floor        other real targets, taken from the training set: what a perfect method would score
autoencoder  the same images after a trip through the run's autoencoder: what a perfect flow would score
rescaled     the sources with the targets' mean and deviation in each channel: what normalisation gives with no flow

    python -m experiments.references RUN
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

import cli
import latents
import metrics
import runs
import sample
import tasks
from config import Config
from data import repeat_channels, rounded
from scales import denormalise, normalise


def main(argv: Sequence[str]) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("run", type=Path, help="a run whose training data is still where it was")
    parser.add_argument("--split", choices=["test", "val"], default="test")
    parser.add_argument("--inception", choices=["standard", "torchvision"], default="standard")
    args = parser.parse_args(argv)
    checkpoint = runs.load_checkpoint(args.run)
    codec = sample.load_flow(args.run, checkpoint).codec
    split = sample.without_duplicates(sample.held_out(args.run, args.split))

    real = tasks.load(Config(**checkpoint["options"]))["train"]["target"]
    real = real.take(range(min(len(real), len(split["source"]))))  # as many as sample.py makes: FID depends on that
    batches = latents.encode(codec, real.pixels, "target").split(latents.batch_size(real.pixels))
    copies = torch.cat([latents.decode(codec, x, *real.pixels.shape[2:]) for x in batches])
    standard = repeat_channels(normalise(split["source"].pixels, codec.scales["source"]), real.pixels.shape[1])
    sets = {"floor": real.pixels, "autoencoder": copies, "rescaled": denormalise(standard, codec.scales["target"])}

    features, target = metrics.feature_extractor(args.inception), split["target"]
    x = {name: metrics.to_signed(replace(real, pixels=rounded(p, real.dtype)), target) for name, p in sets.items()}
    held_out = features(metrics.to_signed(target, target))
    scores = {name: metrics.fid(features(images), held_out) for name, images in x.items()}
    if "truth" in split:
        scores["mse_truth_rescaled"] = metrics.mse(x["rescaled"], metrics.to_signed(split["truth"], target))
    print(json.dumps(scores | {"n": len(real), "n_target": len(target), "inception": args.inception}))


if __name__ == "__main__":
    cli.run(main)
