"""A film of the flow: each frame decodes the solver's state after one more step."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from stochflow import latents, storage
from stochflow.data import Domain
from stochflow.latents import Codec
from stochflow.plots import COLUMNS as COLUMNS  # how many images a film shows
from stochflow.plots import to_rgb

FRAMES, SIDE = 25, 96  # at most so many frames; each image at least so many pixels wide


def draw(
    path: Path, codec: Codec, domains: dict[str, Domain], states: list[Tensor], times: Tensor, size: Sequence[int]
) -> None:
    """Save a batch's states as a GIF. The two domains have their own units, so it fades from one to the other."""
    zoom = -(-SIDE // size[-1])

    def seen_as(x: Tensor, side: str) -> np.ndarray:
        return np.concatenate(to_rgb(latents.decode(codec, x, size, side), domains[side].black_white), axis=1)

    frames = []
    for step in np.unique(np.linspace(0, len(states) - 1, FRAMES).round().astype(int)):
        before, after = (seen_as(states[step], side) for side in domains)
        frame = Image.blend(Image.fromarray(before), Image.fromarray(after), float(times[step]))
        frames.append(frame.resize((zoom * frame.width, zoom * frame.height), Image.Resampling.NEAREST))
    milliseconds = [800, *[2000 // len(frames)] * (len(frames) - 2), 1200]
    with storage.replacing(path) as file:
        frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)
