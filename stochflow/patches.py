"""Squares cut from images of any size and shape: random ones to train on, and a fixed grid to score.

Each image is covered by a grid of cells, and each cell stands for all the squares that hold its central pixel. An
epoch draws one of those for every cell, so it covers the images evenly, and no two epochs cut them alike. A cell with
gaps uses the middle of its data as its centre, and one without any data is dropped.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import median_low
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stochflow import UserError, normalisation, pixel_store, transforms
from stochflow.cli import note
from stochflow.config import Config
from stochflow.data import Dataset, Images, Patches, Split
from stochflow.listing import tagged
from stochflow.pixel_store import Store

WHOLE_UP_TO, DEFAULT_SIDE = 128, 64  # pixels: larger images train as patches of the second size
SPARSE_SIDE = 32  # or of this size, if they are a few objects on an empty ground
HELD_OUT_SHARE, HELD_OUT_MOST = 0.1, 1024
SAMPLE = 4096  # patches of a training set stand for it in statistics

Size = tuple[int, int]  # height and width
Box = tuple[int, int, int, int]  # top, left, bottom and right, of which the last two lie just outside


def whole_side(config: Config, sizes: Sequence[Size]) -> int | None:
    """The side of the largest square that nine in ten of the images hold, or None if they are too large for that."""
    small = median_low(map(max, sizes)) <= WHOLE_UP_TO or (config.size and not config.patch)
    return max(4, sorted(map(min, sizes))[len(sizes) // 10]) if small else None


def choose_side(config: Config, sizes: Sequence[Size]) -> int:
    """The side of the squares that a run trains on, given one side's training images' sizes after any resizing."""
    if config.patch:
        if config.patch > (short := median_low(map(min, sizes))):
            raise UserError(f"--patch {config.patch} is larger than most of the images, at {short} px. Lower it.")
        return config.patch
    if whole := whole_side(config, sizes):
        return max(4, math.ceil(whole * (config.crop or 1)))
    return max(4, min(DEFAULT_SIDE, median_low(map(min, sizes))))


def cut_dataset(dataset: Dataset, config: Config) -> Dataset:
    """Whole images as sets of squares, unless they are that already."""
    train, recipe = dataset["train"], dataset["train"]["source"].recipe
    config = replace(config, size=config.size or recipe.resized_to)  # a task may have a size of its own
    sizes = [[images.size_of(name) for name in images.names] for images in train.values()]
    side = min(choose_side(config, own) for own in sizes)
    resized = f", resized from about {recipe.file_side} px to {config.size} px"
    scale = ", at their own resolution" if recipe.file_side in (None, config.size) or not config.size else resized
    sets = [(kind, images) for split in dataset.values() for kind, images in split.items()]
    if all(images.size_of(name) == (side, side) for _, images in sets for name in images.names):
        note(f"Training on whole images of {side} px{scale}.")
        return {name: {kind: replace(x, sizes={}) for kind, x in split.items()} for name, split in dataset.items()}

    in_strips = any(images.strips for images in train.values())
    scored = side if in_strips else max(side, min(whole_side(config, own) or 0 for own in sizes))  # small ones whole
    kept: dict[tuple[str, str], Store] = {}

    def store(kind: str, images: Images) -> Store:
        """Splits that share their images share a store."""
        if (key := (kind, images.origin())) not in kept:
            kept[key] = pixel_store.keep(images)
        return kept[key]

    stores = {name: {kind: store(kind, images) for kind, images in split.items()} for name, split in dataset.items()}
    sides = {name: side if name == "train" else scored for name in dataset}
    cut = {name: cut_split(name, split, stores[name], sides[name], sides[name]) for name, split in dataset.items()}
    may_shrink = config.safeguards and not (config.patch or config.size) and side == DEFAULT_SIDE
    if may_shrink and not any(whole_side(config, own) for own in sizes) and all(map(is_sparse, cut["train"].values())):
        cut["train"], side = cut_split("train", train, stores["train"], SPARSE_SIDE, side), SPARSE_SIDE
    note(f"Training on patches of {side} px from anywhere in the images{scale}. --patch and --size change that.")
    return cut


def is_sparse(images: Images) -> bool:
    """Whether most of a set's variance lies in its 2% most extreme pixels, as in fields of stars or spots.

    Two large patches of such fields never match, so OT cannot pair them, and objects fade along the flow.
    """
    summary = images.spread(256).summary
    bands = [values for values in map(normalisation.valid, summary) if len(values) > 1]
    return any(values.var() > 2 * normalisation.core_of(values).var() for values in bands)


def cut_split(name: str, split: Split, stores: dict[str, Store], side: int, strip_side: int) -> Split:
    """One split's images as squares. Partners get the same ones, as do a simulator's sources and truths.

    Any held-out strips are laid out for squares of `strip_side`, which must be the same in every split.
    """
    aligned = ["source", "target"] if split["target"].paired else ["source", "truth"]
    cut = {}
    for kind, images in split.items():
        together = [stores[k] for k in (aligned if kind in aligned else [kind]) if k in stores]
        regions = {image: divide(images, image, together, strip_side).get(name) for image in images.names}
        cells = [find_cells(together, image, box, side, name == "train") for image, box in regions.items() if box]
        if not sum(map(len, cells)):
            raise UserError(f"the {name} split has no {kind} patch with valid pixels. Add images, or lower --patch.")
        images = replace(images, names=[image for image, box in regions.items() if box])
        owners = np.repeat(np.arange(len(cells)), list(map(len, cells)))
        patches = Patches(images, stores[kind].window, side, owners, np.concatenate(cells))
        most = SAMPLE if name == "train" else max(HELD_OUT_MOST, len(images))
        cut[kind] = replace(as_set(patches, most), patches=patches if name == "train" else None)
    return cut


def divide(images: Images, name: str, stores: Sequence[Store], side: int) -> dict[str, Box]:
    """The region of an image that each split may use: all of it, unless held-out splits take a strip.

    Each takes a tenth of the cells with data, from the right or bottom end. That depends on this image alone, so
    a copy of it is divided alike. An image without room for them goes to training.
    """
    whole, held_out = (0, 0, *images.size_of(name)), images.strips
    if not held_out:
        return dict.fromkeys(("train", "val", "test"), whole)
    stores = [] if name in images.stacks else stores  # all slices are divided alike, wherever each has its gaps
    corners = find_cells(stores, name, whole, side, cover=False)[:, 0]
    count = len(held_out) * max(1, round(HELD_OUT_SHARE * len(corners)))
    if len(corners) <= count:
        return {"train": whole}
    rest, strip = cut_off(whole, corners, count)
    corners = corners[(corners >= strip[:2]).all(axis=1)]
    if len(corners) < len(held_out):
        return {"train": whole}
    strips = cut_off(strip, corners, len(corners) // 2) if len(held_out) == 2 else [strip]
    return {"train": rest} | dict(zip(held_out, strips, strict=True))


def cut_off(box: Box, corners: np.ndarray, count: int) -> list[Box]:
    """A box in two, cut across its cells' longer extent, so that about `count` of the cells lie in the second."""
    axis = np.ptp(corners, axis=0).argmax()
    places = np.sort(corners[:, axis])
    edge = int(max(places[-count], places[places > places[0]][0]))
    top, left, bottom, right = box
    if axis == 0:
        return [(top, left, edge, right), (edge, left, bottom, right)]
    return [(top, left, bottom, edge), (top, edge, bottom, right)]


def starts(low: int, high: int, side: int, cover: bool) -> np.ndarray:
    """Where the cells begin along one axis: enough to `cover` it, or else as many as fit side by side."""
    room = max(0, high - low - side)
    if cover:
        return low + np.linspace(0, room, math.ceil(room / side) + 1).round().astype(int)
    return low + np.arange(room % side // 2, room + 1, side)


def find_cells(stores: Sequence[Store], name: str, box: Box, side: int, cover: bool) -> np.ndarray:
    """(cells, 3, 2): each cell's corner, and the least and the greatest corner of the squares that it stands for."""
    top, left, bottom, right = box
    rows, columns = starts(top, bottom, side, cover), starts(left, right, side, cover)
    corners = np.array(list(product(rows, columns)))
    centres = corners + side // 2
    if any(store.may_have_gaps(name) for store in stores):
        lines = (torch.cat([store.window(name, y, 0, side, columns[-1] + side) for store in stores]) for y in rows)
        gaps = (line.sum(dim=0).isnan().numpy() for line in lines)  # a row of cells at a time
        middles = np.array([middle_of_data(missing[:, x : x + side]) for missing in gaps for x in columns])
        has_data = middles[:, 0] >= 0
        corners, centres = corners[has_data], (corners + middles)[has_data]
    first, last = (top, left), (max(top, bottom - side), max(left, right - side))
    return np.stack([corners, (centres - side + 1).clip(first, last), centres.clip(first, last)], axis=1, dtype="i4")


def middle_of_data(missing: np.ndarray) -> tuple[int, int]:
    """The row and column of the most central among a square's pixels that are not `missing`, or (-1, -1)."""
    if not missing.any():
        return len(missing) // 2, len(missing) // 2
    valid = np.argwhere(~missing)
    row, column = valid[np.square(valid - valid.mean(axis=0)).sum(axis=1).argmin()] if len(valid) else (-1, -1)
    return row, column


def as_set(patches: Patches, most: int) -> Images:
    """About `most` of the cells at their own places, with some of every class and group, as an ordinary set."""
    whole, side, cells = patches.images, patches.side, np.bincount(patches.owners)
    one_of_each = {
        (whole.labels.get(whole.names[i]), whole.groups.get(whole.names[i])): i for i in np.flatnonzero(cells)
    }
    chosen = np.random.default_rng(0).permutation(len(patches))[:most]
    places = {}
    for cell in np.union1d(chosen, patches.owners.searchsorted(list(one_of_each.values()))):
        owner, (top, left) = patches.owners[cell], patches.corners[cell, 0].tolist()
        name = whole.names[owner]
        places[tagged(name, f"@y{top}x{left}") if cells[owner] > 1 or whole.strips else name] = name, top, left

    def inherited(values: Mapping[str, Any]) -> dict[str, Any]:
        return {patch: values[name] for patch, (name, *_) in places.items() if name in values}

    def read_mask(name: str, top: int, left: int) -> Tensor:
        mask = whole.masks[name]()
        return mask if mask.ndim == 1 else transforms.square_of_mask(mask, whole.size_of(name), top, left, side)

    return replace(
        whole, read=lambda patch: patches.window(*places[patch], side), names=list(places), sizes={}, strips=(),
        shape=(whole.shape[0], side, side), labels=inherited(whole.labels), groups=inherited(whole.groups),
        files=inherited(whole.files), duplicates=tuple(inherited(dict.fromkeys(whole.duplicates))),
        digests={patch: f"{whole.digests[name]} {top} {left}" for patch, (name, top, left) in places.items()},
        masks={patch: partial(read_mask, *place) for patch, place in places.items() if place[0] in whole.masks},
    )  # fmt: skip
