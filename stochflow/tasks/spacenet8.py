"""SpaceNet 8 (Hansch et al. 2022): after a flood to before it, with masks of buildings and roads.

Both areas are read if --root holds both. Point it at one area's folder for the Germany or the Louisiana subset.
Crops of 512 px are halved. Ours are the choice of held-out tiles, the first of two post-flood images, roads
that reach 3 m from their centre lines, and buildings lying over roads.
"""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stochflow import UserError
from stochflow.cli import note
from stochflow.config import Config
from stochflow.data import Dataset, Recipe, transforms
from stochflow.hashing import seed_from
from stochflow.tasks import published, shapes, splits, tiles

PRESET: dict[str, Any] = tiles.FLOWEO
CLASSES = ["background", "building", "road"]
TILE, CROP, STRIDE = 1300, 512, 152  # an overlap of 70%
HELD_OUT_SHARES = {"Germany": 22 / 202, "Louisiana": 61 / 599}  # as the paper's counts imply
ROAD_REACH, DEGREE = 3.0, 111_320.0  # in metres
TABLE = "*_Training_Public_label_image_mapping.csv"
INSTRUCTIONS = """\
Download Germany_Training_Public.tar.gz (1.4 GB) and Louisiana-East_Training_Public.tar.gz (a few GB) from
https://spacenet-dataset.s3.amazonaws.com/spacenet/SN8_floods/tarballs/, and unpack each into its own folder. Expected:
  DIR/Germany_Training_Public/{PRE-event,POST-event,annotations}/
  DIR/Germany_Training_Public/Germany_Training_Public_label_image_mapping.csv"""


def parts(geometry: dict[str, Any] | None, kind: str) -> list[Any]:
    """The coordinates of each Polygon or LineString in a GeoJSON geometry."""
    if not geometry:
        return []
    if geometry["type"] == "GeometryCollection":
        return [part for member in geometry["geometries"] for part in parts(member, kind)]
    if geometry["type"] == f"Multi{kind}":
        return geometry["coordinates"]
    return [geometry["coordinates"]] if geometry["type"] == kind else []


def draw_mask(annotations: Path, image: Path) -> Tensor:
    longitude, latitude, width, height = tiles.georeference(image)
    if max(width, height) > 1e-3:
        raise UserError(f"{image} is not in degrees of longitude and latitude, as its annotations are.")
    reach = ROAD_REACH / DEGREE / np.array([width * math.cos(math.radians(latitude)), height])  # not square

    def pixels(points: list[list[float]]) -> np.ndarray:
        return (np.array([point[:2] for point in points]) - [longitude, latitude]) / [width, -height]

    roads, buildings = np.zeros((2, TILE, TILE), np.float32)
    try:
        for feature in json.loads(annotations.read_bytes().strip() or "{}").get("features", []):
            properties = feature.get("properties") or {}
            for line in parts(feature["geometry"], "LineString") if properties.get("highway") else []:
                shapes.stroke(roads, pixels(line), reach, CLASSES.index("road"))
            for polygon in parts(feature["geometry"], "Polygon") if properties.get("building") else []:
                shapes.fill(buildings, [pixels(ring) for ring in polygon], CLASSES.index("building"))
    except (ValueError, KeyError) as error:
        raise UserError(f"{annotations} is damaged: {error}") from None
    return torch.from_numpy(np.where(buildings > 0, buildings, roads))[None]


def make_tile(area: Path, label: str, before: str, after: str) -> tiles.Tile:
    files = {"source": area / "POST-event" / after, "target": area / "PRE-event" / before}

    def read(side: str) -> transforms.Loaded:
        image, dtype = transforms.load(files[side])
        image = image.nan_to_num(255)  # some files tag 255 as no-data, where it is a white roof
        return transforms.resize(image, (TILE, TILE)) if side == "source" else image, dtype  # to the target's grid

    return tiles.Tile(Path(before).stem, files, read, partial(draw_mask, area / "annotations" / label, files["target"]))


def load(config: Config) -> Dataset:
    found: dict[str, list[tiles.Tile]] = {"train": [], "val": [], "test": []}
    first = published.locate(config, TABLE, INSTRUCTIONS)
    for table in sorted(first.glob(TABLE) if first == Path(config.root or "") else first.parent.glob(f"*/{TABLE}")):
        rows = published.read_table(table, ["label", "pre-event image", "post-event image 1"])
        area = sorted((make_tile(table.parent, *row) for row in rows), key=lambda tile: seed_from(tile.name))
        count = max(1, round(len(area) * HELD_OUT_SHARES["Germany" if "Germany" in table.name else "Louisiana"]))
        for split, share in [("val", area[:count]), ("test", area[count : 2 * count]), ("train", area[2 * count :])]:
            found[split] += share
        note(f"{table.parent}: {len(area)} tiles")
    overlapping, apart = tiles.grid(TILE, CROP, STRIDE), tiles.grid(TILE, CROP, CROP)
    listing = {
        split: tiles.crops(chosen, TILE, CROP, (lambda _: overlapping) if split == "train" else lambda _: apart)
        for split, chosen in found.items()
    }
    dataset = splits.finish(listing, config, tiles.SIZE, Recipe(config.bands), Recipe(config.bands), paired=True)
    return published.expect(dataset, config, channels=3, dtype="uint8")
