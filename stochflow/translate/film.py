"""A film of the flow: each frame decodes the solver's state after one more step."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from stochflow import storage
from stochflow.data import ImageSet
from stochflow.plots import COLUMNS, to_rgb
from stochflow.storage.privacy import as_private_as
from stochflow.translate import Translator
from stochflow.translate.tiling import Noise, Tiling

FRAMES, WIDTH = 25, 96  # at most so many frames; each image at least so many pixels wide

Trajectory = Callable[[Tensor, Tensor, Noise], Iterable[Tensor]]  # (latents, labels, noise) -> each step's state


def draw(
    path: Path, translator: Translator, sources: ImageSet, layout: Tiling, trajectory: Trajectory, times: Tensor
) -> None:
    """Save the first sources' way as a GIF. The two sides have their own units, so it fades from one to the other."""
    pixels, label, noise = translator.arguments(sources.first(COLUMNS), layout.block)
    start, zoom = translator.sides[0], math.ceil(WIDTH / sources.shape[-1])
    x0 = translator.codec.encode(pixels, start)
    states = [x0, *trajectory(x0, label, noise)]

    def seen_as(x: Tensor, side: str) -> np.ndarray:
        decoded = translator.codec.decode(x, pixels, start, side)
        return np.concatenate(to_rgb(decoded, translator.run.domains[side].black_white), axis=1)

    frames = []
    for step in np.unique(np.linspace(0, len(states) - 1, FRAMES).round().astype(int)):
        before, after = (seen_as(states[step], side) for side in translator.sides)
        box = (0, 0, before.shape[1], max(len(before), len(after)))  # a side with more bands has more panels
        frame = Image.blend(Image.fromarray(before).crop(box), Image.fromarray(after).crop(box), float(times[step]))
        frames.append(frame.resize((zoom * frame.width, zoom * frame.height), Image.Resampling.NEAREST))
    milliseconds = [800, *[2000 // len(frames)] * (len(frames) - 2), 1200]
    with as_private_as(sources.paths(), path), storage.replacing(path) as file:
        frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)
    print(f"Film:    {path}")
