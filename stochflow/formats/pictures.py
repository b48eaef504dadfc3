"""PNG, JPEG, BMP, WebP and GIF, through Pillow."""

from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile

from stochflow.cli import need
from stochflow.formats import gdal
from stochflow.formats.alpha import AlphaTag, measured_bands
from stochflow.formats.arrays import from_chunks, pick_bands, upright, with_mask
from stochflow.formats.headers import Header, Opened
from stochflow.formats.names import advice, sidecars

ORIENTATION = 274  # the tag's number

Image.MAX_IMAGE_PIXELS = None  # `check_size` sets one limit for all formats


def pillow_file(path: Path) -> ImageFile.ImageFile:
    try:
        return Image.open(path, formats=["PNG", "JPEG", "BMP", "WEBP", "GIF"])
    except Image.UnidentifiedImageError:
        cure = f". {advice(path)}" if advice(path) else ""
        raise ValueError(f"not an image, or not of the kind that its name says{cure}") from None


def stated_orientation(file: Image.Image) -> int:
    return Image.Image.getexif(file).get(ORIENTATION, 1)  # a PNG's own method would decode the pixels


def find_raster(path: Path, file: Image.Image) -> gdal.Raster | None:
    """What GDAL knows of a picture, if it has a world file or another sidecar."""
    if not sidecars(path):
        return None
    return gdal.describe(path, stated_orientation(file), driver="JPEG" if file.format == "MPO" else file.format)


def open_picture(path: Path, pages: str | None) -> Opened:
    """Open a picture as gray or RGB, upright, with its transparent pixels as no-data.

    An alpha channel that does not look like transparency is kept as one more band, which the header does not count.
    """
    with pillow_file(path) as file:
        if getattr(file, "is_animated", False) and file.format != "MPO":  # MPO: a camera's JPEG with previews
            raise ValueError("it is an animation; save each frame as a file")
        deep = file.format == "PNG" and ";16" in str(file.tile[0].args)
        deep_gray = deep and "LA" in str(file.tile[0].args)  # which Pillow calls RGBA
        gray = file.mode in ("1", "L", "LA", "I;16") or deep_gray or has_gray_palette(file)
        turned = stated_orientation(file) in (5, 6, 7, 8)
        header = Header(None, *(file.size if turned else file.size[::-1]), 1 if gray else 3)
        if raster := find_raster(path, file):
            size = raster.header.pixel_size
            header = header._replace(grid=raster.header.grid, pixel_size=size[::-1] if size and turned else size)

    def read(index: int) -> np.ndarray:
        with pillow_file(path) as file:
            if deep and (file.mode != "I;16" or file.has_transparency_data):  # Pillow would keep 8 bits
                image = np.atleast_3d(need("imagecodecs", "16-bit colour").png_decode(path.read_bytes()))
            else:
                image = pixels(file, "I;16" if deep else ("L" if gray else "RGB") + "A" * file.has_transparency_data)
            orientation = file.getexif().get(ORIENTATION, 1)
        if file.mode in ("LA", "RGBA"):
            tag = AlphaTag(image.shape[2] - 1, np.iinfo(image.dtype).max)
            image = measured_bands(partial(pick_bands, image), image.shape[2], tag, None)[0]
        elif image.shape[2] in (2, 4):  # a palette's or a single colour's transparency is never a measurement
            alpha = image[..., -1:]
            image = with_mask(image[..., :-1], lambda rows: alpha[rows] == 0)
        return image if orientation == 1 else upright(image, orientation).copy()

    def read_indices() -> np.ndarray:
        with pillow_file(path) as file:
            return upright(pixels(file, "P"), file.getexif().get(ORIENTATION, 1)).copy()

    return Opened(header, read, read_indices=read_indices if file.mode == "P" else None)


def has_gray_palette(file: Image.Image) -> bool:
    """Does the picture take its colours from a palette that holds only grays? No pixel is decoded."""
    if file.mode != "P" or file.palette is None:
        return False
    layout, entries = file.palette.getdata()  # such as RGB or BGRX
    colours = np.frombuffer(bytes(entries), np.uint8).reshape(-1, len(layout))[:, :3]
    return bool((colours == colours[:, :1]).all())


def pixels(file: Image.Image, mode: str) -> np.ndarray:
    def read(rows: slice) -> np.ndarray:
        return np.atleast_3d(np.asarray(file.crop((0, rows.start, file.width, rows.stop)).convert(mode)))

    return from_chunks((file.height, file.width, Image.getmodebands(mode)), read)


def viewable(image: np.ndarray) -> bool:
    """Is it one 8-bit image in gray or RGB, which a PNG holds and any viewer shows?"""
    return image.dtype == np.uint8 and image.ndim == 3 and image.shape[2] in (1, 3)


def write_png(base: Path, image: np.ndarray) -> Path:
    """Save a viewable image, with no-data transparent."""
    path, values = Path(f"{base}.png"), np.ma.getdata(image)
    if np.ma.is_masked(image):
        missing = np.ma.getmaskarray(image).any(axis=2)
        values = np.dstack([values, np.full(missing.shape, 255, np.uint8)])
        values[missing] = 0  # a blank alpha channel over other colours would be read as a measurement
    Image.fromarray(values[..., 0] if values.shape[2] == 1 else values).save(path)
    return path
