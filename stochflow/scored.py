"""The folders that `metrics.py` is given, as sets of images on one scale. Sets that cannot be compared are refused."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from stochflow import UserError, devices, formats, image_sets, transforms
from stochflow.cli import Parser, note
from stochflow.config import INCEPTION, PAGES, nodata_codes, nodata_value
from stochflow.data import Images
from stochflow.listing import output_names
from stochflow.nodata import where_missing
from stochflow.normalisation import to_signed
from stochflow.outputs import CLASSES, RECORD, read_record
from stochflow.rescaling import rescaled
from stochflow.transforms import repeat_channels

KINDS = ("generated", "target", "source", "truth")
FEW_IMAGES = 100  # a side, for an FID

Sets = dict[str, Images]  # by kind


def signed(images: Images, like: Images) -> Images:
    """The same images on the brightness scale of `like`, whose black and white become -1 and 1 in each band."""
    black_white = repeat_channels(like.black_white, images.shape[0])
    return replace(images, read=lambda name: to_signed(images.read(name), black_white))


def describe(images: Images) -> str:
    channels, height, width = images.shape
    return f"{width} x {height} px, {channels} x {transforms.depth(images.dtype)}"


def same_units(images: Images, target: Images) -> bool:
    """Whether two sets have one depth, and ranges that overlap in most bands, as decibels and reflectances do not."""
    (black, white), (low, high) = images.black_white, repeat_channels(target.black_white, images.shape[0])
    overlap = (white.minimum(high) - black.maximum(low)) / (white.maximum(high) - black.minimum(low))
    same_depth = transforms.depth(images.dtype) == transforms.depth(target.dtype)
    return same_depth and bool((overlap > 0.1).float().mean() >= 0.5)


def on_one_scale(sets: Sets, one_call: bool) -> Sets:
    """All the sets in [-1, 1]. Only the source may be another kind of image than the target, as radar is to optical."""
    target, scaled = sets["target"], {}
    for kind, images in sets.items():
        difference = f"the {kind} images are {describe(images)} but the targets are {describe(target)}"
        other_size = images.shape[1:] != target.shape[1:]
        if other_size or (kind != "source" and describe(images) != describe(target)):
            raise UserError(f"{difference}. Prepare them alike, as sample.py does without --input.")
        if (one_call and kind != "source") or same_units(images, target):
            scaled[kind] = signed(images, target)
        elif kind == "source":
            note("Note: the sources are in other units than the targets, so each set has its own brightness scale.")
            scaled[kind] = signed(images, images)
        else:
            raise UserError(
                f"the values of the {kind} images, {float(images.summary.nanmean()):g} on average, hardly overlap the "
                f"targets', {float(target.summary.nanmean()):g}. Save both in the same units and depth."
            )
    return scaled


def partners(generated: Images, others: Images, kind: str) -> Images:
    """The image that goes with each generated one, by name."""
    index = {name: i for i, name in enumerate(output_names(others.names))}
    wanted = list(map(formats.stem, generated.names))
    if missing := [name for name in wanted if name not in index]:
        raise UserError(f"{len(missing)} generated images have no {kind} image of the same name, such as {missing[0]}.")
    return others.take([index[name] for name in wanted])


def with_shared_gaps(sets: Sets) -> Sets:
    """The sets with the same no-data: image i of each lacks whatever image i of any of them lacks.

    Inception must see something there, and would take gaps on one side alone for a difference between the sets.
    """
    gappy = [x for x in sets.values() if any(batch.pixels().isnan().any() for batch in x.batches())]

    def shared(images: Images) -> Images:
        place = {name: i for i, name in enumerate(images.names)}

        def read(name: str) -> Tensor:
            gaps = torch.cat([x.read(x.names[place[name] % len(x)]) for x in gappy])
            return images.read(name).masked_fill(where_missing(gaps), torch.nan)

        return replace(images, read=read)

    return {kind: shared(images) for kind, images in sets.items()} if gappy else sets


def pixels_of_both(a: Images, b: Images) -> list[Tensor]:
    """The pixels of two sets, with the channels of one repeated if it has fewer."""
    return [repeat_channels(images.pixels(), max(a.shape[0], b.shape[0])) for images in (a, b)]


def mean_over_pairs(score: Callable[[Tensor, Tensor], Tensor], a: Images, b: Images) -> float:
    """The mean of a score between image i of a and image i of b, a batch at a time."""
    size = devices.batch_size(a.shape) // 4 + 1
    pairs = zip(a.batches(size), b.batches(size), strict=True)
    return float(torch.cat([score(*pixels_of_both(*pair)).cpu() for pair in pairs]).double().nanmean())


def class_members(sets: Sets) -> dict[str, dict[str, Tensor]]:
    """For each class of the targets, which images of each set are in it. A source goes with its output."""
    labelled = {kind: sets["target" if kind == "target" else "generated"] for kind in sets}
    return {
        label: {kind: torch.tensor([x.labels.get(name) == label for name in x.names]) for kind, x in labelled.items()}
        for label in sorted(set(sets["target"].labels.values()))
    }


def note_weak_points(sets: Sets) -> None:
    """Say what makes an FID between these sets hard to trust."""
    if (count := min(len(sets["generated"]), len(sets["target"]))) < FEW_IMAGES:
        note(f"Note: an FID from {count} images is mostly chance. It needs {FEW_IMAGES} or more a side.")
    lossy = {kind: 2 * sum(map(x.is_lossy, x.names)) > len(x) for kind, x in sets.items()}
    for kind in ("generated", "source"):
        if lossy.get(kind, lossy["target"]) != lossy["target"]:
            jpeg, lossless = (kind, "target") if lossy[kind] else ("target", kind)
            note(f"Note: the {jpeg} images are JPEG and the {lossless} ones lossless. FID counts that difference too.")


def read_sets(folders: dict[str, Path], nodata: str | None = None, pages: str | None = None) -> Sets:
    """The folders' images on one scale, under that value of --nodata. Sources and truths follow their outputs.

    If there are sources, the "rescaled" ones are added.
    """
    home = folders["target"].parent  # what sample.py wrote there has the targets' units, however far off its values
    one_call = (home / RECORD).exists() and all(folder.parent == home for folder in folders.values())
    nodata = nodata or ("none" if one_call else None)
    sides = {kind: "source" if kind == "source" else "target" for kind in folders}
    sets = {
        kind: image_sets.read_folder(path, nodata_codes(nodata, sides[kind]), pages) for kind, path in folders.items()
    }
    for kind, images in sets.items():
        if len(images) < 2:
            raise UserError(f"{folders[kind]} has one image, and a distribution needs at least two.")
    sets |= {kind: partners(sets["generated"], sets[kind], kind) for kind in ("source", "truth") if kind in sets}
    scaled = on_one_scale(sets, one_call)
    if "source" in sets:
        recipe = replace(sets["source"].recipe, negative=one_call and read_record(home, RECORD).get("invert", False))
        scaled["rescaled"] = signed(rescaled(replace(sets["source"], recipe=recipe), sets["target"]), sets["target"])
    if sets["target"].dtype != "uint8":
        note("Note: each band is scored with the targets' 0.1 and 99.9 percentiles in it as black and white.")
    note_weak_points(sets)
    return scaled


def make_parser(description: str | None) -> Parser:
    """The flags of metrics.py."""
    flags = Parser(description)
    flags.add_argument("dirs", type=Path, nargs="*", metavar="DIR", help="each holds generated/, target/ and source/")
    flags.add_argument("--generated", type=Path, help="a folder of outputs")
    flags.add_argument("--target", type=Path, help="a folder of real target images")
    flags.add_argument("--source", type=Path, help="the inputs, under the same names as the outputs")
    flags.add_argument("--truth", type=Path, help="the right answers, under those names too")
    flags.add_argument("--inception", **INCEPTION)
    flags.add_argument("--nodata", type=nodata_value, metavar="VALUE", help="a value that marks no-data, or `none`")
    flags.add_argument("--pages", **PAGES)
    flags.add_argument("--json", action="store_true", help="print one JSON object")
    return flags


def folders_of(output: Path | None, given: dict[str, Path]) -> dict[str, Path]:
    folders = {kind: output / kind for kind in KINDS if output and (output / kind).is_dir()}
    if "target" in folders and read_record(output, RECORD).get("paired"):
        folders["truth"] = folders["target"]
    for kind in ("generated", "target"):
        if kind not in folders | given:
            where = f" in {output}" if output else ""
            raise UserError(
                f"no {kind} images{where}. Give a folder in which sample.py wrote a split, or --{kind} FOLDER."
            )
    return folders | given


def read_given(args: argparse.Namespace) -> dict[Path | None, Sets]:
    """The sets of each DIR that metrics.py was given, with any folder that a flag names in place of its own."""
    given = {kind: folder for kind in KINDS if (folder := getattr(args, kind))}
    if args.generated and len(args.dirs) > 1:
        raise UserError("--generated would replace the outputs of every DIR. Give one DIR, or leave it out.")
    found = {out: read_sets(folders_of(out, given), args.nodata, args.pages) for out in args.dirs or [None]}
    if not (args.generated or args.target):  # a DIR's classes speak only for its own images
        for out, sets in found.items():
            sets |= {kind: replace(sets[kind], labels=labels) for kind, labels in read_record(out, CLASSES).items()}
    return found
