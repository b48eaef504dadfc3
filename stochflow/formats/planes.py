"""What all writers share: a number that stands for no-data, and the pixels in the order in which a file keeps them."""

import math
from collections.abc import Iterator

import numpy as np

from stochflow.formats.arrays import row_ranges

Axes = list[tuple[str, int]]  # the letter and length of each axis before Y and X, slowest first; C is the channels


def pieces(image: np.ndarray) -> Iterator[np.ndarray]:
    """The chunks of an image, or of every slice of a stack."""
    return (one[rows] for one in (image if image.ndim == 4 else [image]) for rows in row_ranges(one.shape))


def nodata_code(image: np.ndarray) -> tuple[np.dtype, float | None]:
    """The number type to store an image in, and a value that no valid pixel has, or None if nothing is missing.

    Integers take an end of their range if one is free. If they use every value, the type is widened to make room.
    """
    if image.dtype.kind == "f":
        missing = np.ma.is_masked(image) or any(np.isnan(piece).any() for piece in pieces(image))
        return image.dtype, math.nan if missing else None
    if not np.ma.is_masked(image):
        return image.dtype, None
    low, high = np.iinfo(image.dtype).min, np.iinfo(image.dtype).max
    used, high_used = np.zeros(min(high - low + 1, 2**16), bool), False  # of the lowest values, and of the highest
    for piece in pieces(image):
        valid = np.ma.compressed(piece)
        used[valid[valid <= low + len(used) - 1].astype(np.int64) - low] = True
        high_used |= bool((valid == high).any())
    if used[0] and not high_used:
        return image.dtype, high
    if not used.all():
        return image.dtype, low + int(used.argmin())
    wider = np.dtype(f"{image.dtype.kind}{min(2 * image.itemsize, 8)}")
    return wider, np.iinfo(wider).max


def slice_axes(image: np.ndarray, of_input: Axes) -> Axes:
    """The axes that an output's slices lie along: its input's, if those hold as many slices."""
    if image.ndim == 3:
        return []
    return of_input if of_input and math.prod(n for _, n in of_input) == len(image) else [("Z", len(image))]


def stored_chunks(image: np.ndarray, axes: Axes, dtype: np.dtype, code: float | None) -> Iterator[np.ndarray]:
    """Strips of an image or stack in a file's order, with `code` for no-data. Without a C axis, pixels stay whole."""
    stack = image if image.ndim == 4 else image[None]
    for place in np.ndindex(*(n for _, n in axes)):
        number, channels = 0, slice(None)
        for (letter, length), i in zip(axes, place, strict=True):
            number, channels = (number, slice(i, i + 1)) if letter == "C" else (number * length + i, channels)
        for chunk in pieces(stack[number, :, :, channels]):
            stored = np.ma.getdata(chunk).astype(dtype, order="C")
            if code is not None:
                np.copyto(stored, code, where=np.ma.getmask(chunk))
            yield stored
