"""What is known of a file before any pixel is decoded: its shape, the meaning of its axes, and the limits on it.

Axes go by tifffile's letters: Y and X; C and S for bands; Z and T for slices; Q and I where the file does not say.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

MAX_PIXELS = 250_000_000  # twice a whole Sentinel-2 tile
MAX_BANDS = 1024  # hyperspectral sensors have a few hundred
MAX_VALUES = 500_000_000  # pixels times bands, and times slices if a stack is read whole
MOST_UNTAGGED_BANDS = 4  # more pages than this are as likely to be slices
BAND_AXES = "CSE"  # channels, samples of a pixel, wavelengths


class Grid(NamedTuple):
    """Where the pixels of a decoded image lie: on a map, or in a patient's body."""

    system: str  # a map's coordinate system, such as "EPSG:32633"; or "RAS" for a body, in millimetres
    origin: tuple[float, ...]  # the centre of the top left pixel, in the first slice
    down: tuple[float, ...]  # the step from one row to the next
    right: tuple[float, ...]  # the step from one column to the next
    onward: tuple[float, ...] | None = None  # the step from one slice to the next


class Header(NamedTuple):
    """What a file says of itself. Whatever it does not say is None or empty."""

    slices: int | None  # None for a single image
    height: int
    width: int
    bands: int
    pixel_size: tuple[float, float] | None = None  # a pixel's height and width in metres
    continues: bool = False  # its image begins in another file, which gives the same pixels
    grid: Grid | None = None
    band_names: tuple[str, ...] | None = None  # one for each band
    patient: str = ""  # identifies the patient, or else the series. It must never be stored or printed.
    study_and_series: tuple[str, str] = ("", "")  # their UIDs, which are as private
    aside: str = ""  # why the file is no image to learn from, as in "a CT scout"


class Opened(NamedTuple):
    """A file's header, and functions that decode its pixels. It holds no handle on the file."""

    header: Header
    read: Callable[[int], np.ndarray]  # a slice (H, W, C) by its number, which is 0 for a single image
    read_bands: Callable[[Sequence[int]], np.ndarray] | None = None  # where some bands can be read without the rest
    read_indices: Callable[[], np.ndarray] | None = None  # (H, W, 1), where the colours come from a palette


def check_size(height: int, width: int, bands: int, slices: int = 1) -> None:
    """Refuse an image past the limits. It is called on the header, before any pixel is decoded."""
    if not 0 < height * width <= MAX_PIXELS:
        raise ValueError(f"{width} x {height} is outside the limit of 1 to {MAX_PIXELS:,} pixels; cut it into tiles")
    if not 0 < bands <= MAX_BANDS:
        raise ValueError(f"{bands} bands is outside the limit of 1 to {MAX_BANDS}; save the bands that you need")
    if height * width * bands > MAX_VALUES:
        raise ValueError(f"pixels times bands is past the limit of {MAX_VALUES:,}; cut it into tiles")
    if slices * height * width * bands > MAX_VALUES:
        raise ValueError(f"its {slices} slices are past the limit of {MAX_VALUES:,} values; save them in several files")


def pixel_size(height: float, width: float, metres: float = 1) -> tuple[float, float] | None:
    """A pixel's sides in metres, from a unit of that many metres. None unless both are positive and finite."""
    sides = float(height) * metres, float(width) * metres
    return sides if all(0 < side < math.inf for side in sides) else None


def page_axis(count: int, pages: str | None, ambiguous: bool = False) -> str:
    """The letter for an axis of `count` pages that the file does not name: Z for slices or C for bands."""
    if pages is None and (ambiguous or count > MOST_UNTAGGED_BANDS):
        raise ValueError(
            f"it does not say whether its {count} pages are the bands of one image or the slices of a stack; "
            'add --pages bands or --pages slices (pages="bands" or pages="slices" in Python)'
        )
    return "Z" if pages == "slices" else "C"


def guess_axes(shape: Sequence[int], pages: str | None) -> str:
    """The letters for an array that names none of its axes. An axis of length 1 that plays no part stays Q."""
    kept = [i for i, n in enumerate(shape) if n > 1 or len(shape) <= 3]
    sides = [shape[i] for i in kept]
    if len(shape) == 4 and shape[0] > 1:
        return "ZCYX" if shape[1] <= 16 < min(shape[2:]) else "ZYXC"
    if len(sides) == 2:
        letters = "YX"
    elif len(sides) != 3:
        raise ValueError(f"its shape {tuple(shape)} is neither an image (H, W, C) nor a stack (N, H, W, C)")
    elif pages == "slices" and 1 not in (sides[0], sides[2]):
        letters = "ZYX"
    elif (letters := band_position(*sides)) == "QQQ":
        raise ValueError(
            f"its shape {tuple(sides)} does not show which axis holds the bands; save a TIFF that names them, "
            "or add --pages slices if it is a stack"
        )
    return "".join(letters[kept.index(i)] if i in kept else "Q" for i in range(len(shape)))


def band_position(a: int, b: int, c: int) -> str:
    """With no tag to say: two equal neighbours are a square image; otherwise the shorter end is the bands."""
    shorter_end_is_a_side = min(a, c) > 16 and b not in (a, c) and b * b < a * c  # it is the nearer one to b
    if a == c or shorter_end_is_a_side:
        return "QQQ"
    return "CYX" if b == c or (a != b and a < c) else "YXC"


def stack_axes(shape: Sequence[int], axes: str) -> dict[int, int]:
    """The position and length of each axis that counts slices."""
    return {i: n for i, n in enumerate(shape) if n > 1 and axes[i] not in "YX" + BAND_AXES}


def header_of(shape: Sequence[int], axes: str) -> Header:
    """The header of an array with those axes. Several axes of slices, such as Z and T, count as one."""
    if 0 in shape:
        raise ValueError(f"its shape {tuple(shape)} is empty")
    slices = math.prod(stack_axes(shape, axes).values())
    bands = math.prod(n for n, letter in zip(shape, axes, strict=True) if letter in BAND_AXES)
    return Header(slices if slices > 1 else None, shape[axes.index("Y")], shape[axes.index("X")], bands)


def slice_key(shape: Sequence[int], axes: str, index: int) -> tuple[slice, ...]:
    """What to index an array with to get one slice of the stack, with every axis kept."""
    lengths = stack_axes(shape, axes)
    place = dict(zip(lengths, map(int, np.unravel_index(index, tuple(lengths.values()))), strict=True))
    return tuple(slice(place[i], place[i] + 1) if i in place else slice(None) for i in range(len(shape)))


def to_hwc(array: np.ndarray, axes: str) -> np.ndarray:
    """One slice with those axes, as (H, W, C)."""
    array = np.moveaxis(array, [axes.index("Y"), axes.index("X")], [0, 1])
    return array.reshape(*array.shape[:2], -1)
