"""One image file <-> one array in physical units: an image (H, W, C), or a stack of them (N, H, W, C).

Each format is decoded by its field's own library. This package adds what the file's tags ask for (orientation, colours,
scale, no-data), and writes an output so that it lies exactly over its input. A new format is one file with a function
that returns an `Opened`, a row in FORMATS, and its suffixes in `names.py`.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from threading import Lock

import numpy as np

from stochflow import UserError
from stochflow.formats import dicom, fits, fits_output, gdal, nifti, npy, pictures, tiff, tiff_output
from stochflow.formats.arrays import as_numbers, check_bands, pick_bands, with_nan
from stochflow.formats.headers import MAX_BANDS, MAX_PIXELS, MAX_VALUES, Header, Opened, check_size
from stochflow.formats.names import JPEG, SUFFIXES, advice, format_of, is_image, is_sidecar, sidecars, stem
from stochflow.formats.pictures import viewable

__all__ = [
    "JPEG", "MAX_BANDS", "MAX_PIXELS", "MAX_VALUES", "SUFFIXES", "Header", "advice", "as_numbers", "check_size",
    "decode", "header", "is_image", "is_sidecar", "read_palette", "sidecars", "stem", "viewable",
    "with_nan", "write_image",
]  # fmt: skip

# A writer takes (path without a suffix, image, input, pages). It returns None if the input has nothing to pass on.
Reader = Callable[[Path, str | None], Opened]
Writer = Callable[[Path, np.ndarray, Path, str | None], Path | None]
FORMATS: dict[str, tuple[Reader, Writer | None]] = {
    "picture": (pictures.open_picture, tiff_output.write_like_picture),
    "npy": (npy.open_npy, None),
    "tiff": (tiff.open_tiff, tiff_output.write_like_tiff),
    "jpeg2000": (gdal.open_jpeg2000, tiff_output.write_like_jpeg2000),
    "fits": (fits.open_fits, fits_output.write_fits),
    "nifti": (nifti.open_nifti, nifti.write_nifti),
    "dicom": (dicom.open_dicom, tiff_output.write_like_dicom),
}
OPENING = Lock()


def header(path: Path, pages: str | None = None) -> Header:
    """A file's shape and pixel size, without decoding any pixel."""
    with errors_naming(path):
        return open_file(path, pages).header


def decode(
    path: Path, pages: str | None = None, index: int | None = None, bands: Sequence[int] | None = None
) -> np.ma.MaskedArray:
    """A file's image (H, W, C) in physical units, with no-data masked. `bands` picks some of its bands, in any order.

    A stack gives (N, H, W, C), or the slice `index` alone. See `stochflow.read_image` for `pages`.
    """
    with errors_naming(path):
        file, lock = (open_file(path, pages), Lock()) if index is None else open_stack(path, pages)
        slices, height, width, count = file.header[:4]
        if index is not None and not 0 <= index < (slices or 1):
            raise ValueError(f"it has slices 0 to {(slices or 1) - 1}, and no slice {index}")
        if bands and file.read_bands:
            check_size(height, width, len(bands))
            return as_numbers(file.read_bands(bands), path)
        check_size(height, width, max(count, len(bands or ())), (slices or 1) if index is None else 1)

        def read(number: int) -> np.ma.MaskedArray:
            with lock:
                image = file.read(number)
            return as_numbers(pick_bands(image, check_bands(bands, image.shape[2])), path)

        return read(index or 0) if slices is None or index is not None else stacked(read, slices)


def stacked(read: Callable[[int], np.ma.MaskedArray], slices: int) -> np.ma.MaskedArray:
    """All slices in one array, which is filled as they are read so that none is held twice."""
    for number in range(slices):
        image = read(number)
        if number == 0:
            stack = np.ma.asarray(np.empty((slices, *image.shape), image.dtype))
        stack[number] = image
    return stack


def read_palette(path: Path) -> tuple[np.ndarray, np.ndarray] | None:
    """The indices (H, W, 1) of a file with a palette, and the colours (H, W, 3) that they show. None if it has none."""
    with errors_naming(path):
        file = open_file(path, None)
    if file.read_indices is None:
        return None
    colours = decode(path, bands=[0, 0, 0] if file.header.bands == 1 else None)  # a gray palette decodes to one band
    return np.ma.array(file.read_indices(), mask=np.ma.getmaskarray(colours)[..., :1]), colours


def write_image(folder: Path, name: str, image: np.ndarray, like: Path | None = None, pages: str | None = None) -> Path:
    """Save an image (H, W, C) or a stack (N, H, W, C) losslessly. No-data is NaN in floats, and masked in integers.

    The file is folder/name.png for 8-bit gray or RGB, and folder/name.tif for anything else. With `like`, the file that
    the image was translated from, it takes that file's format and coordinates if it has any, and lies exactly over it.
    """
    base = folder / name
    base.parent.mkdir(parents=True, exist_ok=True)
    if like and (write := FORMATS[format_of(like) or "picture"][1]) and (path := write(base, image, like, pages)):
        return path
    return pictures.write_png(base, image) if viewable(image) else tiff_output.write_plain(base, image)


def open_file(path: Path, pages: str | None) -> Opened:
    if pages not in (None, "bands", "slices"):
        raise ValueError(f'pages is "bands" or "slices", not {pages!r}')
    kind = "dicom" if path.name.upper() == "DICOMDIR" else format_of(path)  # a disc's index is listed as no image
    file = FORMATS[kind or "picture"][0](path, pages)
    check_size(file.header.height, file.header.width, 1)
    check_size(1, 1, file.header.bands)
    return file


def open_stack(path: Path, pages: str | None) -> tuple[Opened, Lock]:
    """Open a file once for all its slices, and again when it has changed. Its readers take turns through the lock."""
    status = path.stat()
    # Two writes within one tick of the file system's clock leave the same stamp, so wait until that tick is over.
    tick = 0.02 if status.st_ctime_ns % 10**9 else 2
    if 0 <= (age := time.time() - status.st_ctime) < tick:
        time.sleep(tick - age)
    stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, os.getpid())
    with OPENING:
        return open_stamped(path.absolute(), pages, stamp + tuple(p.stat().st_ctime_ns for p in sidecars(path)))


@lru_cache(maxsize=16)
def open_stamped(path: Path, pages: str | None, stamp: tuple[int, ...]) -> tuple[Opened, Lock]:
    return open_file(path, pages), Lock()


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """Each library has its own ways to report a damaged file. Turn them all into a UserError that names the file."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).removeprefix(f"{path}: ").splitlines()) or type(error).__name__
        raise UserError(f"{path}: {cause}") from error
