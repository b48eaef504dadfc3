"""A film of the flow: each frame decodes the solver's state after one more step."""

from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from stochflow import latents, privacy, storage
from stochflow.data import Domain, Images
from stochflow.latents import Codec
from stochflow.plots import COLUMNS as COLUMNS  # how many images a film shows
from stochflow.plots import to_rgb

FRAMES, SIDE = 25, 96  # at most so many frames; each image at least so many pixels wide


def draw(
    path: Path, codec: Codec, domains: dict[str, Domain], states: list[Tensor], times: Tensor, sources: Images
) -> None:
    """Save a batch's states as a GIF. The two domains have their own units, so it fades from one to the other."""
    zoom = -(-SIDE // sources.shape[-1])

    def seen_as(x: Tensor, side: str) -> np.ndarray:
        pixels = latents.decode_batch(codec, x, sources, "float32", side, start=next(iter(domains))).pixels()
        return np.concatenate(to_rgb(pixels, domains[side].black_white), axis=1)

    frames = []
    for step in np.unique(np.linspace(0, len(states) - 1, FRAMES).round().astype(int)):
        before, after = (seen_as(states[step], side) for side in domains)
        box = (0, 0, before.shape[1], max(len(before), len(after)))  # a side with more bands has more panels
        frame = Image.blend(Image.fromarray(before).crop(box), Image.fromarray(after).crop(box), float(times[step]))
        frames.append(frame.resize((zoom * frame.width, zoom * frame.height), Image.Resampling.NEAREST))
    milliseconds = [800, *[2000 // len(frames)] * (len(frames) - 2), 1200]
    with privacy.as_private_as(sources.paths(), path), storage.replacing(path) as file:
        frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)
    print(f"Film:    {path}")
