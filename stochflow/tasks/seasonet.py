"""SeasoNet (Kossmann et al. 2022): Sentinel-2 patches of Germany in RGB, from summer to winter.

Its two grids overlap, so a split over both would leak. We take the first, which fits the paper's counts. A place
that is held out in one season is not trained on in the other.
"""

from pathlib import PurePosixPath
from typing import Any

from stochflow import UserError
from stochflow.config import Config
from stochflow.data import Dataset, Recipe, Sides
from stochflow.survey import file_entry
from stochflow.tasks import published, splits

PRESET: dict[str, Any] = published.INJECTIONS | published.FINE_TUNED | {"epochs": 100}
SIZE = 120
SEASONS = {"summer": "source", "winter": "target", "spring": None, "fall": None, "snow": None}
INSTRUCTIONS = """\
Download meta.csv, summer.zip and winter.zip (tens of GB each) from https://zenodo.org/record/6979994, and unzip them.
Expected:
  DIR/meta.csv
  DIR/{summer,winter}/grid1/NAME/NAME_10m_RGB.tif"""


def load(config: Config) -> Dataset:
    root = published.locate(config, "meta.csv", INSTRUCTIONS)
    table, sides = root / "meta.csv", Sides(source=[], target=[])
    for season in ("summer", "winter"):
        if not (root / season).is_dir():
            raise UserError(f"{root} has no {season}/.\n{INSTRUCTIONS}")
    for season, grid, folder in published.read_table(table, ["Season", "Grid", "Path"]):
        side = published.code(season, SEASONS, "Season", table)
        if side and published.code(grid, {1: True, 2: False}, "Grid", table):
            name = PurePosixPath(folder).name  # tile, time, and the latitude and longitude in four fields
            if name.count("_") != 5:
                raise UserError(f"{table}: Path ends in {name!r}, not like 32UNV_20180407T102019_49_069550_10_141635.")
            sides[side].append(file_entry(f"{name}.tif", root / folder / f"{name}_10m_RGB.tif"))
    both = dict.fromkeys(["test", "val"], ("source", "target"))
    listing = splits.hold_out(sides, dict(both), unit=lambda _, item: item.name.split("_", 2)[2])
    recipe = Recipe(config.bands)
    return published.expect(splits.finish(listing, config, SIZE, recipe, recipe), config, channels=3, dtype="uint16")
