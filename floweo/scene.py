"""Translate a whole scene, of any size, into a GeoTIFF that lies exactly over it.

The scene is brought to the scale that the run was trained at, and cut into tiles that overlap by half. Each tile's
weight falls smoothly to nothing at its edges, so no seam is left, and overlapping tiles get the same noise.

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

import cli
import data
import devices
import formats
import held_out
import latents
import runs
import sample
import solvers
import storage
import survey
from cli import UserError, need, note
from data import Images
from sample import Flow, Sampler

GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)  # scale, tie points, matrix, three for the CRS, RPCs


def blend(flow: Flow, sampler: Sampler, scene: Tensor, tile: int, label: int = 0) -> Tensor:
    """A scene (C, H, W) at the run's scale to its translation."""
    factor = flow.codec.vae.factor if flow.codec.vae else 1
    stride = factor * math.ceil(tile / 2 / factor)  # so that all the tiles' latents lie on one grid
    tile, (height, width) = 2 * stride, scene.shape[1:]
    rows, columns = (range(0, max(1, side - stride), stride) for side in (height, width))
    scene = F.pad(scene, (0, columns[-1] + tile - width, 0, rows[-1] + tile - height), mode="replicate")
    corners = [(r, c) for r, c in product(rows, columns) if not scene[:, r : r + tile, c : c + tile].isnan().all()]

    def cut(x: Tensor, corner: tuple[int, int], scale: int = 1) -> Tensor:
        return x[:, corner[0] // scale : (corner[0] + tile) // scale, corner[1] // scale : (corner[1] + tile) // scale]

    generator, latent_shape = torch.Generator().manual_seed(sampler.seed), [side // factor for side in scene.shape[1:]]
    noise = torch.randn(flow.model.stem.in_channels, *latent_shape, generator=generator)
    bell = (math.pi * (torch.arange(tile) + 0.5) / tile).sin() ** 2  # two of these, half a tile apart, add up to 1
    window = bell[:, None] * bell
    total, weight = (
        torch.zeros(len(flow.codec.scales["target"].mean), *scene.shape[1:]),
        torch.zeros(1, *scene.shape[1:]),
    )
    size = devices.batch_size((tile, tile))
    for i in tqdm(range(0, len(corners), size), "translating", unit="batch"):
        batch = corners[i : i + size]
        x0 = latents.encode(flow.codec, torch.stack([cut(scene, corner) for corner in batch]), "source")
        z = devices.send(torch.stack([cut(noise, corner, factor) for corner in batch]))
        x1 = sample.transport(flow, sampler, x0, devices.send(torch.full((len(batch),), label)), z.expand_as)
        for corner, image in zip(batch, latents.decode(flow.codec, x1, (tile, tile)), strict=True):
            cut(total, corner).add_(window * image)
            cut(weight, corner).add_(window)
    return total.div_(weight)[:, :height, :width]  # NaN where there was nothing to translate


def read_scene(path: Path, like: Images) -> Tensor:
    """Prepared as the run's sources were, at its own size."""
    entry = survey.Entry(path.name, (path,), lambda: data.load(path, like.recipe.bands))  # unused bands cost no memory
    image, dtype = survey.follow(entry, replace(like.recipe, bands=None))
    facts = survey.Facts(len(image), image.shape[1], image.shape[2], dtype.name, data.is_gray(image), False, False, "")
    survey.require_alike([(entry, facts)], like.shape[0], like.recipe.file_dtype or like.dtype, "the run's source")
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


def translate_scene(flow: Flow, sampler: Sampler, scene: Tensor, split: data.Split, label: int) -> np.ndarray:
    """(H, W, C) in the target's number type, with the scene's own no-data."""
    source, (height, width) = split["source"], scene.shape[1:]
    tile, missing = source.shape[-1], scene.isnan().all(dim=0)
    scale = tile / (source.recipe.file_side or tile)
    if scale != 1:
        note(f"Translating at {scale:g} times the scene's resolution, as in training. The output has its size.")
        scene = data.resize(scene, (max(1, round(height * scale)), max(1, round(width * scale))))
    image, bands = blend(flow, sampler, scene, tile, label), []
    for band, mean in zip(image.split(1), flow.codec.scales["target"].mean.flatten().tolist(), strict=True):
        band = data.resize(band, (height, width)).nan_to_num_(mean).masked_fill_(missing, torch.nan)
        bands.append(data.to_array(band, split["target"].dtype))
    return np.ma.concatenate(bands, axis=2)


def main(argv: Sequence[str]) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("run", type=Path, help="the folder that train.py wrote")
    parser.add_argument(
        "scene", type=Path, help="with the bands, units and ground resolution of the run's source files"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.tif")
    parser.add_argument("--class", dest="label", metavar="NAME", help="for a run with classes (default: no label)")
    sample.add_sampler_flags(parser)
    args = parser.parse_args(argv)
    if args.out.exists() or args.out.suffix.lower() not in (".tif", ".tiff"):
        raise UserError(f"--out {args.out} must be a .tif file that does not exist yet.")
    checkpoint = runs.load_checkpoint(args.run)
    sampler, flow = sample.choose_sampler(checkpoint["options"], vars(args)), sample.load_flow(args.run, checkpoint)
    if sampler.solver not in solvers.ODE_SOLVERS:
        raise UserError("under an SDE, overlapping tiles would not agree. Use --solver euler or heun.")
    label = flow.classes.index(sample.find_class(args.label, flow.classes)) + 1 if args.label else 0
    split = held_out.load(args.run, "test")
    scene, tags = read_scene(args.scene, split["source"]), geo_tags(args.scene)
    if not tags:
        note(f"{args.scene} has no georeferencing in it, so the output has none.")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with storage.replacing(args.out) as file:
        formats.write_tiff(file, translate_scene(flow, sampler, scene, split, label), tags)
    print(f"Scene: {args.out}")


if __name__ == "__main__":
    cli.run(main)
