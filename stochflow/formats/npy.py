"""NumPy's .npy files, whose axes are known only by their lengths."""

from pathlib import Path
from threading import Lock

import numpy as np

from stochflow.formats.headers import Opened, guess_axes, header_of, slice_key, to_hwc

# NumPy reads a header with Python's own parser, which in early 3.11 releases can fail if two threads use it at once.
PARSING = Lock()


def open_npy(path: Path, pages: str | None) -> Opened:
    """Open an image (H, W), (H, W, C) or (C, H, W), or a stack (N, H, W, C) or (N, C, H, W)."""
    with PARSING:
        shape = np.lib.format.open_memmap(path, mode="r").shape
    axes = guess_axes(shape, pages)
    header = header_of(shape, axes)

    def read(index: int) -> np.ndarray:
        with PARSING:
            array = np.load(path, mmap_mode="r" if header.slices else None)
        if header.slices:
            array = np.array(array[slice_key(shape, axes, index)])
        if not array.dtype.isnative:
            array = array.byteswap(inplace=True).view(array.dtype.newbyteorder("="))
        return to_hwc(array, axes)

    return Opened(header, read)
