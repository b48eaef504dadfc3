"""What all formats do to their pixels. Work goes in chunks of rows, so that a large image is not held twice."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from stochflow import UserError

CHUNK_VALUES = 2**22


def row_ranges(shape: Sequence[int]) -> Iterator[slice]:
    """Ranges of an array's first axis, of a few million values each."""
    step = max(1, CHUNK_VALUES // max(1, math.prod(shape[1:])))
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def from_chunks(shape: Sequence[int], read: Callable[[slice], np.ndarray]) -> np.ndarray:
    """An array of that shape in this machine's byte order, put together from `read(rows)`."""
    for rows in row_ranges(shape):
        chunk = read(rows)
        if rows.start == 0:
            image = np.empty(shape, chunk.dtype.newbyteorder("="))
        image[rows] = chunk
    return image


def with_mask(image: np.ndarray, missing: Callable[[slice], np.ndarray]) -> np.ma.MaskedArray:
    """The image with `missing(rows)` masked too. No mask is made unless something is missing."""
    before, mask = np.ma.getmask(image), None
    for rows in row_ranges(image.shape):
        if (found := missing(rows)).any():
            if mask is None:
                mask = np.zeros(image.shape, bool) if before is np.ma.nomask else np.array(before)
            mask[rows] |= found
    return np.ma.array(np.ma.getdata(image), mask=before if mask is None else mask)


def equals(values: np.ndarray, code: float) -> np.ndarray:
    """Where do the values equal a no-data code? Files keep it as text, often with only six digits."""
    with np.errstate(over="ignore"):
        return np.isclose(values, code, 1e-5, atol=0) if values.dtype.kind == "f" else values == code


def without_value(image: np.ndarray, code: float | None) -> np.ndarray:
    """The image with a no-data code masked. NaN is left to `as_numbers`."""
    if code is None or math.isnan(code):
        return image
    return with_mask(image, lambda rows: equals(np.ma.getdata(image)[rows], code))


def as_numbers(image: np.ndarray, name: object) -> np.ma.MaskedArray:
    """An array as integers or floats in this machine's byte order, with NaN and infinity masked."""
    if image.dtype.kind not in "buif":
        raise UserError(f"{name}: its values are {image.dtype}; save real numbers, such as the amplitude")
    if image.dtype.kind == "b":
        image = image.astype(np.uint8) * np.uint8(255)
    image = image.astype(image.dtype.newbyteorder("="), copy=False)
    if image.dtype.kind != "f":
        return np.ma.asanyarray(image)
    return with_mask(image, lambda rows: ~np.isfinite(np.ma.getdata(image)[rows]))


def with_nan(image: np.ndarray) -> np.ndarray:
    """A masked array as a plain one: floats with NaN where it is masked, or unchanged if it is masked nowhere."""
    if not np.ma.is_masked(image):
        return np.ma.getdata(image)
    floats = np.ma.getdata(image).astype(np.promote_types(image.dtype, np.float32))
    np.copyto(floats, np.nan, where=np.ma.getmask(image))
    return floats


def calibrated(stored: np.ndarray, coefficients: Sequence[float | np.ndarray]) -> np.ndarray:
    """Stored numbers as physical values c0 + c1 x + c2 x² + ..., in floats. It may overwrite `stored`."""
    x, dtype = np.ma.getdata(stored), np.dtype(np.float64 if stored.itemsize == 8 else np.float32)
    values = x.view(dtype) if x.itemsize == dtype.itemsize else np.empty(x.shape, dtype)
    with np.errstate(over="ignore", invalid="ignore"):  # a huge no-data code may overflow under its mask
        for rows in row_ranges(x.shape):
            values[rows] = sum(c * x[rows].astype(np.float64) ** power for power, c in enumerate(coefficients))
    return np.ma.array(values, mask=np.ma.getmask(stored)) if np.ma.isMaskedArray(stored) else values


def check_bands(bands: Sequence[int] | None, count: int) -> list[int]:
    """The bands that were asked for, or else all of them."""
    for band in bands or ():
        if not 0 <= band < count:
            raise ValueError(f"it has bands 0 to {count - 1}, and no band {band}")
    return list(bands or range(count))


def pick_bands(image: np.ndarray, bands: list[int]) -> np.ndarray:
    """Those bands of an image (H, W, C): a view if they are all or all but the last, and otherwise a copy."""
    leading = bands == list(range(len(bands))) and len(bands) >= image.shape[2] - 1
    return image[..., : len(bands)] if leading else image[..., bands]


def upright(image: np.ndarray, orientation: int) -> np.ndarray:
    """A view that undoes one of the eight EXIF orientations, which TIFF shares."""
    if orientation in (5, 6, 7, 8):
        image = image.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        image = image[:, ::-1]
    return image[::-1] if orientation in (3, 4, 7, 8) else image


def as_stored(image: np.ndarray, orientation: int) -> np.ndarray:
    """The inverse of `upright`, for an image or a stack."""
    rows_first = np.moveaxis(image, (-3, -2), (0, 1))
    return np.moveaxis(upright(rows_first, {6: 8, 8: 6}.get(orientation, orientation)), (0, 1), (-3, -2))
