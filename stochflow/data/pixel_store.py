"""Decoded images, kept where any square of them can be read at once: in memory if they are few, or else in the cache.

A square then costs the same however large its image is, and however many there are.
"""

import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from stochflow import UserError, storage
from stochflow.data import ImageSet, Item, in_parallel, transforms
from stochflow.hashing import digest

KEPT_BYTES = 2**27  # of one set may stay in memory
COMPACT = ("uint8", "int8", "uint16", "int16")  # an image without no-data is kept in such a type, if it is its own


def keep(images: ImageSet) -> list[Item]:
    """The set's items, each decoded once and kept."""

    def in_memory(item: Item) -> Item:
        return item.holding(torch.from_numpy(np.concatenate(list(compact_rows(item, images.dtype)))).permute(2, 0, 1))

    values = images.shape[0] * sum(math.prod(item.size) for item in images)
    if values * np.dtype(images.dtype).itemsize <= KEPT_BYTES:
        return in_parallel(in_memory, images.items)
    folder = storage.cache_folder("pixels")
    with FileLock(folder / "writing.lock"):
        items = tqdm(images.items, "unpacking", unit="image", delay=2, mininterval=1, leave=False)
        return [replace(item, load=partial(mapped, cached_file(folder, item, images), item.size)) for item in items]


def may_have_gaps(kept: Item) -> bool:
    return kept.load().is_floating_point()


def compact_rows(item: Item, dtype: str) -> Iterator[np.ndarray]:
    """An image in chunks of rows (h, W, C), in the narrowest number type that holds it."""
    parts = transforms.chunks(item.read())
    if dtype not in COMPACT or any(part.isnan().any() for part in parts):
        dtype = "float32"
    return (np.ascontiguousarray(part.permute(1, 2, 0).numpy(), dtype) for part in parts)


def cached_file(folder: Path, item: Item, images: ImageSet) -> Path:
    """The cache's file of an image's values (H, W, C). Its suffix is their number type."""
    key, values = digest(item.digest, item.size, images.shape[0], images.dtype), images.shape[0] * math.prod(item.size)
    for dtype in (images.dtype, "float32"):
        if (path := folder / f"{key}.{dtype}").exists() and path.stat().st_size == values * np.dtype(dtype).itemsize:
            return path
    if 4 * values > shutil.disk_usage(folder).free:
        raise UserError(f"{folder} has no room for the decoded images. Set STOCHFLOW_CACHE to another disk.")
    parts = compact_rows(item, images.dtype)
    first = next(parts)
    with storage.replacing(path := folder / f"{key}.{first.dtype}", private=True) as file:
        file.write(first.data)
        file.writelines(part.data for part in parts)
    return path


def mapped(path: Path, size: tuple[int, int]) -> Tensor:
    """Such a file as an image. It is mapped anew each time, or every page ever read would count as our memory."""
    return torch.from_numpy(np.memmap(path, path.suffix[1:], "c")).view(*size, -1).permute(2, 0, 1)
