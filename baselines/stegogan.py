"""StegoGAN (Wu et al. 2024): a CycleGAN with a side channel for what only the targets contain.

To close its cycle, CycleGAN's F must hide such content in its output, and G then invents it everywhere. Here a learned
mask splits F's features: one part becomes the image, and the hidden part goes to G directly. Translation is G alone,
with nothing hidden. The authors' code applies each of the generators' gradients twice; this applies it once.

    python -m baselines.stegogan --data DATA --out DIR
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, l1_loss

from stochflow import cli
from stochflow.run.training import TrainingRun

from . import pixels
from .adversarial import generator_loss
from .command import Move
from .cyclegan import CYCLE, IDENTITY, training_loop
from .networks import Generator, PatchGAN, Residual, mirrored

SPARSITY, CONSISTENCY = 0.3, 1
JITTER = 0.01  # on the way back, which destroys whatever F hid in faint patterns


class Hiding(nn.Module):
    """F: b -> (an image of domain A, the features that it leaves out, a map of where those are)."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.net, c = Generator(channels, width), 4 * width
        self.mask = nn.Sequential(
            mirrored(c, c), nn.GroupNorm(c, c, affine=False), nn.ReLU(),
            mirrored(c, c), nn.GroupNorm(c, c, affine=False), nn.ReLU(),
            mirrored(c, c), nn.Sigmoid(),
        )  # fmt: skip

    def forward(self, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        h = self.net.features(b)[-1]
        kept = self.mask(h)
        return self.net.decode(kept * h, b), (1 - kept) * h, (1 - kept).amax(dim=1, keepdim=True)


class Revealing(nn.Module):
    """G: (a, hidden features or none) -> an image of domain B."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.net, self.fusion = Generator(channels, width), Residual(4 * width)

    def forward(self, a: Tensor, hidden: Tensor | None = None) -> Tensor:
        h = self.net.features(a)[-1]
        return self.net.decode(h if hidden is None else h + self.fusion(hidden), a)


def outside(where: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The L1 distance between two images, away from the places that a map marks."""
    weight = 1 - interpolate(where, x.shape[2:], mode="bilinear", align_corners=True)
    return l1_loss(weight * x, weight * y)


def fit(run: TrainingRun, channels: int, width: int) -> Move:
    """Train or resume the networks, and return the function that translates with them."""
    G, F = Revealing(channels, width), Hiding(channels, width)
    D_a, D_b = PatchGAN(channels, width), PatchGAN(channels, width)

    def objective(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fake_a, hidden, where_b = F(b)
        b_again = G(fake_a + JITTER * torch.randn_like(b), hidden)
        fake_b = G(a, hidden.detach())
        a_again, _, where_fake = F(fake_b)

        loss = generator_loss(D_b(fake_b)) + generator_loss(D_a(fake_a))
        loss += CYCLE * (l1_loss(a_again, a) + l1_loss(b_again, b))
        loss += IDENTITY * (l1_loss(G(b), b) + l1_loss(F(a)[0], a))
        loss += SPARSITY * ((where_b + 1e-10).sqrt().mean() + (where_fake + 1e-10).sqrt().mean())
        loss += CONSISTENCY * (outside(where_b, G(fake_a), b) + outside(where_fake, G(a), fake_b))
        return loss, fake_a, fake_b

    training_loop(run, objective, G, F, D_a, D_b)
    return lambda a, *_: G(a)


def main(argv: Sequence[str]) -> None:
    pixels.main(pixels.parser(__doc__).parse_args(argv), "stegogan", fit)


if __name__ == "__main__":
    cli.run(main)
