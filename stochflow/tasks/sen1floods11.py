"""Sen1Floods11 (Bonafilia et al. 2020): Sentinel-1 radar to Sentinel-2, with the hand-labelled water masks.

The splits are the publisher's. Each 512 px chip gives 256 random crops for training, or its four quarters.
"""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stochflow import UserError
from stochflow.config import Config
from stochflow.data import Dataset, Recipe, transforms
from stochflow.data.pairs import read_mask
from stochflow.hashing import seed_from
from stochflow.tasks import published, splits, tiles

PRESET: dict[str, Any] = tiles.FLOWEO | tiles.TUNED_DECODER
CLASSES = ["dry", "water"]
CHIP, CROPS_PER_CHIP = 512, 256
LAYERS = {"source": ("S1Hand", 2), "target": ("S2Hand", 13)}  # folder, and bands
RGB = (3, 2, 1)  # B4, B3 and B2
INSTRUCTIONS = """\
Download the hand-labelled part of gs://sen1floods11/v1.1 (14 GB in all), described at
https://github.com/cloudtostreet/Sen1Floods11. Expected:
  DIR/v1.1/data/flood_events/HandLabeled/{S1Hand,S2Hand,LabelHand}/*.tif
  DIR/v1.1/splits/flood_handlabeled/flood_{train,valid,test}_data.csv"""


def chip(folder: Path, name: str) -> tiles.Tile:
    files = {side: folder / layer / f"{name}_{layer}.tif" for side, (layer, _) in LAYERS.items()}

    def read(side: str) -> transforms.Loaded:
        image, dtype = transforms.load(files[side])
        if len(image) != LAYERS[side][1]:
            raise UserError(f"{files[side]}: it has {len(image)} bands, not the published {LAYERS[side][1]}")
        return image, dtype

    return tiles.Tile(name, files, read, partial(read_mask, folder / "LabelHand" / f"{name}_LabelHand.tif"))


def listed(path: Path) -> list[str]:
    """A split's list has no header, and a row is Ghana_103272_S1Hand.tif,Ghana_103272_LabelHand.tif."""
    return list(dict.fromkeys(re.findall(r"([\w-]+)_S1Hand\.tif", path.read_text("utf-8", errors="replace"))))


def random_corners(tile: tiles.Tile) -> list[tiles.Corner]:
    generator, room = torch.Generator().manual_seed(seed_from(tile.name)), CHIP - tiles.SIZE + 1
    return [divmod(i, room) for i in torch.randperm(room**2, generator=generator)[:CROPS_PER_CHIP].tolist()]


def load(config: Config) -> Dataset:
    folder, listing = published.locate(config, "S1Hand", INSTRUCTIONS), {}
    quarters = tiles.grid(CHIP, tiles.SIZE, tiles.SIZE)
    for split, word in {"train": "train", "val": "valid", "test": "test"}.items():
        table = f"flood_{word}_data.csv"
        chips = [chip(folder, name) for name in listed(published.locate(config, table, INSTRUCTIONS) / table)]
        listing[split] = tiles.crops(
            chips, CHIP, tiles.SIZE, random_corners if split == "train" else lambda _: quarters
        )
    optical = Recipe(config.bands or RGB, tiles.REFLECTANCE)
    return splits.finish(listing, config, tiles.SIZE, tiles.SENTINEL_1, optical, paired=True)
