"""The output folder, which every method writes and `metrics.py` scores.

    generated/   source/   target/   truth/     lossless images; source, generated and truth share their names
    previews/                                   8-bit PNGs of the images that a viewer could not show
    classes.json                                the class of each generated and target file, if there are classes
    grid.png   sampling.json

It only ever shows one call's work. An earlier call's files move to earlier/1, earlier/2 and so on.
"""

import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from stochflow import privacy, transforms
from stochflow.cli import UserError, command, note
from stochflow.data import Domain, Images, Split
from stochflow.formats import viewable, with_nan, write_image
from stochflow.listing import output_names
from stochflow.plots import COLUMNS, draw_grid, to_rgb

RECORD, CLASSES, STAGING, EARLIER = "sampling.json", "classes.json", ".unfinished", "earlier"
FILM, ADAPT_PICTURE = "flow.gif", "adapt.png"  # sample.py --animate and floweo.adapt add these
ENTRIES = ["generated", "source", "target", "truth", "previews", "grid.png", FILM, ADAPT_PICTURE, CLASSES, RECORD]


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
        try:
            staging.mkdir()
            yield staging
            (staging / RECORD).write_text(json.dumps(record, indent=2) + "\n")
        except BaseException as error:
            shutil.rmtree(staging, ignore_errors=True)
            if isinstance(error, OSError):
                raise UserError(
                    f"cannot write in {out}: {error.strerror or error}. Earlier outputs are unharmed."
                ) from None
            raise
        if (out / RECORD).exists():
            earlier = next(folder for n in count(1) if not (folder := out / EARLIER / str(n)).exists())
            earlier.mkdir(parents=True)
            move(ENTRIES, out, earlier)
            note(f"The earlier outputs have moved to {earlier}.")
        move(ENTRIES[::-1], staging, out)  # the record leaves last and arrives first, so images never lack theirs
        staging.rmdir()


def read_record(folder: Path | None, name: str) -> dict[str, Any]:
    try:
        return json.loads((folder / name).read_bytes()) if folder and (folder / name).exists() else {}
    except ValueError as error:
        raise UserError(f"{name} in {folder} is damaged: {error}") from None


def move(entries: list[str], old: Path, new: Path) -> None:
    for entry in entries:
        if (old / entry).exists():
            (old / entry).rename(new / entry)


def write_all(
    out: Path,
    run: Path,
    record: dict[str, Any],
    sources: list[Images],
    generated: Iterable[Images],
    domain: Domain,
    split: Split | None,
) -> None:
    """Save the translations of `sources` into `domain` as they come, and beside them the split that they are from."""
    names = [name for images in sources for name in images.names]
    record = record | {
        "paired": bool(split and split["target"].paired),
        "run": os.path.relpath(run.resolve(), out.resolve()),
    }
    originals = {path for images in [*sources, *(split or {}).values()] for path in images.paths()}
    with privacy.as_private_as(originals, out), fresh(out, record) as folder:
        files, first = write_set(
            folder, "generated", names, with_progress(generated, len(names), record), domain.black_white
        )
        classes = {"generated": {files[n]: x.labels[n] for x in sources for n in x.names if n in x.labels}}
        if split:
            for kind, images in split.items():
                black_white = images.black_white if kind == "source" else domain.black_white
                files, _ = write_set(folder, kind, images.names, images.batches(), black_white)
                if kind == "target" and classes["generated"]:
                    classes[kind] = {files[name]: images.labels[name] for name in images.names}
            shown = replace(split["target"], read=first.__getitem__, names=list(first))
            title = f"{record['split']} split: {record['method']}, {record['nfe']} NFE"
            draw_grid(folder / "grid.png", split | {"source": sources[0], "generated": shown}, title)
        if classes["generated"]:
            (folder / CLASSES).write_text(json.dumps(classes, indent=1) + "\n")
    print(f"Images:  {out / 'generated'}")
    if split:
        print(f"Picture: {out / 'grid.png'}\nNext:    {command('metrics', out)}")


def with_progress(generated: Iterable[Images], total: int, record: dict[str, Any]) -> Iterator[Images]:
    """The same batches, under a progress bar. The time that it takes to make them goes into the record."""
    record["seconds"], began = 0.0, time.perf_counter()
    with tqdm(desc="translating", total=total, unit="image") as bar:
        for batch in generated:
            record["seconds"] += time.perf_counter() - began
            yield batch
            bar.update(len(batch))
            began = time.perf_counter()


def write_set(
    folder: Path, kind: str, names: list[str], batches: Iterable[Images], black_white: Tensor
) -> tuple[dict[str, str], dict[str, Tensor]]:
    """Save images under folder/kind, with previews where needed. Returns their files and the first few, by name."""
    stems, files, first = dict(zip(names, output_names(names), strict=True)), {}, dict[str, Tensor]()
    for batch in batches:
        for name, image in zip(batch.names, batch.pixels(), strict=True):
            array = transforms.to_array(image, batch.dtype)
            files[name] = write_image(folder / kind, stems[name], array).relative_to(folder / kind).as_posix()
            if not viewable(array):
                write_image(folder / "previews" / kind, stems[name], to_rgb(image[None], black_white)[0])
            if len(first) < COLUMNS:
                first[name] = image
    return files, first


def to_array(generated: Images, names: list[str], ndim: int) -> np.ndarray:
    """The named images as `read_image` would return their files, with the `ndim` axes of the input where they fit."""
    stack = with_nan(np.ma.stack([transforms.to_array(generated.read(name), generated.dtype) for name in names]))
    if ndim == 4:
        return stack
    return stack[0, ..., 0] if ndim == 2 and stack.shape[-1] == 1 else stack[0]
