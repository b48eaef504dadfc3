"""More training pairs from the same scenes: a square cut from them, turned and mirrored.

One view is drawn for a batch, and applied to everything that shows the scene (both images, or an image and its
mask), so that they stay aligned pixel for pixel.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

TURNS = 8  # four rotations, each with and without a mirror


def turned(x: Tensor, turn: int) -> Tensor:
    """(..., H, W) under one of the square's symmetries. Number 0 changes nothing."""
    return (x.flip(-1) if turn >= 4 else x).rot90(turn % 4, dims=(-2, -1)) if turn else x


@dataclass(frozen=True)
class View:
    """One of the eight flips and rotations, and a square to crop after it."""

    turn: int
    top: int
    left: int
    side: int

    def crop(self, x: Tensor) -> Tensor:
        """The square of x, which has been turned already."""
        return x[..., self.top : self.top + self.side, self.left : self.left + self.side]

    def apply(self, x: Tensor) -> Tensor:
        """Turn x, and crop it."""
        return self.crop(turned(x, self.turn))


def draw_view(side: int, crop: int, flips: bool, generator: torch.Generator | None = None) -> View:
    """A random view of `crop` positions a side, from a grid of `side`."""
    top, left = torch.randint(side - crop + 1, (2,), generator=generator).tolist()
    return View(int(torch.randint(TURNS, (), generator=generator)) if flips else 0, top, left, crop)
