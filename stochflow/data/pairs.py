"""In a folder, files with the same stem show the same scene: trainA/x.tif, trainB/x.png and trainMasks/x.png.

Each folder may add a prefix or a suffix of its own, as in x_radar.tif and x_optical.png.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product, takewhile
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from torch import Tensor

from stochflow import UserError, formats
from stochflow.cli import note
from stochflow.data import Item, Recipe, Sides, descriptions, transforms
from stochflow.data.checks import MOST_NAMED
from stochflow.data.folders import items_at
from stochflow.latents import turned

WORD = re.compile(r"\d+|[^\W\d_]+|.")  # a prefix or a suffix never ends within a number or a word


def scene_key(name: str, below_class: bool) -> str:
    """What an image shares with its partner and its mask: its stem and subfolders, less one that names a class."""
    return formats.stem("/".join(PurePosixPath(name).parts[below_class:])).casefold()


def by_scene(items: Sequence[Item], prefix: bool = False, suffix: bool = False) -> dict[tuple[str, ...], Item]:
    """The items by subfolder, stem and slice. The `prefix` or `suffix` that all their stems share may be left out."""
    paths = [scene_key(item.stack or item.name, bool(item.label)).rpartition("/") for item in items]
    words = [WORD.findall(stem) for _, _, stem in paths]
    start = shared_words(words) if prefix else 0
    end = shared_words([own[start:][::-1] for own in words]) if suffix else 0
    if len(set(paths)) == 1:  # a lone file shares all its words, so only a last part such as _radar is left out
        last_part = re.search(r"(?<=.)[ _.-](?!\d+$)[^ _.-]+$", paths[0][2])
        start, end = 0, len(WORD.findall(last_part[0])) if suffix and last_part else 0
    found: dict[tuple[str, ...], Item] = {}
    for item, (folder, _, _), own in zip(items, paths, words, strict=True):
        key = folder, "".join(own[start : len(own) - end]), str(item.index) if item.stack else ""
        if (other := found.setdefault(key, item)) is not item:
            raise UserError(f"{other.title} and {item.title} share a stem, so neither has one partner. Rename one.")
    return found


def shared_words(names: Sequence[list[str]]) -> int:
    """How many words all the names begin with."""
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*names, strict=False))))


def partners(others: Sequence[Item], *folders: Sequence[Item]) -> dict[Item, Item]:
    """The one among the others that goes with each item of the folders. No more of a name is left out than need be."""
    for prefix, suffix in product((False, True), repeat=2):
        theirs, found = by_scene(others, prefix, suffix), dict[Item, Item]()
        for items in folders:
            matches = {item: theirs[key] for key, item in by_scene(items, prefix, suffix).items() if key in theirs}
            if not (prefix or suffix) or 2 * len(matches) > min(len(items), len(others)):  # a few may match by chance
                found |= matches
        if found and (prefix or suffix):
            item, other = next(iter(found.items()))
            note(f"Matching names without the part that each folder adds, as in {item.title} and {other.title}.")
        if found:
            return found
    return {}


def stacks_of(items: Sequence[Item]) -> dict[str, list[Item]]:
    stacks = defaultdict(list)
    for item in items:
        if item.stack:
            stacks[item.stack].append(item)
    return stacks


def pair_up(sides: Sides, split: str, reads_headers: bool = True) -> Sides:
    """The items that have partners, in one order and under the sources' names. Each target is laid on its source."""
    if len(sides) == 1:
        raise UserError(f"pairs need both {split}A/ and {split}B/.")
    found = partners(sides["target"], sides["source"])
    if not found:
        examples = " and ".join(items[0].title for items in sides.values())
        raise UserError(f"no files in {split}A/ and {split}B/ share a stem, as pairs must. Compare {examples}.")
    used = {*found, *found.values()}
    if alone := [item.title for items in sides.values() for item in items if item not in used]:
        note("\n  ".join([f"Leaving out {len(alone)} files without a partner:", *alone[:MOST_NAMED]]))
    stacks, pairs = stacks_of(sides["target"]), Sides(source=[], target=[])
    for source, target in found.items():
        if source.header and target.header and source.header.slices != target.header.slices:
            counts = f"{source.title} has {source.header.slices} slices and {target.title} has {target.header.slices}"
            raise UserError(f"{counts}. Make them alike.")
        if reads_headers:
            target = descriptions.turned_item(*descriptions.laid_on(source, target, stacks.get(target.stack, ())))
        pairs["source"].append(replace(source, mask=source.mask or target.mask))
        pairs["target"].append(replace(target, name=source.name, stack=source.stack, mask=target.mask or source.mask))
    return pairs


def with_masks(sides: Sides, folder: Path, pages: str | None = None, reads_headers: bool = True) -> Sides:
    """Note where each image's mask is. Nothing reads it until a segmenter asks."""
    palette: dict[int, tuple[int, ...]] = {}
    masks = items_at(folder, Recipe(pages=pages))
    stacks = stacks_of(masks)

    def read(item: Item, mask: Item) -> Tensor:
        mask, turn = descriptions.laid_on(item, mask, stacks.get(mask.stack, ())) if reads_headers else (mask, 0)
        return turned(mask_values(mask.decode, mask.title) if mask.stack else read_mask(mask.files[0], palette), turn)

    found = partners(masks, *sides.values())
    return {
        side: [replace(item, mask=partial(read, item, found[item])) if item in found else item for item in items]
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
