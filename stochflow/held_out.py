"""A run's own copy of its validation and test images, so that it can be sampled and scored without the dataset.

It is a .npz file with one array for each image, written and read an image at a time.
"""

import io
import json
import zipfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stochflow import UserError, storage
from stochflow.cli import note
from stochflow.data import Dataset, Images, Recipe, Split
from stochflow.formats.npy import PARSING

FILE, INDEX = "held_out.npz", "index.json"


def describe(images: Images) -> dict[str, Any]:
    """All that a set knows, less its pixels."""
    labels = {name: images.labels[name] for name in images.names if name in images.labels}
    kept = {field: getattr(images, field) for field in ("names", "shape", "dtype", "paired", "duplicates")}
    return kept | {"labels": labels, "recipe": asdict(images.recipe)}


def save(run: Path, dataset: Dataset) -> None:
    """Write the validation and test splits into the run folder, unless the file holds just these images already."""
    sets = {f"{split}/{side}": images for split in ("val", "test") for side, images in dataset[split].items()}
    index, path = json.dumps({key: describe(images) for key, images in sets.items()}), run / FILE
    content = storage.digest(index, [images.fingerprint() for images in sets.values()]).encode()
    if zipfile.is_zipfile(path) and zipfile.ZipFile(path).comment == content:
        return
    with storage.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = content
        archive.writestr(zipfile.ZipInfo(INDEX), index)
        for key, images in sets.items():
            for number, image in enumerate(image for batch in images.batches() for image in batch.pixels()):
                compact = images.dtype in ("uint8", "uint16", "int16") and not image.isnan().any()
                with archive.open(zipfile.ZipInfo(f"{key}/{number}.npy"), "w", force_zip64=True) as member:
                    np.save(member, image.numpy().astype(images.dtype if compact else "float32"))


def load(run: Path, split: str) -> Split:
    """A run's "val" or "test" split."""
    if not (run / FILE).exists():
        raise UserError(f"{run} has no {FILE}, and so no {split} split. Give your own images with --input.")
    damaged = UserError(f"{run / FILE} is damaged. Delete it, and run the training command again.")
    try:
        archive = zipfile.ZipFile(run / FILE)
        index = json.loads(archive.read(INDEX))
    except (zipfile.BadZipFile, KeyError):
        raise damaged from None

    def opened(key: str, fields: dict[str, Any]) -> Images:
        number = {name: i for i, name in enumerate(fields["names"])}

        def read(name: str) -> Tensor:
            try:
                content = io.BytesIO(archive.read(f"{key}/{number[name]}.npy"))
            except zipfile.BadZipFile:
                raise damaged from None
            with PARSING:
                return torch.from_numpy(np.load(content).astype("f4"))

        restored: dict[str, Any] = {"names": fields["names"], "recipe": Recipe(**with_tuples(fields["recipe"]))}
        restored["files"] = dict.fromkeys(fields["names"], (run / FILE,))
        return Images(read, **with_tuples(fields) | restored)

    return {key.split("/")[1]: opened(key, fields) for key, fields in index.items() if key.startswith(split)}


def with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def without_duplicates(split: Split) -> Split:
    """A held-out split without the images that were also trained on."""
    unseen = {side: images.unseen() for side, images in split.items()}
    if not all(unseen.values()):
        raise UserError("all of one side's held-out images are training images too. Use --input or --keep-duplicates.")
    if count := len(split["source"].duplicates) + len(split["target"].duplicates):
        note(f"Leaving out {count} images that duplicate a training image. --keep-duplicates keeps them.")
    return unseen


def load_for_sampling(
    run: Path, name: str, label: str | None = None, reverse: bool = False, duplicates: bool = False
) -> Split:
    """A split to translate and score: its sides exchanged if `reverse`, and only one class's targets if `label`."""
    split = load(run, name) if duplicates else without_duplicates(load(run, name))
    if reverse:
        return {"source": split["target"], "target": split["source"]}
    if not label:
        return split
    targets = split["target"]
    if not (names := [n for n in targets.names if targets.labels[n] == label]):
        raise UserError(f"this split has no target of class {label}. Try the other --split, or --input.")
    sides = ["source", "target"] if targets.paired else ["target"]
    return split | {side: replace(split[side], names=names) for side in sides}
