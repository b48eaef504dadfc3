"""Reading TIFF in all its kinds. tifffile finds the structure; GDAL reads what is georeferenced."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from stochflow.cli import need
from stochflow.formats import gdal, microscopy, ome
from stochflow.formats.alpha import AlphaTag, Take, measured_bands
from stochflow.formats.arrays import calibrated, from_chunks, pick_bands, upright, with_mask
from stochflow.formats.band_names import with_band_names
from stochflow.formats.headers import (
    BAND_AXES,
    Opened,
    band_position,
    check_size,
    guess_axes,
    header_of,
    page_axis,
    slice_key,
    to_hwc,
)
from stochflow.formats.names import sidecars
from stochflow.formats.nodata_tags import without_codes
from stochflow.formats.pictures import ORIENTATION

SOFTWARE = "stochflow"  # names our outputs, in which no valid value of any band equals the no-data code
GDAL_NODATA = 42113
GDAL_TAGS = (33550, 33922, 34264, 34735, 42112, 50674, 50844)  # scale, tie points, matrix, CRS, metadata, LERC, RPCs
GDAL_CODECS = ("NONE", "LZW", "DEFLATE", "ADOBE_DEFLATE", "PACKBITS", "ZSTD", "LERC")  # JPEG decoders differ slightly

# tifffile logs these and carries on. We read the no-data tag ourselves, and refuse a file with missing planes.
HANDLED = ("parsing GDAL_NODATA", "OME series failed to read", "OME series is missing")
logging.getLogger("tifffile").addFilter(lambda record: not any(text in record.getMessage() for text in HANDLED))


def tiff_file(path: Path) -> Any:
    """A tifffile.TiffFile whose first series is the file's main image, with any planes that other files hold."""
    tifffile = need("tifffile", "TIFF")
    with tifffile.TiffFile(path) as file:
        if xml := ome.main_xml(file):
            return tifffile.TiffFile(path, omexml=xml)
        alike = [series for series in file.series if series.shape == file.series[0].shape]
        if len(alike) > 1 and all(series.kind == "shaped" and len(series) == 1 for series in alike):
            return tifffile.TiffFile(path, is_shaped=False)  # a stack that was written page by page
    file.filehandle.open()
    return file


def name_axes(series: Any, pages: str | None) -> str:
    """The letters of a series' axes, with those that the file leaves unnamed taken for bands or slices."""
    shape, axes = series.shape, series.axes
    unnamed = [i for i, letter in enumerate(axes) if letter in "IQ" and shape[i] > 1]
    if not unnamed:
        return axes
    sides = [n for n in shape if n > 1]
    if set(axes) <= set("QYX"):  # an array that was saved as it was, so its last axis may be the bands
        if len(sides) < 3 or (len(sides) == 3 and pages != "slices" and band_position(*sides) == "YXC"):
            return guess_axes(shape, None)
        if len(sides) > 3 and page_axis(sides[0], pages, ambiguous=True) == "Z":
            return guess_axes(shape, None)
    others = {letter for letter, n in zip(axes, shape, strict=True) if n > 1} - set("IQYX")
    letter = page_axis(math.prod(shape[i] for i in unnamed), pages, ambiguous=bool(others & set(BAND_AXES)))
    return "".join(letter if i in unnamed else old for i, old in enumerate(axes))


def find_raster(path: Path, page: Any) -> gdal.Raster | None:
    """What GDAL knows of a TIFF, if the file has any of its tags or sidecars."""
    if any(tag in page.tags for tag in GDAL_TAGS) or sidecars(path):
        return gdal.describe(path, page.tags.valueof(ORIENTATION, 1))
    return None


def open_tiff(path: Path, pages: str | None) -> Opened:
    """Open a TIFF as gray, RGB or measured bands, upright and in physical units."""
    with tiff_file(path) as file:
        series, page = file.series[0], file.series[0].keyframe
        microscopy.require_whole(file)
        if max(np.add(page.dataoffsets, page.databytecounts)) > page.parent.filehandle.size:
            raise ValueError("the file is truncated")
        axes, colours, raster = name_axes(series, pages), colour_model(file, page), find_raster(path, page)
        continues, names = microscopy.begins_elsewhere(file), microscopy.channel_names(file)
        stored, calibration = header_of(series.shape, axes), microscopy.imagej_calibration(file)
        if file.is_shaped and series.kind == "shaped" and file.shaped_metadata[0].get("stack"):
            stored = stored._replace(slices=stored.slices or 1)
        size = microscopy.stated_pixel_size(file) or (raster and raster.header.pixel_size) or None
        masks = [other for other in file.series[1:] if other.keyframe.is_mask and other.shape == stored[1:3]]
        orientation, nodata = page.tags.valueof(ORIENTATION, 1), page.tags.valueof(GDAL_NODATA, math.nan)
        one_page = stored.slices is None and stored.bands == page.samplesperpixel
        alpha, palette = alpha_tag(page) if one_page else None, palette_table(page) if colours == "PALETTE" else None
        read_stored = slice_reader(path, file, axes)
    grid = raster.header.grid if raster else None
    raster = raster if one_page else None
    usual_type = page.dtype.kind in "ui" or page.dtype.name in ("float32", "float64")  # GDAL would change another
    by_gdal = raster is not None and colours == "PLAIN" and usual_type and page.compression.name in GDAL_CODECS

    def band_reader(index: int) -> Take:
        return partial(gdal.read_bands, path) if by_gdal else partial(pick_bands, read_stored(index))

    def read(index: int, bands: Sequence[int] | None = None) -> np.ndarray:
        take = band_reader(index)
        image, numbers, measured = measured_bands(take, stored.bands, alpha, bands)
        codes = {band: raster.nodata[band] if raster else float(nodata) for band in measured}
        image = without_codes(image, numbers, take, codes, by_band=page.software == SOFTWARE)
        if raster:
            image = gdal.without_masked(path, raster, take, image, numbers)
        for mask in masks:  # GDAL's other way to mark no-data
            image = with_mask(image, (reopened({file}, mask.asarray) == 0)[..., None].__getitem__)
        if colours != "PLAIN":
            image = to_gray_or_rgb(image, colours, white_level(page), palette)
        elif calibration:
            image = calibrated(image, calibration)
        elif raster:
            image = gdal.in_physical_units(raster, image, numbers)
        return image if orientation == 1 else upright(image, orientation).copy()

    def read_indices() -> np.ndarray:
        return upright(read_stored(0)[..., :1], orientation).copy()

    bands = 3 if colours == "SEPARATED" else stored.bands - bool(alpha and not alpha.doubtful)
    if palette is not None:
        bands = palette.shape[1]
    header = stored._replace(bands=bands, pixel_size=size, continues=continues, grid=grid)
    if orientation in (5, 6, 7, 8):
        header = header._replace(height=stored.width, width=stored.height, pixel_size=size and size[::-1])
    if colours in ("PLAIN", "MINISWHITE"):
        names = raster.descriptions if raster and any(raster.descriptions) else names
        header = with_band_names(header, names, alpha, lambda numbers: band_reader(0)(numbers))
    indexed = colours == "PALETTE" and one_page
    return Opened(header, read, partial(read, 0) if by_gdal else None, read_indices if indexed else None)


def reopened(files: set[Any], read: Callable[[], np.ndarray]) -> np.ndarray:
    """Decode from closed TiffFiles, without parsing their pages again."""
    with ExitStack() as stack:
        for file in files:
            file.filehandle.open()
            stack.callback(file.filehandle.close)
        return read()


def slice_reader(path: Path, file: Any, axes: str) -> Callable[[int], np.ndarray]:
    """A function from a slice's number to its stored values (H, W, C), which decodes only that slice's pages."""
    series, page = file.series[0], file.series[0].keyframe
    shape, header = series.shape, header_of(series.shape, axes)
    if header.slices is None:
        return lambda _: to_hwc(reopened({file, page.parent}, series.asarray), axes)
    offset = series.dataoffset if page.parent is file else None
    leading = next(n for n in range(len(shape) + 1) if math.prod(shape[n:]) <= page.size)  # the axes that count pages

    @cache
    def whole() -> np.ndarray:
        check_size(header.height, header.width, header.bands, header.slices or 1)
        return reopened({file, page.parent}, series.asarray)

    def read(index: int) -> np.ndarray:
        key = slice_key(shape, axes, index)
        if offset is not None:  # uncompressed and in one piece; past 4 GB, ImageJ lists only the first page
            mapped = np.memmap(path, series.dtype.newbyteorder(file.byteorder), "r", offset, shape)
            return to_hwc(np.array(mapped[key], series.dtype), axes)
        if any(part != slice(None) for part in key[leading:]):  # one page holds several slices
            return to_hwc(whole()[key].copy(), axes)
        numbers = np.arange(math.prod(shape[:leading])).reshape(shape[:leading])[key[:leading]]
        wanted = numbers.ravel().tolist()
        holders = {series[n].parent for n in wanted if series[n] is not None} if series.is_multifile else {page.parent}
        planes = reopened({file, *holders}, lambda: series.asarray(key=wanted))
        return to_hwc(planes.reshape(numbers.shape + shape[leading:]), axes)

    return read


def white_level(page: Any) -> int:
    return 1 if page.dtype.kind in "bf" else 2 ** (page.bitspersample - (page.dtype.kind == "i")) - 1


def alpha_tag(page: Any) -> AlphaTag | None:
    """The first band that a page tags as alpha. tifffile tags the last of any four so, unless it is told otherwise."""
    doubtful = page.samplesperpixel == 4 and page.software.startswith("tifffile")
    extras = enumerate(page.extrasamples, page.samplesperpixel - len(page.extrasamples))
    return next((AlphaTag(band, white_level(page), doubtful) for band, kind in extras if kind in (1, 2)), None)


def colour_model(file: Any, page: Any) -> str:
    """MINISWHITE, PALETTE or SEPARATED (CMYK) if the samples need converting, and otherwise PLAIN."""
    model = page.photometric.name
    if model in ("MINISBLACK", "RGB") or (model == "YCBCR" and "JPEG" in page.compression.name):
        return "PLAIN"
    if model not in ("MINISWHITE", "PALETTE", "SEPARATED"):
        raise ValueError(f"its colours are {model}; save it as gray or RGB")
    return "PLAIN" if file.is_imagej or file.is_lsm else model  # a microscope's lookup table is only for display


def palette_table(page: Any) -> np.ndarray:
    """What each index shows: a row of 8-bit RGB, or a row of one level if the whole palette is gray."""
    table = page.colormap.T
    eight_bit = (table >> 8 if table.max() > 255 else table).astype(np.uint8)  # the file keeps them in 16 bits
    if (eight_bit != eight_bit[:, :1]).any():
        return eight_bit
    return table[:, :1] if page.bitspersample > 8 else eight_bit[:, :1]


def to_gray_or_rgb(image: np.ndarray, model: str, white: int, palette: Any) -> np.ndarray:
    """Convert stored samples from a colour model other than PLAIN. It may overwrite them."""
    if model == "MINISWHITE":
        values = np.ma.getdata(image)
        if image.dtype.kind == "b":
            return ~image
        np.subtract(white, values, out=values)
        return image
    values, size = np.ma.getdata(image), image.shape[:2]
    if model == "PALETTE":
        shown = from_chunks((*size, palette.shape[1]), lambda rows: palette[values[rows, :, 0].astype(np.uint16)])
    else:
        shown = from_chunks((*size, 3), lambda rows: light_left(values[rows], white))
    used = image[..., : 1 if model == "PALETTE" else 4]
    return with_mask(shown, lambda rows: np.atleast_3d(np.ma.getmaskarray(used[rows]).any(axis=2)))


def light_left(cmyk: np.ndarray, white: int) -> np.ndarray:
    """RGB from CMYK: each ink, and the black, takes its share of the light."""
    rgb = (white - cmyk[..., :3]) * (1 - cmyk[..., 3:4] / white)
    return (rgb if cmyk.dtype.kind == "f" else rgb.round()).astype(cmyk.dtype)
