"""How soon do our defaults reach the FID that TorchCFM's OT flow has after ten minutes?

TorchCFM trains in pixels, as it has no autoencoder, and is sampled with 20 Heun steps. Its clock counts training steps
alone. Ours counts all of train.py, autoencoder included, for ever longer flows, which are sampled with --fast. It takes
the flags of train.py.

    python -m experiments.race --data DATA --size 32 --two-stage --out DIR
"""

import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from stochflow.baselines import command
from torch import Tensor

from stochflow import cli, latents, metrics, sample, start, stopwatch, tasks, train
from stochflow.cli import UserError
from stochflow.config import Config, number

from . import common, rival

BATCH, LR, HEUN_STEPS = 16, 1e-3, 20


def train_rival(config: Config, seconds: float, out: Path, split: str) -> dict[str, Any]:
    """Train TorchCFM for that long, write its outputs to `out`, and return its steps and seconds."""
    with start.open_run(replace(config, vae="none", vae_steps=0, out=str(out / "run")), "torchcfm", signed=True) as run:
        codec = train.prepare_codec(run)
        sides = latents.encode_split(codec, run.dataset["train"], classes=())
        torch.manual_seed(config.seed)
        model = rival.make_unet(sides[0].shape, width=32, multiples=(1, 2, 2), blocks=1, attention=0)
        (step, ema), laps = rival.make_step(model, sides, BATCH, LR, ot=True), stopwatch.laps["torchcfm"]
        spent = 0.0
        while spent < seconds:
            with stopwatch.lap("torchcfm"):
                step()
            spent += laps[-1]

        @torch.no_grad()
        def move(x0: Tensor, *_: object) -> Tensor:
            return sample.last(sample.heun(lambda x, t: ema(t, x), x0, sample.linear_grid(HEUN_STEPS).to(x0.device)))

        command.translate_split(run, codec, move, out, {"method": "torchcfm", "nfe": 2 * HEUN_STEPS, "split": split})
    return {"steps": len(laps), "seconds": spent}


def train_ours(config: Config, out: Path) -> dict[str, Any]:
    """The whole of train.py on the clock, from the files, with an empty cache."""
    with mock.patch.dict(os.environ, STOCHFLOW_CACHE=str(out / "cache")), stopwatch.lap("train.py"):
        train.train(replace(config, out=str(out)))
    return {"steps": config.steps, "seconds": stopwatch.laps["train.py"][-1]}


def main(argv: Sequence[str]) -> None:
    parser = common.parser(__doc__, without={"epochs"})
    parser.add_argument("--minutes", type=number(float, 1e-3), default=10, help="for TorchCFM (default: 10)")
    flags = vars(parser.parse_args(argv))
    out, split, inception, minutes = (flags.pop(name) for name in ("out", "split", "inception", "minutes"))
    if out.exists():
        raise UserError(f"--out {out} exists, and a resumed run would be timed too short. Choose another.")
    config, rows = tasks.configure(flags), {}
    with redirect_stdout(sys.stderr):
        metrics.feature_extractor(inception)  # a missing download should not wait for the training
        rows["TorchCFM"] = train_rival(config, 60 * minutes, out / "torchcfm", split)
        rows["TorchCFM"] |= common.scores_of(out / "torchcfm", inception)
        for steps in sorted({max(2, config.steps // share) for share in (12, 3, 1)}):
            ours = train_ours(replace(config, steps=steps, epochs=None), out / f"ours-{steps}")
            ours |= common.scores_of(common.sampled(out / f"ours-{steps}", split, fast=True), inception)
            rows[f"stochflow, {steps} steps"] = ours
            if ours["fid"] <= rows["TorchCFM"]["fid"]:
                break
    print(common.markdown("Method", rows, ["steps", "seconds", "fid", "matched"]))
    reached = ours["fid"] <= rows["TorchCFM"]["fid"]
    print(f"Reached in {ours['seconds'] / rows['TorchCFM']['seconds']:.0%} of its time." if reached else "Not reached.")


if __name__ == "__main__":
    cli.run(main)
