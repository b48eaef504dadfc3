"""Where the images come from. A task is one file with `load(config) -> Dataset` and a `PRESET` of options.

The file's name is its --data. Any other --data is a folder.
"""

import importlib
import pkgutil
from pathlib import Path
from typing import Any

from stochflow import UserError
from stochflow.cli import note
from stochflow.config import SAFEGUARDED_STEPS, TWO_STAGE, VAE_STEPS, Config
from stochflow.data import Dataset
from stochflow.duplicates import mark_duplicates
from stochflow.patches import cut_dataset
from stochflow.tasks import folder, layouts

WEAK_NOISE = 0.3  # up to this, the default sampler's few steps are enough

MODULES = {found.name: importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)}
TASKS = {name: module for name, module in MODULES.items() if hasattr(module, "PRESET") and module is not folder}


def configure(flags: dict[str, Any]) -> Config:
    """The options of a run: the given flags, over the task's preset, over the defaults."""
    flags = {"data": ""} | flags  # a run that is resumed knows its own
    if flags["data"] in TASKS and not flags.get("root") and layouts.holds_images(Path(flags["data"])):
        name = flags["data"]
        raise UserError(f"--data {name} is a built-in task, and a folder here too. For the folder, give ./{name}.")
    paired = flags.get("paired", False) or flags.get("coupling") == "paired"
    preset = dict(TASKS[flags["data"]].PRESET if flags["data"] in TASKS else folder.PAIRED if paired else folder.PRESET)
    if "steps" in flags:
        preset.pop("epochs", None)
    if flags.get("vae") in VAE_STEPS and flags["vae"] != preset.get("vae", Config.vae):
        preset.pop("vae_steps", None)  # they were meant for another autoencoder
    options, typed = preset | flags, {name for name in flags if name != "data" or flags[name]}
    if flags.get("two_stage") is True:  # the flag without a number, which any share of a resumed run satisfies
        options["two_stage"] = preset.get("two_stage") or TWO_STAGE
        typed.remove("two_stage")
    options["paired"] = paired or options.get("coupling") == "paired"
    options.setdefault("vae_steps", VAE_STEPS.get(options.get("vae", Config.vae), 0))
    if max(options.get("source_noise", 0), options.get("gamma_scale", 0)) > WEAK_NOISE:  # it bends the paths
        options.setdefault("solver_steps", 10)
    options.setdefault("times", "early" if options.get("coupling") == "paired" else "uniform")
    if Config(**options).safeguards:
        options.setdefault("steps", SAFEGUARDED_STEPS)
    return Config(**options, typed=frozenset(typed))


def load(config: Config) -> Dataset:
    """The images that --data names, checked and split."""
    if not config.data:
        raise UserError("give --data: a folder with trainA/ and trainB/, or a task. See --help.")
    if config.split_by not in (None, "image") and config.data in TASKS and config.data != "yosemite":
        raise UserError(f"--data {config.data} has its own splits. Leave out --split-by.")
    if config.data in TASKS and (config.swap or config.channel_files) and config.data != "yosemite":
        raise UserError("--swap and --channel-files are for a folder of your own.")
    dataset: Dataset = TASKS.get(config.data, folder).load(config)
    if (config.source_bands or config.target_bands) and not dataset["train"]["source"].files:
        raise UserError(f"--data {config.data} is simulated. Leave out --source-bands and --target-bands.")
    if config.paired and not dataset["train"]["target"].paired:
        raise UserError(f"--data {config.data} has no pairs. Choose another --coupling, and leave out --paired.")
    mark_duplicates(dataset)
    dataset = cut_dataset(dataset, config)
    for side in ("source", "target"):
        counts = ", ".join(f"{len(split[side].patches or split[side])} {name}" for name, split in dataset.items())
        channels, size, _ = (images := dataset["train"][side]).shape
        note(f"{side}: {counts}; {size} px, {channels} x {images.dtype}")
    check_classes(dataset, config)
    return dataset


def check_classes(dataset: Dataset, config: Config) -> None:
    trained = set(dataset["train"]["target"].labels.values())
    if config.classes and not trained:
        raise UserError(f"--data {config.data} has no classes. Leave out --classes.")
    for name in ("val", "test"):
        if unknown := set(dataset[name]["target"].labels.values()) - trained:
            raise UserError(f"the {name} split has a class without training images: {min(unknown)}.")
