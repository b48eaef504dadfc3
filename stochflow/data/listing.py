"""Which files of a folder are its images, and what to call the outputs that come from them."""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from stochflow import UserError, formats
from stochflow.cli import note

CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"}  # and every name that starts with a dot
OUR_FILES = {"sampling.json": "an output folder", ".training.lock": "a run", "held_out.npz": "a run"}  # mark a folder


def find_images(folder: Path, quiet: bool = False) -> dict[str, Path]:
    """Every image at any depth below the folder, by its path from there. Other files get a note, unless `quiet`."""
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
        if kind := next((OUR_FILES[name] for name in names if name in OUR_FILES), None):
            if Path(parent) == folder:
                raise UserError(f"{folder} is {kind}, whose pictures would pass for images. Give a folder of images.")
            if not quiet:
                note(f"Passing over {parent}, which is {kind}.")
            folders.clear()
            continue
        folders[:] = sorted(filter(wanted, folders))
        files += [Path(parent, name) for name in names if wanted(name)]
    images = {path.relative_to(folder).as_posix(): path for path in files if formats.is_image(path)}
    others = [path for path in set(files) - set(images.values()) if not formats.is_sidecar(path)]
    kinds = Counter(path.suffix.lower() or "no extension" for path in sorted(others))
    counts = ", ".join(f"{n} {kind}" for kind, n in kinds.items())
    cure = next(filter(None, map(formats.advice, sorted(others))), "")
    if not images:
        found = f", only {counts}" if others else ""
        known = f"These are read: {' '.join(sorted(formats.SUFFIXES))}"
        raise UserError(f"{folder} holds no images{found}. {cure or known}")
    if others and not quiet:
        note(f"{folder}: passing over other kinds of file: {counts}. {cure}".strip())
    return dict(sorted(images.items()))


def wanted(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in CLUTTER


def tagged(name: str, tag: str) -> str:
    """The name of a part of an image, such as a slice or a patch: the image's, with a tag before its extension."""
    stem = formats.stem(name)
    return stem + tag + name[len(stem) :]


def output_names(names: Sequence[str]) -> list[str]:
    """A name without extension for each input's output, distinct even on disks that ignore letter case."""

    def key(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    stems = list(map(formats.stem, names))
    counts, taken, outputs = Counter(map(key, stems)), set(), []
    for name, stem in zip(names, stems, strict=True):
        output = stem if counts[key(stem)] == 1 else name  # scan.png and scan.jpg keep their extensions
        while key(output) in taken:
            output += "_"
        taken.add(key(output))
        outputs.append(output)
    return outputs
