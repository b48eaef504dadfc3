"""Writing FITS, with those keywords of the input that are still true of its translation.

An output shows the input's sky in the target's units. So it keeps coordinates, the object and credits, and nothing that
is not listed here: filters, zero points, gains and the like have too many spellings to be listed and left out.
"""

import re
from itertools import product
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import numpy as np

from stochflow.cli import need
from stochflow.formats.fits import AXES, find_images, layout
from stochflow.formats.headers import header_of
from stochflow.formats.planes import Axes, nodata_code, slice_axes, stored_chunks

STILL_TRUE = re.compile(
    # World coordinates. A last letter names an alternative system.
    r"(WCSAXES|WCSNAME|C(TYPE|UNIT|RVAL|RPIX|DELT|ROTA|NAME|RDER|SYER)\d|(PC|CD|PV|PS)\d+_\d+)[A-Z]?|"
    r"(LONPOLE|LATPOLE|RADESYS|EQUINOX)[A-Z]?|RADECSYS|EPOCH|(PC|CD)00\d00\d|PROJP\d|"
    # Distortions in the conventions of SIP and IRAF, and the plate solutions of the Digitized Sky Survey.
    r"[AB]P?_(ORDER|\d+_\d+)|WCSDIM|WAT\d_\d+|"
    r"PLT(RA[HMS]|DEC(SN|[DMS])|SCALE|LABEL)|PLATEID|PPO\d|AMD(RE)?[XY]\d+|CNPIX[12]|[XY]PIXELSZ|"
    # When the sky was seen and from where, which some coordinates depend on.
    r"(DATE|MJD)[-_](OBS|BEG|AVG|END)|TIME-OBS|TIME(SYS|UNIT)|(DATE|M?JD)REF[IF]?|TREFPOS|OBSGEO-[XYZLBH]|"
    r"(DSUN|RSUN|HGL[NT]|CRL[NT])_OBS|RSUN_REF|"
    # The object and the credits. Copyright notices are in comments, with or without a keyword.
    r"OBJECT|TARGNAME|(OBJCT|OBJ)?(RA|DEC)|(RA|DEC)_TARG|"
    r"ORIGIN|OBSERVER|AUTHOR|REFERENC|CREDIT|COPYRI?GHT|LICENSE|PROPOSID|OBS_?ID|COMMENT|"
)
IN_PIXELS = re.compile(r"PIXSCALE|(PIXSCAL|SECPIX)[12]?|(DATA|TRIM|BIAS|CCD|DET)SEC|DETSIZE|LTV[12]|LTM[12]_[12]")
HIGHER_AXES = re.compile(  # in PVi_m and PSi_m, only i is an axis
    r"(WCSAXES|C(TYPE|UNIT|RVAL|RPIX|DELT|ROTA|NAME|RDER|SYER)[3-9]|(PC|CD|PV|PS)0*[3-9](_|00)\d+|"
    r"(PC|CD)0*\d(_0?|00)[3-9])[A-Z]?|WCSDIM|WAT[3-9]_\d+"
)
SPECTRAL_FRAME = re.compile(r"(RESTFRQ|RESTWAV|SPECSYS|SSYSOBS|SSYSSRC|VELOSYS|ZSOURCE)[A-Z]?|RESTFREQ|VELREF")
SPECTRAL_TYPES = ("FREQ", "ENER", "WAVN", "VRAD", "WAVE", "VOPT", "ZOPT", "AWAV", "VELO", "FELO", "BETA")


def write_fits(base: Path, image: np.ndarray, like: Path, pages: str | None) -> Path | None:
    """Save base.fits over the same sky as `like`. If that has an extension for each detector, so has the output."""
    fits, path, inputs = need("astropy.io.fits", "FITS"), Path(f"{base}.fits"), find_images(like)
    if len(inputs) > 1 and image.shape[:-3] != (len(inputs),):
        return None  # there is no telling which detector's coordinates apply
    primary = fits.getheader(like.absolute())
    path.unlink(missing_ok=True)  # astropy would append to it
    for unit, output in zip(inputs, image if len(inputs) > 1 else [image], strict=True):
        old = unit.cards.copy()
        if primary["NAXIS"] < 2:  # a primary header without an image speaks for all extensions
            old.extend(primary, unique=True)
        append_image(path, output, old, pages, as_extension=len(inputs) > 1)
    return path


def append_image(path: Path, image: np.ndarray, old: Any, pages: str | None, as_extension: bool) -> None:
    """Add an image or a cube to a FITS file. `old` is the header of the image that it was translated from."""
    fits, (shape, letters) = need("astropy.io.fits", "FITS"), layout(old, pages)
    axes, same_axes = output_axes(image, shape, letters)
    resized = image.shape[-3:-1] != shape[-2:]
    dtype, code = nodata_code(image)
    dtype = np.dtype({"int8": "int16", "float16": "float32"}.get(dtype.name, dtype))
    zero = 2 ** (8 * dtype.itemsize - 1) if dtype.kind == "u" and dtype.itemsize > 1 else 0
    lengths = [image.shape[-2], image.shape[-3], *(n for _, n in reversed(axes))]

    cards = fits.Header({"XTENSION": "IMAGE"} if as_extension else {"SIMPLE": True})
    cards["BITPIX"] = dtype.itemsize * (-8 if dtype.kind == "f" else 8)
    cards.update({"NAXIS": len(lengths)} | {f"NAXIS{axis}": n for axis, n in enumerate(lengths, 1)})
    if as_extension:
        cards.update({"PCOUNT": 0, "GCOUNT": 1} | {key: old[key] for key in ("EXTNAME", "EXTVER") if key in old})
    cards.update({"BSCALE": 1, "BZERO": zero} if zero else {})
    cards.update({"BLANK": code - zero} if code is not None and dtype.kind != "f" else {})
    cards[AXES] = "".join(letter for letter, _ in axes) + "YX", "axes, last first: C channels, Z slices"
    cards.extend(true_cards(old, same_axes, resized), end=True)
    cards.add_history("Translated by stochflow. Any comments describe the input.")
    if resized:
        zoom = {1: shape[-1] / image.shape[-2], 2: shape[-2] / image.shape[-3]}
        zoom_wcs(cards, zoom)
        zoom_plate_solution(cards, zoom)

    with fits.StreamingHDU(str(path.absolute()), cards) as file:
        for chunk in stored_chunks(image[..., ::-1, :, :], axes, dtype, code):
            file.write((chunk ^ dtype.type(zero)).view(f"i{dtype.itemsize}") if zero else chunk)


def true_cards(old: Any, same_axes: bool, resized: bool) -> list[Any]:
    """The cards of an input's header that hold for its output, once the coordinates are adjusted to its size."""
    for card in old.cards:
        card.verify("silentfix+ignore")
    kept = [card for card in old.cards if STILL_TRUE.fullmatch(card.keyword)]
    if not same_axes:
        kept = [card for card in kept if not HIGHER_AXES.fullmatch(card.keyword)]
    if not resized:
        kept += [card for card in old.cards if IN_PIXELS.fullmatch(card.keyword)]
    axis_types = [str(card.value) for card in kept if card.keyword.startswith("CTYPE")]
    if any(name.startswith(SPECTRAL_TYPES) for name in axis_types):  # otherwise these only name the source's band
        kept += [card for card in old.cards if SPECTRAL_FRAME.fullmatch(card.keyword)]
    return kept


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


def zoom_plate_solution(cards: Any, zoom: dict[int, float]) -> None:
    """Adjust a Digitized Sky Survey plate solution for pixels that are `zoom[axis]` times as large.

    Its polynomials take the distance from the plate's centre, PPO3 - (CNPIX1 + x - 0.5) * XPIXELSZ, and likewise in y.
    The corner CNPIX1 has to be a whole number of pixels, so it is moved into PPO3.
    """
    for axis, centre, corner, size in [(1, "PPO3", "CNPIX1", "XPIXELSZ"), (2, "PPO6", "CNPIX2", "YPIXELSZ")]:
        if centre in cards and size in cards:
            cards[centre] -= cards.get(corner, 0) * cards[size]
            cards[corner] = 0
        if size in cards:
            cards[size] *= zoom[axis]
