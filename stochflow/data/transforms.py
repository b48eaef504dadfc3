"""Operations on single images, which are tensors (C, H, W) in their own units, with NaN for no-data."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stochflow import UserError
from stochflow.formats import decode
from stochflow.pixels import repeat_channels

MOST_PANELS = 5
CHUNK = 2**22  # values of a large image that are worked on at once

Loaded = tuple[Tensor, np.dtype]  # an image as float32, and its file's number type


def load(path: Path, bands: Sequence[int] | None = None, pages: str | None = None, index: int | None = None) -> Loaded:
    """Read a file, or only those of its bands, or only one slice of a stack."""
    image = decode(path, pages, index, bands)
    if image.ndim == 4:
        raise UserError(f"{path}: it is a stack of {len(image)} images, where one is expected")
    return to_tensor(image)


def chunks(image: Tensor) -> tuple[Tensor, ...]:
    """An image as views of a few rows each, so that no step needs a copy of it all."""
    return image.split(max(1, CHUNK // image[..., 0, :].numel()), dim=-2)


def to_tensor(image: np.ma.MaskedArray) -> Loaded:
    """An array (H, W, C) with its no-data masked, as an image."""
    with np.errstate(over="ignore"):  # float64's largest value marks no-data, and becomes NaN below
        array = np.ma.getdata(image).astype(np.float32)
    np.copyto(array, np.nan, where=np.ma.getmask(image))
    pixels = torch.from_numpy(array).permute(2, 0, 1)
    for chunk in chunks(pixels) if image.dtype.kind == "f" else ():
        chunk.nan_to_num_(torch.nan, torch.nan, torch.nan)
    return pixels, image.dtype


def require_bands(bands: Sequence[int], available: int, title: object) -> list[int]:
    if max(bands) >= available:
        raise UserError(f"{title}: it has bands 0 to {available - 1}, and no band {max(bands)}")
    return list(bands)


def mark_codes(image: Tensor, codes: Sequence[float], dtype_is_float: bool) -> None:
    """Put NaN in place of each no-data code. A float's code is often typed with only six digits."""
    tolerance = 1e-5 if dtype_is_float else 0
    for code in torch.tensor(codes, dtype=torch.float32).nan_to_num(torch.nan):
        for chunk in chunks(image):
            chunk.masked_fill_(torch.isclose(chunk, code, rtol=tolerance, atol=0), torch.nan)


def without_blank(image: Tensor, blank: float) -> Tensor:
    return image.masked_fill((image == blank).all(dim=0), torch.nan)


def centre_square(image: Tensor) -> Tensor:
    height, width = image.shape[1:]
    size = min(height, width)
    top, left = (height - size) // 2, (width - size) // 2
    return image[:, top : top + size, left : left + size]


def new_size(own: Sequence[int], size: int | None, square: bool = False) -> tuple[int, int]:
    """An image's height and width with its shorter edge, or if `square` both edges, brought to `size`."""
    height, width = own
    if size is None:
        return height, width
    return (size, size) if square else (round(height * size / min(own)), round(width * size / min(own)))


def resize(image: Tensor, shape: tuple[int, ...], least_valid: float = 0.5) -> Tensor:
    """Bring an image to that height and width, averaging over valid pixels only.

    A new pixel is no-data if less than `least_valid` of what it covers has data.
    """
    if shape == image.shape[1:]:
        return image.contiguous().clone()  # a view would keep the whole uncropped image in memory
    if len(image) > 1 and image.numel() > CHUNK:
        return torch.cat([resize(band, shape, least_valid) for band in image.split(1)])

    def average(x: Tensor) -> Tensor:
        return F.interpolate(x[None], shape, mode="bilinear", antialias=True)[0]

    missing = image.isnan()
    if not missing.any():
        return average(image)
    valid = average((~missing).float())
    return (average(image.nan_to_num()) / valid).where(valid >= least_valid, torch.nan)


def square_of_mask(mask: Tensor, size: Sequence[int], top: int, left: int, edge: int) -> Tensor:
    """What a mask (1, h, w) shows under a square of its image, which has that size. Outside the image, it is NaN."""
    rows, columns = (
        ((start + 0.5 + torch.arange(edge, dtype=torch.float64)) * own / length).long()
        for start, own, length in zip((top, left), mask.shape[1:], size, strict=True)
    )
    inside = mask[:, rows[rows < mask.shape[1], None], columns[columns < mask.shape[2]]]
    return F.pad(inside, (0, edge - inside.shape[2], 0, edge - inside.shape[1]), value=torch.nan)


def rounded(pixels: Tensor, dtype: str) -> Tensor:
    """The values that a file of that number type would hold."""
    if depth(dtype) == "float":
        return pixels if dtype != "float16" else pixels.clamp(-65504, 65504)
    return pixels.round().clamp(np.iinfo(dtype).min, np.iinfo(dtype).max)


def is_gray(image: Tensor) -> bool:
    return len(image) in (1, 3) and all(x[:-1].nan_to_num().equal(x[1:].nan_to_num()) for x in chunks(image))


def depth(dtype: np.dtype | str) -> str:
    """A number type's name, with all floats as one: they share their units, as integers of different widths do not."""
    return "float" if np.dtype(dtype).kind == "f" else np.dtype(dtype).name


def rgb_panels(x: Tensor) -> Tensor:
    """(B, C, H, W) as (B, panels, 3, H, W): three bands to a panel, so that what knows only RGB sees every band.

    Past MOST_PANELS, neighbouring bands are averaged. A last panel of one band is gray.
    """
    if x.shape[1] > 3 * MOST_PANELS:
        x = torch.stack([bands.mean(dim=1) for bands in x.tensor_split(3 * MOST_PANELS, dim=1)], dim=1)
    return torch.stack([repeat_channels(bands, 3) for bands in x.split(3, dim=1)], dim=1)


def to_array(image: Tensor, dtype: str) -> np.ndarray:
    """(C, H, W) to (H, W, C) in a file's number type. Integers cannot hold NaN, so theirs is masked."""
    array = image.permute(1, 2, 0).numpy()
    if np.dtype(dtype).kind == "f":
        return rounded(image, dtype).permute(1, 2, 0).numpy().astype(dtype)
    limits = np.iinfo(dtype)  # float32 cannot hold those of 32 bits
    whole = np.nan_to_num(array.astype(np.promote_types(dtype, np.float32))).round().clip(limits.min, limits.max)
    return np.ma.array(whole.astype(dtype), mask=np.isnan(array))


def with_no_data(array: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """An array (..., C) as `to_array` gives it, with no data wherever `missing` (..., 1) says. Nothing is copied."""
    if array.dtype.kind != "f":
        return np.ma.array(array, mask=np.broadcast_to(missing, array.shape) if missing.any() else np.ma.nomask)
    np.copyto(array, np.nan, where=missing)
    return array
