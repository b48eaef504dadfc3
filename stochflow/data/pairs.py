"""In a folder, files with the same stem show the same scene: trainA/x.tif, trainB/x.png and trainMasks/x.png."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from torch import Tensor

from stochflow import UserError, formats
from stochflow.cli import note
from stochflow.data import Item, Recipe, Sides, transforms
from stochflow.data.checks import MOST_NAMED
from stochflow.data.folders import items_at


def scene_key(name: str, below_class: bool) -> str:
    """What an image shares with its partner and its mask: its stem and subfolders, less one that names a class."""
    return formats.stem("/".join(PurePosixPath(name).parts[below_class:])).casefold()


def stem(item: Item) -> str:
    return scene_key(item.name, bool(item.label))


def by_stem(items: Iterable[Item]) -> dict[str, Item]:
    found: dict[str, Item] = {}
    for item in items:
        if (other := found.setdefault(stem(item), item)) is not item:
            raise UserError(f"{other.title} and {item.title} share a stem, so neither has one partner. Rename one.")
    return found


def pair_up(sides: Sides, split: str) -> Sides:
    """The items that have partners, in one order and under the sources' names."""
    if len(sides) == 1:
        raise UserError(f"pairs need both {split}A/ and {split}B/.")
    sources, targets = by_stem(sides["source"]), by_stem(sides["target"])
    shared = [key for key in sources if key in targets]
    if not shared:
        examples = " and ".join(str(items[0].files[0]) for items in sides.values())
        raise UserError(f"no files in {split}A/ and {split}B/ share a stem, as pairs must. Compare {examples}.")
    for a, b in ((sources[key], targets[key]) for key in shared):
        if a.header and b.header and a.header.slices != b.header.slices:
            raise UserError(
                f"{a.title} has {a.header.slices} slices and {b.title} has {b.header.slices}. Make them alike."
            )
    alone = [item.title for key, item in (sources | targets).items() if key not in sources or key not in targets]
    if alone:
        note("\n  ".join([f"Leaving out {len(alone)} files without a partner:", *alone[:MOST_NAMED]]))
    return {
        "source": [sources[k] for k in shared],
        "target": [replace(targets[k], name=sources[k].name, stack=sources[k].stack) for k in shared],
    }


def with_masks(sides: Sides, folder: Path, pages: str | None = None) -> Sides:
    """Note where each image's mask is. Nothing reads it until a segmenter asks."""
    palette: dict[int, tuple[int, ...]] = {}
    masks = {}
    for mask in items_at(folder, Recipe(pages=pages)):
        of_slice, of_file = partial(mask_values, mask.decode, mask.title), partial(read_mask, mask.files[0], palette)
        masks[stem(mask)] = of_slice if mask.stack else of_file
    return {
        side: [replace(e, mask=masks[stem(e)]) if stem(e) in masks else e for e in items]
        for side, items in sides.items()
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
    return mask_values(partial(transforms.load, path), path)


def mask_values(decode: Callable[[], transforms.Loaded], title: object) -> Tensor:
    """The same for a mask without a palette. A colour that is no gray becomes the number -0xRRGGBB."""
    image, dtype = decode()
    if len(image) == 3 and dtype == "uint8":
        colour = (image * torch.tensor([65536, 256, 1])[:, None, None]).sum(dim=0, keepdim=True)
        return image[:1].where((image == image[:1]).all(dim=0), -colour)
    if not transforms.is_gray(image):
        raise UserError(f"{title}: a mask has one channel or 8-bit colours, and this has {len(image)} x {dtype}.")
    return image[:1].masked_fill(image[:1] < 0, torch.nan)
