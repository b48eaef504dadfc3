"""Images as tensors, of the size that a run works at.

Nothing is forced to 8-bit RGB: images keep their units, depth and bands. And no set is ever held in memory:
`Images` knows the names, and reads an image when it is asked for. `files/formats.py` decodes a single file,
`files/survey.py` makes sets of them, and `scales.py` takes the tensors to the network's range.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import scales
from cli import UserError
from files.formats import decode
from files.formats import read_image as read_image  # the public way to read one file
from files.storage import digest

VALUES_PER_BATCH = 2**20  # when a whole set is streamed

Loaded = tuple[Tensor, np.dtype]  # an image (C, H, W) as float32, and its file's number type


@dataclass(frozen=True)
class Recipe:
    """How one side's files become its images. The run keeps it, so that new files can be prepared alike."""

    bands: tuple[int, ...] | None = None  # which of a file's bands to take; None for all
    span: tuple[float, float] | None = None  # the sensor's range, to which values are clipped
    softening: float | None = None  # for flux with a long bright tail: values become asinh(flux / softening)
    blank: float | None = None  # a pixel with this value in every band is no-data
    squash: bool = False  # make the whole image square, in place of taking its central square
    file_dtype: str | None = None  # the files' number type
    file_side: int | None = None  # their shorter side in pixels, before resizing


@dataclass(frozen=True)
class Images:
    """One side of one split. Everything in it is looked up by name."""

    read: Callable[[str], Tensor]  # (C, H, W), float32 in the files' own units, with NaN for no-data
    names: list[str]
    shape: tuple[int, ...]  # (C, H, W)
    dtype: str  # the number type that they are saved in, such as "uint16"
    recipe: Recipe = field(default_factory=Recipe)
    digests: Mapping[str, str] = field(default_factory=dict)  # of the pixels in each file
    labels: Mapping[str, str] = field(default_factory=dict)  # each image's class, if there are classes
    groups: Mapping[str, str] = field(default_factory=dict)  # its plate or batch, for the grouped coupling
    masks: Mapping[str, Callable[[], Tensor]] = field(default_factory=dict)  # only floweo/ ever reads them
    paired: bool = False  # whether the other side shows the same scenes under the same names
    duplicates: tuple[str, ...] = ()  # held-out images that are training images too

    def __len__(self) -> int:
        return len(self.names)

    def take(self, indices: Iterable[int]) -> "Images":
        return replace(self, names=[self.names[i] for i in indices])

    def first(self, count: int) -> "Images":
        return replace(self, names=self.names[:count])

    def spread(self, count: int) -> "Images":
        """At most that many, from all over the set."""
        return replace(
            self, names=[self.names[i * len(self) // count] for i in range(count)] if count < len(self) else self.names
        )

    def unseen(self) -> "Images":
        duplicates = set(self.duplicates)
        return replace(self, names=[name for name in self.names if name not in duplicates])

    def batches(self, size: int | None = None) -> Iterator["Images"]:
        size = size or max(1, VALUES_PER_BATCH // math.prod(self.shape))
        return (replace(self, names=self.names[i : i + size]) for i in range(0, len(self), size))

    def pixels(self) -> Tensor:
        """All of them at once, (N, C, H, W). Take a batch first."""
        return torch.stack(in_parallel(self.read, self.names))

    @cached_property
    def summary(self) -> Tensor:
        """A bounded sample of the pixels, for statistics."""
        return scales.summarise((batch.pixels() for batch in self.batches()), len(self) * math.prod(self.shape))

    @cached_property
    def black_white(self) -> tuple[float, float]:
        """The values to show as black and white."""
        return (0.0, 255.0) if self.dtype == "uint8" else scales.display_range(self.summary)

    def origin(self) -> str:
        """A digest of what the files hold, the same on every machine."""
        return digest([(n, self.digests.get(n), self.labels.get(n), self.groups.get(n)) for n in self.names])

    def fingerprint(self) -> str:
        """The key for whatever is computed from these images. A few are read, so that a change of code counts too."""
        return digest([self.digests[name] for name in self.names], self.first(4).pixels())


Split = dict[str, Images]  # "source" and "target"; a simulator adds "truth", the sources' true counterparts
Dataset = dict[str, Split]  # "train", "val" and "test"


def in_memory(pixels: Tensor, names: list[str], dtype: str) -> Images:
    by_name = dict(zip(names, pixels, strict=True))
    return Images(by_name.__getitem__, names, tuple(pixels.shape[1:]), dtype)


def simulated(pixels: Tensor, *settings: object) -> Images:
    """8-bit images that are known by their simulator's settings, since their last bits may vary between machines."""
    names, origin = [f"{i:04d}.png" for i in range(len(pixels))], digest(*settings)
    return replace(in_memory(pixels, names, "uint8"), digests={name: origin + name for name in names})


def joined(batches: Iterable[Images]) -> Images:
    """A few batches as one set in memory."""
    batches = list(batches)
    names = [name for batch in batches for name in batch.names]
    return in_memory(torch.cat([batch.pixels() for batch in batches]), names, batches[0].dtype)


def in_parallel(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Decoders let go of Python's lock, so threads read several files at once."""
    workers = min(8, os.cpu_count() or 1, len(items))
    if workers <= 1:
        return [function(item) for item in items]
    shares = [items[len(items) * i // workers : len(items) * (i + 1) // workers] for i in range(workers)]
    with ThreadPoolExecutor(workers) as pool:
        return [result for results in pool.map(lambda share: list(map(function, share)), shares) for result in results]


def require_bands(bands: Sequence[int], available: int, path: Path) -> list[int]:
    if max(bands) >= available:
        raise UserError(f"{path}: it has bands 0 to {available - 1}, and no band {max(bands)}")
    return list(bands)


def load(path: Path, bands: Sequence[int] | None = None) -> Loaded:
    image = decode(path)
    if bands:
        image = image[..., require_bands(bands, image.shape[2], path)]
    with np.errstate(over="ignore"):  # float64's largest value marks no-data, and becomes NaN below
        pixels = torch.from_numpy(np.ma.filled(image.astype(np.float32), np.nan)).permute(2, 0, 1)
    return pixels.masked_fill_(pixels.isinf(), torch.nan), image.dtype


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
    return pixels if depth(dtype) == "float" else pixels.round()


def is_gray(image: Tensor) -> bool:
    return len(image) in (1, 3) and torch.equal(image[:-1].nan_to_num(), image[1:].nan_to_num())


def depth(dtype: np.dtype | str) -> str:
    """Floats of any width share their units; integers of different widths do not."""
    return "float" if np.dtype(dtype).kind == "f" else np.dtype(dtype).name


def repeat_channels(x: Tensor, channels: int) -> Tensor:
    """(B, C, H, W) with exactly that many channels: the first ones, or all of them over and over."""
    return x[:, torch.arange(channels) % x.shape[1]]


def to_array(image: Tensor, dtype: str) -> np.ndarray:
    """(C, H, W) to (H, W, C) in a file's number type. Integers cannot hold NaN, so theirs is masked."""
    array = image.permute(1, 2, 0).numpy()
    if np.dtype(dtype).kind == "f":
        return array.astype(dtype)
    limits = np.iinfo(dtype)
    whole = np.nan_to_num(array.astype(np.float64)).round().clip(limits.min, limits.max).astype(dtype)
    return np.ma.array(whole, mask=np.isnan(array))
