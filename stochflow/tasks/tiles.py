"""What FlowEO's datasets share: its settings, and cutting aligned crops from large tiles."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stochflow import UserError, formats
from stochflow.data import Item, Recipe, Sides
from stochflow.data.transforms import Loaded
from stochflow.formats import gdal

FLOWEO: dict[str, Any] = {
    # From the paper's appendix. 200,000 steps is what it gives every other method.
    "coupling": "paired", "two_stage": 0.0, "source_noise": 0.0, "gamma_scale": 0.0, "vae": "taesd3",
    "solver": "euler", "solver_steps": 50, "kappa": 10.0, "batch": 256, "steps": 200_000, "plain": True,
    # Not known to us.
    "times": "uniform", "lr": 1e-4, "width": 192, "weight_decay": 0.01, "save_every": 2000,
}  # fmt: skip
SIZE = 256
SENTINEL_1 = Recipe(bands=(0, 1, 1), span=(-50, 1))  # VV, VH, VH in decibels; the span is Sen1Floods11's own
REFLECTANCE = (0, 10_000)  # Sentinel-2's span (appendix A.2)
TUNED_DECODER: dict[str, Any] = {"vae_steps": 5000}  # for Sentinel-2 (appendix A.2)

Corner = tuple[int, int]  # row and column


@dataclass(frozen=True)
class Tile:
    """One place, seen by both sensors on one grid of pixels."""

    name: str
    files: dict[str, Path]  # by side
    read: Callable[[str], Loaded]  # side -> its whole image
    mask: Callable[[], Tensor]


def grid(tile_size: int, crop: int, stride: int) -> list[Corner]:
    starts = range(0, tile_size - crop + 1, stride)
    return list(product(starts, starts))


def crops(tiles: Iterable[Tile], tile_size: int, crop: int, corners: Callable[[Tile], Iterable[Corner]]) -> Sides:
    """The same squares of both images and of the mask. One that is mostly no-data counts as empty."""

    @lru_cache(16)  # neighbouring crops come from one tile
    def whole(read: Callable[..., Any], *side: str) -> Any:
        return read(*side)

    def cut(x: Tensor, tile: Tile, corner: Corner) -> Tensor:
        if x.shape[1:] != (tile_size, tile_size):
            raise UserError(f"{tile.name}: a file is {x.shape[2]} x {x.shape[1]} px, not the published {tile_size} px")
        return x[:, corner[0] : corner[0] + crop, corner[1] : corner[1] + crop]

    def read(tile: Tile, side: str, corner: Corner) -> Loaded:
        image, dtype = whole(tile.read, side)
        part = cut(image, tile, corner)
        return torch.full_like(part, torch.nan) if part.isnan().all(dim=0).float().mean() > 0.5 else part.clone(), dtype

    def read_mask(tile: Tile, corner: Corner) -> Tensor:
        return cut(whole(tile.mask), tile, corner)

    sides = Sides(source=[], target=[])
    for tile in tiles:
        for corner, side in product(corners(tile), sides):
            name, mask = f"{tile.name}_{corner[0]}_{corner[1]}.tif", partial(read_mask, tile, corner)
            sides[side].append(Item(name, (tile.files[side],), partial(read, tile, side, corner), mask=mask))
    return sides


def georeference(path: Path) -> tuple[float, float, float, float]:
    """x and y of the top left corner, and a pixel's width and height, in the file's own coordinates."""
    with formats.errors_naming(path):
        if not (transform := gdal.describe(path).place.get("transform")):
            raise ValueError("it lacks the GeoTIFF tags for its position and its pixels' size")
    return transform.c, transform.f, transform.a, -transform.e
