"""From files to images. Most files are one image; but a stack is several, and several channel files are one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from stochflow import UserError, formats
from stochflow.cli import note
from stochflow.data import Item, Recipe, channel_files, descriptions, transforms
from stochflow.data.checks import MOST_NAMED, require_aligned
from stochflow.data.listing import find_images, tagged
from stochflow.data.transforms import Loaded


def items_at(path: Path, recipe: Recipe, reads_headers: bool = True) -> list[Item]:
    """An item for each image in that file or folder, under the recipe's `channel_files` and `pages`."""
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if path.is_file() and (cure := formats.advice(path)):
        raise UserError(f"{path} cannot be read. {cure}")
    files = find_images(path) if path.is_dir() else {path.name: path}
    images = channel_files.gather(files, recipe.channel_files or ())
    items = [item for name, paths in images.items() for item in slices_of(name, paths, recipe.pages, reads_headers)]
    items = [item for item in items if not (item.header and item.header.continues)] or items
    named: dict[str, Item] = {}
    for item in items:
        if (other := named.setdefault(item.name, item)) is not item:
            raise UserError(f"{other.title} and {item.title} both give an image named {item.name}. Rename one.")
    if not reads_headers:
        return items
    aside = {item.title: item.header.aside for item in items if item.header and item.header.aside}
    if aside and (others := [item for item in items if item.title not in aside]):  # a folder of scouts is meant so
        lines = [f"{title}, which is {reason}" for title, reason in aside.items()]
        note("\n  ".join([f"Passing over {len(aside)} files:", *lines[:MOST_NAMED]]))
        return others
    return items


def slices_of(name: str, paths: tuple[Path, ...], pages: str | None, reads_headers: bool = True) -> list[Item]:
    """The item of an image with those channel files, or one for each slice if they are stacks."""
    try:
        headers = [formats.header(path, pages) for path in paths]
    except UserError:  # the survey will name it, with all the others
        return [Item(name, paths, partial(read_channels, paths, pages=pages))]
    for path, other in zip(paths[1:], headers[1:], strict=True):
        require_aligned(paths[0], (headers[0].height, headers[0].width), path, (other.height, other.width))
        if other.slices != headers[0].slices:
            raise UserError(f"{paths[0]} and {path} are one image's channels, and differ in their number of slices.")
        first, channel = Item(name, paths[:1], header=headers[0]), Item(name, (path,), header=other)
        if reads_headers and descriptions.turn_onto(channel, first) != 0:
            raise descriptions.mismatch(channel, first)
    header = max(headers, key=lambda own: own.width)
    if len(paths) > 1:
        header = header._replace(bands=sum(own.bands for own in headers), band_names=None)
    read = partial(read_channels, paths) if len(paths) > 1 else partial(transforms.load, paths[0])
    if header.slices is None:
        return [Item(name, paths, partial(read, pages=pages), header=header)]
    return [
        Item(tagged(name, f"#{i:04d}"), paths, partial(read, pages=pages, index=i), header=header, stack=name, index=i)
        for i in range(header.slices)
    ]


def read_channels(
    paths: Sequence[Path], bands: Sequence[int] | None = None, pages: str | None = None, index: int | None = None
) -> Loaded:
    """Several files as one image. Coarser ones, such as a satellite's 20 m bands, are enlarged to the finest."""
    headers = [formats.header(path, pages) for path in paths]
    size = max((header.height, header.width) for header in headers)
    try:
        formats.check_size(*size, sum(header.bands for header in headers))
    except ValueError as error:
        raise UserError(f"{paths[0]} and its other channels: {error}") from None
    most = sum(header.bands + 1 for header in headers)  # an alpha channel may turn out to be a measurement
    image, filled, dtypes = torch.empty(most, *size), 0, []
    for path in paths:
        channels, dtype = transforms.load(path, pages=pages, index=index)
        dtypes.append(dtype)
        if transforms.depth(dtype) != transforms.depth(dtypes[0]):
            raise UserError(f"{path}: it is {dtype} but {paths[0].name} is {dtypes[0]}; save them alike")
        if transforms.is_gray(channels):
            channels = channels[:1]
        for channel in channels.split(1):
            enlarge = channel.shape[1:] != size
            image[filled] = transforms.rounded(transforms.resize(channel, size), dtype.name) if enlarge else channel
            filled += 1
    return image[transforms.require_bands(bands, filled, paths[0])] if bands else image[:filled], dtypes[0]


def half_of(item: Item, half: int) -> Item:
    """The left (0) or right (1) half of an item that holds a pair side by side."""

    def decode(*bands: Sequence[int] | None) -> Loaded:
        image, dtype = item.decode(*bands)
        if image.shape[2] % 2:
            raise UserError(f"{item.title}: its width, {image.shape[2]} px, is odd, so it is no pair side by side")
        return image.chunk(2, dim=2)[half], dtype

    return replace(item, decode=decode, header=item.header and item.header._replace(width=item.header.width // 2))
