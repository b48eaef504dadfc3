"""pix2pix (Isola et al. 2017): regress on the true partner, while a discriminator asks whether the pair looks real.

It needs pairs. The settings are FlowEO's: the ResNet generator, the least-squares loss, and an L1 weight of 10.

    python -m baselines.pix2pix --data DATA --out DIR
"""

from collections.abc import Sequence

import torch
from torch.nn.functional import l1_loss

from stochflow import cli
from stochflow.run.training import TrainingRun

from . import pixels
from .adversarial import adam, discriminator_loss, generator_loss, minimise
from .command import Move
from .networks import Generator, PatchGAN

L1 = 10


def fit(run: TrainingRun, channels: int, width: int) -> Move:
    """Train or resume the networks, and return the function that translates with them."""
    G, D = Generator(channels, width), PatchGAN(2 * channels, width)
    generator, discriminator = adam(G), adam(D)
    for a, b, lr in pixels.steps(run, G=G, D=D, generator=generator, discriminator=discriminator):
        fake = G(a)
        real_pair, fake_pair = torch.cat([a, b], dim=1), torch.cat([a, fake], dim=1)
        minimise(discriminator, discriminator_loss(D(real_pair), D(fake_pair.detach())), lr)
        minimise(generator, generator_loss(D(fake_pair)) + L1 * l1_loss(fake, b), lr)
    return lambda a, *_: G(a)


def main(argv: Sequence[str]) -> None:
    args = pixels.parser(__doc__, coupling=False).parse_args(argv)
    pixels.main(args, "pix2pix", fit, {"coupling": "paired"})


if __name__ == "__main__":
    cli.run(main)
