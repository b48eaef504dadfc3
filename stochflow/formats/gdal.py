"""Georeferenced rasters and JPEG 2000, through rasterio and the GDAL within it.

GDAL opens overviews and masks with whichever driver they ask for, and some drivers follow links to other files or to
URLs. So the driver is always named, sidecars are visible only while metadata is read, and masks are opened here.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from stochflow.cli import need, printable
from stochflow.formats.alpha import AlphaTag, Take, measured_bands
from stochflow.formats.arrays import calibrated, row_ranges, with_mask
from stochflow.formats.band_names import with_band_names
from stochflow.formats.coordinates import grid_of, ground_size, moved_rpcs, pixel_map
from stochflow.formats.headers import Header, Opened
from stochflow.formats.names import format_of, sidecars
from stochflow.formats.nodata_tags import without_codes, without_colour

BLOCK_CACHE = 2**27  # bytes; GDAL would take a twentieth of the machine's memory
WARNINGS = Lock()  # Python's warning filters are shared by all threads


class Raster(NamedTuple):
    """What GDAL knows of a file. The sequences have an entry for each band."""

    header: Header
    nodata: Sequence[float]  # NaN for a band that has no such value
    nodata_colour: Sequence[float]  # a pixel is no-data if all its bands have these values; empty if there are none
    scales: Sequence[float]
    offsets: Sequence[float]
    descriptions: list[str]
    alpha: AlphaTag | None
    place: dict[str, Any]  # whichever the file has of crs, transform, gcps and rpcs


@contextmanager
def dataset(path: Path, mode: str = "r", with_sidecars: bool = False, driver: str | None = None) -> Iterator[Any]:
    rasterio = need("rasterio", "a georeferenced image or JPEG 2000")
    driver = driver or ("JP2OpenJPEG" if format_of(path) == "jpeg2000" else "GTiff")
    listing = "TRUE" if with_sidecars else "EMPTY_DIR"
    if with_sidecars and any(other.name.endswith("_RPC.txt") for other in sidecars(path)):
        listing = "FALSE"  # GDAL finds a name in mixed case only by listing the folder, which is slow
    settings = rasterio.Env(
        GDAL_DISABLE_READDIR_ON_OPEN=listing, GDAL_CACHEMAX=BLOCK_CACHE, GDAL_TIFF_INTERNAL_MASK=True
    )
    with settings, path.open(mode + "b") as handle:
        name = str(path.absolute())
        name = name if printable(name) == name else f"/dev/fd/{handle.fileno()}"  # rasterio takes only UTF-8
        try:
            with WARNINGS, warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning):
                file = rasterio.open(name, mode, driver=driver)
            with file:
                if "OVERVIEW_FILE" in map(str.upper, file.tags(ns="OVERVIEWS")):
                    raise ValueError("it links to another file for its overviews; save a copy without them")
                yield file
        except rasterio.errors.RasterioIOError as error:
            cause = str(error.__cause__ or error)
            raise ValueError(cause + " Save it with LZW or DEFLATE compression." * ("codec" in cause)) from error


def describe(path: Path, orientation: int = 1, driver: str | None = None) -> Raster:
    """Read a raster's metadata, from the file and from its .aux.xml, world file, .prj or RPC file.

    The header has the stored image's size, and the grid of the image once it is turned upright from `orientation`.
    """
    with dataset(path, with_sidecars=True, driver=driver) as file:
        transform = None if file.transform.is_identity else file.transform
        crs = file.crs or (projection_beside(path) if transform else None)
        place = {"crs": crs, "transform": transform, "gcps": file.gcps[0] and file.gcps, "rpcs": file.rpcs}
        alpha = None
        if file.count > 1 and file.driver != "GTiff" and file.colorinterp[-1].name == "alpha":
            bits = file.tags(file.count, "IMAGE_STRUCTURE").get("NBITS", 8 * np.dtype(file.dtypes[-1]).itemsize)
            alpha = AlphaTag(file.count - 1, 2 ** int(bits) - 1)
        colour = [float(value) for value in file.tags().get("NODATA_VALUES", "").split()]
        header = Header(None, file.height, file.width, file.count)
        if transform:
            size, grid = ground_size(crs, transform, header), grid_of(crs, transform, header, orientation)
            header = header._replace(pixel_size=size, grid=grid)
        colour, place = colour if len(colour) == file.count else [], {key: v for key, v in place.items() if v}
        nodata = [math.nan if code is None else code for code in file.nodatavals]
        descriptions = [text or "" for text in file.descriptions]
        return Raster(header, nodata, colour, file.scales, file.offsets, descriptions, alpha, place)


def projection_beside(path: Path) -> Any:
    """The coordinate system in a raster's .prj file, which GDAL leaves unread. None if there is no such file."""
    sidecar = next((other for other in sidecars(path) if other.suffix.lower() == ".prj"), None)
    if sidecar is None:
        return None
    try:
        return need("rasterio", "a .prj file").CRS.from_wkt(sidecar.read_text("utf-8-sig", errors="replace"))
    except ValueError:
        raise ValueError(f"{sidecar.name} holds no coordinate system as WKT; export it again, or delete it") from None


def read_bands(path: Path, numbers: list[int]) -> np.ndarray:
    """The stored values (H, W, C) of those bands."""
    with dataset(path) as file:
        return file.read([number + 1 for number in numbers]).transpose(1, 2, 0)


def without_masked(path: Path, raster: Raster, take: Take, image: np.ndarray, numbers: list[int]) -> np.ndarray:
    """Mask the stored bands `numbers` of a raster by its no-data colour and its .msk sidecar."""
    if raster.nodata_colour:
        image = without_colour(image, numbers, take, dict(enumerate(raster.nodata_colour)))
    if sidecar := next((other for other in sidecars(path) if other.suffix.lower() == ".msk"), None):
        with dataset(sidecar) as file:
            if file.shape != image.shape[:2] or file.count not in (1, len(raster.nodata)):
                raise ValueError(f"its mask {sidecar.name} is of another shape; delete it, or make it again")
            indexes = [1] if file.count == 1 else [number + 1 for number in numbers]
            image = with_mask(
                image, lambda rows: np.dstack(file.read(indexes, window=(rows, slice(0, file.width))) == 0)
            )
    return image


def in_physical_units(raster: Raster, image: np.ndarray, numbers: list[int]) -> np.ndarray:
    """Apply each band's scale and offset. If any band of the file has one, all become floats."""
    if set(raster.scales) == {1} and set(raster.offsets) == {0}:
        return image
    return calibrated(image, [np.take(raster.offsets, numbers), np.take(raster.scales, numbers)])


def open_jpeg2000(path: Path, pages: str | None) -> Opened:
    """Open a JPEG 2000 file, georeferenced or not."""
    raster, take = describe(path), partial(read_bands, path)

    def read(bands: Sequence[int] | None) -> np.ndarray:
        image, numbers, measured = measured_bands(take, raster.header.bands, raster.alpha, bands)
        image = without_codes(image, numbers, take, {band: raster.nodata[band] for band in measured})
        return in_physical_units(raster, without_masked(path, raster, take, image, numbers), numbers)

    header = raster.header._replace(bands=raster.header.bands - bool(raster.alpha))
    return Opened(with_band_names(header, raster.descriptions, raster.alpha, take), lambda _: read(None), read)


def georeference(path: Path, like: Raster, orientation: int, missing: np.ndarray | None) -> None:
    """Make a TIFF cover the ground that `like` covers. `missing` (H, W) becomes its mask.

    The TIFF is upright. `like` is stored in that orientation, and its coordinates refer to the pixels as stored.
    """
    rasterio, place = need("rasterio", "GeoTIFF"), dict(like.place)
    with dataset(path, "r+") as file:
        to_input = pixel_map(file.shape, like.header, orientation)
        to_output = np.linalg.inv(to_input)
        if "transform" in place:
            place.pop("gcps", None)  # a GeoTIFF holds one or the other
            place["transform"] = rasterio.Affine(*(np.reshape(tuple(place["transform"]), (3, 3)) @ to_input)[:2].flat)
        if "gcps" in place:
            points, crs = place["gcps"]
            for point in points:
                point.col, point.row, _ = to_output @ (point.col, point.row, 1)
            place["gcps"] = points, crs or rasterio.CRS()
        if "rpcs" in place:
            place["rpcs"] = rasterio.rpc.RPC(**moved_rpcs(place["rpcs"].to_dict(), to_output))
        for key, value in place.items():
            setattr(file, key, value)
        if missing is not None:
            for rows in row_ranges(missing.shape):
                file.write_mask(~missing[rows], window=rasterio.windows.Window.from_slices(rows, (0, file.width)))
