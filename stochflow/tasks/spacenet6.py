"""SpaceNet 6 (Shermeyer et al. 2020): airborne radar to RGB over Rotterdam, with building masks.

Only the training archive has both sensors, and its strips cover the same ground many times. So we split by position:
the west end is the validation split, the east end is the test split, and tiles that reach into either are dropped.
The crops keep the files' 0.5 m pixels. At the paper's 2 m, a tile would be smaller than one crop.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stochflow import UserError
from stochflow.config import Config
from stochflow.data import Dataset, Recipe, transforms
from stochflow.tasks import published, shapes, splits, tiles

PRESET: dict[str, Any] = tiles.FLOWEO
CLASSES = ["background", "building"]
TILE, HELD_OUT_SHARE = 900, 0.06  # which gives about the paper's 1,800 crops at each end
RADAR = (3, 0, 2)  # VV, HH and VH, of HH, HV, VH, VV
PREFIX, PRODUCTS = "SN6_Train_AOI_11_Rotterdam_", {"source": "SAR-Intensity", "target": "PS-RGB"}
INSTRUCTIONS = """\
Download s3://spacenet-dataset/spacenet/SN6_buildings/tarballs/SN6_buildings_AOI_11_Rotterdam_train.tar.gz
(about 39 GB; see https://spacenet.ai/sn6-challenge/), and unpack it. Expected:
  DIR/train/AOI_11_Rotterdam/{SAR-Intensity,PS-RGB}/*.tif
  DIR/train/AOI_11_Rotterdam/SummaryData/SN6_Train_AOI_11_Rotterdam_Buildings.csv"""


def rings(wkt: str) -> list[np.ndarray]:
    """The outlines in a POLYGON or MULTIPOLYGON, without their heights."""
    try:
        found = [[point.split()[:2] for point in ring.split(",")] for ring in re.findall(r"\(([^()]+)\)", wkt)]
        return [np.array(ring, float).reshape(len(ring), 2) for ring in found]
    except ValueError:
        raise UserError(f"the table of buildings has an outline that is no polygon: {wkt[:60]}") from None


def make_tile(root: Path, name: str, buildings: list[str]) -> tiles.Tile:
    files = {side: root / product / f"{PREFIX}{product}_{name}.tif" for side, product in PRODUCTS.items()}

    def read(side: str) -> transforms.Loaded:
        image, dtype = transforms.load(files[side])
        return transforms.without_blank(image, 0), dtype  # the band beyond a strip's edge

    def mask() -> Tensor:
        if not buildings:  # even a tile without any has a row
            raise UserError(f"the table of buildings has no row for the tile {name}.")
        drawn = np.zeros((TILE, TILE), np.float32)
        for wkt in buildings:
            shapes.fill(drawn, rings(wkt), 1)
        return torch.from_numpy(drawn)[None].masked_fill(read("target")[0][:1].isnan(), torch.nan)

    return tiles.Tile(name, files, read, mask)


def split_by_position(found: list[tiles.Tile]) -> dict[str, list[tiles.Tile]]:
    places = {tile.name: tiles.georeference(tile.files["source"]) for tile in found}
    west = {name: x for name, (x, *_) in places.items()}
    east = {name: x + TILE * width for name, (x, _, width, _) in places.items()}
    found, count = sorted(found, key=lambda tile: west[tile.name]), max(1, round(HELD_OUT_SHARE * len(found)))
    val, test = found[:count], found[-count:]
    low, high = max(east[tile.name] for tile in val), min(west[tile.name] for tile in test)
    return {"train": [t for t in found if low <= west[t.name] and east[t.name] <= high], "val": val, "test": test}


def load(config: Config) -> Dataset:
    table, buildings = f"SummaryData/{PREFIX}Buildings.csv", defaultdict(list)
    root = published.locate(config, table, INSTRUCTIONS)
    for name, wkt in published.read_table(root / table, ["ImageId", "PolygonWKT_Pix"]):
        buildings[name].append(wkt)
    names = ["_".join(path.stem.split("_")[-4:]) for path in sorted(root.glob(f"{PRODUCTS['source']}/{PREFIX}*.tif"))]
    if not names:
        raise UserError(f"{root} has no radar tiles.\n{INSTRUCTIONS}")
    overlapping, apart = (tiles.grid(TILE, tiles.SIZE, stride) for stride in (tiles.SIZE // 2, tiles.SIZE))
    listing = {
        split: tiles.crops(found, TILE, tiles.SIZE, (lambda _: overlapping) if split == "train" else lambda _: apart)
        for split, found in split_by_position([make_tile(root, name, buildings[name]) for name in names]).items()
    }
    return splits.finish(
        listing, config, tiles.SIZE, Recipe(config.bands or RADAR, blank=0), Recipe(blank=0), paired=True
    )
