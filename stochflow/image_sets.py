"""From surveyed files to sets of images, all of one shape, that are read when they are needed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from statistics import median_low

from torch import Tensor

from stochflow.cli import UserError, note
from stochflow.data import Dataset, Images, Recipe
from stochflow.normalisation import valid
from stochflow.survey import (
    Entry,
    Facts,
    Listing,
    entries_at,
    examine_cached,
    majority,
    read_entry,
    require_aligned,
    require_alike,
    require_tagged,
)
from stochflow.transforms import centre_square, repeat_channels, resize, rounded

KEPT_BYTES = 2**26  # of each side's prepared images stay in memory, which spares a small dataset its disk


def as_images(
    found: Sequence[tuple[Entry, Facts]],
    prepare: Callable[[Tensor], Tensor],
    channels: int,
    dtype: str,
    recipe: Recipe,
) -> Images:
    """The set that reads each entry by the recipe, passes it through `prepare`, and rounds it to the number type."""
    entries = {entry.name: entry for entry, _ in found}

    def read(name: str) -> Tensor:
        image = prepare(read_entry(entries[name], recipe)[0])
        return rounded(repeat_channels(image[None], channels)[0], dtype)

    return Images(
        read, list(entries), tuple(read(found[0][0].name).shape), dtype, recipe,
        digests={entry.name: facts.digest for entry, facts in found},
        labels={name: entry.label for name, entry in entries.items() if entry.label},
        groups={name: entry.group for name, entry in entries.items() if entry.group},
        masks={entry.name: partial(read_mask, entry, facts) for entry, facts in found if entry.mask},
        files={name: entry.files for name, entry in entries.items()},
    )  # fmt: skip


def read_mask(entry: Entry, facts: Facts) -> Tensor:
    """An entry's mask or labels. A mask must cover the same ground as its image."""
    assert entry.mask
    mask = entry.mask()
    if mask.ndim == 3:
        require_aligned(entry.files[0], (facts.height, facts.width), "its mask", mask.shape[1:])
    return mask


def build_dataset(listing: Listing, size: int, recipes: dict[str, Recipe], paired: bool) -> Dataset:
    """A task's entries as a dataset of central squares of that size. In a `paired` one, partners share a name."""
    jobs = [(entry, recipes[side]) for split in listing.values() for side in split for entry in split[side]]
    facts = iter(examine_cached(jobs))
    found = {name: {side: [(e, next(facts)) for e in split[side]] for side in split} for name, split in listing.items()}
    found = {name: without_empty(name, split, paired) for name, split in found.items()}
    for split in found.values() if paired else ():
        for (a, fa), (b, fb) in zip(split["source"], split["target"], strict=True):
            require_aligned(a.files[0], (fa.height, fa.width), b.files[0], (fb.height, fb.width))

    dataset: Dataset = {name: {} for name in listing}
    for side, recipe in recipes.items():
        entries = [pair for split in found.values() for pair in split[side]]
        channels, file_dtype = majority([f for _, f in entries])
        require_alike(entries, channels, file_dtype, "most of its set")
        require_tagged(entries, recipe, channels, side=side)
        if not recipe.squash and (oblong := sum(f.height != f.width for _, f in entries)):
            note(f"{oblong} {side} images are not square: training and the test split use their central squares.")
        file_side = median_low(min(f.height, f.width) for _, f in entries)
        recipe = replace(recipe, file_dtype=file_dtype, file_side=file_side)
        square = partial(to_square, size=size, squash=recipe.squash)
        unrounded = as_images(found["train"][side], square, channels, "float32", recipe).spread(32)
        dtype = number_type(unrounded.summary, file_dtype)
        for name, split in found.items():
            images = as_images(split[side], square, channels, dtype, recipe)
            kept = KEPT_BYTES // (4 * math.prod(images.shape)) if name == "train" else 0
            dataset[name][side] = replace(images, read=lru_cache(kept)(images.read), paired=paired)
    return dataset


def to_square(image: Tensor, size: int, squash: bool) -> Tensor:
    return resize(image if squash else centre_square(image), (size, size))


def without_empty(
    name: str, split: dict[str, list[tuple[Entry, Facts]]], paired: bool
) -> dict[str, list[tuple[Entry, Facts]]]:
    """A split without the images that hold nothing but no-data, and without their partners."""
    empty = {side: {entry.name: entry.files[0] for entry, f in found if f.empty} for side, found in split.items()}
    kept = {}
    for side, found in split.items():
        if files := list(empty[side].values()):
            note(f"Leaving out {len(files)} {name} images that hold nothing but no-data, such as {files[0]}.")
        dropped = empty["source"] | empty["target"] if paired else empty[side]
        kept[side] = [(entry, f) for entry, f in found if entry.name not in dropped]
        if not kept[side]:
            raise UserError(f"the {name} split has no {side} image with valid pixels. Add more images.")
    return kept


def number_type(summary: Tensor, file_dtype: str) -> str:
    """The type to keep resized images in: the files' own, unless fractions matter, as with counts of a few photons."""
    values = valid(summary)
    if (values - rounded(values, file_dtype)).square().mean() > max(0.1 * values.var(correction=0).item(), 1e-4):
        note(f"Rounding the resized images to {file_dtype} would erase their signal. They are kept as float32.")
        return "float32"
    return file_dtype


def read_folder(folder: Path, nodata: tuple[float, ...] | None = ()) -> Images:
    """A folder's images, for scoring. Nothing is resized: a resampled set differs from a sharp one by that alone."""
    entries, recipe = entries_at(folder), Recipe(nodata=nodata)
    found = list(zip(entries, examine_cached([(entry, recipe) for entry in entries]), strict=True))
    first, *others = dict.fromkeys(f"{f.width} x {f.height}" for _, f in found)
    if others:
        raise UserError(f"{folder} mixes sizes, such as {first} and {others[0]}. Score a split that sample.py wrote.")
    channels, dtype = majority([f for _, f in found])
    require_alike(found, channels, dtype, "most of its set")
    require_tagged(found, recipe, channels)
    return as_images(found, lambda image: image, channels, dtype, recipe)
