"""Yosemite (Zhu et al. 2017): Flickr photographs, from summer to winter. It downloads itself.

Some of the published test images are training images too. They are left out of the scores, unless `sample.py` is
given --keep-duplicates.
"""

import tempfile
import zipfile
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from stochflow import UserError, storage
from stochflow.cli import note
from stochflow.config import Config
from stochflow.data import Dataset, layouts
from stochflow.tasks import folder, published

PRESET: dict[str, Any] = published.INJECTIONS | {"epochs": 2000, "vae": "kl-f4", "size": 256}  # not fine-tuned
NAME = "summer2winter_yosemite"
URL = f"http://efrosgans.eecs.berkeley.edu/cyclegan/datasets/{NAME}.zip"


def load(config: Config) -> Dataset:
    root = Path(config.root) if config.root else storage.cache_folder("datasets")
    if not layouts.holds_images(root):
        with FileLock(storage.cache_folder("datasets") / f"{NAME}.lock"):
            if not (root / NAME).exists():
                unpack(root)
        root /= NAME
    return folder.load_folder(root, config)


def unpack(root: Path) -> None:
    """The folder appears only once it is whole. An archive that is already there is used."""
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        archive = root / f"{NAME}.zip"
        try:
            if not archive.exists():
                note(f"Downloading {URL} (about 126 MB) to {root}")
                archive = Path(scratch, archive.name)
                torch.hub.download_url_to_file(URL, str(archive))
            with zipfile.ZipFile(archive) as content:
                content.extractall(scratch)
            Path(scratch, NAME).rename(root / NAME)
        except (OSError, zipfile.BadZipFile) as error:
            raise UserError(
                f"could not fetch or unpack {URL} ({type(error).__name__}; about 126 MB). Unzip it yourself. "
                f"Expected:\n  {root / NAME}/{{trainA,trainB,testA,testB}}/*.jpg"
            ) from error
