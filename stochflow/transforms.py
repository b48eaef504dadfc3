"""Operations on single images, which are tensors (C, H, W) in their own units, with NaN for no-data."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stochflow.cli import UserError
from stochflow.formats import decode

MOST_PANELS = 5

Loaded = tuple[Tensor, np.dtype]  # an image as float32, and its file's number type


def load(path: Path, bands: Sequence[int] | None = None) -> Loaded:
    """Read a file, or only those of its bands."""
    image = decode(path)
    return to_tensor(image[..., require_bands(bands, image.shape[2], path)] if bands else image)


def to_tensor(image: np.ma.MaskedArray) -> Loaded:
    """An array (H, W, C) with its no-data masked, as an image."""
    with np.errstate(over="ignore"):  # float64's largest value marks no-data, and becomes NaN below
        pixels = torch.from_numpy(np.ma.filled(image.astype(np.float32), np.nan)).permute(2, 0, 1)
    return pixels.masked_fill_(pixels.isinf(), torch.nan), image.dtype


def require_bands(bands: Sequence[int], available: int, path: Path) -> list[int]:
    if max(bands) >= available:
        raise UserError(f"{path}: it has bands 0 to {available - 1}, and no band {max(bands)}")
    return list(bands)


def without_blank(image: Tensor, blank: float) -> Tensor:
    return image.masked_fill((image == blank).all(dim=0), torch.nan)


def centre_square(image: Tensor) -> Tensor:
    height, width = image.shape[1:]
    side = min(height, width)
    top, left = (height - side) // 2, (width - side) // 2
    return image[:, top : top + side, left : left + side]


def resized_shape(shape: Sequence[int], size: int) -> tuple[int, ...]:
    return tuple(round(side * size / min(shape)) for side in shape)


def resize(image: Tensor, size: int | tuple[int, ...]) -> Tensor:
    """Bring the shorter side to `size`, or both to a given shape, averaging over valid pixels only."""
    shape = resized_shape(image.shape[1:], size) if isinstance(size, int) else size
    if shape == image.shape[1:]:
        return image.contiguous().clone()  # a view would keep the whole uncropped image in memory

    def average(x: Tensor) -> Tensor:
        return F.interpolate(x[None], shape, mode="bilinear", antialias=True)[0]

    missing = image.isnan()
    if not missing.any():
        return average(image)
    valid = average((~missing).float())
    return (average(image.nan_to_num()) / valid).where(valid >= 0.5, torch.nan)


def rounded(pixels: Tensor, dtype: str) -> Tensor:
    """The values that a file of that number type would hold."""
    if depth(dtype) == "float":
        return pixels if dtype != "float16" else pixels.clamp(-65504, 65504)
    return pixels.round().clamp(np.iinfo(dtype).min, np.iinfo(dtype).max)


def is_gray(image: Tensor) -> bool:
    return len(image) in (1, 3) and torch.equal(image[:-1].nan_to_num(), image[1:].nan_to_num())


def depth(dtype: np.dtype | str) -> str:
    """A number type's name, with all floats as one: they share their units, as integers of different widths do not."""
    return "float" if np.dtype(dtype).kind == "f" else np.dtype(dtype).name


def repeat_channels(x: Tensor, channels: int) -> Tensor:
    """(B, C, H, W) with exactly that many channels: the first ones, or all of them over and over."""
    return x[:, torch.arange(channels, device=x.device) % x.shape[1]]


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
    limits = np.iinfo(dtype)
    whole = np.nan_to_num(array.astype(np.float64)).round().clip(limits.min, limits.max).astype(dtype)
    return np.ma.array(whole, mask=np.isnan(array))
