"""From surveyed files to sets of images that are read when they are needed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from statistics import median_low

from torch import Tensor

from stochflow import UserError, transforms
from stochflow.cli import note
from stochflow.data import Dataset, Images, Recipe
from stochflow.entries import entries_at
from stochflow.normalisation import summarise, valid
from stochflow.survey import (
    Entry,
    Facts,
    Listing,
    examine_cached,
    majority,
    read_entry,
    require_aligned,
    require_alike,
    require_tagged,
)
from stochflow.transforms import centre_square, resize, rounded

KEPT_BYTES = 2**26  # of each side's prepared images stay in memory, which spares a small dataset its disk


Found = list[tuple[Entry, Facts]]


def as_images(
    found: Found, sizes: Sequence[tuple[int, ...]], channels: int, dtype: str, recipe: Recipe, central: bool = False
) -> Images:
    """The set that reads each entry by the recipe, and brings it, or its `central` square, to its size in `sizes`."""
    entries = {entry.name: entry for entry, _ in found}
    size_of = {name: (height, width) for name, (height, width) in zip(entries, sizes, strict=True)}

    def read(name: str) -> Tensor:
        image = read_entry(entries[name], recipe)[0]
        if image.shape[1:] != size_of[name]:
            image = rounded(resize(centre_square(image) if central else image, size_of[name]), dtype)
        return image[:channels].expand(channels, -1, -1)  # gray and RGB mix

    return Images(
        read, list(entries), (channels, *sizes[0]), dtype, recipe, sizes=size_of,
        digests={entry.name: facts.digest for entry, facts in found},
        labels={name: entry.label for name, entry in entries.items() if entry.label},
        groups={name: entry.group for name, entry in entries.items() if entry.group},
        masks={entry.name: partial(read_mask, entry, facts) for entry, facts in found if entry.mask},
        stacks={name: entry.stack for name, entry in entries.items() if entry.stack},
        files={name: entry.files for name, entry in entries.items()},
    )  # fmt: skip


def read_mask(entry: Entry, facts: Facts) -> Tensor:
    """An entry's mask or labels. A mask must cover the same ground as its image."""
    assert entry.mask
    mask = entry.mask()
    if mask.ndim == 3:
        require_aligned(entry.files[0], (facts.height, facts.width), "its mask", mask.shape[1:])
    return mask


def build_dataset(
    listing: Listing, size: int | None, recipes: dict[str, Recipe], paired: bool, square: bool
) -> Dataset:
    """A task's entries as a dataset, with their shorter sides at `size` if that is given.

    If they are to be `square`, each is cut to its central square. In a `paired` dataset, partners share a name.
    """
    every = ((entry, recipes[side]) for split in listing.values() for side in split for entry in split[side])
    jobs = list(dict.fromkeys(every))  # splits that take strips share their entries
    facts = dict(zip(jobs, examine_cached(jobs), strict=True))
    found = {
        name: {side: [(entry, facts[entry, recipes[side]]) for entry in split[side]] for side in split}
        for name, split in listing.items()
    }
    found = {name: without_empty(name, split, paired, square) for name, split in found.items()}
    for split in found.values() if paired else ():
        for (a, fa), (b, fb) in zip(split["source"], split["target"], strict=True):
            require_aligned(a.files[0], (fa.height, fa.width), b.files[0], (fb.height, fb.width))

    dataset: Dataset = {name: {} for name in listing}
    for side, recipe in recipes.items():
        entries = [pair for split in found.values() for pair in split[side]]
        channels, dtype = majority([f for _, f in entries])
        require_alike(entries, channels, dtype, "most of its set")
        require_tagged(entries, recipe, channels, side=side)
        central = square and not recipe.squash
        if central and (oblong := sum(f.height != f.width for _, f in entries)):
            note(f"{oblong} {side} images are not square: training and the test split use their central squares.")
        sizes = {  # a partner takes its source's, so that the two agree pixel for pixel
            name: [
                new_size((f.height, f.width), size, square or recipe.squash)
                for _, f in split["source" if paired else side]
            ]
            for name, split in found.items()
        }
        resized = any(
            new != (f.height, f.width) for new, (_, f) in zip(sizes["train"], found["train"][side], strict=True)
        )
        if resized and not size:
            note("Some targets have another size than their sources, and are resampled to it.")
        resized_to = size or (median_low(min(own) for split in sizes.values() for own in split) if resized else None)
        recipe = with_file_facts(replace(recipe, file_dtype=dtype, resized_to=resized_to), entries)
        if resized:
            unrounded = as_images(found["train"][side], sizes["train"], channels, "float32", recipe, central)
            dtype = number_type(unrounded.spread(32), dtype)
        for name in sizes:
            images = as_images(found[name][side], sizes[name], channels, dtype, recipe, central)
            largest = channels * max(map(math.prod, sizes[name]))
            kept = KEPT_BYTES // (4 * largest) if name == "train" else 0
            dataset[name][side] = replace(images, read=lru_cache(kept)(images.read), paired=paired)
    return dataset


def new_size(own: tuple[int, int], size: int | None, square: bool = False) -> tuple[int, int]:
    """An image's height and width with its shorter side, or if `square` both, brought to `size`."""
    if size is None:
        return own
    return (size, size) if square else (round(own[0] * size / min(own)), round(own[1] * size / min(own)))


def with_file_facts(recipe: Recipe, found: Found) -> Recipe:
    """The recipe, with what a run should remember of the files: their size and shape, and the size of their pixels."""
    heights = [entry.header.pixel_size[0] for entry, _ in found if entry.header and entry.header.pixel_size]
    sides, aspects = [min(f.height, f.width) for _, f in found], [f.width / f.height for _, f in found]
    return replace(
        recipe,
        file_side=median_low(sides),
        aspects=(min(aspects), max(aspects)),
        pixel_sizes=(min(heights), max(heights)) if heights else None,
        own_resolution=recipe.own_resolution and recipe.resized_to in (None, median_low(sides)),
    )


def without_empty(name: str, split: dict[str, Found], paired: bool, square: bool) -> dict[str, Found]:
    """A split without the images that hold nothing but no-data, and without their partners."""
    empty = {
        side: {entry.name: entry.files[0] for entry, f in found if (f.empty_centre if square else f.empty)}
        for side, found in split.items()
    }
    kept = {}
    for side, found in split.items():
        if files := list(empty[side].values()):
            note(f"Leaving out {len(files)} {name} images that hold nothing but no-data, such as {files[0]}.")
        dropped = empty["source"] | empty["target"] if paired else empty[side]
        kept[side] = [(entry, f) for entry, f in found if entry.name not in dropped]
        if not kept[side]:
            raise UserError(f"the {name} split has no {side} image with valid pixels. Add more images.")
    return kept


def number_type(images: Images, file_dtype: str) -> str:
    """The type to keep resized images in: the files' own, unless fractions matter, as with counts of a few photons."""
    strips = (strip[None] for name in images.names for strip in transforms.strips(images.read(name)))
    values = valid(summarise(strips, images.shape[0] * sum(math.prod(images.size_of(name)) for name in images.names)))
    if (values - rounded(values, file_dtype)).square().mean() > max(0.1 * values.var(correction=0).item(), 1e-4):
        note(f"Rounding the resized images to {file_dtype} would erase their signal. They are kept as float32.")
        return "float32"
    return file_dtype


def read_folder(
    folder: Path, nodata: tuple[float, ...] | None = (), pages: str | None = None, mixed_sizes: bool = False
) -> Images:
    """A folder's images, for scoring. Nothing is resized: a resampled set differs from a sharp one by that alone."""
    recipe = Recipe(nodata=nodata, pages=pages, channel_files=())
    entries = entries_at(folder, recipe)
    found = list(zip(entries, examine_cached([(entry, recipe) for entry in entries]), strict=True))
    first, *others = dict.fromkeys(f"{f.width} x {f.height}" for _, f in found)
    if others and not mixed_sizes:
        raise UserError(f"{folder} mixes sizes, such as {first} and {others[0]}. Score a split that sample.py wrote.")
    channels, dtype = majority([f for _, f in found])
    require_alike(found, channels, dtype, "most of its set")
    require_tagged(found, recipe, channels)
    return as_images(found, [(f.height, f.width) for _, f in found], channels, dtype, recipe)
