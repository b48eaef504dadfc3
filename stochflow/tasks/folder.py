"""Your own images: a folder with trainA/ (source) and trainB/ (target), and optionally valA/, testA/ and their Bs.

With --classes, the subfolders of trainB/ are classes. With --coupling grouped, the next subfolders on both sides
are groups, as in trainA/plate1/ and trainB/dose5/plate1/. `pairs.py` finds partners and masks.
"""

from pathlib import Path, PurePosixPath
from statistics import median_low
from typing import Any

import torch

from stochflow.cli import UserError, note
from stochflow.config import Config
from stochflow.data import Dataset, Recipe
from stochflow.listing import find_images
from stochflow.survey import Entry, Listing, file_entry
from stochflow.tasks import pairs, split_rules, splits

PRESET: dict[str, Any] = {}  # the defaults in config.py were chosen for this task
PAIRED: dict[str, Any] = {  # chosen on the validation split of radar and optical pairs (docs/floweo.md)
    "coupling": "paired", "source_noise": 0.0, "gamma_scale": 0.0, "crop": 0.5, "flips": True, "batch": 32,
    "lr": 1.5e-3, "steps": 3800, "solver": "euler", "solver_steps": 2,
}  # fmt: skip
SIDES = {"source": "A", "target": "B"}
HELD_OUT = ("val", "test")
LARGEST_DEFAULT_SIZE = 64  # what a CPU trains in well under an hour


def load(config: Config) -> Dataset:
    root = Path(config.data)
    if not root.is_dir():
        raise UserError(f"--data {root} is neither a folder nor a task. --help lists the tasks.")
    if config.root:
        raise UserError("--root is for the published datasets. With a folder, --data alone says where it is.")
    return load_folder(root, config)


def load_folder(root: Path, config: Config) -> Dataset:
    given = list_folder(root, config)
    unit, rule = split_rules.choose(given["train"], config)
    carved = {
        name: [side for side in SIDES if side not in given[name] or name + SIDES[side] in config.carved]
        for name in HELD_OUT
    }
    if names := [name for name in HELD_OUT if carved[name]]:
        note(f"Holding out {' and '.join(names)} images {rule}. --split-by changes that.")
    listing = splits.hold_out(given["train"], dict(carved), unit, uneven=unit not in (splits.alone, splits.by_name))
    for name in HELD_OUT:  # a folder that was added later replaces the images held out for it, which stay untrained
        listing[name] |= given[name]

    shapes = {side: peek(entries) for side, entries in given["train"].items()}
    short_side = median_low([min(shape[1:]) for shape in shapes["source"] + shapes["target"]] or [0])
    size = max(4, min(short_side, LARGEST_DEFAULT_SIZE))
    if config.size is None and size < short_side:
        note(f"Shrinking the images from about {short_side} px to {size} px. --size changes that.")
    bands = assign_bands(config.bands, {side: found[0][0] for side, found in shapes.items() if found})
    return splits.finish(listing, config, size, Recipe(bands.get("source")), Recipe(bands.get("target")), config.paired)


def list_folder(root: Path, config: Config) -> Listing:
    """The entries of each of the folder's own splits. A side that has no subfolder is absent."""
    spellings: dict[str, str] = {}
    given = {name: list_split(root, name, config, spellings) for name in ("train", *HELD_OUT)}
    for side, letter in SIDES.items():
        if side not in given["train"]:
            raise UserError(f"{root} has no train{letter}/. Put the sources in trainA/ and the targets in trainB/.")
    return given


def holds_images(root: Path) -> bool:
    """Whether a path is a folder in this layout."""
    return root.is_dir() and subfolder(root, "trainA") is not None


def missing_parts(root: Path) -> tuple[str, ...]:
    """Those of valA, valB, testA and testB that a folder lacks, and so takes from its training images."""
    return tuple(name + letter for name in HELD_OUT for letter in SIDES.values() if not subfolder(root, name + letter))


def subfolder(root: Path, name: str) -> Path | None:
    matches = [path for path in root.iterdir() if path.name.lower() == name.lower()]
    if len(matches) > 1:
        raise UserError(f"{root} has both {matches[0].name} and {matches[1].name}. Keep one.")
    return matches[0] if matches else None


def list_split(root: Path, split: str, config: Config, spellings: dict[str, str]) -> splits.Sides:
    """`spellings` keeps the first spelling of each subfolder, so that Dose5 and dose5 are one class."""

    def entry(name: str, path: Path, side: str) -> Entry:
        folders = iter(PurePosixPath(name).parts[:-1])

        def next_folder(flag: str) -> str:
            if (spelling := next(folders, None)) is None:
                raise UserError(f"{flag} needs every image in a subfolder that names it, and {path} is in none.")
            return spellings.setdefault(spelling.casefold(), spelling)

        label = next_folder("--classes") if config.classes and side == "target" else ""
        group = next_folder("--coupling grouped") if config.coupling == "grouped" and split == "train" else ""
        return file_entry(name, path, label, group)

    folders = {side: folder for side, letter in SIDES.items() if (folder := subfolder(root, split + letter))}
    sides = {side: [entry(*item, side) for item in find_images(folder).items()] for side, folder in folders.items()}
    if (masks := subfolder(root, f"{split}Masks")) and any(masks.iterdir()):
        sides = pairs.with_masks(sides, masks)
    if config.paired and len(sides) == 1 and f"{split}A" in config.carved and f"{split}B" in config.carved:
        return {}  # half of a split, in a run that has its own
    return pairs.pair_up(sides, split) if config.paired and sides else sides


def peek(entries: list[Entry]) -> list[torch.Size]:
    """The shapes of a few images, spread through the folder."""
    shapes = []
    for entry in entries[:: len(entries) // 8 + 1]:
        try:
            shapes.append(entry.read()[0].shape)
        except UserError:
            continue  # the survey will name it, with all the others
    return shapes


def assign_bands(bands: tuple[int, ...] | None, channels: dict[str, int]) -> dict[str, tuple[int, ...]]:
    """A side that lacks the bands stays whole, so that 3,2,1 serves gray radar against 13-band optical."""
    if bands is None or not channels:
        return {}
    picked = {side: bands for side, n in channels.items() if max(bands) < n}
    if not picked:
        raise UserError(f"--bands asks for band {max(bands)}, but the images have 0 to {max(channels.values()) - 1}.")
    note(f"--bands applies to the {' and the '.join(picked)}.")
    return picked
