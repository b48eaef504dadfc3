"""Decoded images, kept where any square of them can be read at once: in memory if they are few, or else in the cache.

A square then costs the same however large its image is, and however many there are.
"""

import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from stochflow import UserError, storage, transforms
from stochflow.data import Images, in_parallel

KEPT_BYTES = 2**27  # of one set may stay in memory
COMPACT = ("uint8", "int8", "uint16", "int16")  # an image without no-data is kept in such a type, if it is its own


@dataclass(frozen=True)
class Store:
    images: Images
    kept: dict[str, np.ndarray | Path]  # (H, W, C), or a file of those values that ends in their number type

    def window(self, name: str, top: int, left: int, side: int, width: int | None = None) -> Tensor:
        """A square (C, side, side) of an image, or a `width` of its rows, with no-data past the edge."""
        array, channels, width = self.kept[name], self.images.shape[0], width or side
        if isinstance(array, Path):  # mapped anew, or every page that was ever read would count as our memory
            array = np.memmap(array, array.suffix[1:], "r", shape=(*self.images.size_of(name), channels))
        part = np.asarray(array)[top : top + side, left : left + width]
        padded = np.full((side, width, channels), np.nan, np.float32)
        padded[: len(part), : part.shape[1]] = part
        return torch.from_numpy(padded).permute(2, 0, 1)

    def may_have_gaps(self, name: str) -> bool:
        array = self.kept[name]
        return (array.suffix[1:] if isinstance(array, Path) else array.dtype.name) == "float32"


def keep(images: Images) -> Store:
    """Decode a set's images, each once."""
    values = {name: images.shape[0] * math.prod(images.size_of(name)) for name in images.names}
    if sum(values.values()) * np.dtype(images.dtype).itemsize <= KEPT_BYTES:
        arrays = in_parallel(lambda name: np.concatenate(list(strips(images, name))), images.names)
        return Store(images, dict(zip(images.names, arrays, strict=True)))
    folder = storage.cache_folder("pixels")
    with FileLock(folder / "writing.lock"):
        names = tqdm(images.names, "unpacking", unit="image", delay=2, mininterval=1, leave=False)
        return Store(images, {name: cached_file(folder, images, name, values[name]) for name in names})


def strips(images: Images, name: str) -> Iterator[np.ndarray]:
    """An image as strips of rows (h, W, C), in the narrowest number type that holds it."""
    parts = transforms.strips(images.read(name))
    dtype = images.dtype if images.dtype in COMPACT and not any(part.isnan().any() for part in parts) else "float32"
    return (np.ascontiguousarray(part.permute(1, 2, 0).numpy(), dtype) for part in parts)


def cached_file(folder: Path, images: Images, name: str, values: int) -> Path:
    key = storage.digest(images.digests[name], images.size_of(name), images.shape[0], images.dtype)
    for dtype in (images.dtype, "float32"):
        if (path := folder / f"{key}.{dtype}").exists() and path.stat().st_size == values * np.dtype(dtype).itemsize:
            return path
    if 4 * values > shutil.disk_usage(folder).free:
        raise UserError(f"{folder} has no room for the decoded images. Set STOCHFLOW_CACHE to another disk.")
    parts = strips(images, name)
    first = next(parts)
    with storage.replacing(path := folder / f"{key}.{first.dtype}", private=True) as file:
        file.write(first.data)
        file.writelines(part.data for part in parts)
    return path
