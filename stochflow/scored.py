"""The folders that `metrics.py` is given, as sets of images on one scale. Sets that cannot be compared are refused."""

from dataclasses import replace
from pathlib import Path

from stochflow import image_sets, transforms
from stochflow.cli import UserError, note
from stochflow.data import Images
from stochflow.listing import output_names
from stochflow.normalisation import to_signed
from stochflow.outputs import RECORD, read_record

KINDS = ("generated", "target", "source", "truth")

Sets = dict[str, Images]  # by kind


def signed(images: Images, like: Images) -> Images:
    """The same images in [-1, 1], on the brightness scale of `like`."""
    black_white = like.black_white
    return replace(images, read=lambda name: to_signed(images.read(name), black_white))


def describe(images: Images) -> str:
    channels, height, width = images.shape
    return f"{width} x {height} px, {channels} x {transforms.depth(images.dtype)}"


def same_units(images: Images, target: Images) -> bool:
    """The number type does not tell decibels from reflectances, or 12 bits from 16. The ranges of the values do."""
    lows, highs = zip(images.black_white, target.black_white, strict=True)
    overlap = (min(highs) - max(lows)) / (max(highs) - min(lows))
    return transforms.depth(images.dtype) == transforms.depth(target.dtype) and overlap > 0.1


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
    wanted = [name.rpartition(".")[0] for name in generated.names]
    if missing := [name for name in wanted if name not in index]:
        raise UserError(f"{len(missing)} generated images have no {kind} image of the same name, such as {missing[0]}.")
    return others.take([index[name] for name in wanted])


def read_sets(folders: dict[str, Path]) -> Sets:
    sets = {kind: image_sets.read_folder(folder) for kind, folder in folders.items()}
    for kind, images in sets.items():
        if len(images) < 2:
            raise UserError(f"{folders[kind]} has one image, and a distribution needs at least two.")
    sets |= {kind: partners(sets["generated"], sets[kind], kind) for kind in ("source", "truth") if kind in sets}
    home = folders["target"].parent  # what sample.py wrote there has the targets' units, however far off its values
    one_call = (home / RECORD).exists() and all(folder.parent == home for folder in folders.values())
    target, scaled = sets["target"], on_one_scale(sets, one_call)
    if target.dtype != "uint8" or target.shape[0] > 3:
        black, white = target.black_white
        note(
            f"Note: values from {black:g} to {white:g} are scored as black to white. Inception sees 3 channels at most."
        )
    return scaled


def folders_of(output: Path | None, given: dict[str, Path]) -> dict[str, Path]:
    folders = {kind: output / kind for kind in KINDS if output and (output / kind).is_dir()}
    if "target" in folders and read_record(output, RECORD).get("paired"):
        folders["truth"] = folders["target"]
    for kind in ("generated", "target"):
        if kind not in folders | given:
            raise UserError(f"no {kind} images. Give a folder in which sample.py wrote a split, or --{kind} FOLDER.")
    return folders | given
