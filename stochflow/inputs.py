"""New images for a trained run, from --input or from a NumPy array: checked against its sources, and prepared alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from stochflow import UserError, formats, image_sets, survey, transforms, units
from stochflow.cli import note
from stochflow.config import nodata_codes
from stochflow.data import Domain, Images
from stochflow.entries import entries_at, half_of
from stochflow.survey import Entry

MAX_ASPECT = 32  # of an image that is resized: attention's cost grows with the square of its length
MAX_OUTPUT_BYTES = 2_000_000_000  # of one output file
SHOWN = 2**20  # values of an image are enough to show its units

Flags = Mapping[str, Any]  # those of sample.py that say how to take new images: see sampling_options.add_input_flags


def from_files(path: Path, start: Domain, end: Domain, flags: Flags) -> Images:
    """The images of a file or folder, to be translated from the domain `start` to the domain `end`."""
    start = with_flags(start, flags)
    entries = entries_at(path, start.recipe)
    if start.recipe.half is not None:
        entries = own_halves(entries, start.recipe.half, *start.recipe.aspects)
    if start.size and not flags.get("scene"):
        note(f"Each image is resized, with its shorter side at the run's {start.size} px. --scene keeps its size.")
    elif start.scale != 1:
        note(f"Translating at {start.scale:.3g} times the files' resolution, as in training. Outputs have their size.")
    return prepare(entries, start, end, flags)


def own_halves(entries: Sequence[Entry], half: int, least: float, greatest: float) -> list[Entry]:
    """For a run on pairs side by side: one half of each file that is shaped like those, and the others whole."""
    wide = {e.name for e in entries if e.header and 0.9 * least < e.header.width / 2 / e.header.height < 1.1 * greatest}
    if wide:
        note(f"{len(wide)} files are shaped like the training pairs. Taking their {('left', 'right')[half]} halves.")
    if len(wide) < len(entries):
        note(f"{len(entries) - len(wide)} files are not shaped like the training pairs. Taking them whole.")
    return [half_of(entry, half) if entry.name in wide else entry for entry in entries]


def from_array(array: np.ndarray, start: Domain, end: Domain, flags: Flags) -> tuple[Images, list[str]]:
    """The distinct images of an array (H, W), (H, W, C) or (N, H, W, C), and the name of each of its N.

    They are named after their pixels, so that an image's noise does not depend on what comes with it.
    """
    if not isinstance(array, np.ndarray):
        raise UserError(f"a flow takes a NumPy array, not a {type(array).__name__}. stochflow.read_image reads a file.")
    if array.ndim not in (2, 3, 4) or not array.size:
        raise UserError(f"the array's shape is {array.shape}, where (H, W), (H, W, C) or (N, H, W, C) is needed.")
    stack, name = array if array.ndim == 4 else np.ma.atleast_3d(array)[None], f"the array of {array.shape}"
    try:
        formats.check_size(*stack.shape[1:])
        start = with_flags(start, flags)
    except ValueError as error:
        raise UserError(f"{name}: {error}") from None
    has_nan = stack.dtype.kind == "f" and np.isnan(stack.min())

    def read(image: np.ndarray, bands: Sequence[int] | None) -> transforms.Loaded:
        image = image[..., transforms.require_bands(bands, image.shape[2], Path(name))] if bands else image
        pixels, dtype = transforms.to_tensor(formats.as_numbers(image, name))
        # read_image makes floats of integers with no-data.
        was_integer = has_nan and all(x.nan_to_num().frac().eq(0).all() for x in transforms.strips(pixels))
        return pixels, np.dtype(start.recipe.file_dtype or start.dtype) if was_integer else dtype

    header = formats.Header(None, *stack.shape[1:], None)  # type: ignore[call-arg]
    entries = [Entry(str(i), (Path(name),), partial(read, image), header=header) for i, image in enumerate(stack)]
    images = prepare(entries, start, end, flags)
    names = [images.digests[str(i)] for i in range(len(stack))]
    index = {digest: str(i) for i, digest in enumerate(names)}
    sizes = dict.fromkeys(index, images.size_of("0"))
    return replace(images, names=list(index), read=lambda digest: images.read(index[digest]), sizes=sizes), names


def with_flags(domain: Domain, flags: Flags) -> Domain:
    """The domain, with any --nodata, --pages and --channel-files in place of those of its training."""
    nodata = None if flags.get("nodata") is None else ",".join(map(str, np.ravel(np.asarray(flags["nodata"]))))
    given = {"nodata": nodata_codes(nodata, "source")} | {name: flags.get(name) for name in ("pages", "channel_files")}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    return replace(domain, recipe=replace(domain.recipe, **changes))


def prepare(entries: Sequence[Entry], start: Domain, end: Domain, flags: Flags) -> Images:
    """The entries uncropped, prepared as the run's sources were, and sorted by size."""
    channels, recipe, size = start.shape[0], start.recipe, None if flags.get("scene") else start.size
    for entry in entries:
        if entry.header:
            require_room(entry, entry.header, size, start, end)
            if not flags.get("any_units"):
                units.require_same_pixels(entry.files[0], entry.header, start, resized=bool(size))
    found = list(zip(entries, survey.examine_all([(entry, recipe) for entry in entries]), strict=True))
    survey.require_alike(found, channels, recipe.file_dtype or start.dtype, "the run's source")
    survey.require_tagged(found, recipe, channels, start.black_white)
    sizes = {entry.name: image_sets.new_size((f.height, f.width), size, recipe.squash) for entry, f in found}
    found.sort(key=lambda pair: sizes[pair[0].name])
    images = image_sets.as_images(found, [sizes[entry.name] for entry, _ in found], channels, start.dtype, recipe)
    if not flags.get("any_units"):
        units.require_same(((images.files[name][0], thinned(images.read(name))) for name in images.names), start)
    return images


def thinned(image: Tensor) -> Tensor:
    step = math.ceil(math.sqrt(image.numel() / SHOWN))
    return image[:, ::step, ::step].clone()


def require_room(entry: Entry, header: formats.Header, size: int | None, start: Domain, end: Domain) -> None:
    """Refuse an image whose translation would be past the limits."""
    own = header.height, header.width
    if size and max(own) > MAX_ASPECT * min(own):
        raise UserError(f"{entry.files[0]}: one side is over {MAX_ASPECT} times the other; add --scene, or cut it up")
    values = (header.slices or 1) * math.prod(image_sets.new_size(own, size, start.recipe.squash)) * end.shape[0]
    if values > formats.MAX_VALUES or values * np.dtype(end.dtype).itemsize > MAX_OUTPUT_BYTES:
        raise UserError(
            f"{entry.files[0]}: its translation would be past the limit of {formats.MAX_VALUES:,} values or "
            f"{MAX_OUTPUT_BYTES / 1e9:g} GB; cut it into pieces"
        )
