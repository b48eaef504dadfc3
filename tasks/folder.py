"""Your own images: a folder with trainA/ (source) and trainB/ (target), and optionally testA/ and testB/."""

import hashlib
from pathlib import Path
from statistics import median_low
from typing import Any

import torch

from cli import UserError, note
from config import Config
from data import Dataset, Images, Loaded, alike, centre_square, find_images, read_all, resize, rounded
from data import load as load_file
from scales import valid_sample
from storage import digest, seed_from

PRESET: dict[str, Any] = {}  # the defaults in config.py were chosen for this task
SIDES = {"source": "A", "target": "B"}
HELD_OUT_SHARE, HELD_OUT_MOST = 0.1, 1024
LARGEST_DEFAULT_SIZE = 64  # what a CPU trains in well under an hour

Files = dict[str, Path]


def load(config: Config) -> Dataset:
    root = Path(config.data)
    files = {side: list_side(root, letter) for side, letter in SIDES.items()}
    shapes = {side: peek(splits["train"]) for side, splits in files.items()}
    short_side = median_low([min(shape[1:]) for shape in shapes["source"] + shapes["target"]] or [0])
    size = config.size or max(4, min(short_side, LARGEST_DEFAULT_SIZE))
    if config.size is None and size < short_side:
        note(f"Shrinking the images from about {short_side} px to {size} px. --size changes that.")
    bands = assign_bands(config.bands, {side: found[0][0] for side, found in shapes.items() if found})
    side_of = {path: side for side, splits in files.items() for found in splits.values() for path in found.values()}
    cropped = []

    def prepare(path: Path) -> Loaded:
        image, dtype = load_file(path, bands.get(side_of[path]))
        if image.shape[1] != image.shape[2]:
            cropped.append(path)
        return resize(centre_square(image), size), dtype

    loaded = read_all(list(side_of), prepare)
    if cropped:
        note(f"{len(cropped)} images are not square: training and the test split use their central squares.")
    dataset: Dataset = {"train": {}, "val": {}, "test": {}}
    for side, splits in files.items():
        for name, images in hold_out(stack(splits, loaded, bands.get(side)), side).items():
            dataset[name][side] = images
    return dataset


def list_side(root: Path, letter: str) -> dict[str, Files]:
    if not root.is_dir():
        raise UserError(f"--data {root} is neither a folder nor a built-in task, such as `galaxies`.")
    splits = {}
    for split in ("train", "test"):
        matches = [path for path in root.iterdir() if path.name.lower() == (split + letter).lower()]
        if len(matches) > 1:
            raise UserError(f"{root} has both {matches[0].name} and {matches[1].name}. Keep one.")
        if matches:
            splits[split] = find_images(matches[0])
    if "train" not in splits:
        raise UserError(f"{root} has no train{letter}/. Put the source images in trainA/ and the targets in trainB/.")
    return splits


def peek(files: Files) -> list[torch.Size]:
    """The shapes of a few images, spread through the folder."""
    shapes = []
    for path in list(files.values())[:: len(files) // 8 + 1]:
        try:
            shapes.append(load_file(path)[0].shape)
        except UserError:
            continue  # `read_all` will name it, with all the others
    return shapes


def assign_bands(bands: tuple[int, ...] | None, channels: dict[str, int]) -> dict[str, tuple[int, ...]]:
    """A side that lacks the bands stays whole, so that 3,2,1 serves gray radar against 13-band optical."""
    if bands is None or not channels:
        return {}
    picked = {side: bands for side, n in channels.items() if max(bands) < n}
    if not picked:
        raise UserError(f"--bands asks for band {max(bands)}, but the images have 0 to {max(channels.values()) - 1}.")
    note(f"--bands applies to the {' and the '.join(picked)}.")
    return picked


def stack(splits: dict[str, Files], loaded: dict[Path, Loaded], bands: tuple[int, ...] | None) -> dict[str, Images]:
    """One side's images as one tensor a split. They must agree in depth and channels."""
    images, file_dtype = alike({path: loaded[path] for files in splits.values() for path in files.values()})
    stacked: dict[str, Images] = {}
    for split, files in splits.items():
        empty = [name for name, path in files.items() if images[path].isnan().all()]
        names = sorted(set(files) - set(empty))
        if not names:
            raise UserError(f"{files[empty[0]]} and all the images beside it hold nothing but no-data.")
        if empty:
            note(f"Leaving out {len(empty)} images that hold nothing but no-data, such as {files[empty[0]]}.")
        pixels = torch.stack([images[files[name]] for name in names])
        dtype = number_type(pixels, file_dtype) if split == "train" else stacked["train"].dtype
        origin = digest([hashlib.sha256(files[name].read_bytes()).digest() for name in names])
        stacked[split] = Images(rounded(pixels, dtype), names, dtype, file_dtype, origin, bands)
    return stacked


def number_type(pixels: torch.Tensor, file_dtype: str) -> str:
    """The files' own, unless shrinking has left fractions that matter, as it does with counts of a few photons."""
    values = valid_sample(pixels)
    if (values - rounded(values, file_dtype)).square().mean() > max(0.1 * values.var(correction=0).item(), 1e-4):
        note(f"Rounding the resized images to {file_dtype} would erase their signal. They are kept as float32.")
        return "float32"
    return file_dtype


def hold_out(splits: dict[str, Images], side: str) -> dict[str, Images]:
    """Set a tenth aside for validation, and another for the test if there is no test folder.

    The order depends on the names alone, never on --seed, so every run on a folder is judged on the same images.
    """
    images = splits["train"]
    order = sorted(range(len(images)), key=lambda i: seed_from(side, images.names[i]))
    count = max(2 if len(images) >= 8 else 1, min(int(HELD_OUT_SHARE * len(images)), HELD_OUT_MOST))  # a score needs 2
    held = {}
    for name in ("val", "test"):
        if name not in splits:
            held[name], order = images.take(sorted(order[:count])), order[count:]
    if not order:
        raise UserError(f"train{SIDES[side]}/ has too few images: {len(held) + 1} at least, to hold some out.")
    return splits | held | {"train": images.take(order)}
