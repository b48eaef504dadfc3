"""Two FIDs to read a run's FID against, both measured on the same held-out targets.

floor        other real targets, taken from the training set: what a perfect method would score
autoencoder  the same images after a trip through the run's autoencoder: what a perfect flow would score

    python -m experiments.references RUN
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from stochflow import cli, held_out, latents, metrics, sample, scored, start, tasks
from stochflow.data import Images
from stochflow.transforms import rounded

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

    def as_saved(read: Callable[[str], Tensor]) -> Images:
        return scored.signed(replace(real, read=lambda name: rounded(read(name), real.dtype)), target)

    sets = {"floor": as_saved(real.read), "autoencoder": as_saved(copy)}
    features = metrics.feature_extractor(args.inception)
    compared = scored.with_shared_gaps(sets | {"target": scored.signed(target, target)})
    scores = {name: metrics.fid(features(compared[name]), features(compared["target"])) for name in sets}
    print(json.dumps(scores | {"n": len(real), "n_target": len(target), "inception": args.inception}))


if __name__ == "__main__":
    cli.run(main)
