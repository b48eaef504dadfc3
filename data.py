"""From folders of image files to tensors of the size that a run works at.

Nothing is forced to 8-bit RGB: images keep their units, depth and bands. `formats.py` decodes a single file,
and `scales.py` takes these tensors to the network's range.
"""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from cli import UserError, note
from formats import SUFFIXES, decode
from formats import read_image as read_image  # the public way to read one file

CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"}  # and every name that starts with a dot
MAX_ASPECT = 32  # for whole images: attention's cost grows with the square of their length


@dataclass(frozen=True)
class Images:
    """One side of one split."""

    pixels: Tensor  # (N, C, size, size), float32 in the files' own units, with NaN for no-data
    names: list[str]  # paths below the folder
    dtype: str  # the number type that they are saved in, such as "uint16"
    file_dtype: str | None = None  # that of the files they came from
    origin: str = ""  # a digest of those files
    bands: tuple[int, ...] | None = None  # which of the files' bands these are; None for all
    duplicates: tuple[str, ...] = ()  # the names of held-out images that are training images too

    def __len__(self) -> int:
        return len(self.names)

    def take(self, indices: Sequence[int]) -> "Images":
        return replace(self, pixels=self.pixels[list(indices)], names=[self.names[i] for i in indices])

    def unseen(self) -> "Images":
        duplicates = set(self.duplicates)
        return self.take([i for i, name in enumerate(self.names) if name not in duplicates])


Split = dict[str, Images]  # "source" and "target"; a simulator adds "truth", the sources' true counterparts
Dataset = dict[str, Split]  # "train", "val" and "test"


def find_images(folder: Path) -> dict[str, Path]:
    """Every image at any depth below the folder, by its path from there."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder.")

    def fail(error: OSError) -> None:
        raise error  # a subfolder that cannot be opened must not pass for an empty one

    files, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if Path(parent).resolve() in visited:  # by way of a link
            folders.clear()
            continue
        visited.add(Path(parent).resolve())
        folders[:] = sorted(filter(wanted, folders))
        files += [Path(parent, name) for name in names if wanted(name)]
    images = {path.relative_to(folder).as_posix(): path for path in files if path.suffix.lower() in SUFFIXES}
    others = Counter(path.suffix.lower() or "no extension" for path in files if path.suffix.lower() not in SUFFIXES)
    if others:
        note(f"{folder}: passing over other kinds of file: {', '.join(f'{n} {kind}' for kind, n in others.items())}")
    if not images:
        raise UserError(f"{folder} holds no images. These kinds are read: {' '.join(sorted(SUFFIXES))}")
    return dict(sorted(images.items()))


def wanted(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in CLUTTER


def output_names(names: Sequence[str]) -> list[str]:
    """A name without extension for each input's output, distinct even on disks that ignore letter case."""

    def key(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    stems = [str(PurePosixPath(name).with_suffix("")) for name in names]
    counts, taken, outputs = Counter(map(key, stems)), set(), []
    for name, stem in zip(names, stems, strict=True):
        output = stem if counts[key(stem)] == 1 else name  # scan.png and scan.jpg keep their extensions
        while key(output) in taken:
            output += "_"
        taken.add(key(output))
        outputs.append(output)
    return outputs


Loaded = tuple[Tensor, np.dtype]  # an image (C, H, W) as float32, and its file's number type


def read_all(paths: Sequence[Path], prepare: Callable[[Path], Loaded]) -> dict[Path, Loaded]:
    """Read every file, and only then complain, so that one message names all the bad ones."""
    images, problems = {}, []
    for path in tqdm(paths, "reading", unit="image", delay=2, leave=False):
        try:
            images[path] = prepare(path)
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n  ".join([f"cannot use {len(problems)} of the files. Mend or remove:", *problems]))
    return images


def load(path: Path, bands: Sequence[int] | None = None) -> Loaded:
    image = decode(path)
    if bands is not None:
        if max(bands) >= image.shape[2]:
            raise UserError(f"{path}: --bands asks for band {max(bands)}, but it has bands 0 to {image.shape[2] - 1}")
        image = image[..., list(bands)]
    with np.errstate(over="ignore"):  # float64's largest value marks no-data, and becomes NaN below
        pixels = torch.from_numpy(np.ma.filled(image.astype(np.float32), np.nan)).permute(2, 0, 1)
    return pixels.masked_fill_(pixels.isinf(), torch.nan), image.dtype


def centre_square(image: Tensor) -> Tensor:
    height, width = image.shape[1:]
    side = min(height, width)
    top, left = (height - side) // 2, (width - side) // 2
    return image[:, top : top + side, left : left + side]


def resize(image: Tensor, size: int) -> Tensor:
    """Bring the shorter side to `size`, averaging over valid pixels only."""
    shape = tuple(round(side * size / min(image.shape[1:])) for side in image.shape[1:])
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


def conform(path: Path, loaded: Loaded, channels: int, dtype: np.dtype | str, others: str) -> Tensor:
    """The image with the channels of the `others`. Gray mixes with RGB; a difference beyond that is refused."""
    image, own = loaded
    if depth(own) != depth(dtype):
        raise UserError(f"{path}: it is {own} but {others} is {dtype}, so their units differ; save them alike")
    if (len(image), channels) == (1, 3):
        return image.expand(3, -1, -1)
    if (len(image), channels) == (3, 1) and is_gray(image):
        return image[:1]
    if len(image) != channels:
        raise UserError(f"{path}: it has {len(image)} channels but {others} has {channels}; save them alike")
    return image


def alike(loaded: dict[Path, Loaded]) -> tuple[dict[Path, Tensor], str]:
    """A set's images and its number type, once all of them agree with the majority in depth and channels."""
    dtype = Counter(dtype for _, dtype in loaded.values()).most_common(1)[0][0]
    counts = Counter(len(image) for image, _ in loaded.values())
    channels = counts.most_common(1)[0][0]
    if set(counts) == {1, 3}:
        channels = 1 if all(is_gray(image) for image, _ in loaded.values()) else 3
    images = read_all(
        list(loaded), lambda path: (conform(path, loaded[path], channels, dtype, "most of its set"), dtype)
    )
    return {path: image for path, (image, _) in images.items()}, dtype.name


def read_whole(path: Path, like: Images) -> list[Images]:
    """A file or folder, uncropped, at the scale of `like` and with its kind of pixels. One group for each shape."""
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    files = find_images(path) if path.is_dir() else {path.name: path}
    _, channels, size, _ = like.pixels.shape

    def prepare(file: Path) -> Loaded:
        image, dtype = load(file, like.bands)
        if max(image.shape[1:]) > MAX_ASPECT * min(image.shape[1:]):
            raise UserError(f"{file}: one side is over {MAX_ASPECT} times the other; cut it into pieces")
        image = conform(file, (image, dtype), channels, like.file_dtype or like.dtype, "the run's source")
        return rounded(resize(image, size), like.dtype), dtype

    loaded, groups = read_all(list(files.values()), prepare), defaultdict(list)
    for name, file in files.items():
        groups[loaded[file][0].shape].append(name)
    return [Images(torch.stack([loaded[files[n]][0] for n in names]), names, like.dtype) for names in groups.values()]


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
