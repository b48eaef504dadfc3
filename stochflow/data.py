"""Sets of images as tensors.

Nothing is forced to 8-bit RGB: images keep their units, depth and bands. And no set is ever held in memory:
`Images` knows the names, and reads an image when it is asked for. `formats/` decodes a single file,
`image_sets.py` makes sets of them, and `normalisation.py` takes the tensors to the network's range.
"""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stochflow import normalisation
from stochflow.formats import JPEG
from stochflow.storage import digest

VALUES_PER_BATCH = 2**20  # when a whole set is streamed


@dataclass(frozen=True)
class Recipe:
    """How one side's files become its images. The run keeps it, so that new files can be prepared alike."""

    bands: tuple[int, ...] | None = None  # which of a file's bands to take; None for all
    span: tuple[float, float] | None = None  # the sensor's range, to which values are clipped
    softening: float | None = None  # for flux with a long bright tail: values become asinh(flux / softening)
    blank: float | None = None  # a pixel with this value in every band is no-data
    nodata: tuple[float, ...] | None = None  # codes that are no-data in any band; None until the user has said
    squash: bool = False  # make the whole image square, in place of taking its central square
    file_dtype: str | None = None  # the files' number type
    file_side: int | None = None  # their shorter side in pixels, before resizing
    own_resolution: bool = False  # they are not resized
    resized_to: int | None = None  # their shorter side after resizing; None if that is the side of the set's images
    pixel_sizes: tuple[float, float] | None = None  # the least and the greatest that the files state, in metres
    pages: str | None = None  # what an untagged file's pages are: "bands" or "slices"
    channel_files: tuple[str, ...] | None = None  # see channel_files.py; None until the user has said
    half: int | None = None  # of a file that holds a pair side by side: 0 is the left, and 1 the right
    aspects: tuple[float, float] = (1.0, 1.0)  # the least and the greatest of the images' width over their height
    negative: bool = False  # the other side is dark where this one is bright: --invert


@dataclass(frozen=True)
class Domain:
    """What one side's images are like. It is all that a run needs to translate new ones, and holds no pixel."""

    shape: tuple[int, ...]  # (C, H, W) in training
    dtype: str  # the number type that they are saved in
    recipe: Recipe
    black_white: Tensor  # (2, C, 1, 1): the values to show as black and white, in each band
    class_counts: dict[str, int]  # in the test split

    @property
    def size(self) -> int | None:
        """The shorter side to which files are resized, if they are."""
        return None if self.recipe.own_resolution else self.recipe.resized_to or self.shape[-1]

    @property
    def scale(self) -> float:
        """By how much the training files were enlarged."""
        return self.size / self.recipe.file_side if self.size and self.recipe.file_side else 1

    @staticmethod
    def from_fields(fields: dict[str, Any]) -> "Domain":
        """The inverse of `dataclasses.asdict`."""
        return replace(Domain(**fields), recipe=Recipe(**fields["recipe"]))


class Place(NamedTuple):
    """Where a tile lies, in the network's pixels."""

    image: str
    top: int
    left: int
    block: int | None  # the side of the squares in which the image's noise is drawn; None for all at once


@dataclass(frozen=True)
class Images:
    """One side of one split. Everything in it is looked up by name."""

    read: Callable[[str], Tensor]  # (C, H, W), float32 in the files' own units, with NaN for no-data
    names: list[str]
    shape: tuple[int, ...]  # (C, H, W) of each image that is not in `sizes`
    dtype: str  # the number type that they are saved in, such as "uint16"
    recipe: Recipe = field(default_factory=Recipe)
    digests: Mapping[str, str] = field(default_factory=dict)  # of the pixels in each file
    labels: Mapping[str, str] = field(default_factory=dict)  # each image's class, if there are classes
    groups: Mapping[str, str] = field(default_factory=dict)  # its plate or batch, for the grouped coupling
    masks: Mapping[str, Callable[[], Tensor]] = field(default_factory=dict)  # only floweo/ ever reads them
    files: Mapping[str, tuple[Path, ...]] = field(default_factory=dict)  # what it is read from, unless it is made up
    stacks: Mapping[str, str] = field(default_factory=dict)  # the name of the stack that it is a slice of
    paired: bool = False  # whether the other side shows the same scenes under the same names
    duplicates: tuple[str, ...] = ()  # held-out images that are training images too
    sizes: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # (H, W) of each, before they are cut up
    strips: tuple[str, ...] = ()  # the held-out splits with which training shares each of these images
    places: Mapping[str, Place] = field(default_factory=dict)  # if they are tiles
    patches: "Patches | None" = None  # all that training may draw, if these are only a sample of patches

    def __len__(self) -> int:
        return len(self.names)

    def size_of(self, name: str) -> tuple[int, int]:
        return self.sizes.get(name, (self.shape[1], self.shape[2]))

    def draw(self, count: int) -> Tensor:
        """A random batch (count, C, H, W)."""
        indices = torch.randint(len(self.patches or self), (count,))
        if self.patches:
            return self.patches.pixels(indices, torch.rand(count, 2))
        return self.take(indices.tolist()).pixels()

    def take(self, indices: Iterable[int]) -> "Images":
        return replace(self, names=[self.names[i] for i in indices])

    def first(self, count: int | None) -> "Images":
        return replace(self, names=self.names[:count])

    def spread(self, count: int) -> "Images":
        """At most that many images, from all over the set."""
        return self.take(i * len(self) // count for i in range(count)) if count < len(self) else self

    def unseen(self) -> "Images":
        """The set without its duplicates of training images."""
        duplicates = set(self.duplicates)
        return replace(self, names=[name for name in self.names if name not in duplicates])

    def batches(self, size: int | None = None) -> Iterator["Images"]:
        size = size or max(1, VALUES_PER_BATCH // math.prod(self.shape))
        return (replace(self, names=self.names[i : i + size]) for i in range(0, len(self), size))

    def pixels(self) -> Tensor:
        """All the set's images as one tensor (N, C, H, W). Take a batch first."""
        return torch.stack(in_parallel(self.read, self.names))

    @cached_property
    def summary(self) -> Tensor:
        """A bounded sample of the pixels, for statistics."""
        return normalisation.summarise((batch.pixels() for batch in self.batches()), len(self) * math.prod(self.shape))

    @cached_property
    def black_white(self) -> Tensor:
        """(2, C, 1, 1): the values to show as black and white, in each band."""
        if self.dtype == "uint8":
            return normalisation.band_ranges((0, 255), self.shape[0])
        return normalisation.display_range(self.summary)

    def class_counts(self) -> dict[str, int]:
        return dict(Counter(self.labels[name] for name in self.names if name in self.labels))

    def domain(self, test: "Images | None" = None) -> Domain:
        """What these images are like, with the classes in the `test` images' proportions if those have them all."""
        counts = self.class_counts()
        if test and test.class_counts().keys() == counts.keys():
            counts = test.class_counts()
        return Domain(self.shape, self.dtype, self.recipe, self.black_white, counts)

    def paths(self) -> set[Path]:
        """The files that the set is read from."""
        if self.patches:
            return self.patches.images.paths()
        return {path for name in self.names for path in self.files.get(name, ())}

    def is_lossy(self, name: str) -> bool:
        """Whether that image comes from a JPEG file."""
        return any(path.suffix.lower() in JPEG for path in self.files.get(name, ()))

    def origin(self) -> str:
        """A digest of what the files hold and of any strips that they give up, the same on every machine."""
        if self.patches:
            return self.patches.images.origin()
        contents = [(n, self.digests.get(n), self.labels.get(n), self.groups.get(n)) for n in self.names]
        return digest([*contents, *self.strips])

    def fingerprint(self) -> str:
        """The key for whatever is computed from these images. A few are read, so that a change of code counts too."""
        return digest([self.digests[name] for name in self.names], self.first(4).pixels())


@dataclass(frozen=True)
class Patches:
    """The cells of a set of whole images, each of which stands for the squares near it. `patches.py` lays them out."""

    images: Images
    window: Callable[[str, int, int, int], Tensor]  # (an image's name, top, left, side) -> that square of it
    side: int
    owners: np.ndarray  # (N,): the index of each cell's image
    corners: np.ndarray  # (N, 3, 2): the cell's own corner, and the least and the greatest of its squares'

    def __len__(self) -> int:
        return len(self.owners)

    def pixels(self, cells: Tensor, places: Tensor) -> Tensor:
        """(B, C, side, side): a square for each of the cells, at those `places` in [0, 1) of its range of corners."""
        _, least, greatest = self.corners[cells.numpy()].swapaxes(0, 1)
        corners = least + (places.numpy() * (greatest - least + 1)).astype(int)
        names = [self.images.names[owner] for owner in self.owners[cells.numpy()]]
        squares = [self.window(name, y, x, self.side) for name, (y, x) in zip(names, corners.tolist(), strict=True)]
        return torch.stack([square.movedim(0, 2) for square in squares]).movedim(3, 1)  # channels stay last in memory


Split = dict[str, Images]  # "source" and "target"; a simulator adds "truth", the sources' true counterparts
Dataset = dict[str, Split]  # "train", "val" and "test"


def in_memory(pixels: Tensor, names: list[str], dtype: str) -> Images:
    by_name = dict(zip(names, pixels, strict=True))
    return Images(by_name.__getitem__, names, tuple(pixels.shape[1:]), dtype)


def simulated(pixels: Tensor, *settings: object) -> Images:
    """8-bit images that are known by their simulator's settings, since their last bits may vary between machines."""
    names, origin = [f"{i:04d}.png" for i in range(len(pixels))], digest(*settings)
    return replace(in_memory(pixels, names, "uint8"), digests={name: origin + name for name in names})


def concatenate(batches: Iterable[Images]) -> Images:
    """A few batches as one set in memory."""
    batches = list(batches)
    names = [name for batch in batches for name in batch.names]
    return in_memory(torch.cat([batch.pixels() for batch in batches]), names, batches[0].dtype)


def in_parallel(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Map a function over the items in threads. Decoders let go of Python's lock, so they read files at once."""
    workers = min(8, os.cpu_count() or 1, len(items))
    if workers <= 1:
        return [function(item) for item in items]
    shares = [items[len(items) * i // workers : len(items) * (i + 1) // workers] for i in range(workers)]
    with ThreadPoolExecutor(workers) as pool:
        return [result for results in pool.map(lambda share: list(map(function, share)), shares) for result in results]
