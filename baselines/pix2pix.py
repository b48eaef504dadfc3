"""pix2pix (Isola et al. 2017): regress on the true partner, while a discriminator asks whether the pair looks real.

It needs pairs. The settings are FlowEO's: the ResNet generator, the least-squares loss, and an L1 weight of 10.

    python -m baselines.pix2pix --data DATA --out DIR
"""

from collections.abc import Sequence

import torch
from torch.nn.functional import l1_loss

import cli
from baselines import pixels
from baselines.adversarial import adam, fooling, minimise, telling
from baselines.networks import Generator, PatchGAN
from flows import Move
from start import Run

L1 = 10


def train(run: Run, channels: int, width: int) -> Move:
    G, D = Generator(channels, width), PatchGAN(2 * channels, width)
    generator, discriminator = adam(G), adam(D)
    for a, b, lr in pixels.steps(run, G=G, D=D, generator=generator, discriminator=discriminator):
        fake = G(a)
        real_pair, fake_pair = torch.cat([a, b], dim=1), torch.cat([a, fake], dim=1)
        minimise(discriminator, telling(D(real_pair), D(fake_pair.detach())), lr)
        minimise(generator, fooling(D(fake_pair)) + L1 * l1_loss(fake, b), lr)
    return lambda a, *_: G(a)


def main(argv: Sequence[str]) -> None:
    args = pixels.parser(__doc__, coupling=False).parse_args(argv)
    pixels.main(args, "pix2pix", train, {"coupling": "paired"})


if __name__ == "__main__":
    cli.run(main)
