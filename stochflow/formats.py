"""One image file <-> one array (height, width, channels), in the file's own units and depth.

The libraries decode. This file adds only what the tags ask for: orientation, palette, CMYK, alpha and no-data.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from stochflow.cli import UserError, need

MAX_PIXELS = 250_000_000  # twice a whole Sentinel-2 tile
MAX_BANDS = 1024  # hyperspectral sensors have a few hundred
MAX_VALUES = 2_000_000_000  # pixels times bands
ORIENTATION, GDAL_NODATA = 274, 42113  # tag numbers

Image.MAX_IMAGE_PIXELS = None  # `check_size` sets one limit for all formats


def read_image(path: str | Path) -> np.ndarray:
    """A file's image as an array (H, W, C), in its own units and number type. One with no-data is floats, NaN there."""
    return with_nan(decode(Path(path)))


def with_nan(image: np.ndarray) -> np.ndarray:
    """A masked array as a plain one: floats with NaN where it is masked, or unchanged if it is masked nowhere."""
    if not np.ma.is_masked(image):
        return np.ma.getdata(image)
    return np.ma.filled(image.astype(np.promote_types(image.dtype, np.float32)), np.nan)


def decode(path: Path) -> np.ma.MaskedArray:
    """A file's image (H, W, C) as it is meant to be seen, in the file's number type, with no-data masked."""
    try:
        image = READERS.get(path.suffix.lower(), read_picture)(path)
    except Image.UnidentifiedImageError:
        raise UserError(f"{path}: not an image, or not of the kind that its name says") from None
    except Exception as error:  # each decoder has its own ways to report a damaged file
        raise UserError(f"{path}: {error}") from error
    return as_numbers(image, path)


def as_numbers(image: np.ndarray, name: object) -> np.ma.MaskedArray:
    """An array as integers or floats in this machine's byte order, with NaN and infinity masked."""
    if image.dtype.kind not in "buif":
        raise UserError(f"{name}: its values are {image.dtype}; save real numbers, such as the amplitude")
    if image.dtype.kind == "b":
        image = image.astype(np.uint8) * np.uint8(255)
    image = image.astype(image.dtype.newbyteorder("="), copy=False)
    return np.ma.masked_invalid(image, copy=False) if image.dtype.kind == "f" else np.ma.asarray(image)


def check_size(height: int, width: int, bands: int) -> None:
    """Refuse an image past the limits. It is called on the header, before any pixel is decoded."""
    if not 0 < height * width <= MAX_PIXELS:
        raise ValueError(f"{width} x {height} is outside the limit of 1 to {MAX_PIXELS:,} pixels; cut it into tiles")
    if not 0 < bands <= MAX_BANDS:
        raise ValueError(f"{bands} bands is outside the limit of 1 to {MAX_BANDS}; save the bands that you need")
    if height * width * bands > MAX_VALUES:
        raise ValueError(f"pixels times bands is past the limit of {MAX_VALUES:,}; cut it into tiles")


def read_picture(path: Path) -> np.ndarray:
    """Read a PNG, JPEG, BMP, WebP or GIF file."""
    with Image.open(path, formats=["PNG", "JPEG", "BMP", "WEBP", "GIF"]) as file:
        check_size(file.height, file.width, len(file.getbands()))
        if getattr(file, "is_animated", False) and file.format != "MPO":  # MPO: a camera's JPEG with previews
            raise ValueError("it is an animation; save each frame as a file")
        if (
            file.format == "PNG"
            and ";16" in str(file.tile[0].args)
            and (file.mode != "I;16" or file.has_transparency_data)
        ):
            image = need("imagecodecs", "16-bit colour").png_decode(path.read_bytes())  # Pillow would keep 8 bits
        elif file.mode == "I;16":
            image = np.array(file)
        else:
            colours = "L" if file.mode in ("1", "L", "LA") else "RGB"
            image = np.array(file.convert(colours + "A" * file.has_transparency_data))
        image = np.atleast_3d(image)
        if image.shape[2] in (2, 4):
            image = without_alpha(image, -1)
        return upright(image, file.getexif().get(ORIENTATION, 1))


def read_palette(path: Path) -> tuple[np.ndarray, np.ndarray] | None:
    """The indices (H, W, 1) of a file with a palette, and the colours (H, W, 3) that they show. None if it has none."""
    colours = decode(path)
    if READERS.get(path.suffix.lower()) is read_tiff:
        with need("tifffile", "TIFF").TiffFile(path) as file:
            page = file.series[0].keyframe
            indices = page.asarray() if page.photometric.name == "PALETTE" else None
            orientation = page.tags.valueof(ORIENTATION, 1)
    elif path.suffix.lower() in READERS:
        return None
    else:
        with Image.open(path) as file:
            indices, orientation = np.array(file) if file.mode == "P" else None, file.getexif().get(ORIENTATION, 1)
    if indices is None:
        return None
    return np.ma.array(upright(indices[..., None], orientation), mask=np.ma.getmaskarray(colours)[..., :1]), colours


def read_npy(path: Path) -> np.ndarray:
    array = np.lib.format.open_memmap(path, mode="r")
    order = axis_order(array.shape, "Q" * array.ndim)
    return np.array(to_hwc(array, order))


def read_tiff(path: Path) -> np.ndarray:
    with need("tifffile", "TIFF").TiffFile(path) as file:
        series, page = file.series[0], file.series[0].keyframe
        if sum(not other.keyframe.subfiletype and other.shape == series.shape for other in file.series) > 1:
            raise ValueError("it holds several images; save each as a file")
        if max(np.add(page.dataoffsets, page.databytecounts)) > file.filehandle.size:
            raise ValueError("the file is truncated")
        order = axis_order(series.shape, series.axes)
        image = to_hwc(series.asarray(), order)
        if GDAL_NODATA in page.tags:
            digits = 1e-5 if image.dtype.kind == "f" else 0  # the tag is text, and often has only six of them
            image = np.ma.array(image, mask=np.isclose(image, float(page.tags[GDAL_NODATA].value), digits, atol=0))
        for other in file.series[1:]:
            if other.keyframe.is_mask and other.shape == image.shape[:2]:  # GDAL's other way to mark no-data
                image = np.ma.array(image, mask=np.ma.getmaskarray(image) | (other.asarray() == 0)[..., None])
        return upright(tiff_colours(image, page), page.tags.valueof(ORIENTATION, 1))


def tiff_colours(image: np.ndarray, page: Any) -> np.ndarray:
    """From stored samples to gray, RGB or measured bands."""
    meaning = page.photometric.name
    white = 1 if image.dtype.kind in "bf" else 2 ** (page.bitspersample - (image.dtype.kind == "i")) - 1
    for band, extra in enumerate(page.extrasamples, page.samplesperpixel - len(page.extrasamples)):
        # Writers tag any fourth band as alpha by default. One that is seldom opaque is a measurement.
        values = np.ma.getdata(image)[..., band]
        if extra in (1, 2) and 2 * (values == white).sum() >= (values != 0).sum():
            image = without_alpha(image, band)
            break
    if meaning == "MINISWHITE":
        return ~image if image.dtype.kind == "b" else white - image
    if meaning == "PALETTE":
        palette = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)  # 8-bit colours, kept in 16 bits
        index = np.ma.getdata(image)[..., 0].astype(np.uint16)
        return np.ma.array(palette.astype(np.uint8)[index], mask=np.ma.getmaskarray(image)[..., [0, 0, 0]])
    if meaning == "SEPARATED":  # CMYK: each ink, and the black, takes its share of the light
        rgb = (white - image[..., :3]) * (1 - image[..., 3:4] / white)
        return (rgb if image.dtype.kind == "f" else rgb.round()).astype(image.dtype)
    if meaning in ("MINISBLACK", "RGB") or (meaning == "YCBCR" and "JPEG" in page.compression.name):
        return image
    raise ValueError(f"its colours are {meaning}; save it as gray or RGB")


READERS = {".npy": read_npy, ".tif": read_tiff, ".tiff": read_tiff}
JPEG = {".jpg", ".jpeg", ".jfif"}
SUFFIXES = {".png", *JPEG, ".bmp", ".webp", ".gif", *READERS}


def axis_order(shape: Sequence[int], axes: str) -> list[int]:
    """Which axes are the height, the width and (if any) the bands? `axes` has tifffile's letters; Q is unknown."""
    kept = [i for i, n in enumerate(shape) if n > 1 or axes[i] in "YX" or len(shape) <= 3]
    sides, letters = [shape[i] for i in kept], "".join(axes[i] for i in kept)
    if len(kept) not in (2, 3) or set(letters) & set("ZT"):
        raise ValueError(f"its shape {tuple(shape)} is not one image with bands; save each slice or frame as a file")
    if len(kept) == 3 and (letters[0] in "SCI" or (letters[0] == "Q" and bands_first(*sides))):
        kept = [*kept[1:], kept[0]]
    check_size(shape[kept[0]], shape[kept[1]], math.prod(shape[i] for i in kept[2:]))
    return kept + [i for i in range(len(shape)) if i not in kept]


def bands_first(a: int, b: int, c: int) -> bool:
    """With no tag to say: two equal neighbours are a square image; otherwise the shorter end is the bands."""
    shorter_end_is_a_side = min(a, c) > 16 and b not in (a, c) and b * b < a * c  # it is the nearer one to b
    if a == c or shorter_end_is_a_side:
        raise ValueError(f"its shape {(a, b, c)} does not show which axis holds the bands; save a TIFF that names them")
    return b == c or (a != b and a < c)


def to_hwc(array: np.ndarray, order: list[int]) -> np.ndarray:
    array = array.transpose(order)
    return array.reshape(*array.shape[:2], -1)


def without_alpha(image: np.ndarray, band: int) -> np.ndarray:
    """Fully transparent pixels are no-data: the colour that is stored under them was never meant to be seen."""
    colours = np.delete(np.ma.getdata(image), band, axis=2)
    clear = np.ma.getdata(image)[..., [band]] == 0
    return np.ma.array(colours, mask=np.delete(np.ma.getmaskarray(image), band, axis=2) | clear)


def upright(image: np.ndarray, orientation: int) -> np.ndarray:
    """Undo the eight EXIF orientations, which TIFF shares."""
    if orientation in (5, 6, 7, 8):
        image = image.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        image = image[:, ::-1]
    if orientation in (3, 4, 7, 8):
        image = image[::-1]
    return image if orientation == 1 else image.copy()


def viewable(image: np.ndarray) -> bool:
    return image.dtype == np.uint8 and image.shape[2] in (1, 3)


def write_image(folder: Path, name: str, image: np.ndarray) -> Path:
    """Save an image losslessly, as folder/name.png (8-bit gray or RGB) or folder/name.tif (anything else)."""
    path = folder / f"{name}{'.png' if viewable(image) else '.tif'}"
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels, missing = np.ma.getdata(image), np.ma.getmaskarray(image)
    if viewable(image):
        if missing.any():
            pixels = np.dstack([pixels, np.uint8(255) * ~missing.any(axis=2)])  # no-data is transparent
        Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(path)
        return path
    write_tiff(path, image)
    return path


def write_tiff(file: Path | BinaryIO, image: np.ndarray, tags: Sequence[tuple[Any, ...]] = ()) -> None:
    pixels, missing = np.ma.getdata(image), np.ma.getmaskarray(image)
    if missing.any():  # only integers come masked; their no-data takes the end of the range that is not in use
        limits = np.iinfo(image.dtype)
        code = limits.min if pixels[~missing].min(initial=limits.max) > limits.min else limits.max
        pixels = np.where(missing, code, pixels.clip(max=limits.max - (code == limits.max)))  # if both are, make room
        tags = [*tags, (GDAL_NODATA, "s", 0, str(code))]
    elif pixels.dtype.kind == "f" and np.isnan(pixels).any():
        tags = [*tags, (GDAL_NODATA, "s", 0, "nan")]
    need("tifffile", "TIFF").imwrite(
        file,
        pixels[..., 0] if pixels.shape[2] == 1 else pixels,
        photometric="rgb" if pixels.shape[2] == 3 else "minisblack",
        planarconfig="contig" if pixels.shape[2] > 1 else None,
        extratags=tags,
    )
