"""reBEN, or BigEarthNet v2 (Clasen et al. 2024): Sentinel-1 radar to Sentinel-2, with 19 labels of land cover.

The splits are the publisher's, and the 120 px patches are enlarged to 256. The paper scores all 120,000 test
patches. A run keeps its own copy of them, so we take a seeded sample.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stochflow import UserError
from stochflow.cli import need
from stochflow.config import Config
from stochflow.data import Dataset, Item, Listing, Recipe, transforms
from stochflow.tasks import published, splits, tiles

PRESET: dict[str, Any] = tiles.FLOWEO | tiles.TUNED_DECODER
CLASSES = [
    "Urban fabric", "Industrial or commercial units", "Arable land", "Permanent crops", "Pastures",
    "Complex cultivation patterns",
    "Land principally occupied by agriculture, with significant areas of natural vegetation",
    "Agro-forestry areas", "Broad-leaved forest", "Coniferous forest", "Mixed forest",
    "Natural grassland and sparsely vegetated areas", "Moors, heathland and sclerophyllous vegetation",
    "Transitional woodland, shrub", "Beaches, dunes, sands", "Inland wetlands", "Coastal wetlands", "Inland waters",
    "Marine waters",
]  # fmt: skip
SPLITS, MOST = {"train": "train", "validation": "val", "test": "test"}, {"val": 1024, "test": 4096}
INSTRUCTIONS = """\
Download BigEarthNet-S1.tar.zst (54 GB), BigEarthNet-S2.tar.zst (63 GB) and metadata.parquet from
https://zenodo.org/records/10891137, and unpack the archives. Expected:
  DIR/metadata.parquet
  DIR/BigEarthNet-S1/SCENE/PATCH/PATCH_{VV,VH}.tif
  DIR/BigEarthNet-S2/SCENE/PATCH/PATCH_{B04,B03,B02}.tif"""


def band_files(folder: Path, patch: str, own_fields: int, bands: Sequence[str]) -> tuple[Path, ...]:
    """A scene's name is its patch's, less the last few fields."""
    return tuple(folder.joinpath(patch.rsplit("_", own_fields)[0], patch, f"{patch}_{band}.tif") for band in bands)


def read_bands(files: Sequence[Path]) -> transforms.Loaded:
    images, dtypes = zip(*map(transforms.load, files), strict=True)
    if any(image.shape != (1, 120, 120) for image in images):
        raise UserError(f"{files[0].parent}: each of these bands should be one channel of 120 x 120 px")
    return torch.cat(images), dtypes[0]


def flags(labels: Sequence[str]) -> Tensor:
    if unknown := set(labels) - set(CLASSES):
        raise UserError(f"metadata.parquet has a label that is not one of reBEN's 19: {min(unknown)}.")
    return torch.tensor([float(name in labels) for name in CLASSES])


def load(config: Config) -> Dataset:
    markers = ("metadata.parquet", "BigEarthNet-S1/S1*", "BigEarthNet-S2/S2*")
    table, s1, s2 = (published.locate(config, m, INSTRUCTIONS) / m.partition("/")[0] for m in markers)
    parquet, columns = need("pyarrow.parquet", "reBEN"), ["patch_id", "s1_name", "labels", "split"]
    try:
        rows = parquet.read_table(table, columns=columns).to_pydict()
    except ValueError as error:
        raise UserError(f"cannot read {', '.join(columns)} from {table}: {str(error).splitlines()[0]}") from None
    listing: Listing = {name: {"source": [], "target": []} for name in SPLITS.values()}
    for patch, radar, labels, split in zip(*(rows[column] for column in columns), strict=True):
        sides = {
            "source": band_files(s1, radar, 3, ["VV", "VH"]),
            "target": band_files(s2, patch, 2, ["B04", "B03", "B02"]),
        }
        for side, files in sides.items():
            item = Item(f"{patch}.tif", files, partial(read_bands, files), mask=partial(flags, labels))
            listing[published.code(split, SPLITS, "split", table)][side].append(item)
    for name, most in MOST.items():
        listing[name] = {side: splits.at_most(items, most) for side, items in listing[name].items()}
    optical = Recipe(config.bands, tiles.REFLECTANCE)
    return splits.finish(listing, config, tiles.SIZE, tiles.SENTINEL_1, optical, paired=True)
