"""Checking image files before any work begins, so that a bad one is named now and not hours into a run.

The survey reads every file once, and keeps a few facts about each and no pixels.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor
from tqdm import tqdm

from stochflow import UserError, data, formats, nodata, storage, transforms
from stochflow.data import Recipe
from stochflow.transforms import Loaded, centre_square, depth, is_gray

MOST_NAMED = 200  # bad files in one message
LARGE = 2**24  # images of more values are read one at a time


@dataclass(frozen=True, slots=True)
class Entry:
    """One image, not yet read."""

    name: str
    files: tuple[Path, ...]  # what it is made from
    read: Callable[..., Loaded]  # gives a new tensor each time
    label: str = ""
    group: str = ""
    mask: Callable[[], Tensor] | None = None  # (1, H, W) class numbers with NaN to ignore, or (K,) flags for K labels
    header: formats.Header | None = None  # if there is one, `read` takes the bands to pick
    stack: str = ""  # the name of the stack that it is a slice of


Listing = dict[str, dict[str, list[Entry]]]  # split -> side -> entries


def file_entry(name: str, path: Path, label: str = "", group: str = "") -> Entry:
    return Entry(name, (path,), partial(transforms.load, path), label, group)


class Facts(NamedTuple):
    """What the survey keeps of an image."""

    channels: int
    height: int
    width: int
    dtype: str
    gray: bool
    empty: bool  # it has nothing but no-data
    empty_centre: bool  # its central square has
    digest: str
    extremes: list[list[float]]  # see nodata.extremes; none for 8-bit images, in which any value is a measurement


def read_entry(entry: Entry, recipe: Recipe) -> Loaded:
    """An entry's image at its own size, with the recipe's no-data, bands and range."""
    if entry.header and recipe.blank is None:
        image, dtype = entry.read(recipe.bands)  # the others then cost no memory
    else:
        image, dtype = entry.read()
        if recipe.blank is not None:
            image = transforms.without_blank(image, recipe.blank)
        if recipe.bands:
            image = image[transforms.require_bands(recipe.bands, len(image), entry.files[0])]
    for strip in transforms.strips(image) if recipe.nodata else ():
        nodata.mark(strip, recipe.nodata or (), dtype.kind == "f")
    if recipe.span:
        image.clamp_(*recipe.span)
    return image.div_(recipe.softening).asinh_() if recipe.softening else image, dtype


def examine(job: tuple[Entry, Recipe]) -> Facts | str:
    """The facts of one entry under a recipe, or what is wrong with its file."""
    try:
        return facts_of(*read_entry(*job))
    except UserError as error:
        return str(error)


def facts_of(image: Tensor, dtype: np.dtype) -> Facts:
    gray = is_gray(image)  # then it is the same picture whether saved with one channel or three
    channels, height, width = image.shape
    own = image[:1] if gray else image
    rows = (strip.nan_to_num(math.inf) for band in own for strip in transforms.strips(band))
    content = storage.digest_in_pieces(tuple(own.shape), rows)
    empty_centre = all(strip.isnan().all() for strip in transforms.strips(centre_square(image)))
    empty = empty_centre and all(strip.isnan().all() for strip in transforms.strips(image))
    extremes = [] if dtype == "uint8" else nodata.extremes(transforms.strips(own))
    return Facts(channels, height, width, dtype.name, gray, empty, empty_centre, content, extremes)


def refuse(problems: Sequence[str]) -> None:
    """Raise one error that lists the problems, if there are any."""
    problems = list(dict.fromkeys(problems))
    if len(problems) == 1:
        raise UserError(problems[0])
    if len(problems) > 3 and len({problem.partition(": ")[2] for problem in problems}) == 1:
        raise UserError(f"{problems[0]}. So it is with {len(problems) - 1} other files.")
    if problems:
        heading = f"cannot use {len(problems)} of the files. Mend or remove:"
        raise UserError("\n  ".join([heading, *problems[:MOST_NAMED], *["..."] * (len(problems) > MOST_NAMED)]))


def stamp(path: Path) -> str:
    """A text that changes whenever the file does."""
    status = path.stat() if path.exists() else None
    return f"{path} {status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)}"


def with_sidecars(entry: Entry) -> list[Path]:
    return [*entry.files, *(sidecar for path in entry.files if entry.header for sidecar in formats.sidecars(path))]


def is_large(entry: Entry) -> bool:
    return entry.header is not None and entry.header.height * entry.header.width * entry.header.bands > LARGE


def examine_all(jobs: Sequence[tuple[Entry, Recipe]]) -> list[Facts]:
    """The facts of every entry. All are read before any complaint, so that one message names all the bad ones."""
    results = []
    with tqdm(desc="reading", total=len(jobs), unit="image", delay=2, mininterval=1, leave=False) as bar:
        for large, alike in groupby(jobs, lambda job: is_large(job[0])):
            while batch := list(islice(alike, 1 if large else 256)):
                results += data.in_parallel(examine, batch)
                bar.update(len(batch))
    refuse([result for result in results if isinstance(result, str)])
    return results


def examine_cached(jobs: Sequence[tuple[Entry, Recipe]]) -> list[Facts]:
    """The facts of every entry, from the cache until a file changes."""
    stamps = [" ".join([entry.name, *map(stamp, with_sidecars(entry))]) for entry, _ in jobs]
    recipes = [asdict(recipe) for recipe in dict.fromkeys(recipe for _, recipe in jobs)]
    few = [job for job in jobs[:: len(jobs) // 4 + 1] if not is_large(job[0])]  # read now, so that an edit counts
    key = storage.digest(stamps, recipes, list(map(examine, few)), [entry.header for entry, _ in jobs])
    rows = storage.cached("surveys", key, lambda: list(map(tuple, examine_all(jobs))))
    return [Facts(*row) for row in rows]


def majority(facts: Sequence[Facts]) -> tuple[int, str]:
    """The channels and the number type of a set."""
    counts = Counter(f.channels for f in facts)
    channels = counts.most_common(1)[0][0]
    if set(counts) == {1, 3}:
        channels = 1 if all(f.gray for f in facts) else 3
    return channels, Counter(f.dtype for f in facts).most_common(1)[0][0]


def require_alike(found: Sequence[tuple[Entry, Facts]], channels: int, dtype: str, others: str) -> None:
    """Refuse images of other channels or another depth. Gray mixes with RGB, and floats of any width mix."""
    problems = []
    for entry, f in found:
        if depth(f.dtype) != depth(dtype):
            problems.append(f"{entry.files[0]}: it is {f.dtype} but {others} is {dtype}, so their units differ")
        elif f.channels != channels and not (f.gray and channels in (1, 3)):
            problems.append(f"{entry.files[0]}: it has {f.channels} channels but {others} has {channels}")
    refuse([f"{problem}; save them alike" for problem in problems])


def require_tagged(
    found: Sequence[tuple[Entry, Facts]], recipe: Recipe, channels: int, seen: Tensor | None = None, side: str = ""
) -> None:
    """Refuse a set in which a code seems to stand for no-data, unless the recipe says that none does."""
    if recipe.nodata != () and not recipe.span and found[0][1].extremes:
        extremes = [[row for row in f.extremes for _ in range(channels if f.gray else 1)] for _, f in found]
        nodata.refuse_untagged(extremes, [entry.files[0] for entry, _ in found], seen, side)


def require_aligned(name: object, shape: Sequence[int], other_name: object, other: Sequence[int]) -> None:
    """Refuse two images of one scene unless they have the same proportions, give or take a pixel."""
    (height, width), (other_height, other_width) = shape, other
    if abs(height * other_width - width * other_height) >= max(*shape, *other):
        raise UserError(
            f"{name} is {width} x {height} px and {other_name} is {other_width} x {other_height}, so they cannot show "
            "the same scene. Crop them alike."
        )
