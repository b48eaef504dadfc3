"""A user's arrays and tensors as items, and results in the form that they came in."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from stochflow import UserError, formats
from stochflow.data import Item, transforms

FEW = 16  # an axis up to this long, beside two much longer ones, holds channels


class Unpacked(NamedTuple):
    """One array, as images (H, W, C) and what it takes to give results the same form."""

    images: Sequence[np.ndarray]
    is_stack: bool
    channel_axis: int | None  # of each image: 0 or 2, or None if it has none


def as_numpy(array: Any, name: str) -> np.ndarray:
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu()
        array = (array.float() if array.dtype == torch.bfloat16 else array).numpy()
    if not isinstance(array, np.ndarray):
        kind = type(array).__name__
        raise UserError(f"{name} must be an array or a tensor, not a {kind}. stochflow.read_image reads a file.")
    if array.ndim not in (2, 3, 4) or not array.size:
        raise UserError(f"{name} has the shape {array.shape}, where (H, W), (H, W, C) or (N, H, W, C) is needed.")
    return array


def is_channels(length: int, height: int, width: int) -> bool:
    """Whether an axis of that length plainly holds the channels of an image with that height and width."""
    return length < min(height, width) and (height == width or length <= min(FEW, height / 2, width / 2))


def find_channels(shape: Sequence[int], name: str, channels: int | None) -> int:
    """Which end of an image's shape holds its channels, 0 or 2. `channels` is their number, if that is known."""
    first, middle, last = shape
    if channels:
        for fitting in ({channels}, {1, 3} if channels in (1, 3) else set()):  # gray and RGB mix
            if (first in fitting) != (last in fitting):
                return 0 if first in fitting else 2
    if is_channels(first, middle, last):
        return 0
    if is_channels(last, first, middle):
        return 2
    raise UserError(
        f"{name} holds images of the shape {tuple(shape)}, which does not show where their channels are. "
        "Give channels_first=True or channels_first=False."
    )


def unpack(
    array: Any, name: str, channels_first: bool | None, channels: int | None = None, many: bool = False
) -> Unpacked:
    """An array's images. Three axes are a stack of gray images if `many` images, or gray ones, are expected."""
    array = as_numpy(array, name)
    may_be_one = array.ndim == 2 or (array.ndim == 3 and (channels_first is not None or looks_like_one(array.shape)))
    if many and may_be_one:
        raise UserError(
            f"{name} has the shape {array.shape}, which looks like a single image. If it is one, give [array]. "
            "If it is a stack of gray images, give list(array)."
        )
    is_gray_stack = many
    if channels == 1 and channels_first is None and array.ndim == 3:
        count, height, width = array.shape
        is_gray_stack = count not in (1, 3) and width > 4 and not is_channels(width, count, height)
    if array.ndim == 2 or (array.ndim == 3 and is_gray_stack):
        return Unpacked(list(array.reshape(-1, *array.shape[-2:], 1)), array.ndim == 3, None)
    axis = find_channels(array.shape[-3:], name, channels) if channels_first is None else 0 if channels_first else 2
    images = array if array.ndim == 4 else array[None]
    return Unpacked([image if axis == 2 else image.transpose(1, 2, 0) for image in images], array.ndim == 4, axis)


def looks_like_one(shape: Sequence[int]) -> bool:
    """Whether three axes are as likely to be one image with channels as a stack of gray ones."""
    first, middle, last = shape
    return min(first, last) <= 4 or first == middle != last or is_channels(last, first, middle)


def pack(results: np.ndarray, unpacked: Unpacked, original: Any) -> Any:
    """Results (N, H, W, C) with the axes of the `original` array, and as a tensor on its device if it was one."""
    if unpacked.channel_axis == 0:
        results = results.transpose(0, 3, 1, 2)
    elif unpacked.channel_axis is None and results.shape[-1] == 1:
        results = results[..., 0]
    results = results if unpacked.is_stack else results[0]
    return torch.from_numpy(results).to(original.device) if isinstance(original, torch.Tensor) else results


def images_of(arrays: Any, name: str, channels_first: bool | None) -> Sequence[np.ndarray]:
    """The images (H, W, C) of a stack, or of a list of images or stacks."""
    if not isinstance(arrays, list | tuple):
        return unpack(arrays, name, channels_first, many=True).images
    if not arrays:
        raise UserError(f"{name} is an empty list.")
    return [image for i, array in enumerate(arrays) for image in unpack(array, f"{name}[{i}]", channels_first).images]


def as_items(images: Sequence[np.ndarray], name: str, dtype: str | None = None) -> list[Item]:
    """An item for each image (H, W, C), under the name that it would have as a file in a folder.

    `stochflow.read_image` gives floats for integers with no-data. They count as the integers of that `dtype`, or
    of the other images, if they fit them.
    """
    dtype = dtype or next((image.dtype.name for image in images if image.dtype.kind in "iu"), None)
    items = []
    for i, image in enumerate(images):
        title = f"image {i} of {name}" if len(images) > 1 else name
        try:
            formats.check_size(*image.shape)
        except ValueError as error:
            raise UserError(f"{title}: {error}") from None
        header = formats.Header(None, image.shape[0], image.shape[1], image.shape[2])
        items.append(Item(f"{i:06d}.npy", decode=partial(decode, image, title, dtype), header=header, array=title))
    return items


def decode(image: np.ndarray, title: str, dtype: str | None, bands: Sequence[int] | None) -> transforms.Loaded:
    image = image[..., transforms.require_bands(bands, image.shape[2], title)] if bands else image
    pixels, own = transforms.to_tensor(formats.as_numbers(image, title))
    if dtype and own.kind == "f" and pixels.sum().isnan():
        chunks = (chunk.nan_to_num() for chunk in transforms.chunks(pixels))
        if all(chunk.equal(transforms.rounded(chunk, dtype)) for chunk in chunks):
            return pixels, np.dtype(dtype)
    return pixels, own


def items_of(arrays: Any, name: str, channels_first: bool | None, dtype: str | None = None) -> list[Item]:
    """The items of a stack or a list, which is the argument of that name."""
    return as_items(images_of(arrays, f"the array `{name}`", channels_first), f"the array `{name}`", dtype)
