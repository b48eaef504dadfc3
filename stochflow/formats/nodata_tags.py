"""Which pixels a raster's no-data tags mark."""

import math
from collections.abc import Mapping

import numpy as np

from stochflow.formats.alpha import Take
from stochflow.formats.arrays import equals, row_ranges, with_mask


def is_plausible(code: float, dtype: np.dtype) -> bool:
    """Could a measurement take this value, by being dark or saturated?"""
    return code == 0 or (dtype.kind == "u" and code == np.iinfo(dtype).max)


def without_codes(
    image: np.ndarray, numbers: list[int], take: Take, codes: Mapping[int, float], by_band: bool = False
) -> np.ndarray:
    """Mask an image of the stored bands `numbers` by `codes`, which has a value or NaN for every band but alpha.

    A far-off code such as -9999 masks each band by itself. One that a measurement could take, such as 0, masks only the
    pixels that have it in all bands, and the bands that have it in all pixels, unless `by_band` is set.
    """
    if all(math.isnan(codes[number]) for number in numbers):  # NaN is left to `as_numbers`
        return image
    if not by_band and all(is_plausible(code, image.dtype) for code in codes.values()):
        image = without_colour(image, numbers, take, codes)
        is_rgb = image.dtype == np.uint8 and len(codes) == 3  # a pure red picture has two channels of zeros
        return image if is_rgb else without_empty_bands(image, [codes[number] for number in numbers])
    values = np.ma.getdata(image)

    def missing(rows: slice) -> np.ndarray:
        return np.dstack([equals(values[rows, :, i], codes[number]) for i, number in enumerate(numbers)])

    return with_mask(image, missing)


def without_empty_bands(image: np.ndarray, codes: list[float]) -> np.ndarray:
    """Mask each band that holds nothing but its code."""
    values, empty = np.ma.getdata(image), np.ones(len(codes), bool)
    for rows in row_ranges(values.shape):
        if empty.any():
            empty &= (values[rows] == codes).all(axis=(0, 1))
    return with_mask(image, lambda rows: empty)


def without_colour(image: np.ndarray, numbers: list[int], take: Take, colour: Mapping[int, float]) -> np.ndarray:
    """Mask the pixels in which every band of `colour` has its value. Bands beyond `numbers` are read only if needed."""
    blank = np.ones(image.shape[:2], bool)
    for i, number in enumerate(numbers):
        blank &= np.ma.getdata(image)[..., i] == colour[number]
    others = [number for number in colour if number not in numbers]
    for few in row_ranges((len(others), *blank.shape)):
        if blank.any():
            blank &= (take(others[few]) == [colour[number] for number in others[few]]).all(axis=2)
    return with_mask(image, lambda rows: blank[rows, :, None])
