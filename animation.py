"""A film of the flow: each frame decodes the solver's state after one more step."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

import devices
import flows
import guidance
import latents
import solvers
from data import Images, Split
from files import storage
from flows import Flow, Sampler
from pictures import COLUMNS, to_rgb

FRAMES, SIDE = 25, 96  # at most so many frames; each image at least so many pixels wide


def draw(path: Path, flow: Flow, sampler: Sampler, sources: Images, split: Split) -> None:
    """The first few sources, side by side. The two domains have their own units, so the frames fade between them."""
    batch, (start, end) = sources.first(COLUMNS), sampler.sides
    x0, label = latents.encode(flow.codec, batch.pixels(), start), devices.send(guidance.numbers(batch, flow.classes))
    states = [x0, *flows.path(flow, sampler, x0, label, flows.noise_for(batch.names, sampler.seed))]
    times, zoom = solvers.sigmoid_grid(sampler.steps, sampler.kappa), -(-SIDE // batch.shape[-1])

    def seen_as(x: torch.Tensor, side: str, like: Images) -> np.ndarray:
        return np.concatenate(to_rgb(latents.decode(flow.codec, x, batch.shape[1:], side), like.black_white), axis=1)

    frames = []
    for step in np.unique(np.linspace(0, sampler.steps, FRAMES).round().astype(int)):
        before, after = seen_as(states[step], start, split["source"]), seen_as(states[step], end, split["target"])
        frame = Image.blend(Image.fromarray(before), Image.fromarray(after), float(times[step]))
        frames.append(frame.resize((zoom * frame.width, zoom * frame.height), Image.Resampling.NEAREST))
    milliseconds = [800, *[2000 // len(frames)] * (len(frames) - 2), 1200]
    with storage.replacing(path) as file:
        frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)
