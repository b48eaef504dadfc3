"""A diffusion bridge with x1 prediction, in pixels, on our UNet (FlowEO's appendix C).

Training pins a Brownian motion to a source and a target, x_t = (1 - t) x0 + t x1 + sigma sqrt(t (1 - t)) z, and the
network guesses x1. Sampling takes a short step of the bridge towards each new guess. That path is our `sqrt`
interpolant, so sigma is sqrt(2) times --gamma-scale. The paper does not give it.

    python -m baselines.bridge --data DATA --out DIR
"""

import copy
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from stochflow import cli, config, devices, interpolants, optim, sample, train, unet
from stochflow.run.training import TrainingRun

from . import pixels
from .command import Move

STEPS = 50
PAPER = {"width": 128, "batch": 32, "lr": 2e-4, "steps": 200_000, "gamma_scale": 0.1}  # the width and noise are ours
LAPTOP = {"width": 16, "batch": 8, "lr": 2e-3, "steps": 3000, "gamma_scale": 0.02}


def bridge_step(x: Tensor, x1: Tensor, t: float, s: float, sigma: float, noise: sample.Noise) -> Tensor:
    """Where a Brownian bridge from x at time t to x1 at time 1 is at time s. At s = 1, that is x1."""
    r = (s - t) / (1 - t)
    return (1 - r) * x + r * x1 + sigma * ((s - t) * (1 - r)) ** 0.5 * noise(x)


def fit(run: TrainingRun, channels: int, width: int) -> Move:
    """Train or resume the networks, and return the function that translates with them."""
    a, size = run.config.gamma_scale, run.dataset["train"]["target"].shape[-1]
    model = devices.place(unet.UNet(**run.network_arguments(unet.architecture(channels, size, width) | {"classes": 0})))
    ema, optimiser = copy.deepcopy(model), torch.optim.Adam(model.parameters(), betas=(0.9, 0.95), fused=True)

    def guess(network: unet.UNet, x: Tensor, t: Tensor) -> Tensor:
        """The velocity head, as a step to t = 1: it starts as no change, and is exact at the end."""
        return x + (1 - t.reshape(-1, 1, 1, 1)) * network(x, t)[0]

    steps = pixels.steps(run, model=model, ema=ema, optimiser=optimiser)
    for step, (x0, x1, lr) in enumerate(steps, run.step):
        t = interpolants.draw_times(x0)
        x_t, _ = interpolants.interpolate(x0, x1, torch.randn_like(x0), t, interpolants.make_gamma("sqrt", a))
        optim.minimise(optimiser, F.mse_loss(guess(model, x_t, t), x1), lr * optim.warm_up(step))
        train.update_ema(ema, model, step)

    def move(x: Tensor, _: Tensor, noise: sample.Noise) -> Tensor:
        for t, s in pairwise(sample.linear_grid(STEPS).tolist()):
            x = bridge_step(x, guess(ema, x, x.new_tensor(t)), t, s, 2**0.5 * a, noise)
        return x

    return move


def main(argv: Sequence[str]) -> None:
    parser = pixels.parser(__doc__)
    parser.add_argument(
        "--gamma-scale", type=config.AMOUNT, help="sigma / sqrt(2) (default: 0.02 at laptop size, else 0.1)"
    )
    pixels.main(parser.parse_args(argv), "bridge", fit, paper=PAPER, laptop=LAPTOP, nfe=STEPS)


if __name__ == "__main__":
    cli.run(main)
