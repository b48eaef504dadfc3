"""Where the pixels of a FITS image lie on the sky, as points on the unit sphere."""

import re
from typing import Any

import numpy as np

from stochflow.cli import need
from stochflow.formats.headers import Grid

PROJECTIONS = [("RA---TAN", "DEC--TAN"), ("RA---SIN", "DEC--SIN")]
LINEAR = re.compile(r"(CR(VAL|PIX|OTA)|CDELT|(CD|PC)[12]_)[12]|L(ON|AT)POLE")
# Distortions, and an old spelling of the matrix. Partners often differ in whether they have kept these.
UNUSUAL = re.compile(r"PV[12]_\d+|[AB]_ORDER|C[PQ]DIS\d|D2IM.*|AMDX1|(PC|CD)00[12]00[12]")


def has_plain_coordinates(cards: Any) -> bool:
    """Does a header give right ascension and declination in degrees of J2000, in a projection without distortion?"""
    return (
        (cards.get("CTYPE1"), cards.get("CTYPE2")) in PROJECTIONS
        and all(key in cards for key in ("CRVAL1", "CRVAL2", "CRPIX1", "CRPIX2"))
        and any(key in cards for key in ("CDELT1", "CD1_1", "CD1_2"))
        and not (cards["CD?_?"] and cards["PC?_?"])  # programs disagree on which of two matrices counts
        and all(str(cards.get(key, "deg")).lower().startswith("deg") for key in ("CUNIT1", "CUNIT2"))
        and cards.get("EQUINOX", cards.get("EPOCH", 2000)) == 2000
        and cards.get("RADESYS", cards.get("RADECSYS", "ICRS")) in ("ICRS", "FK5")
        and not any(cards[key] for key in cards if UNUSUAL.fullmatch(key))
    )


def sky_grid(cards: Any, height: int, width: int) -> Grid | None:
    """The grid of an image that is read top row first. None unless its coordinates are plain and make sense.

    The grid is fitted to the four outer corners. So images that cover the same sky agree exactly, whatever the size of
    their pixels and however much the sphere curves between the corners.
    """
    try:
        if not has_plain_coordinates(cards):
            return None
        numbers = {key: float(cards[key]) for key in cards if LINEAR.fullmatch(key)}
        wcs = need("astropy.wcs", "FITS").WCS(numbers | {key: cards[key] for key in ("CTYPE1", "CTYPE2")}, fix=False)
        columns, rows = np.meshgrid([0.5, width + 0.5], [height + 0.5, 0.5])
        ra, dec = np.radians(wcs.wcs_pix2world(columns, rows, 1))
    except (ValueError, TypeError, need("astropy.io.fits", "FITS").VerifyError):
        return None
    corners = np.dstack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)])
    down = (corners[1] - corners[0]).mean(axis=0) / height
    right = (corners[:, 1] - corners[:, 0]).mean(axis=0) / width
    if not np.linalg.norm(np.cross(down, right)) > 0:  # a corner is off the sphere, or the pixels have no area
        return None
    origin = corners.mean(axis=(0, 1)) - down * (height - 1) / 2 - right * (width - 1) / 2
    return Grid("sky", tuple(origin.tolist()), tuple(down.tolist()), tuple(right.tolist()))
