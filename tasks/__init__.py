"""Where the images come from. A task is one file with `load(config) -> Dataset` and a `PRESET` of options."""

from dataclasses import replace
from types import ModuleType
from typing import Any

from cli import note
from config import Config
from data import Dataset
from storage import digest
from tasks import folder, galaxies

TASKS: dict[str, ModuleType] = {"galaxies": galaxies}  # any other --data is a folder


def configure(flags: dict[str, Any]) -> Config:
    return Config(**TASKS.get(flags["data"], folder).PRESET | flags)


def load(config: Config) -> Dataset:
    dataset: Dataset = TASKS.get(config.data, folder).load(config)
    if config.max_train is not None:  # tasks give their training images in random order
        train = dataset["train"]
        dataset["train"] = {side: x.take(range(min(len(x), config.max_train))) for side, x in train.items()}
    for side in ("source", "target"):
        counts = ", ".join(f"{len(split[side])} {name}" for name, split in dataset.items())
        _, channels, size, _ = (images := dataset["train"][side]).pixels.shape
        note(f"{side}: {counts}; {size} px, {channels} x {images.dtype}")
    mark_duplicates(dataset)
    return dataset


def mark_duplicates(dataset: Dataset) -> None:
    """A held-out image that was also trained on would flatter every score."""
    trained = {digest(image) for images in dataset["train"].values() for image in images.pixels}
    for name in ("val", "test"):
        for side, x in dataset[name].items():
            duplicates = tuple(n for n, image in zip(x.names, x.pixels, strict=True) if digest(image) in trained)
            dataset[name][side] = replace(x, duplicates=duplicates)
            if duplicates:
                note(
                    f"{len(duplicates)} of the {len(x)} {name} {side} images duplicate a training image "
                    f"(such as {duplicates[0]}), and will be left out of scores."
                )
