"""Writing TIFF: plain, or with its input's georeferencing, ImageJ metadata or OME metadata."""

import uuid
from pathlib import Path
from typing import Any

import numpy as np

from stochflow.cli import need
from stochflow.formats import dicom, gdal, microscopy, ome, pictures, tiff
from stochflow.formats.arrays import as_stored
from stochflow.formats.headers import header_of, stack_axes
from stochflow.formats.pictures import ORIENTATION
from stochflow.formats.planes import Axes, nodata_code, pieces, slice_axes, stored_chunks

BIGTIFF_BYTES = 2**32 - 2**26  # a classic TIFF ends at 4 GB, with its tags and any mask
STRIP_BYTES = 2**13  # GDAL would split a longer single strip, in a stack's first page alone
IMAGEJ_TYPES = {"int8": "int16", "float16": "float32"} | {t: t for t in ("uint8", "uint16", "int16", "float32")}
OME_TYPES = {"float16": "float32", "int64": "float64", "uint64": "float64"}  # for those that it lacks
IMAGEJ_KEPT = ("unit", "yunit", "zunit", "spacing", "zorigin", "finterval", "tunit", "fps")
OME_KEPT = ("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ", "TimeIncrement")


def write_tiff(
    base: Path, image: np.ndarray, axes: Axes, metadata: dict[str, Any] | None, orientation: int = 1, **options: Any
) -> Path:
    """Save base.tif with those axes before Y and X. Without a C axis, each pixel's bands lie together."""
    path, (dtype, code) = Path(f"{base}.tif"), nodata_code(image)
    stored_as = IMAGEJ_TYPES if options.get("imagej") else OME_TYPES if options.get("ome") else {}
    dtype = np.dtype(stored_as.get(dtype.name, dtype))
    samples = 1 if "C" in dict(axes) else image.shape[-1]
    whole = [*axes, ("Y", image.shape[-3]), ("X", image.shape[-2])]
    if samples > 1 or options.get("imagej"):  # there, tifffile would take a width of 1 for the samples
        whole.append(("S", samples))
    tags = [(tiff.GDAL_NODATA, "s", 0, str(code), True)] if code is not None else []
    if metadata is not None and options.get("ome"):
        metadata = metadata | {"UUID": str(uuid.uuid4())}  # tifffile's own would hold this machine's network address
    need("tifffile", "TIFF").imwrite(
        path,
        (chunk.tobytes() for chunk in stored_chunks(image, axes, dtype, code)),
        shape=tuple(n for _, n in whole),
        dtype=dtype,
        software=tiff.SOFTWARE,
        bigtiff=image.size * dtype.itemsize > BIGTIFF_BYTES and not options.get("imagej"),  # which has its own way
        photometric="rgb" if samples == 3 else "minisblack",
        planarconfig="contig" if samples > 1 else None,
        rowsperstrip=max(1, STRIP_BYTES // (image.shape[-2] * samples * dtype.itemsize)),
        metadata=None if metadata is None else metadata | {"axes": "".join(letter for letter, _ in whole)},
        extratags=tags + ([(ORIENTATION, "H", 1, orientation, False)] if orientation != 1 else []),
        **({"ome": False} | options),  # or else a name that ends in .ome would decide
    )
    return path


def write_plain(base: Path, image: np.ndarray, axes: Axes | None = None) -> Path:
    """Save a TIFF whose description names its axes."""
    return write_tiff(base, image, slice_axes(image, axes or []), {"stack": True} if image.ndim == 4 else {})


def write_geotiff(base: Path, image: np.ndarray, like: gdal.Raster, orientation: int = 1) -> Path:
    """Save a GeoTIFF over `like`. 8-bit pictures often use all 256 values, so their no-data goes into a mask."""
    masks = map(np.ma.getmaskarray, pieces(image))
    masked = image.dtype == np.uint8 and image.ndim == 3 and np.ma.is_masked(image)
    missing = np.ma.getmaskarray(image)[..., 0] if masked and all((m == m[..., :1]).all() for m in masks) else None
    if image.ndim == 4:
        path = write_plain(base, image)
    else:
        path = write_tiff(base, image if missing is None else np.ma.getdata(image), [], None)
    gdal.georeference(path, like, orientation, missing)
    return path


def write_like_jpeg2000(base: Path, image: np.ndarray, like: Path, pages: str | None) -> Path | None:
    """Save the translation of a georeferenced JPEG 2000 file as a GeoTIFF."""
    raster = gdal.describe(like)
    return write_geotiff(base, image, raster) if raster.place else None


def write_like_picture(base: Path, image: np.ndarray, like: Path, pages: str | None) -> Path | None:
    """Save the translation of a picture that a world file or an .aux.xml places on the ground as a GeoTIFF."""
    with pictures.pillow_file(like) as file:
        raster, orientation = pictures.find_raster(like, file), pictures.stated_orientation(file)
    return write_geotiff(base, image, raster, orientation) if raster and raster.place else None


def write_like_dicom(base: Path, image: np.ndarray, like: Path, pages: str | None) -> Path:
    """Save the translation of a DICOM file as an OME-TIFF, with the pixel size and no other tag."""
    header, metadata = dicom.open_dicom(like, pages).header, dict[str, Any]()
    if header.pixel_size:
        for axis, size, old, new in zip("YX", header.pixel_size, header[1:3], image.shape[-3:-1], strict=True):
            metadata |= {f"PhysicalSize{axis}": 1000 * size * old / new, f"PhysicalSize{axis}Unit": "mm"}
    axes = slice_axes(image, []) + ([] if is_rgb(image) else [("C", image.shape[-1])])
    return write_tiff(base, image, axes, metadata, ome=True)


def is_rgb(image: np.ndarray) -> bool:
    return image.shape[-1] == 3 and image.dtype == np.uint8 and not np.ma.is_masked(image)


def write_like_tiff(base: Path, image: np.ndarray, like: Path, pages: str | None) -> Path | None:
    """Save the translation of a TIFF as the same kind: GeoTIFF, ImageJ, OME, or a stack with the same axes."""
    with tiff.tiff_file(like) as file:
        series, page = file.series[0], file.series[0].keyframe
        letters, orientation = tiff.name_axes(series, pages), page.tags.valueof(ORIENTATION, 1)
        if (raster := tiff.find_raster(like, page)) and raster.place:
            return write_geotiff(base, image, raster, orientation)
        axes = [(letters[i], n) for i, n in stack_axes(series.shape, letters).items()]
        if series.kind != "ome" and not file.is_imagej:
            return write_plain(base, image, axes) if image.ndim == 4 else None
        image, stored = as_stored(image, orientation), header_of(series.shape, letters)
        zoom = {"Y": stored.height / image.shape[-3], "X": stored.width / image.shape[-2]}  # of a pixel's side
        lengths = dict(slice_axes(image, axes if set(dict(axes)) <= set("ZT") else []))
        lengths["C"] = 1 if "S" in letters and is_rgb(image) else image.shape[-1]
        options: dict[str, Any]
        if series.kind == "ome":
            pixels = ome.pixels_element(file).attrib
            order, options = pixels["DimensionOrder"][:1:-1], {"ome": True, "metadata": ome_metadata(pixels, zoom)}
        elif nodata_code(image)[0].name in IMAGEJ_TYPES:
            order, options = "TZC", imagej_options(file, zoom, lengths["C"])
        else:  # ImageJ has no such number type, and Fiji opens OME too
            order, options = "TZC", {"ome": True, "metadata": ome_metadata(imagej_as_ome(file), zoom)}
    axes = [(letter, lengths.get(letter, 1)) for letter in order if letter != "C" or lengths["C"] == image.shape[-1]]
    return write_tiff(base, image, axes, orientation=orientation, **options)


def imagej_options(file: Any, zoom: dict[str, float], channels: int) -> dict[str, Any]:
    """tifffile's options for an ImageJ file with the geometry of `file`, and pixels that are `zoom` times as large."""
    old = file.imagej_metadata
    metadata = {key: old[key] for key in IMAGEJ_KEPT if key in old} | ({"mode": "composite"} if channels > 1 else {})
    for key, value in metadata.items():  # the description is ASCII, with Java's escapes
        metadata[key] = "".join(c if c.isascii() else f"\\u{ord(c):04X}" for c in str(value))
    metadata |= {key: old[key] / zoom[key[0].upper()] for key in ("xorigin", "yorigin") if key in old}
    page = file.pages.first
    resolution = page.resolution[0] / zoom["X"], page.resolution[1] / zoom["Y"]
    return {"imagej": True, "metadata": metadata, "resolution": resolution, "resolutionunit": page.resolutionunit}


def ome_metadata(pixels: dict[str, Any], zoom: dict[str, float]) -> dict[str, Any]:
    """The sizes and the frame interval among an OME Pixels element's attributes, for pixels `zoom` times as large."""
    metadata: dict[str, Any] = {key: float(pixels[key]) * zoom.get(key[-1], 1) for key in OME_KEPT if key in pixels}
    return metadata | {f"{key}Unit": pixels[f"{key}Unit"] for key in metadata if f"{key}Unit" in pixels}


def imagej_as_ome(file: Any) -> dict[str, float]:
    """An ImageJ file's sizes and frame interval under OME's names, in micrometres and seconds."""
    old = file.imagej_metadata
    height, width = microscopy.stated_pixel_size(file) or (0, 0)
    depth = old.get("spacing", 0) * microscopy.METRES.get(str(old.get("zunit", old.get("unit"))).lower(), 0)
    interval = old.get("finterval", 0) * {"ms": 1e-3, "msec": 1e-3, "min": 60, "h": 3600}.get(old.get("tunit"), 1)
    values = 1e6 * width, 1e6 * height, 1e6 * depth, interval
    return {key: value for key, value in zip(OME_KEPT, values, strict=True) if value > 0}
