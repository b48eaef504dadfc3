"""Reading FITS, through astropy. Its rows are stored bottom first."""

import math
import re
from functools import cache
from itertools import product
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from stochflow.cli import need, note
from stochflow.formats import packed
from stochflow.formats.arrays import calibrated, from_chunks, without_value
from stochflow.formats.headers import Opened, header_of, page_axis, slice_key
from stochflow.formats.sky import sky_grid

AXES = "SFAXES"  # our own keyword, as FITS has none that tells channels from slices
NOTING = Lock()  # files are opened by several threads at once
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

    @property
    def fineness(self) -> int:
        """It is 0 for bytes, 1 for wider integers, and 2 for floats, which may be stored as scaled integers."""
        bits, _, scale = storage(self.cards)
        return 2 if bits < 0 or scale != 1 else int(bits > 8)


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
    others = [image for image in science if is_supplement(image, science[0])]
    if others:
        with NOTING:
            note_passed_over(frozenset(image.name or "unnamed" for image in others))
    return [image for image in science if not is_supplement(image, science[0])]


def is_supplement(image: Unit, first: Unit) -> bool:
    """Is it something that comes with a file's first science image, such as a model, and not a further detector?"""
    if "SCI" in image.name or (image.name and image.kind == first.kind):
        return False
    return "SCI" in first.name or image.fineness < first.fineness  # a file that labels its science has no other


@cache
def note_passed_over(names: frozenset[str]) -> None:
    """Say which extensions are not read, once for each set of names."""
    listed = ", ".join(sorted(names))
    note(f"FITS extensions beside the science image are passed over ({listed}). To use one, save it as a file.")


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

    if len(images) > 1:  # each detector lies elsewhere, so they have no one grid
        return Opened(header._replace(slices=len(images)), read)
    return Opened(header._replace(grid=sky_grid(images[0].cards, header.height, header.width)), read)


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
