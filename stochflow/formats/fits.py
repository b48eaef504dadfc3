"""Reading FITS, through astropy. Its rows are stored bottom first."""

import math
import re
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stochflow.cli import need
from stochflow.formats import packed
from stochflow.formats.arrays import calibrated, from_chunks, without_value
from stochflow.formats.headers import Opened, header_of, page_axis, slice_key

AXES = "SFAXES"  # our own keyword, as FITS has none that tells channels from slices
# A word in the name of an extension that describes another image: its errors, weights, flags, distortion and so on.
AUXILIARY = re.compile(
    r"(?<![A-Z])(ERR(OR)?|UNC(ERT[A-Z]*)?|SIGMA|RMS|NOISE|STD(D?EV)?|STAT|(I|INV)?VAR(IANCE)?|WHT|WGT|WEIGHT|"
    r"MASK|MSK|BPM|DQ|QUAL(ITY)?|FLAG|FLG|COV(ERAGE)?|EXP(OSURE)?|CON|CTX|BKG|BACKGROUND|PSF|WCSDVARR|D2IMARR|"
    r"THUMB(NAIL)?|PREVIEW)(S|MAP)?(?![A-Z])"
)


class Unit(NamedTuple):
    """One image in a FITS file: the primary array or an extension."""

    number: int
    name: str
    cards: Any  # its astropy header

    @property
    def kind(self) -> str:
        """Its name without numbers, so that CCD1 and CCD2 are of one kind."""
        return re.sub(r"\d", "", self.name)


def all_images(path: Path) -> list[Unit]:
    """The parts of a file that hold pixels, and not a table, a spectrum or only a header."""
    with packed.stream(path) as file:
        if file.read(6) != b"SIMPLE":
            raise ValueError("not an image, or not of the kind that its name says")
    images = []
    with need("astropy.io.fits", "FITS").open(path.absolute(), do_not_scale_image_data=True) as units:
        try:
            for number, unit in enumerate(units):
                if unit.is_image and len(unit.shape) >= 2 and 0 not in unit.shape:
                    images.append(Unit(number, unit.name.upper(), unit.header))
        except OSError as error:
            if not images or "END card" not in str(error):  # some programs leave other bytes after the last image
                raise
    return images


def find_images(path: Path) -> list[Unit]:
    """A file's science images, without the errors, weights and masks that come with them."""
    images = all_images(path)
    if not images:
        raise ValueError("it holds no image, only tables or spectra")
    science = [image for image in images if not AUXILIARY.search(image.name)]
    if not science:  # a file of weights, say
        return [image for image in images if image.kind == images[0].kind]
    if "SCI" in science[0].name:  # a file that labels its science images has no others
        return [image for image in science if "SCI" in image.name]
    return science


def layout(cards: Any, pages: str | None) -> tuple[tuple[int, ...], str]:
    """The shape of a FITS image as NumPy has it, and the letters of its axes."""
    shape = tuple(cards[f"NAXIS{axis}"] for axis in range(cards["NAXIS"], 0, -1))
    if len(cards.get(AXES, "")) == len(shape):
        return shape, cards[AXES]
    return shape, page_axis(math.prod(shape[:-2]), pages) * (len(shape) - 2) + "YX"


def require_one_stack(images: list[Unit], pages: str | None) -> None:
    """Refuse several images unless they can be slices of a stack, and their names or `pages` say that they are."""
    names = ", ".join(image.name or "unnamed" for image in images[:4])
    if len(images) > 4:
        names += ", ..."
    headers = {header_of(*layout(image.cards, pages)) for image in images}
    if len(headers) > 1 or headers.pop().slices:
        raise ValueError(f"its images ({names}) are cubes or differ in shape; save each one that you need as a file")
    named_alike = all(image.name and image.kind == images[0].kind for image in images)
    if not named_alike and pages != "slices":
        raise ValueError(
            f"it holds several images ({names}); save each one that you need as a file, or add --pages slices "
            '(pages="slices" in Python) if they are all alike, as detectors are'
        )


def open_fits(path: Path, pages: str | None) -> Opened:
    """Open a FITS file, top row first. A file with an extension for each detector is a stack of them."""
    images, contents = find_images(path), packed.unpacking_once(path)
    if len(images) > 1:
        require_one_stack(images, pages)
    header = header_of(*layout(images[0].cards, pages))
    stored_alike = len({storage(image.cards) for image in images}) == 1

    def read(index: int) -> np.ndarray:
        image, index = (images[index], 0) if len(images) > 1 else (images[0], index)
        fits, (shape, axes) = need("astropy.io.fits", "FITS"), layout(image.cards, pages)
        key = slice_key(shape, axes, index)
        planes = list(product(*(range(n)[part] for n, part in zip(shape[:-2], key, strict=False))))
        with contents() as file, fits.open(file, memmap=False, do_not_scale_image_data=True) as units:
            section = units[image.number].section

            def chunk(rows: slice) -> np.ndarray:
                from_bottom = slice(header.height - rows.stop, header.height - rows.start)
                return np.dstack([section[(*plane, from_bottom)].reshape(-1, header.width) for plane in planes])[::-1]

            stored = from_chunks(header[1:4], chunk)
        return in_physical_units(stored, image.cards, keep_integers=stored_alike)

    return Opened(header._replace(slices=len(images)) if len(images) > 1 else header, read)


def storage(cards: Any) -> tuple[int, float, float]:
    """An image's BITPIX, BZERO and BSCALE."""
    return cards["BITPIX"], cards.get("BZERO", 0), cards.get("BSCALE", 1)


def in_physical_units(stored: np.ndarray, cards: Any, keep_integers: bool) -> np.ndarray:
    """Stored values with BZERO and BSCALE applied, and BLANK as no-data. It may overwrite them."""
    bits, zero, scale = storage(cards)
    image = without_value(stored, cards.get("BLANK") if bits > 0 else None)
    if keep_integers and (zero, scale) == (0, 1):
        return image
    if keep_integers and bits > 8 and (zero, scale) == (2 ** (bits - 1), 1):  # FITS's way to store unsigned integers
        stored ^= np.iinfo(stored.dtype).min
        return np.ma.array(stored.view(f"u{stored.itemsize}"), mask=np.ma.getmask(image))
    return calibrated(image, [zero, scale])
