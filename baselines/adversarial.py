"""What the four GANs share in training: the least-squares losses, Adam, and the pool of past fakes."""

from functools import partial

import torch
from torch import Tensor, nn

from stochflow import devices, optim

from .networks import initialise

POOL = 50


def generator_loss(verdicts: Tensor) -> Tensor:
    """The generator's loss: its images should be rated 1, as real ones are."""
    return (verdicts - 1).square().mean()


def discriminator_loss(real: Tensor, fake: Tensor) -> Tensor:
    """The discriminator's loss, from its verdicts on real and on generated images."""
    return ((real - 1).square().mean() + fake.square().mean()) / 2


def adam(*networks: nn.Module) -> torch.optim.Adam:
    """Give the networks their first weights, move them to the device, and return one optimiser for them all."""
    together = nn.ModuleList(networks)
    initialise(together)
    return torch.optim.Adam(devices.place(together).parameters(), betas=(0.5, 0.999), fused=True)


minimise = partial(optim.minimise, clip=False)  # as in their papers


class Pool:
    """Half of the fakes that a discriminator sees are old ones, so that it does not forget them."""

    def __init__(self) -> None:
        self.kept: list[Tensor] = []

    def state_dict(self) -> list[Tensor]:
        return self.kept

    def load_state_dict(self, kept: list[Tensor]) -> None:
        self.kept = [image.to(devices.pick()) for image in kept]

    def __call__(self, fakes: Tensor) -> Tensor:
        shown = []
        for fake in fakes.detach():
            if len(self.kept) < POOL:
                self.kept.append(fake.clone())
            elif (place := int(torch.randint(2 * POOL, ()))) < POOL:
                fake, self.kept[place] = self.kept[place], fake.clone()
            shown.append(fake)
        return torch.stack(shown)
