"""From lists of files to sets of images that are safe to stream.

Every file is read once before any work begins, so that a bad one is named now and not hours into a run. That pass
keeps a few facts about each file, and no pixels. Its result is cached until a file changes.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

from torch import Tensor
from tqdm import tqdm

import data
from cli import UserError, note
from data import Dataset, Images, Loaded, Recipe, centre_square, depth, is_gray, resize, rounded
from files import storage
from files.listing import find_images
from scales import valid

MAX_ASPECT = 32  # for whole images: attention's cost grows with the square of their length
KEPT_BYTES = 2**26  # of each side's prepared images stay in memory, which spares a small dataset its disk
MOST_NAMED = 200  # bad files in one message


@dataclass(frozen=True, slots=True)
class Entry:
    """One image, not yet read."""

    name: str
    files: tuple[Path, ...]  # what it is made from
    read: Callable[[], Loaded]
    label: str = ""
    group: str = ""
    mask: Callable[[], Tensor] | None = None  # (1, H, W) class numbers with NaN to ignore, or (K,) flags for K labels


Listing = dict[str, dict[str, list[Entry]]]  # split -> side -> entries


def file_entry(name: str, path: Path, label: str = "", group: str = "") -> Entry:
    return Entry(name, (path,), partial(data.load, path), label, group)


class Facts(NamedTuple):
    channels: int
    height: int
    width: int
    dtype: str
    gray: bool
    gaps: bool  # it has no-data pixels
    empty: bool  # and its central square has nothing else
    digest: str


def follow(entry: Entry, recipe: Recipe) -> Loaded:
    image, dtype = entry.read()
    if recipe.blank is not None:
        image = data.without_blank(image, recipe.blank)
    if recipe.bands:
        image = image[data.require_bands(recipe.bands, len(image), entry.files[0])]
    if recipe.span:
        image = image.clamp(*recipe.span)
    return (image / recipe.softening).asinh() if recipe.softening else image, dtype


def examine(job: tuple[Entry, Recipe]) -> tuple[object, ...] | str:
    """The facts as a plain tuple, or what is wrong with the file."""
    try:
        image, dtype = follow(*job)
    except UserError as error:
        return str(error)
    gray = is_gray(image)  # then it is the same picture whether saved with one channel or three
    content = storage.digest((image[:1] if gray else image).nan_to_num(math.inf))
    return (
        *image.shape,
        dtype.name,
        gray,
        bool(image.isnan().any()),
        bool(centre_square(image).isnan().all()),
        content,
    )


def refuse(problems: Sequence[str]) -> None:
    if problems:
        heading = f"cannot use {len(problems)} of the files. Mend or remove:"
        raise UserError("\n  ".join([heading, *problems[:MOST_NAMED], *["..."] * (len(problems) > MOST_NAMED)]))


def stamp(path: Path) -> str:
    status = path.stat() if path.exists() else None
    return f"{path} {status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)}"


def survey(jobs: list[tuple[Entry, Recipe]]) -> list[Facts]:
    """Read every file, and only then complain, so that one message names all the bad ones."""

    def compute() -> list[tuple[object, ...]]:
        results = []
        with tqdm(desc="reading", total=len(jobs), unit="image", delay=2, mininterval=1, leave=False) as bar:
            for i in range(0, len(jobs), 256):
                results += data.in_parallel(examine, jobs[i : i + 256])
                bar.update(len(results) - i)
        refuse(list(dict.fromkeys(result for result in results if isinstance(result, str))))
        return results

    stamps = [" ".join([entry.name, *map(stamp, entry.files)]) for entry, _ in jobs]
    recipes = [asdict(recipe) for recipe in dict.fromkeys(recipe for _, recipe in jobs)]
    probes = [examine(job) for job in jobs[:: len(jobs) // 4 + 1]]  # so that a change to a reader's code counts too
    return [Facts(*row) for row in storage.cached("surveys", storage.digest(stamps, recipes, probes), compute)]


def majority(facts: Sequence[Facts]) -> tuple[int, str]:
    """The channels and the number type of a set."""
    counts = Counter(f.channels for f in facts)
    channels = counts.most_common(1)[0][0]
    if set(counts) == {1, 3}:
        channels = 1 if all(f.gray for f in facts) else 3
    return channels, Counter(f.dtype for f in facts).most_common(1)[0][0]


def require_alike(found: Sequence[tuple[Entry, Facts]], channels: int, dtype: str, others: str) -> None:
    """Gray mixes with RGB, and floats of any width mix. A difference beyond that is refused."""
    problems = []
    for entry, f in found:
        if depth(f.dtype) != depth(dtype):
            problems.append(f"{entry.files[0]}: it is {f.dtype} but {others} is {dtype}, so their units differ")
        elif f.channels != channels and not (f.gray and channels in (1, 3)):
            problems.append(f"{entry.files[0]}: it has {f.channels} channels but {others} has {channels}")
    refuse([f"{problem}; save them alike" for problem in problems])


def as_images(
    found: Sequence[tuple[Entry, Facts]],
    prepare: Callable[[Tensor], Tensor],
    channels: int,
    dtype: str,
    recipe: Recipe,
) -> Images:
    entries = {entry.name: entry for entry, _ in found}

    def read(name: str) -> Tensor:
        image = prepare(follow(entries[name], recipe)[0])
        return rounded(data.repeat_channels(image[None], channels)[0], dtype)

    return Images(
        read, list(entries), tuple(read(found[0][0].name).shape), dtype, recipe,
        digests={entry.name: facts.digest for entry, facts in found},
        labels={name: entry.label for name, entry in entries.items() if entry.label},
        groups={name: entry.group for name, entry in entries.items() if entry.group},
        masks={name: entry.mask for name, entry in entries.items() if entry.mask},
    )  # fmt: skip


def gather(listing: Listing, size: int, recipes: dict[str, Recipe], paired: bool) -> Dataset:
    """A task's entries as a dataset of central squares of that size. In a `paired` one, partners share a name."""
    jobs = [(entry, recipes[side]) for split in listing.values() for side in split for entry in split[side]]
    facts = iter(survey(jobs))
    found = {name: {side: [(e, next(facts)) for e in split[side]] for side in split} for name, split in listing.items()}
    found = {name: without_empty(name, split, paired) for name, split in found.items()}

    dataset: Dataset = {name: {} for name in listing}
    for side, recipe in recipes.items():
        entries = [pair for split in found.values() for pair in split[side]]
        channels, file_dtype = majority([f for _, f in entries])
        require_alike(entries, channels, file_dtype, "most of its set")
        if not recipe.squash and (oblong := sum(f.height != f.width for _, f in entries)):
            note(f"{oblong} {side} images are not square: training and the test split use their central squares.")
        file_side = median_low(min(f.height, f.width) for _, f in entries)
        recipe = replace(recipe, file_dtype=file_dtype, file_side=file_side)
        square = partial(to_square, size=size, squash=recipe.squash)
        unrounded = as_images(found["train"][side], square, channels, "float32", recipe).spread(32)
        dtype = number_type(unrounded.summary, file_dtype)
        for name, split in found.items():
            images = as_images(split[side], square, channels, dtype, recipe)
            kept = KEPT_BYTES // (4 * math.prod(images.shape)) if name == "train" else 0
            dataset[name][side] = replace(images, read=lru_cache(kept)(images.read), paired=paired)
    return dataset


def to_square(image: Tensor, size: int, squash: bool) -> Tensor:
    return resize(image if squash else centre_square(image), (size, size))


def without_empty(
    name: str, split: dict[str, list[tuple[Entry, Facts]]], paired: bool
) -> dict[str, list[tuple[Entry, Facts]]]:
    empty = {side: {entry.name: entry.files[0] for entry, f in found if f.empty} for side, found in split.items()}
    kept = {}
    for side, found in split.items():
        if files := list(empty[side].values()):
            note(f"Leaving out {len(files)} {name} images that hold nothing but no-data, such as {files[0]}.")
        dropped = empty["source"] | empty["target"] if paired else empty[side]
        kept[side] = [(entry, f) for entry, f in found if entry.name not in dropped]
        if not kept[side]:
            raise UserError(f"the {name} split has no {side} image with valid pixels. Add more images.")
    return kept


def number_type(summary: Tensor, file_dtype: str) -> str:
    """The files' own, unless shrinking has left fractions that matter, as it does with counts of a few photons."""
    values = valid(summary)
    if (values - rounded(values, file_dtype)).square().mean() > max(0.1 * values.var(correction=0).item(), 1e-4):
        note(f"Rounding the resized images to {file_dtype} would erase their signal. They are kept as float32.")
        return "float32"
    return file_dtype


def survey_path(path: Path, recipe: Recipe) -> list[tuple[Entry, Facts]]:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    files = find_images(path) if path.is_dir() else {path.name: path}
    entries = [file_entry(name, file) for name, file in files.items()]
    return list(zip(entries, survey([(entry, recipe) for entry in entries]), strict=True))


def as_they_are(folder: Path) -> Images:
    """A folder's images, for scoring. Nothing is resized: a resampled set differs from a sharp one by that alone."""
    found = survey_path(folder, Recipe())
    first, *others = dict.fromkeys(f"{f.width} x {f.height}" for _, f in found)
    if others:
        raise UserError(f"{folder} mixes sizes, such as {first} and {others[0]}. Score a split that sample.py wrote.")
    channels, dtype = majority([f for _, f in found])
    require_alike(found, channels, dtype, "most of its set")
    return as_images(found, lambda image: image, channels, dtype, Recipe())


def whole(path: Path, like: Images) -> list[Images]:
    """A file or folder, uncropped, at the scale of `like` and with its kind of pixels. One set for each shape."""
    channels, size, _ = like.shape
    found, by_shape = survey_path(path, like.recipe), defaultdict(list)
    require_alike(found, channels, like.recipe.file_dtype or like.dtype, "the run's source")
    strips = [entry.files[0] for entry, f in found if max(f.height, f.width) > MAX_ASPECT * min(f.height, f.width)]
    refuse([f"{file}: one side is over {MAX_ASPECT} times the other; cut it into pieces" for file in strips])
    for entry, f in found:
        shape = (size, size) if like.recipe.squash else data.resized_shape((f.height, f.width), size)
        by_shape[shape].append((entry, f))
    if gaps := sum(f.gaps for _, f in found):
        note(f"{gaps} of the inputs have no-data pixels. What the outputs show there is invented.")
    return [as_images(x, partial(resize, size=s), channels, like.dtype, like.recipe) for s, x in by_shape.items()]
