"""The output folder, which every method writes and `metrics.py` scores.

    generated/   source/   target/   truth/     lossless images; source, generated and truth share their names
    previews/                                   8-bit PNGs of the images that a viewer could not show
    grid.png   sampling.json

It only ever shows one call's work. An earlier call's files move to earlier/1, earlier/2 and so on.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock

from cli import UserError, note
from data import Images, output_names, to_array
from formats import viewable, write_image
from pictures import to_rgb
from scales import display_range

RECORD, STAGING, EARLIER = "sampling.json", ".unfinished", "earlier"
ENTRIES = ["generated", "source", "target", "truth", "previews", "grid.png", RECORD]


def check(out: Path, inputs: Path | None) -> None:
    """Refuse a folder in which we would disturb the inputs, or files that are not ours."""
    if out.is_file():
        raise UserError(f"--out {out} is a file. Give a folder.")
    if inputs is not None:
        if out.resolve().is_relative_to(inputs.resolve()):
            raise UserError(f"--out {out} lies within --input, where outputs would pass for inputs. Choose another.")
        if any(inputs.resolve().is_relative_to((out / entry).resolve()) for entry in ENTRIES):
            raise UserError(f"--input {inputs} is among the outputs that go in {out}. Choose another --out.")
    foreign = [entry for entry in ENTRIES if (out / entry).exists() and not (out / RECORD).exists()]
    if foreign:
        raise UserError(f"{out / foreign[0]} exists, and is not from an earlier sampling. Choose another --out.")


@contextmanager
def fresh(out: Path, record: dict[str, Any]) -> Iterator[Path]:
    """Give an empty folder to write in. Its files reach `out` only once all of them are written."""
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".sampling.lock"):
        staging = out / STAGING
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        yield staging
        (staging / RECORD).write_text(json.dumps(record, indent=2) + "\n")
        if (out / RECORD).exists():
            earlier = next(folder for n in count(1) if not (folder := out / EARLIER / str(n)).exists())
            earlier.mkdir(parents=True)
            move(ENTRIES, out, earlier)
            note(f"The earlier outputs have moved to {earlier}.")
        move(ENTRIES[::-1], staging, out)  # the record leaves last and arrives first, so images never lack theirs
        staging.rmdir()


def move(entries: list[str], old: Path, new: Path) -> None:
    for entry in entries:
        if (old / entry).exists():
            (old / entry).rename(new / entry)


def write(folder: Path, kind: str, groups: list[Images], shown_like: Images) -> None:
    """Save the images under folder/kind. Those that need a preview get the brightness scale of `shown_like`."""
    black_white = display_range(shown_like.pixels, shown_like.dtype)
    names = output_names([name for images in groups for name in images.names])
    for name, image in zip(names, (image for images in groups for image in images.pixels), strict=True):
        array = to_array(image, groups[0].dtype)
        write_image(folder / kind, name, array)
        if not viewable(array):
            write_image(folder / "previews" / kind, name, to_rgb(image[None], black_white)[0])
