"""Two FIDs to read a run's FID against, both measured on the same held-out targets.

floor        other real targets, taken from the training set: what a perfect method would score
autoencoder  the same images after a trip through the run's autoencoder: what a perfect flow would score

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
from data import rounded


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
    copies = rounded(copies, real.dtype)

    features, target = metrics.feature_extractor(args.inception), split["target"]
    held_out, floor, ours = (
        features(metrics.to_signed(x, target)) for x in (target, real, replace(real, pixels=copies))
    )
    scores = {"floor": metrics.fid(floor, held_out), "autoencoder": metrics.fid(ours, held_out)}
    print(json.dumps(scores | {"n": len(real), "n_target": len(target), "inception": args.inception}))


if __name__ == "__main__":
    cli.run(main)
