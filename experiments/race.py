"""How soon do our defaults reach the FID that TorchCFM's OT flow has after ten minutes?

TorchCFM gets its usual loop: its UNet and its matcher on pixels in float32, with Adam, clipping and an average of the
weights. Short trials on the validation split choose its width and rate. Its clock counts training steps alone. Ours
counts the whole of train.py, from starting Python with an empty cache, for ever longer runs. It takes the flags of
train.py, and needs: pip install --no-deps torchcfm POT

    python -m experiments.race --data DATA --size 32 --two-stage --out DIR
"""

import copy
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from stochflow.baselines import command
from torch import Tensor, nn

from stochflow import UserError, cli, devices, sample, tasks, train, vae
from stochflow.cli import need
from stochflow.config import number
from stochflow.latents import Latents
from stochflow.run.encoding import encode_split
from stochflow.run.start import open_run
from stochflow.scores import features

from . import common

BATCH, HEUN_STEPS = 16, 20
SETTINGS = [(32, 3e-4), (32, 1e-3), (32, 3e-3), (64, 3e-4), (64, 1e-3)]  # TorchCFM's width and rate
TRIAL = 0.1  # of its time, for each of those


def fit_torchcfm(sides: Sequence[Latents], width: int, lr: float, seconds: float) -> tuple[nn.Module, int]:
    """Train for that long. Returns the averaged weights, and the number of steps."""
    matcher = need("torchcfm", "The race").ExactOptimalTransportConditionalFlowMatcher()
    shape, attended = tuple(sides[0].shape), str(sides[0].shape[-1] + 1)  # no level but its middle has attention
    unet = need("torchcfm.models.unet", "The race").UNetModel
    model = unet(shape, width, 1, [1, 2, 2], num_head_channels=32, attention_resolutions=attended).to(devices.pick())
    ema, optimiser = copy.deepcopy(model), torch.optim.Adam(model.parameters(), lr)
    steps, end = 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        x0, x1 = (side.draw(BATCH) for side in sides)
        t, x_t, velocity = matcher.sample_location_and_conditional_flow(x0, x1)
        optimiser.zero_grad()
        F.mse_loss(model(t, x_t), velocity).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        train.update_ema(ema, model, steps)
        steps += 1
    return ema, steps


def run_torchcfm(flags: dict[str, Any], setting: tuple[int, float], seconds: float, out: Path, split: str) -> int:
    """Train TorchCFM, write its outputs to `out`, and return its number of steps."""
    flags = flags | {"vae": "none", "vae_steps": 0, "plain": True, "out": str(out / "run")}
    with open_run(flags, "torchcfm", fixed_range=True) as run:
        codec = vae.prepare_codec(run)
        sides = encode_split(codec, run.dataset["train"], classes=())
        torch.manual_seed(run.config.seed)
        ema, steps = fit_torchcfm(sides, *setting, seconds)

        @torch.no_grad()
        def move(x0: Tensor, *_: object) -> Tensor:
            return sample.last(sample.heun(lambda x, t: ema(t, x), x0, sample.linear_grid(HEUN_STEPS).to(x0.device)))

        command.translate_split(run, codec, move, out, {"method": "torchcfm", "nfe": 2 * HEUN_STEPS, "split": split})
    return steps


def main(argv: Sequence[str]) -> None:
    parser = common.parser(__doc__, without={"epochs"})
    parser.add_argument("--minutes", type=number(float, 1e-3), default=10, help="for TorchCFM (default: 10)")
    flags = vars(parser.parse_args(argv))
    out, split, inception, minutes = (flags.pop(name) for name in ("out", "split", "inception", "minutes"))
    if out.exists():
        raise UserError(f"--out {out} exists, and a resumed run would be timed too short. Choose another.")

    def torchcfm(name: str, setting: tuple[int, float], seconds: float, split: str) -> dict[str, Any]:
        steps = run_torchcfm(flags, setting, seconds, out / name, split)
        return common.scores_of(out / name, inception) | {"steps": steps, "seconds": seconds}

    with redirect_stdout(sys.stderr):
        features.feature_extractor(inception)  # a missing download should not wait for the training
        trials = {s: torchcfm(f"trial-{s[0]}-{s[1]:g}", s, TRIAL * 60 * minutes, "val") for s in SETTINGS}
        best = min(trials, key=lambda setting: trials[setting]["fid"])
        rows = {"TorchCFM": (theirs := torchcfm("torchcfm", best, 60 * minutes, split))}
        for steps in sorted({max(2, tasks.configure(flags).steps // 2**halvings) for halvings in range(6)}):
            run = out / f"ours-{steps}"
            words = [*common.script("train"), *common.as_flags(flags | {"steps": steps, "out": run})]
            ours = {"steps": steps, "seconds": common.time_command(words, cache=run / "cache")[0]}
            rows[f"stochflow, {steps} steps"] = ours = ours | common.scores_of(common.sampled(run, split), inception)
            if reached := ours["fid"] <= theirs["fid"]:
                break
    tried = {f"width {width}, rate {lr:g}": row for (width, lr), row in trials.items()}
    print(common.markdown("TorchCFM on validation", tried, ["steps", "seconds", "fid"]))
    print(common.markdown("Method", rows, ["steps", "seconds", "fid", "matched"]))
    print(f"Reached in {ours['seconds'] / theirs['seconds']:.1%} of its time." if reached else "Not reached.")


if __name__ == "__main__":
    cli.run(main)
