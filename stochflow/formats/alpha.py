"""Is a band that a raster tags as alpha really transparency? Writers tag any fourth band so by default."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stochflow.formats.arrays import check_bands, with_mask

SMALLEST_CORE = 0.1  # the share of a feathered cut-out that is opaque
MOST_PEAKS = 0.001  # the share of its soft edge that may lie above all four neighbours

Take = Callable[[list[int]], np.ndarray]  # from the numbers of stored bands to their values (H, W, C)


class AlphaTag(NamedTuple):
    """The band that is tagged as alpha, the value of white, and whether the tag may be no more than a default."""

    band: int
    white: float
    doubtful: bool = False


def transparency(take: Take, tag: AlphaTag) -> np.ndarray | None:
    """Where the tagged band is transparent (H, W, 1), or None if it is a measurement.

    Alpha is opaque in most of its pixels that are not zero, or is feathered. A doubtful or blank band must also hide
    nothing: where it is zero, the bands before it are plain black or white. A doubtful one must be binary too, and not
    blank.
    """
    alpha = take([tag.band])
    opaque = 255 if alpha.max() == 255 else tag.white  # GDAL writes 255 in any number type
    shown, solid = np.count_nonzero(alpha), np.count_nonzero(alpha == opaque)
    if tag.doubtful and not solid == shown > 0:
        return None
    if 2 * solid < shown and not is_feathered(alpha, opaque):
        return None
    clear = alpha == 0
    if tag.doubtful or not shown:
        for band in range(tag.band):
            hidden = take([band])[clear]
            if hidden.any() and (hidden != tag.white).any():
                return None
    return clear


def is_feathered(alpha: np.ndarray, opaque: float) -> bool:
    """Does a band fall smoothly from an opaque core to zero? A stain's noise and dimmer spots make peaks on the way."""
    shown, solid = np.count_nonzero(alpha), np.count_nonzero(alpha == opaque)
    if shown == alpha.size or solid < SMALLEST_CORE * shown:
        return False
    inner = alpha[1:-1, 1:-1]
    peaks = inner < opaque
    for neighbour in (alpha[:-2, 1:-1], alpha[2:, 1:-1], alpha[1:-1, :-2], alpha[1:-1, 2:]):
        peaks &= inner > neighbour
    return bool(np.count_nonzero(peaks) <= MOST_PEAKS * (shown - solid))


def measured_bands(
    take: Take, count: int, tag: AlphaTag | None, bands: Sequence[int] | None
) -> tuple[np.ndarray, list[int], list[int]]:
    """Some or all of the bands other than alpha, masked where that is transparent.

    With them come their numbers in the file, and the numbers of all the bands other than alpha.
    """
    clear = transparency(take, tag) if tag else None
    measured = [band for band in range(count) if not tag or clear is None or band != tag.band]
    numbers = [measured[band] for band in check_bands(bands, len(measured))]
    image = take(numbers) if clear is None else with_mask(take(numbers), lambda rows: clear[rows])
    return image, numbers, measured
