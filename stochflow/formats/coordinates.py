"""Where a raster's pixels lie on the ground, also once it is turned upright or resized.

A `crs` is rasterio's coordinate system, and a `transform` its affine map from (column, row) to (x, y).
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from stochflow.cli import need
from stochflow.formats.headers import Grid, Header, pixel_size

EARTH_RADIUS = 6_371_008.8  # metres, on average


def grid_of(crs: Any, transform: Any, stored: Header, orientation: int) -> Grid | None:
    """The grid in (x, y) of a stored image once it is upright. None if the transform places it nowhere."""
    counts_pixels = not crs and tuple(transform)[:6] == (1, 0, 0, 0, -1, 0)
    if counts_pixels or transform.is_degenerate:
        return None
    shape = (stored.width, stored.height) if orientation in (5, 6, 7, 8) else (stored.height, stored.width)
    to_ground = np.reshape(tuple(transform), (3, 3))[:2] @ pixel_map(shape, stored, orientation)
    origin, down, right = (tuple((to_ground @ point).tolist()) for point in [(0.5, 0.5, 1), (0, 1, 0), (1, 0, 0)])
    return Grid(system_name(crs.to_wkt()) if crs else "", origin, down, right)


@lru_cache
def system_name(wkt: str) -> str:
    """One name for all spellings of a coordinate system: its EPSG code, or else its PROJ string. Height is ignored."""
    rasterio = need("rasterio", "a georeferenced image")
    crs = rasterio.CRS.from_wkt(wkt)
    parts = crs.to_dict(projjson=True).get("components")
    if parts:
        crs = rasterio.CRS.from_dict(parts[0])
    if not (crs.is_projected or crs.is_geographic):  # a local system, which says nothing of where it lies
        return ""
    code = crs.to_epsg()
    if code is None and crs.to_proj4():  # the PROJ string leaves out names and the order of the axes
        code = rasterio.CRS.from_proj4(crs.to_proj4()).to_epsg()
    return f"EPSG:{code}" if code else crs.to_proj4().replace(" +no_defs=True", "") or wkt


def ground_size(crs: Any, transform: Any, stored: Header) -> tuple[float, float] | None:
    """A stored pixel's height and width in metres. Degrees are converted at the latitude of the scene's centre."""
    if not crs or crs.units_factor[0] == "unknown":
        return None
    t, east = transform, crs.units_factor[1]  # metres or radians to a unit of the CRS
    north = east
    if crs.is_geographic:
        latitude = north * (t.f + t.d * stored.width / 2 + t.e * stored.height / 2)
        east, north = east * EARTH_RADIUS * math.cos(latitude), north * EARTH_RADIUS
    return pixel_size(math.hypot(t.b * east, t.e * north), math.hypot(t.a * east, t.d * north))


def pixel_map(shape: Sequence[int], stored: Header, orientation: int) -> np.ndarray:
    """The matrix from (column, row, 1) in an upright image of that shape to the same place in the stored image."""
    unit = np.diag([1 / shape[1], 1 / shape[0], 1])
    if orientation in (2, 3, 6, 7):
        unit[0] = unit[2] - unit[0]
    if orientation in (3, 4, 7, 8):
        unit[1] = unit[2] - unit[1]
    matrix = unit[[1, 0, 2] if orientation in (5, 6, 7, 8) else [0, 1, 2]] * [[stored.width], [stored.height], [1]]
    return np.where(np.isclose(matrix, matrix.round(), 1e-14, 0), matrix.round(), matrix)  # 49 * (1 / 49) is not 1


def moved_rpcs(rpcs: dict[str, Any], to_output: np.ndarray) -> dict[str, Any]:
    """Rational polynomial coefficients for the output's pixels. They count from the centre of the first pixel."""
    moved = dict(rpcs)
    for new, (by_column, by_row, shift) in zip(("samp", "line"), to_output[:2], strict=True):
        old, factor = ("samp", by_column) if by_column else ("line", by_row)
        moved |= {f"{new}_{part}_coeff": rpcs[f"{old}_{part}_coeff"] for part in ("num", "den")}
        moved[f"{new}_off"] = float((rpcs[f"{old}_off"] + 0.5) * factor + shift - 0.5)
        moved[f"{new}_scale"] = float(rpcs[f"{old}_scale"] * factor)
    return moved
