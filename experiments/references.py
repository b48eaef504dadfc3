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

from torch import Tensor

import cli
import flows
import latents
import metrics
import runs
import tasks
from data import Images, repeat_channels, rounded
from experiments import common
from files import held_out, scored
from scales import denormalise, normalise
from scores import fid, mse


def main(argv: Sequence[str]) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("run", type=Path, help="a run whose training data is still where it was")
    common.add_scoring_flags(parser)
    args = parser.parse_args(argv)
    checkpoint = runs.load_checkpoint(args.run)
    codec = flows.load_flow(args.run, checkpoint).codec
    split = held_out.without_duplicates(held_out.load(args.run, args.split))
    source, target = split["source"], split["target"]
    real = tasks.load(tasks.stored_config(checkpoint["options"]))["train"]["target"]
    real = real.spread(len(source))  # as many as sample.py makes: FID depends on that

    def copy(name: str) -> Tensor:
        return latents.decode(codec, latents.encode(codec, real.read(name)[None], "target"), real.shape[1:])[0]

    def rescale(name: str) -> Tensor:
        standard = repeat_channels(normalise(source.read(name)[None], codec.scales["source"]), real.shape[0])
        return denormalise(standard, codec.scales["target"])[0]

    def as_saved(read: Callable[[str], Tensor], names: list[str]) -> Images:
        return scored.signed(replace(real, read=lambda name: rounded(read(name), real.dtype), names=names), target)

    sets = {"floor": as_saved(real.read, real.names), "autoencoder": as_saved(copy, real.names)}
    sets["rescaled"] = as_saved(rescale, source.names)
    features = metrics.feature_extractor(args.inception)
    scores = {name: fid(features(x), features(scored.signed(target, target))) for name, x in sets.items()}
    if "truth" in split:
        truth = scored.signed(split["truth"], target)
        scores["mse_truth_rescaled"] = metrics.mean_over_pairs(mse, sets["rescaled"], truth)
    print(json.dumps(scores | {"n": len(real), "n_target": len(target), "inception": args.inception}))


if __name__ == "__main__":
    cli.run(main)
