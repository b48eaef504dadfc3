"""FITS, through astropy. Its rows are stored bottom first."""

import math
import re
from itertools import product
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import numpy as np

from stochflow.cli import need
from stochflow.formats import packed
from stochflow.formats.arrays import calibrated, from_chunks, without_value
from stochflow.formats.headers import Opened, header_of, page_axis, slice_key
from stochflow.formats.planes import Axes, nodata_code, slice_axes, stored_chunks

AXES = "SFAXES"  # our own keyword, as FITS has none that tells channels from slices
# Keywords that describe the input's layout or values, or that point to its other extensions.
STALE = re.compile(
    r"SIMPLE|XTENSION|BITPIX|NAXIS\d*|EXTEND|NEXTEND|[PG]COUNT|EXTNAME|EXTVER|INHERIT|CHECKSUM|DATASUM|SFAXES|"
    r"BZERO|BSCALE|BLANK|BUNIT|DATAM(IN|AX)|(CPDIS|CPERR|DP|D2IM)(\d|DIS|ERR|EXT).*"
)
HIGHER_AXES = re.compile(r"(WCSAXES|C(TYPE|UNIT|RVAL|RPIX|DELT|ROTA)[3-9]|(PC|CD|PV|PS)([3-9]_\d+|\d_[3-9]))[A-Z]?")


def find_image(path: Path) -> tuple[int, Any]:
    """The number and header of a file's first image. An extension's header is completed from the primary one."""
    fits = need("astropy.io.fits", "FITS")
    with packed.stream(path) as file:
        if file.read(6) != b"SIMPLE":
            raise ValueError("not an image, or not of the kind that its name says")
        file.seek(0)
        primary = fits.Header.fromfile(file)
    if primary["NAXIS"] >= 2 and not primary.get("GROUPS"):
        return 0, primary
    with fits.open(path.absolute(), do_not_scale_image_data=True) as units:
        images = [(i, unit) for i, unit in enumerate(units) if i and unit.is_image and unit.header["NAXIS"] >= 2]
        if not images:
            raise ValueError("it holds no image, only tables or spectra")
        number, first = images[0]
        if sum(unit.name == first.name for _, unit in images) > 1:
            raise ValueError(f"it holds several images named {first.name!r}; save each as a file")
        cards = fits.Header(first.header.cards, copy=True)
        cards.extend([card for card in primary.cards if not STALE.fullmatch(card.keyword)], unique=True)
        return number, cards


def layout(cards: Any, pages: str | None) -> tuple[tuple[int, ...], str]:
    """The shape of a FITS image as NumPy has it, and the letters of its axes."""
    shape = tuple(cards[f"NAXIS{axis}"] for axis in range(cards["NAXIS"], 0, -1))
    if len(cards.get(AXES, "")) == len(shape):
        return shape, cards[AXES]
    return shape, page_axis(math.prod(shape[:-2]), pages) * (len(shape) - 2) + "YX"


def open_fits(path: Path, pages: str | None) -> Opened:
    """Open the first image of a FITS file, top row first, with BZERO and BSCALE applied and BLANK as no-data."""
    (number, cards), contents = find_image(path), packed.unpacking_once(path)
    shape, axes = layout(cards, pages)
    header, bits = header_of(shape, axes), cards["BITPIX"]
    zero, scale = cards.get("BZERO", 0), cards.get("BSCALE", 1)

    def read(index: int) -> np.ndarray:
        fits, key = need("astropy.io.fits", "FITS"), slice_key(shape, axes, index)
        planes = list(product(*(range(n)[part] for n, part in zip(shape[:-2], key, strict=False))))
        with contents() as file, fits.open(file, memmap=False, do_not_scale_image_data=True) as units:

            def chunk(rows: slice) -> np.ndarray:
                from_bottom = slice(header.height - rows.stop, header.height - rows.start)
                parts = [units[number].section[(*plane, from_bottom)].reshape(-1, header.width) for plane in planes]
                return np.dstack(parts)[::-1]

            stored = from_chunks(header[1:4], chunk)
        image = without_value(stored, cards.get("BLANK") if bits > 0 else None)
        if bits > 8 and (zero, scale) == (2 ** (bits - 1), 1):  # FITS's way to store unsigned integers
            stored ^= np.iinfo(stored.dtype).min
            return np.ma.array(stored.view(f"u{stored.itemsize}"), mask=np.ma.getmask(image))
        return image if (zero, scale) == (0, 1) else calibrated(image, [zero, scale])

    return Opened(header, read)


def output_axes(image: np.ndarray, shape: tuple[int, ...], letters: str) -> tuple[Axes, bool]:
    """An output's axes before Y and X, and whether its input's are all among them, under the same numbers."""
    stored, channels = header_of(shape, letters), image.shape[-1]
    axes = [("C" if letter == "C" and n > 1 else "Z", n) for letter, n in zip(letters, shape[:-2], strict=False)]
    new_axis = [("C", channels)] if channels > 1 else []
    if stored.slices == (len(image) if image.ndim == 4 else None):
        if stored.bands == 1:
            return new_axis + axes, True
        if stored.bands == channels and ("C", channels) in axes:
            return axes, True
    return new_axis + slice_axes(image, []), False


def write_fits(base: Path, image: np.ndarray, like: Path, pages: str | None) -> Path:
    """Save base.fits with the keywords and world coordinates of `like`."""
    fits, path, (_, old) = need("astropy.io.fits", "FITS"), Path(f"{base}.fits"), find_image(like)
    shape, letters = layout(old, pages)
    axes, kept = output_axes(image, shape, letters)
    dtype, code = nodata_code(image)
    dtype = np.dtype({"int8": "int16", "float16": "float32"}.get(dtype.name, dtype))
    zero = 2 ** (8 * dtype.itemsize - 1) if dtype.kind == "u" and dtype.itemsize > 1 else 0
    lengths = [image.shape[-2], image.shape[-3], *(n for _, n in reversed(axes))]
    cards = fits.Header({"SIMPLE": True, "BITPIX": dtype.itemsize * (-8 if dtype.kind == "f" else 8)})
    cards.update({"NAXIS": len(lengths)} | {f"NAXIS{axis}": n for axis, n in enumerate(lengths, 1)})
    cards.update({"BSCALE": 1, "BZERO": zero} if zero else {})
    cards.update({"BLANK": code - zero} if code is not None and dtype.kind != "f" else {})
    cards[AXES] = "".join(letter for letter, _ in axes) + "YX", "axes, last first: C channels, Z slices"
    for card in old.cards:
        card.verify("silentfix+ignore")
        if not STALE.fullmatch(card.keyword) and (kept or not HIGHER_AXES.fullmatch(card.keyword)):
            cards.append(card, end=True)
    if image.shape[-3:-1] != shape[-2:]:
        zoom_wcs(cards, {1: shape[-1] / image.shape[-2], 2: shape[-2] / image.shape[-3]})
    path.unlink(missing_ok=True)  # astropy would append to it
    with fits.StreamingHDU(str(path.absolute()), cards) as file:
        for chunk in stored_chunks(image[..., ::-1, :, :], axes, dtype, code):
            file.write((chunk ^ dtype.type(zero)).view(f"i{dtype.itemsize}") if zero else chunk)
    return path


def zoom_wcs(cards: Any, zoom: dict[int, float]) -> None:
    """Adjust every world coordinate system in a header for pixels that are `zoom[axis]` times as large."""
    for system, axis in product(["", *ascii_uppercase], zoom):
        if any(f"{key}{axis}{system}" in cards for key in ("CRPIX", "CRVAL", "CTYPE", "CDELT")):
            cards[f"CRPIX{axis}{system}"] = (cards.get(f"CRPIX{axis}{system}", 0) - 0.5) / zoom[axis] + 0.5
            if f"CDELT{axis}{system}" in cards or not any(re.fullmatch(rf"CD\d_\d{system}", key) for key in cards):
                cards[f"CDELT{axis}{system}"] = cards.get(f"CDELT{axis}{system}", 1) * zoom[axis]
    for key in list(cards):
        if found := re.fullmatch(r"(CD|PC)0*(\d)(?:_|00)(\d)[A-Z]?", key):  # CDELT has scaled each row of PC already
            cards[key] *= zoom.get(int(found[3]), 1) / (zoom.get(int(found[2]), 1) if found[1] == "PC" else 1)
        elif found := re.fullmatch(r"([AB])P?_(\d+)_(\d+)", key):  # SIP's polynomials of distortion, in pixels
            cards[key] *= zoom[1] ** int(found[2]) * zoom[2] ** int(found[3]) / zoom[1 if found[1] == "A" else 2]
