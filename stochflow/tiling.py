"""Images of any size as overlapping tiles, and the tiles' translations as one image again.

A tile's margins are thrown away, since the network saw too little there, and neighbours fade into each other over a
narrow band. Noise belongs to a place in the image and not to a tile, so neighbours draw the same texture, and their
average is as sharp as either.

A local network gets large tiles, whose result is that of the image in one piece. Any other takes statistics over all
that it sees, and gets tiles of the size that it was trained on.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, islice, product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from stochflow import UserError, devices, transforms
from stochflow.data import Domain, Images, Place, in_memory
from stochflow.nodata import where_missing
from stochflow.storage import seed_from

LARGEST_SIDE, MOST_VALUES = 1024, 2**22  # of a local network's tile
LEAST_MARGIN = 48  # pixels


@dataclass(frozen=True)
class Tiling:
    """How to cut images. The first three lengths are in units, so that they are whole in both kinds of pixel."""

    side: int
    margin: int
    fade: int
    unit: int  # in the image's pixels
    network_unit: int  # in the network's
    block: int | None  # the side of the squares in which noise is drawn, in the network's pixels; None for all at once

    @property
    def overlap(self) -> int:
        return 2 * self.margin + self.fade


ONE_PIECE = Tiling(2**31, 0, 0, 1, 1, None)


class Tile(NamedTuple):
    name: str  # of its image
    rows: slice
    columns: slice

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start


Batch = list[tuple[Tile, Tensor]]  # tiles of one size, each with its pixels
Output = tuple[str, np.ndarray]  # an image's name, and its translation (H, W, C)


def choose(domain: Domain, period: int, factor: int, scene: bool) -> Tiling:
    """The tiling for a run's new images. Those of a `scene` are brought to the run's scale tile by tile.

    `period` is the least shift, in pixels, that only shifts the network's answer, or 0 if the network is not local.
    """
    channels, trained, _ = domain.shape
    scale = domain.scale if scene else 1
    if period and scale >= 1 / 4:
        unit = period * math.ceil(16 / period)
        margin = math.ceil(max(LEAST_MARGIN, trained) / unit)
        affordable = int(min(LARGEST_SIDE, math.sqrt(MOST_VALUES / channels)) * min(1, scale)) // unit
        return Tiling(max(affordable, 3 * margin + 2), margin, 1, max(1, round(unit / scale)), unit, trained)
    if trained == domain.size and not scene:
        return ONE_PIECE
    unit = factor * max(1, round(trained / 8 / factor))
    side = max(2, math.ceil(trained / unit))
    return Tiling(side, side // 8, max(1, side // 4), max(1, round(unit / scale)), unit, trained)


def spans(length: int, tiling: Tiling) -> list[slice]:
    """The tiles along one axis. The last may be shorter, but is longer than their overlap."""
    side, overlap = tiling.side * tiling.unit, tiling.overlap * tiling.unit
    return [slice(i, min(i + side, length)) for i in range(0, max(1, length - overlap), side - overlap)]


def is_last(tile: Tile, images: Images) -> bool:
    return (tile.rows.stop, tile.columns.stop) == images.size_of(tile.name)


def cut(images: Images, tiling: Tiling) -> Iterator[Batch]:
    """The tiles of one image after another, row by row. Only one image is held at a time."""
    tiles = (
        Tile(name, *place)
        for name in images.names
        for place in product(*(spans(length, tiling) for length in images.size_of(name)))
    )
    held: dict[str, Tensor] = {}

    def read(tile: Tile) -> tuple[Tile, Tensor]:
        if tile.name not in held:
            held[tile.name] = images.read(tile.name)
        image = held.pop(tile.name) if is_last(tile, images) else held[tile.name]
        return tile, image[:, tile.rows, tile.columns].clone()

    for size, alike in groupby(tiles, lambda tile: tile.size):
        count = devices.batch_size((images.shape[0], *network_size(size, tiling)))
        while batch := [read(tile) for tile in islice(alike, count)]:
            yield batch


def network_size(size: tuple[int, int], tiling: Tiling) -> tuple[int, ...]:
    if tiling.unit == tiling.network_unit:
        return size
    return tuple(math.ceil(side / tiling.unit) * tiling.network_unit for side in size)


def as_images(batch: Batch, images: Images, tiling: Tiling) -> Images:
    """The batch's tiles at the network's scale, named by their numbers. Those without any data are left out."""

    def rescaled(x: Tensor) -> Tensor:
        padded = F.pad(x, (0, -x.shape[2] % tiling.unit, 0, -x.shape[1] % tiling.unit), mode="replicate")
        return transforms.resize(padded, network_size(batch[0][0].size, tiling), least_valid=0)

    def place(tile: Tile) -> Place:
        top, left = (span.start // tiling.unit * tiling.network_unit for span in (tile.rows, tile.columns))
        return Place(tile.name, top, left, tiling.block)

    pixels = torch.stack([x if tiling.unit == tiling.network_unit else rescaled(x) for _, x in batch])
    tiles = {str(i): tile for i, (tile, _) in enumerate(batch)}
    return replace(
        in_memory(pixels, list(tiles), images.dtype),
        names=[name for name, x in zip(tiles, pixels, strict=True) if not x.isnan().all()],
        places={name: place(tile) for name, tile in tiles.items()},
        files={name: images.files.get(tile.name, ()) for name, tile in tiles.items()},
        labels={name: images.labels[tile.name] for name, tile in tiles.items() if tile.name in images.labels},
    )


def first_tiles(images: Images, tiling: Tiling) -> Images:
    """The first batch of tiles that has any data."""
    if batch := next(filter(None, (as_images(tiles, images, tiling) for tiles in cut(images, tiling))), None):
        return batch
    raise UserError("the images hold nothing but no-data.")


def noise_of_places(images: Images, seed: int, factor: int) -> Callable[[Tensor], Tensor]:
    """A source of noise for a batch's latents. Its n-th draw depends only on the seed, the image's name and the place.

    So a result depends on neither its batch, nor its tile, nor the device. `factor` is the pixels in one position.
    """
    places = [images.places.get(name, Place(name, 0, 0, None)) for name in images.names]
    generators: dict[tuple[int, int, int], torch.Generator] = {}

    def draw(number: int, channels: int, height: int = 1, width: int = 1) -> Tensor:
        name, top, left, block = places[number]
        top, left = top // factor, left // factor
        h, w = (math.ceil(block / factor),) * 2 if block else (height, width)

        def square(row: int, column: int) -> Tensor:
            if (key := (number, row, column)) not in generators:
                where = (row, column) if row or column else ()
                generators[key] = torch.Generator().manual_seed(seed_from(seed, name, *where))
            return torch.randn(channels, h, w, generator=generators[key])

        rows, columns = range(top // h, math.ceil((top + height) / h)), range(left // w, math.ceil((left + width) / w))
        field = torch.cat([torch.cat([square(row, column) for column in columns], dim=2) for row in rows], dim=1)
        return field[:, top % h : top % h + height, left % w : left % w + width]

    return lambda x: devices.send(torch.stack([draw(number, *x.shape[1:]) for number in range(len(x))])).view_as(x)


def weights(span: slice, length: int, tiling: Tiling) -> tuple[Tensor, Tensor]:
    """Along one axis, a tile's weight and that of the tiles before it. With those after it, they add up to 1."""
    inside = (torch.arange(span.stop - span.start) + 0.5) / tiling.unit - tiling.margin
    ramp = (math.pi / 2 * (inside / max(1, tiling.fade)).clamp(0, 1)).sin() ** 2
    rising = ramp if span.start else torch.ones_like(ramp)
    return rising * ramp.flip(0) if span.stop < length else rising, 1 - rising


def stitch(
    translated: Iterable[tuple[Batch, Iterable[Images]]], images: Images, tiling: Tiling, domain: Domain
) -> Iterator[Output]:
    """Each image's translation, in the domain's number type and with the image's own no-data."""
    canvases: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    total = sum(math.prod(images.size_of(name)) for name in images.names)
    with tqdm(desc="translating", total=total, unit="px", unit_scale=True, delay=1, mininterval=1) as bar:
        for batch, generated in translated:
            results = {name: x.read(name) for x in generated for name in x.names}
            for number, (tile, pixels) in enumerate(batch):
                size = images.size_of(tile.name)
                if tile.name not in canvases:
                    canvases[tile.name] = np.zeros((*size, domain.shape[0]), domain.dtype), np.zeros((*size, 1), bool)
                if str(number) in results:
                    blend(canvases[tile.name][0], results[str(number)], tile, tiling)
                canvases[tile.name][1][tile.rows, tile.columns, 0] = where_missing(pixels)[0].numpy()
                overlap = tiling.overlap * tiling.unit
                bar.update(math.prod(s.stop - s.start - overlap * (s.start > 0) for s in (tile.rows, tile.columns)))
                if is_last(tile, images):
                    yield tile.name, transforms.with_no_data(*canvases.pop(tile.name))


def blend(canvas: np.ndarray, result: Tensor, tile: Tile, tiling: Tiling) -> None:
    """Add a tile's result to the canvas, which holds the weighted mean of the tiles so far."""
    if tiling.unit != tiling.network_unit:
        size = tuple(side // tiling.network_unit * tiling.unit for side in result.shape[1:])
        result = transforms.resize(result, size, least_valid=0)[:, : tile.size[0], : tile.size[1]]
    result = result.nan_to_num()
    if tile.size != canvas.shape[:2]:
        (row, above), (column, to_the_left) = map(weights, (tile.rows, tile.columns), canvas.shape, [tiling] * 2)
        so_far = above[:, None] + row[:, None] * (to_the_left + column)
        old = torch.from_numpy(canvas[tile.rows, tile.columns].astype(np.float32)).permute(2, 0, 1)
        result = old.lerp(result, (row[:, None] * column / so_far).nan_to_num())
    canvas[tile.rows, tile.columns] = transforms.to_array(result, canvas.dtype.name)
