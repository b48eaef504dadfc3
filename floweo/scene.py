"""Translate a whole scene, of any size, into a GeoTIFF that lies exactly over it.

The scene is cut into tiles that overlap by half, and each is brought to the scale that the run was trained at. A
tile's weight falls smoothly to nothing at its edges, so no seam is left, and overlapping tiles get the same noise.

    python -m floweo.scene RUN SCENE.tif --out TRANSLATED.tif
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from stochflow import (
    class_labels,
    cli,
    devices,
    formats,
    inputs,
    latents,
    privacy,
    sample,
    sampling_options,
    storage,
    survey,
    transforms,
    units,
)
from stochflow.cli import UserError, need, note
from stochflow.data import Domain
from stochflow.nodata import where_missing

GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)  # scale, tie points, matrix, three for the CRS, RPCs


def tile_noise(channels: int, row: int, column: int, side: int, seed: int) -> Tensor:
    """The noise of a tile, which is four squares of that side. A square has the same noise in every tile."""

    def square(*place: int) -> Tensor:
        generator = torch.Generator().manual_seed(storage.seed_from(seed, *place))
        return torch.randn(channels, side, side, generator=generator)

    return torch.cat([torch.cat([square(r, c) for c in (column, column + 1)], dim=2) for r in (row, row + 1)], dim=1)


def blend(
    flow: sample.Flow, sampler: sample.Sampler, scene: Tensor, size: int, scale: float = 1, label: int = 0
) -> Tensor:
    """A scene (C, H, W) to its translation. The network sees tiles of about `size`, enlarged by `scale`."""
    factor = flow.codec.vae.factor if flow.codec.vae else 1
    half = math.ceil(size / 2 / factor)  # of a tile, in the flow's space
    size, stride = 2 * half * factor, max(1, round(half * factor / scale))
    height, width = scene.shape[1:]
    rows, columns = (max(1, math.ceil(side / stride) - 1) for side in (height, width))
    scene = F.pad(scene, (0, (columns + 1) * stride - width, 0, (rows + 1) * stride - height), mode="replicate")

    def tile(x: Tensor, row: int, column: int) -> Tensor:
        return x[:, row * stride : (row + 2) * stride, column * stride : (column + 2) * stride]

    places = [place for place in product(range(rows), range(columns)) if not tile(scene, *place).isnan().all()]
    bell = (math.pi * (torch.arange(2 * stride) + 0.5) / (2 * stride)).sin() ** 2  # with its neighbour's, it makes 1
    window = bell[:, None] * bell
    total = torch.zeros(len(flow.codec.scales["target"].mean), *scene.shape[1:])
    weight, count = torch.zeros_like(total[:1]), devices.batch_size((size, size))
    for i in tqdm(range(0, len(places), count), "translating", unit="batch", mininterval=1):
        batch = places[i : i + count]
        x0 = latents.encode(
            flow.codec, torch.stack([transforms.resize(tile(scene, *at), size) for at in batch]), "source"
        )
        z = devices.send(torch.stack([tile_noise(x0.shape[1], *at, half, sampler.seed) for at in batch]))
        x1 = sample.last(
            sample.trajectory(flow, sampler, x0, devices.send(torch.full((len(batch),), label)), z.expand_as)
        )
        for place, image in zip(batch, latents.decode(flow.codec, x1, (size, size)), strict=True):
            tile(total, *place).add_(window * transforms.resize(image, 2 * stride))
            tile(weight, *place).add_(window)
    return total.div_(weight)[:, :height, :width]


def read_scene(path: Path, like: Domain) -> Tensor:
    """A scene's file, prepared as the run's sources were but at its own size."""
    entry = survey.Entry(
        path.name, (path,), lambda: transforms.load(path, like.recipe.bands)
    )  # unused bands cost no memory
    image, dtype = survey.read_entry(entry, replace(like.recipe, bands=None))
    facts = survey.facts_of(image, dtype)
    survey.require_alike([(entry, facts)], like.shape[0], like.recipe.file_dtype or like.dtype, "the run's source")
    survey.require_tagged([(entry, facts)], like.recipe, like.shape[0], like.black_white)
    return image if len(image) == like.shape[0] else image[:1].expand(like.shape[0], -1, -1)


def geo_tags(path: Path) -> list[tuple[Any, ...]]:
    if path.suffix.lower() not in (".tif", ".tiff"):
        return []
    with need("tifffile", "GeoTIFF").TiffFile(path) as file:
        tags = file.pages[0].tags
        found = [tags[code].astuple() for code in GEO_TAGS if code in tags]
        if found and tags.valueof(formats.ORIENTATION, 1) != 1:
            raise UserError(f"{path} is stored turned, which its georeferencing may not expect. Save it upright.")
        return [(code, kind, count, tags[code].value, True) for code, kind, count, *_ in found]


def translate_scene(flow: sample.Flow, sampler: sample.Sampler, scene: Tensor, label: int) -> np.ndarray:
    """A scene's translation (H, W, C) in the target's number type, with the scene's own no-data."""
    size = flow.domains["source"].shape[-1]
    scale = size / (flow.domains["source"].recipe.file_side or size)
    if scale != 1:
        note(f"Translating at {scale:g} times the scene's resolution, as in training. The output has the scene's size.")
    image = blend(flow, sampler, scene, size, scale, label).masked_fill_(where_missing(scene), torch.nan)
    return np.ma.concatenate(
        [transforms.to_array(band, flow.domains["target"].dtype) for band in image.split(1)], axis=2
    )


def main(argv: Sequence[str]) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("run", type=Path, help="the folder that train.py wrote")
    parser.add_argument(
        "scene", type=Path, help="with the bands, units and ground resolution of the run's source files"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.tif")
    parser.add_argument("--class", dest="label", metavar="NAME", help="for a run with classes (default: no label)")
    sampling_options.add_input_flags(parser)
    sampling_options.add_solver_flags(parser, sample.solver_names())
    args = parser.parse_args(argv)
    if args.out.exists() or args.out.suffix.lower() not in (".tif", ".tiff"):
        raise UserError(f"--out {args.out} must be a .tif file that does not exist yet.")
    flow = sample.load(args.run)
    sampler = sample.choose_sampler(flow.options, sampling_options.given_options(args))
    if sampler.solver not in sample.ODE_SOLVERS:
        raise UserError("under an SDE, overlapping tiles would not agree. Use --solver euler or heun.")
    label = flow.classes.index(name) + 1 if (name := class_labels.find_class(args.label, flow.classes)) else 0
    scene, tags = read_scene(args.scene, inputs.with_nodata(flow.domains["source"], args.nodata)), geo_tags(args.scene)
    if not args.any_units:
        step = math.ceil(math.sqrt(scene[0].numel() / 2**20))  # a million pixels show them
        units.require_same([(args.scene, scene[:, ::step, ::step])], flow.domains["source"])
    if not tags:
        note(f"{args.scene} has no georeferencing in it, so the output has none.")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with privacy.as_private_as([args.scene], args.out), storage.replacing(args.out) as file:
        formats.write_tiff(file, translate_scene(flow, sampler, scene, label), tags)
    print(f"Scene: {args.out}")


if __name__ == "__main__":
    cli.run(main)
