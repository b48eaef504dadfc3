"""More training pairs from the same scenes: turned, mirrored and, for patches, cut at another place each time.

One view is applied to everything that shows a scene (both images, or an image and its mask), so that they stay
aligned pixel for pixel.
"""

from typing import NamedTuple

import torch
from torch import Tensor

TURNS = 8  # four rotations, each with and without a mirror


class View(NamedTuple):
    turn: int  # one of the square's symmetries, for the whole batch
    places: Tensor  # (B, 2) in [0, 1): how far down and to the right each patch lies, within what its cell allows


def turned(x: Tensor, turn: int) -> Tensor:
    """(..., H, W) under one of the square's symmetries. Number 0 changes nothing."""
    return (x.flip(-1) if turn >= 4 else x).rot90(turn % 4, dims=(-2, -1)) if turn else x


def draw_view(count: int, flips: bool = False, generator: torch.Generator | None = None) -> View:
    """A random view of that many images."""
    turn = int(torch.randint(TURNS, (), generator=generator)) if flips else 0
    return View(turn, torch.rand(count, 2, generator=generator))
