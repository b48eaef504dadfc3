"""The output folder, which every method writes and `metrics.py` scores.

    generated/   source/   target/   truth/     lossless images; source, generated and truth share their names
    previews/                                   8-bit PNGs of the images that a viewer could not show
    classes.json                                the class of each generated and target file, if there are classes
    grid.png   sampling.json

It only ever holds one call's work. An earlier call's files move to earlier/1, earlier/2 and so on.
"""

import json
import math
import os
import shutil
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from stochflow import UserError
from stochflow.cli import command, note
from stochflow.data import Domain, ImageSet, Item, Split, transforms
from stochflow.data.listing import output_names
from stochflow.formats import viewable, write_image
from stochflow.plots import COLUMNS, draw_grid, to_rgb
from stochflow.run.checkpoints import OPTIONS_FILE
from stochflow.storage import privacy
from stochflow.translate.tiling import Output

RECORD, CLASSES, STAGING, EARLIER = "sampling.json", "classes.json", ".unfinished", "earlier"
FILM, ADAPT_PICTURE = "flow.gif", "adapt.png"  # sample.py --animate and floweo.adapt add these
ENTRIES = ["generated", "source", "target", "truth", "previews", "grid.png", FILM, ADAPT_PICTURE, CLASSES, RECORD]
PREVIEW_VALUES = 2**24  # a larger image's preview skips pixels

Result = TypeVar("Result")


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


@contextmanager
def output_folder(out: Path, run: Path, record: dict[str, Any], sets: Iterable[ImageSet]) -> Iterator[Path]:
    """A `fresh` folder whose record describes the run, and which is as private as the files of those sets."""
    record |= {"run": os.path.relpath(run.resolve(), out.resolve()), "options": read_record(run, OPTIONS_FILE)}
    with privacy.as_private_as({path for images in sets for path in images.paths()}, out), fresh(out, record) as folder:
        yield folder
    print(f"Images:  {out / 'generated'}")


def write_split(
    out: Path,
    run: Path,
    record: dict[str, Any],
    sources: ImageSet,
    generated: Iterable[ImageSet],
    domain: Domain,
    split: Split,
) -> None:
    """Save the translations of `sources` into `domain` as they come, and beside them the split that they are from."""
    record = record | {"paired": split["target"].paired, "invert": sources.recipe.negative}
    with output_folder(out, run, record, split.values()) as folder:
        batches = with_progress(timed(generated, record), len(sources))
        files, first = write_set(folder, "generated", sources.names, batches, domain.black_white)
        classes = {"generated": labels_of(files, sources)}
        for kind, images in split.items():
            black_white = images.black_white if kind == "source" else domain.black_white
            files, _ = write_set(folder, kind, images.names, images.batches(), black_white)
            if kind == "target":
                write_classes(folder, classes | {kind: labels_of(files, images)})
        shown = split["target"].of(first)
        title = f"{record['split']} split: {record['method']}, {record['nfe']} NFE"
        draw_grid(folder / "grid.png", split | {"source": sources, "generated": shown}, title)
    print(f"Picture: {out / 'grid.png'}\nNext:    {command('metrics', out)}")


def write_files(
    out: Path, run: Path, record: dict[str, Any], sources: ImageSet, generated: Iterable[Output], domain: Domain
) -> None:
    """Save the translation of each of a user's files in that file's likeness. A stack's slices become a stack again."""
    record, files = record | {"split": None, "paired": False}, {}
    members = defaultdict(list)  # the items of each input file
    for item in sources:
        members[item.stack or item.name].append(item)
    images = map(itemgetter(1), timed(generated, record))

    def write(folder: Path, stem: str, first: Item, count: int) -> Path:
        image = stacked(images, count) if first.stack else next(images)
        write_preview(folder / "previews/generated", stem, image, domain.black_white)
        return write_image(folder / "generated", stem, image, first.files[0], sources.recipe.pages)

    with output_folder(out, run, record, [sources]) as folder:
        for stem, items in zip(output_names(list(members)), members.values(), strict=True):
            path = write(folder, stem, items[0], len(items))
            files[items[0].name] = path.relative_to(folder / "generated").as_posix()
        write_classes(folder, {"generated": labels_of(files, sources)})
        deque(images, maxlen=0)  # which ends their progress bar


def stacked(images: Iterator[np.ndarray], count: int) -> np.ndarray:
    """The next so many images as one array (count, H, W, C), without holding them all twice."""
    first = next(images)
    stack, missing = np.empty((count, *first.shape), first.dtype), np.zeros((count, *first.shape[:2], 1), bool)
    for i, image in enumerate(chain([first], islice(images, count - 1))):
        stack[i], missing[i] = image, np.ma.getmaskarray(image)[..., :1]
    return transforms.with_no_data(stack, missing)


def labels_of(files: dict[str, str], images: ImageSet) -> dict[str, str]:
    return {files[item.name]: item.label for item in images if item.label and item.name in files}


def write_classes(folder: Path, classes: dict[str, dict[str, str]]) -> None:
    if classes["generated"]:
        (folder / CLASSES).write_text(json.dumps(classes, indent=1) + "\n")


def timed(results: Iterable[Result], record: dict[str, Any]) -> Iterator[Result]:
    """The same results. The time that it takes to make them goes into the record."""
    record["seconds"], began = 0.0, time.perf_counter()
    for result in results:
        record["seconds"] += time.perf_counter() - began
        yield result
        del result  # it may be large, and the next is about to be made
        began = time.perf_counter()


def with_progress(batches: Iterable[ImageSet], total: int) -> Iterator[ImageSet]:
    with tqdm(desc="translating", total=total, unit="image") as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch))


def write_set(
    folder: Path, kind: str, names: list[str], batches: Iterable[ImageSet], black_white: Tensor
) -> tuple[dict[str, str], list[Item]]:
    """Save images under folder/kind, with previews where needed. Returns their files by name, and the first few."""
    stems, files, first = dict(zip(names, output_names(names), strict=True)), {}, list[Item]()
    for batch in batches:
        for item, image in zip(batch, batch.pixels(), strict=True):
            array, stem = transforms.to_array(image, batch.dtype), stems[item.name]
            files[item.name] = write_image(folder / kind, stem, array).relative_to(folder / kind).as_posix()
            write_preview(folder / "previews" / kind, stem, array, black_white)
        first += batch.items[: COLUMNS - len(first)]
    return files, first


def write_preview(folder: Path, name: str, image: np.ndarray, black_white: Tensor) -> None:
    """Save an 8-bit picture of an image that a viewer could not show, or of a stack's middle slice."""
    if image.ndim == 3 and viewable(image):
        return
    image = image[len(image) // 2] if image.ndim == 4 else image
    step = math.ceil(math.sqrt(image.size / PREVIEW_VALUES))
    pixels, _ = transforms.to_tensor(np.ma.asarray(image[::step, ::step]))
    write_image(folder, name, to_rgb(pixels[None], black_white)[0])
