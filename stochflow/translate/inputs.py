"""New images for a trained run, from --input or from an array: checked against its sources, and prepared alike."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stochflow import UserError, formats, survey
from stochflow.cli import note
from stochflow.config import nodata_codes
from stochflow.data import Domain, ImageSet, Item, Recipe, arrays, checks, descriptions
from stochflow.data.folders import half_of, items_at
from stochflow.data.transforms import new_size
from stochflow.translate.options import InputOptions

MAX_ASPECT = 32  # of an image that is resized: attention's cost grows with the square of its length
MAX_OUTPUT_BYTES = 2_000_000_000  # of one output file


def from_files(path: Path, start: Domain, end: Domain, options: InputOptions, reads_headers: bool = True) -> ImageSet:
    """The images of a file or folder, to be translated from the domain `start` to the domain `end`."""
    recipe = recipe_under(options, start.recipe)
    items = items_at(path, recipe, reads_headers)
    if recipe.half is not None:
        items = own_halves(items, recipe.half, *recipe.aspects)
    return prepare(items, start, end, options)


def own_halves(items: Sequence[Item], half: int, least: float, greatest: float) -> list[Item]:
    """For a run on pairs side by side: half of each file whose halves have about those aspects, or else all."""
    wide = {x for x in items if x.header and 0.9 * least < x.header.width / 2 / x.header.height < 1.1 * greatest}
    if wide:
        note(f"{len(wide)} files are shaped like the training pairs. Taking their {('left', 'right')[half]} halves.")
    if len(wide) < len(items):
        note(f"{len(items) - len(wide)} files are not shaped like the training pairs. Taking them whole.")
    return [half_of(item, half) if item in wide else item for item in items]


def from_arrays(
    given: Sequence[Any], start: Domain, end: Domain, options: InputOptions
) -> tuple[list[arrays.Unpacked], ImageSet, list[str]]:
    """The form of each array, their distinct images, and the name of each of their images in turn.

    Images are named after their pixels, so that an image's noise does not depend on what comes with it.
    """
    channels = start.recipe.file_bands if start.recipe.bands else start.shape[0]
    forms = [arrays.unpack(array, "the array", options.channels_first, channels) for array in given]
    every = [image for form in forms for image in form.images]
    items = arrays.as_items(every, "the array", start.recipe.file_dtype or start.dtype)
    images = prepare(items, start, end, options)
    digests = {item.name: item.digest for item in images}
    distinct = {item.digest: replace(item, name=item.digest) for item in images}
    return forms, images.of(distinct.values()), [digests[item.name] for item in items]


def recipe_under(options: InputOptions, recipe: Recipe) -> Recipe:
    """The recipe, with any --nodata, --pages and --channel-files in place of those of training."""
    given = {
        "nodata": nodata_codes(options.nodata, "source"),
        "pages": options.pages,
        "channel_files": options.channel_files,
    }
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    return replace(recipe, **changes)


def prepare(items: Sequence[Item], start: Domain, end: Domain, options: InputOptions) -> ImageSet:
    """The items uncropped, prepared as the run's sources were, and sorted by size."""
    channels, recipe, size = start.shape[0], recipe_under(options, start.recipe), None if options.scene else start.size
    for item in items:
        require_room(item, size, start, end)
        if not options.any_units:
            descriptions.require_like_training(item, start, resized=bool(size))
    items = survey.examine([(item, recipe) for item in items], cached=False)
    checks.require_alike(items, channels, recipe.file_dtype or start.dtype, "the run's source")
    checks.require_every_band(items)
    checks.require_tagged(items, recipe, channels, start.black_white)
    if not options.any_units:
        checks.require_same_units(items, start)
    items = [replace(item, size=new_size(item.shape[1:], size, recipe.squash)) for item in items]
    if any(item.size != item.shape[1:] for item in items):
        note(f"Each image is resized, with its shorter edge at the run's {size} px. --scene keeps its size.")
    elif options.scene and start.scale != 1:
        note(f"Translating at {start.scale:.3g} times the images' resolution, as in training. Outputs keep their size.")
    return survey.make_set(sorted(items, key=lambda item: item.size), channels, start.dtype, recipe)


def require_room(item: Item, size: int | None, start: Domain, end: Domain) -> None:
    """Refuse an image whose translation would be past the limits."""
    if (header := item.header) is None:  # its file is damaged, which the survey will say
        return
    own = header.height, header.width
    if size and max(own) > MAX_ASPECT * min(own):
        raise UserError(f"{item.title}: one edge is over {MAX_ASPECT} times the other; add --scene, or cut it up")
    values = (header.slices or 1) * math.prod(new_size(own, size, start.recipe.squash)) * end.shape[0]
    if values > formats.MAX_VALUES or values * np.dtype(end.dtype).itemsize > MAX_OUTPUT_BYTES:
        raise UserError(
            f"{item.title}: its translation would be past the limit of {formats.MAX_VALUES:,} values or "
            f"{MAX_OUTPUT_BYTES / 1e9:g} GB; cut it into pieces"
        )
