"""Where the images come from. A task is one file with `load(config) -> Dataset` and a `PRESET` of options.

The file's name is its --data. Any other --data is a folder.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stochflow.cli import UserError, note
from stochflow.config import VAE_STEPS, Config
from stochflow.data import Dataset
from stochflow.tasks import folder

MODULES = {found.name: importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)}
TASKS = {name: module for name, module in MODULES.items() if hasattr(module, "PRESET") and module is not folder}


def configure(flags: dict[str, Any]) -> Config:
    """The options of a run: the given flags, over the task's preset, over the defaults."""
    paired = flags.get("paired", False) or flags.get("coupling") == "paired"
    preset = dict(TASKS[flags["data"]].PRESET if flags["data"] in TASKS else folder.PAIRED if paired else folder.PRESET)
    if "steps" in flags:
        preset.pop("epochs", None)
    if flags.get("vae") in VAE_STEPS and flags["vae"] != preset.get("vae", "train"):
        preset.pop("vae_steps", None)  # they were meant for another autoencoder
    options = preset | flags
    options["paired"] = paired or options.get("coupling") == "paired"
    options.setdefault("vae_steps", VAE_STEPS.get(options.get("vae", "train"), 0))
    options.setdefault("times", "early" if options.get("coupling") == "paired" else "uniform")
    return Config(**options)


def stored_config(options: Mapping[str, Any]) -> Config:
    """The options of a checkpoint, to load its data again."""
    return Config(**{name: value for name, value in options.items() if name != "method"})


def load(config: Config) -> Dataset:
    dataset: Dataset = TASKS.get(config.data, folder).load(config)
    for side in ("source", "target"):
        counts = ", ".join(f"{len(split[side])} {name}" for name, split in dataset.items())
        channels, size, _ = (images := dataset["train"][side]).shape
        note(f"{side}: {counts}; {size} px, {channels} x {images.dtype}")
    if config.paired and not dataset["train"]["target"].paired:
        raise UserError(f"--data {config.data} has no pairs. Choose another --coupling, and leave out --paired.")
    check_classes(dataset, config)
    mark_duplicates(dataset)
    return dataset


def check_classes(dataset: Dataset, config: Config) -> None:
    trained = set(dataset["train"]["target"].labels.values())
    if config.classes and not trained:
        raise UserError(f"--data {config.data} has no classes. Leave out --classes.")
    for name in ("val", "test"):
        if unknown := set(dataset[name]["target"].labels.values()) - trained:
            raise UserError(f"the {name} split has a class without training images: {min(unknown)}.")


def mark_duplicates(dataset: Dataset) -> None:
    """Mark the held-out images that were also trained on, which would flatter every score."""
    trained = {images.digests[name] for images in dataset["train"].values() for name in images.names}
    for name in ("val", "test"):
        split = dataset[name]
        found = {side: [n for n in x.names if x.digests[n] in trained] for side, x in split.items()}
        for side, x in split.items():
            if found[side]:
                note(
                    f"{len(found[side])} of the {len(x)} {name} {side} images duplicate a training image "
                    f"(such as {found[side][0]}), and will be left out of scores."
                )
            duplicates = sorted({*found["source"], *found["target"]}) if x.paired else found[side]
            split[side] = replace(x, duplicates=tuple(duplicates))
