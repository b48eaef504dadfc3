"""GalaxiesML (Do et al. 2024): Hyper Suprime-Cam galaxies, from redshift 0.3-0.5 to 0.5-0.7.

The files hold linear flux with a very long bright tail, and the paper names no scaling. Ours is the one that surveys
use for pictures, asinh(flux / sky noise). Outputs are on that scale too.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stochflow import UserError
from stochflow.cli import need, note
from stochflow.config import Config
from stochflow.data import Dataset, Item, Recipe, Sides
from stochflow.data.transforms import Loaded
from stochflow.tasks import published, splits

PRESET: dict[str, Any] = published.INJECTIONS | published.FINE_TUNED | {"epochs": 80}
REDSHIFTS = {"source": (0.3, 0.5), "target": (0.5, 0.7)}  # appendix C; that 0.5 itself is a target is our choice
BANDS = (2, 1, 0)  # of g, r, i, z, y: the paper's three, with i as red and g as blue
FILES = {"train": "training", "val": "validation", "test": "testing"}
INSTRUCTIONS = """\
Download GalaxiesML from https://zenodo.org/records/11117528 and https://datalab.astro.ucla.edu/galaxiesml.html
(about 92 GB at the paper's 127 px; 24 GB at 64 px, which is read if the larger files are absent). Expected:
  DIR/5x127x127_{training,validation,testing}_with_morphology.hdf5"""


def load(config: Config) -> Dataset:
    root = published.locate(config, "5x*_with_morphology.hdf5", INSTRUCTIONS)
    for size in (127, 64):
        paths = {name: root / f"5x{size}x{size}_{word}_with_morphology.hdf5" for name, word in FILES.items()}
        if all(path.exists() for path in paths.values()):
            break
    else:
        raise UserError(f"{root} does not have all three files of one size.\n{INSTRUCTIONS}")
    listing = {name: select(path, None if name == "train" else splits.HELD_OUT_MOST) for name, path in paths.items()}
    recipe = Recipe(config.bands or BANDS, softening=sky_noise(splits.at_most(listing["train"]["source"], 64)))
    note(f"Pixels are asinh(flux / {recipe.softening:g}).")
    return splits.finish(listing, config, size, recipe, recipe)


def select(path: Path, count: int | None) -> Sides:
    try:
        file = need("h5py", "GalaxiesML").File(path, "r")
        images, redshift = file["image"], np.asarray(file["specz_redshift"], np.float64).ravel()
    except (OSError, KeyError, ValueError) as error:
        raise UserError(f"cannot read `image` and `specz_redshift` from {path}: {error}") from None
    if images.ndim != 4 or images.shape[:2] != (len(redshift), 5):
        raise UserError(f"{path}: `image` is {images.shape}, where ({len(redshift)}, 5, size, size) is expected.")
    redshift = redshift.round(6)  # float32 stores 0.7 as 0.69999999
    sides = {}
    for side, (low, high) in REDSHIFTS.items():
        rows = np.flatnonzero((low <= redshift) & (redshift < high)).tolist()
        sides[side] = splits.at_most([Item(f"{i:06d}.npy", (path,), partial(read, images, i)) for i in rows], count)
        if not sides[side]:
            raise UserError(f"{path} has no galaxy with a redshift from {low} to {high}.")
    return sides


def read(images: Any, row: int) -> Loaded:
    image = torch.from_numpy(images[row].astype(np.float32))
    return image.where(image.isfinite(), torch.nan), np.dtype("float32")


def sky_noise(items: list[Item]) -> float:
    """Most pixels are sky, so their median absolute deviation measures its noise, in whatever unit the flux has."""
    flux = torch.stack([item.decode()[0][:3] for item in items])
    noise = 1.4826 * float((flux - flux.nanmedian()).abs().nanmedian())
    if not noise > 0:
        raise UserError(f"{items[0].title}: most pixels are equal, so these are not GalaxiesML's fluxes.")
    return float(f"{noise:.2g}")
