"""More training pairs from the same scenes: turned, mirrored, and shifted or, for patches, cut at another place.

One view is applied to everything that shows a scene (both images, or an image and its mask), so that they stay
aligned pixel for pixel.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

TURNS = 8  # four rotations, each with and without a mirror
SHIFTS = (0, 1, -1, -2)  # pixels: each puts an image at another place in the autoencoder's blocks of four
LABEL_LENGTH = (TURNS - 1) + 2 * (len(SHIFTS) - 1)


class View(NamedTuple):
    turn: int  # one of the square's symmetries, for the whole batch
    places: Tensor  # (B, 2) in [0, 1): how far down and to the right each patch lies, within what its cell allows
    shift: tuple[int, int] = (0, 0)  # of whole images, down and to the right, in pixels


def turned(x: Tensor, turn: int) -> Tensor:
    """(..., H, W) under one of the square's symmetries. Number 0 changes nothing."""
    return (x.flip(-1) if turn >= 4 else x).rot90(turn % 4, dims=(-2, -1)) if turn else x


def shifted(x: Tensor, shift: tuple[int, int]) -> Tensor:
    """(B, C, H, W) moved down and to the right by a few pixels, with a mirror image where it leaves a gap."""
    down, right = shift
    if not (down or right):
        return x
    padded = F.pad(x, (2, 2, 2, 2), mode="reflect")
    return padded[..., 2 - down : 2 - down + x.shape[2], 2 - right : 2 - right + x.shape[3]]


def view_label(view: View, with_turn: bool = True) -> Tensor:
    """(LABEL_LENGTH,): a 1 for the view's turn and for each of its shifts. Images as they are get all zeros."""
    turn = [with_turn and view.turn == other for other in range(1, TURNS)]
    shifts = [own == other for own in view.shift for other in SHIFTS[1:]]
    return torch.tensor(turn + shifts).float()


def draw_view(count: int, flips: bool = False, generator: torch.Generator | None = None, shifts: bool = False) -> View:
    """A random view of that many images."""
    turn = int(torch.randint(TURNS, (), generator=generator)) if flips else 0
    down, right = torch.randint(len(SHIFTS), (2,), generator=generator).tolist() if shifts else (0, 0)
    return View(turn, torch.rand(count, 2, generator=generator), (SHIFTS[down], SHIFTS[right]))
