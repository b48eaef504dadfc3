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

from stochflow import pixel_store, storage, transforms
from stochflow.cli import UserError, note
from stochflow.config import Config
from stochflow.data import Dataset, Images, Patches, Split
from stochflow.listing import tagged
from stochflow.pixel_store import Store

WHOLE_UP_TO, DEFAULT_SIDE = 128, 64  # pixels: larger images train as patches of the second size
HELD_OUT_SHARE, HELD_OUT_MOST = 0.1, 1024
SAMPLE = 4096  # patches of a training set stand for it in statistics

Size = tuple[int, int]  # height and width
Box = tuple[int, int, int, int]  # top, left, bottom and right, of which the last two lie just outside
Regions = dict[str, Box]  # the part of each image that a split may use


def whole_side(config: Config, sizes: Sequence[Size]) -> int | None:
    """The side of the largest square that nine in ten of the images hold, or None if they are too large for that."""
    small = median_low(map(max, sizes)) <= WHOLE_UP_TO or (config.size and not config.patch)
    return max(4, sorted(map(min, sizes))[len(sizes) // 10]) if small else None


def choose_side(config: Config, sizes: Sequence[Size]) -> int:
    """The side of the squares that a run trains on, given its training images' sizes after any resizing."""
    if config.patch:
        if config.patch > (short := median_low(map(min, sizes))):
            raise UserError(f"--patch {config.patch} is larger than most of the images, at {short} px. Lower it.")
        return config.patch
    if whole := whole_side(config, sizes):
        return max(4, math.ceil(whole * (config.crop or 1)))
    return max(4, min(DEFAULT_SIDE, median_low(map(min, sizes))))


def cut_dataset(dataset: Dataset, config: Config) -> Dataset:
    """Whole images as sets of squares, unless they are that already. A side that a split lacks gets regions."""
    train, recipe = dataset["train"], dataset["train"]["source"].recipe
    config = replace(config, size=config.size or recipe.resized_to)  # a task may have a size of its own
    sizes = [images.size_of(name) for images in train.values() for name in images.names]
    side, complete = choose_side(config, sizes), all(set(train) <= set(split) for split in dataset.values())
    shown = max(side, whole_side(config, sizes) or 0) if complete else side  # small images are scored whole
    resized = f", resized from about {recipe.file_side} px to {config.size} px"
    scale = ", at their own resolution" if recipe.file_side in (None, config.size) or not config.size else resized
    if all(x.size_of(name) == (side, side) for split in dataset.values() for x in split.values() for name in x.names):
        note(f"Training on whole images of {side} px{scale}.")
        return {name: {kind: replace(x, sizes={}) for kind, x in split.items()} for name, split in dataset.items()}
    note(f"Training on patches of {side} px from anywhere in the images{scale}. --patch and --size change that.")

    stores = {name: {kind: pixel_store.keep(x) for kind, x in split.items()} for name, split in dataset.items()}
    regions = {name: {kind: whole_regions(x) for kind, x in split.items()} for name, split in dataset.items()}
    dataset = {name: dict(split) for name, split in dataset.items()}
    for name, kind in product(("val", "test"), train):
        if kind not in dataset[name]:
            regions[name][kind] = take_strips(regions["train"][kind], train[kind], side)
            dataset[name][kind], stores[name][kind] = train[kind], stores["train"][kind]
    return {
        name: cut_split(name, split, stores[name], regions[name], side if name == "train" else shown)
        for name, split in dataset.items()
    }


def whole_regions(images: Images) -> Regions:
    return {name: (0, 0, *images.size_of(name)) for name in images.names}


def take_strips(regions: Regions, images: Images, side: int) -> Regions:
    """Cut a strip from the right or bottom end of each training region that can spare one, and return the strips.

    A strip is a tenth of its image, or one patch wide if that is more. Wider ones are taken from fewer images.
    """
    strips: Regions = {}
    area = HELD_OUT_SHARE * sum(math.prod(images.size_of(name)) for name in images.names)
    for name in sorted(regions, key=lambda name: (-area_of(regions[name]), storage.seed_from(name))):
        top, left, bottom, right = regions[name]
        length = max(bottom - top, right - left)
        width = side * max(1, round(HELD_OUT_SHARE * length / side))
        enough = sum(map(area_of, strips.values())) >= max(area, 2 * side**2)
        if length - width < side or (enough and images.labels.get(name) in map(images.labels.get, strips)):
            continue
        if right - left == length:
            regions[name], strips[name] = (top, left, bottom, right - width), (top, right - width, bottom, right)
        else:
            regions[name], strips[name] = (top, left, bottom - width, right), (bottom - width, left, bottom, right)
    if not strips:
        raise UserError(f"the images are too few and too small to hold out patches of {side} px. Lower --patch.")
    return dict(sorted(strips.items()))


def area_of(box: Box) -> int:
    return (box[2] - box[0]) * (box[3] - box[1])


def cut_split(name: str, split: Split, stores: dict[str, Store], regions: dict[str, Regions], side: int) -> Split:
    """One split's images as squares. Partners get the same ones, as do a simulator's sources and truths."""
    aligned = ["source", "target"] if split["target"].paired else ["source", "truth"]
    cut = {}
    for kind, images in split.items():
        together = [stores[k] for k in (aligned if kind in aligned else [kind]) if k in stores]
        images = replace(images, names=list(regions[kind]))
        cells = [find_cells(together, *region, side, name == "train") for region in regions[kind].items()]
        owners = np.repeat(np.arange(len(cells)), list(map(len, cells)))
        if not len(owners):
            raise UserError(f"the {name} split has no {kind} patch with valid pixels. Add more images.")
        patches = Patches(images, stores[kind].window, side, owners, np.concatenate(cells))
        most = SAMPLE if name == "train" else max(HELD_OUT_MOST, len(images))
        cut[kind] = replace(as_set(patches, most), patches=patches if name == "train" else None)
    return cut


def starts(low: int, high: int, side: int, cover: bool) -> np.ndarray:
    """Where the cells begin along one axis: enough to `cover` it, or else as many as fit side by side."""
    room = max(0, high - low - side)
    if cover:
        return low + np.linspace(0, room, math.ceil(room / side) + 1).round().astype(int)
    return low + np.arange(room % side // 2, room + 1, side)


def find_cells(stores: Sequence[Store], name: str, box: Box, side: int, cover: bool) -> np.ndarray:
    """(cells, 3, 2): each cell's corner, and the least and the greatest corner of the squares that it stands for."""
    top, left, bottom, right = box
    corners = np.array(list(product(starts(top, bottom, side, cover), starts(left, right, side, cover))))
    anchors = corners + side // 2
    if any(store.may_have_gaps(name) for store in stores):
        found = [middle_of_data(torch.cat([store.window(name, y, x, side) for store in stores])) for y, x in corners]
        anchors = corners + np.array(found)
        corners, anchors = corners[anchors[:, 0] >= corners[:, 0]], anchors[anchors[:, 0] >= corners[:, 0]]
    first, last = (top, left), (max(top, bottom - side), max(left, right - side))
    return np.stack([corners, (anchors - side + 1).clip(first, last), anchors.clip(first, last)], axis=1, dtype="i4")


def middle_of_data(square: Tensor) -> tuple[int, int]:
    """The row and column of the most central among the pixels that have data in every band, or (-1, -1)."""
    missing = square.isnan().any(dim=0)
    if not missing.any():
        return len(missing) // 2, len(missing) // 2
    valid = (~missing).nonzero()
    row, column = valid[(valid - valid.float().mean(dim=0)).norm(dim=1).argmin()].tolist() if len(valid) else (-1, -1)
    return row, column


def as_set(patches: Patches, most: int) -> Images:
    """About `most` of the cells at their own places, with some of every class and group, as an ordinary set."""
    whole, side, cells = patches.images, patches.side, np.bincount(patches.owners)
    kinds = {(whole.labels.get(whole.names[i]), whole.groups.get(whole.names[i])): i for i in np.flatnonzero(cells)}
    chosen = np.random.default_rng(0).permutation(len(patches))[:most]
    places = {}
    for cell in np.union1d(chosen, patches.owners.searchsorted(list(kinds.values()))):
        owner, (top, left) = patches.owners[cell], patches.corners[cell, 0].tolist()
        name = whole.names[owner]
        places[name if cells[owner] == 1 else tagged(name, f"@y{top}x{left}")] = name, top, left

    def inherited(values: Mapping[str, Any]) -> dict[str, Any]:
        return {patch: values[name] for patch, (name, *_) in places.items() if name in values}

    def read_mask(name: str, top: int, left: int) -> Tensor:
        mask = whole.masks[name]()
        return mask if mask.ndim == 1 else transforms.square_of_mask(mask, whole.size_of(name), top, left, side)

    return replace(
        whole, read=lambda patch: patches.window(*places[patch], side), names=list(places), sizes={},
        shape=(whole.shape[0], side, side), labels=inherited(whole.labels), groups=inherited(whole.groups),
        files=inherited(whole.files), duplicates=tuple(inherited(dict.fromkeys(whole.duplicates))),
        digests={patch: f"{whole.digests[name]} {top} {left}" for patch, (name, top, left) in places.items()},
        masks={patch: partial(read_mask, *place) for patch, place in places.items() if place[0] in whole.masks},
    )  # fmt: skip
