"""Two FIDs to read a run's FID against, both measured on the same held-out targets.

floor        other real targets, taken from the training set: what a perfect method would score
autoencoder  the same images after a trip through the run's autoencoder: what a perfect flow would score

    python -m experiments.references RUN
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from stochflow import UserError, checkpoints, cli, held_out, latents, metrics, sample, start, tasks
from stochflow.transforms import rounded

from . import common


def main(argv: Sequence[str]) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("run", type=Path, help="a run whose training data is still where it was")
    common.add_scoring_flags(parser)
    args = parser.parse_args(argv)
    flow, split = sample.load(args.run), held_out.load_for_sampling(args.run, args.split)
    config = start.stored_config(args.run, flow.options)
    if config.data not in tasks.TASKS and not Path(config.data).exists():
        raise UserError(f"the floor needs the run's training images, which are no longer at {config.data}.")
    if config.vae != "file" and start.read_inputs(config).inputs != checkpoints.load(args.run)["inputs"]:
        raise UserError(f"the training images have changed since {args.run} was trained on them.")
    real = common.real_targets(config, split)

    def copy(name: str) -> Tensor:
        image = replace(real, names=[name])
        latent = latents.encode(flow.codec, image.pixels(), "target")
        return rounded(
            latents.decode_batch(flow.codec, latent, image, real.dtype, start="target").read(name), real.dtype
        )

    sets = {"floor": real, "autoencoder": replace(real, read=copy)}
    extract = metrics.feature_extractor(args.inception)
    scores = {name: common.distances(images, split["target"], extract)["fid"] for name, images in sets.items()}
    print(json.dumps(scores | {"n": len(real), "n_target": len(split["target"]), "inception": args.inception}))


if __name__ == "__main__":
    cli.run(main)
