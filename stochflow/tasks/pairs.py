"""In a folder, files with the same stem show the same scene: trainA/x.tif, trainB/x.png and trainMasks/x.png."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from torch import Tensor

from stochflow import UserError, formats, transforms
from stochflow.cli import note
from stochflow.data import Recipe
from stochflow.entries import entries_at
from stochflow.survey import MOST_NAMED, Entry, file_entry
from stochflow.tasks.splits import Sides


def scene_key(name: str, below_class: bool) -> str:
    """What an image shares with its partner and its mask: its stem and subfolders, less one that names a class."""
    return formats.stem("/".join(PurePosixPath(name).parts[below_class:])).casefold()


def stem(entry: Entry) -> str:
    return scene_key(entry.name, bool(entry.label))


def by_stem(entries: Iterable[Entry]) -> dict[str, Entry]:
    found: dict[str, Entry] = {}
    for entry in entries:
        if (other := found.setdefault(stem(entry), entry)) is not entry:
            raise UserError(
                f"{other.files[0]} and {entry.files[0]} share a stem, so neither has one partner. Rename one."
            )
    return found


def pair_up(sides: Sides, split: str) -> Sides:
    """The entries that have partners, in one order and under the sources' names."""
    if len(sides) == 1:
        raise UserError(f"pairs need both {split}A/ and {split}B/.")
    sources, targets = by_stem(sides["source"]), by_stem(sides["target"])
    shared = [key for key in sources if key in targets]
    if not shared:
        examples = " and ".join(str(entries[0].files[0]) for entries in sides.values())
        raise UserError(f"no files in {split}A/ and {split}B/ share a stem, as pairs must. Compare {examples}.")
    for a, b in ((sources[key], targets[key]) for key in shared):
        if a.header and b.header and a.header.slices != b.header.slices:
            raise UserError(
                f"{a.files[0]} has {a.header.slices} slices and {b.files[0]} has {b.header.slices}. Make them alike."
            )
    if alone := [str(e.files[0]) for key, e in (sources | targets).items() if key not in sources or key not in targets]:
        note("\n  ".join([f"Leaving out {len(alone)} files without a partner:", *alone[:MOST_NAMED]]))
    return {
        "source": [sources[k] for k in shared],
        "target": [replace(targets[k], name=sources[k].name, stack=sources[k].stack) for k in shared],
    }


def with_masks(sides: Sides, folder: Path, pages: str | None = None) -> Sides:
    """Note where each image's mask is. Nothing reads it until a segmenter asks."""
    palette: dict[int, tuple[int, ...]] = {}
    masks = {
        stem(entry): partial(mask_values, entry) if entry.stack else partial(read_mask, entry.files[0], palette)
        for entry in entries_at(folder, Recipe(pages=pages))
    }
    return {
        side: [replace(e, mask=masks[stem(e)]) if stem(e) in masks else e for e in entries]
        for side, entries in sides.items()
    }


def read_mask(path: Path, palette: dict[int, tuple[int, ...]] | None = None) -> Tensor:
    """A mask's values or palette indices (1, H, W), with NaN for no-data and negative values.

    `palette` gathers the colour of each index over a folder.
    """
    if found := formats.read_palette(path):
        indices, colours = found
        for index, place in zip(*np.unique(np.ma.getdata(indices), return_index=True), strict=True):
            shown = tuple(np.ma.getdata(colours).reshape(-1, colours.shape[2])[place].tolist())
            if palette is not None and palette.setdefault(int(index), shown) != shown:
                raise UserError(f"{path}: index {index} has another colour than in other masks. Save them all as RGB.")
        return transforms.to_tensor(np.ma.asarray(indices))[0]
    return mask_values(file_entry(path.name, path))


def mask_values(mask: Entry) -> Tensor:
    """The same for a mask without a palette. A colour that is no gray becomes the number -0xRRGGBB."""
    image, dtype = mask.read()
    if len(image) == 3 and dtype == "uint8":
        colour = (image * torch.tensor([65536, 256, 1])[:, None, None]).sum(dim=0, keepdim=True)
        return image[:1].where((image == image[:1]).all(dim=0), -colour)
    if not transforms.is_gray(image):
        raise UserError(
            f"{mask.files[0]}: a mask has one channel or 8-bit colours, and this has {len(image)} x {dtype}."
        )
    return image[:1].masked_fill(image[:1] < 0, torch.nan)
