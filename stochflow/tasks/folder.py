"""Your own images: a folder with trainA/ (source) and trainB/ (target), and optionally valA/, testA/ and their Bs.

With --classes, the subfolders of trainB/ are classes. With --coupling grouped, the next subfolders on both sides
are groups, as in trainA/plate1/ and trainB/dose5/plate1/. `layouts.py` knows the folders' other names, and
`pairs.py` finds partners and masks.
"""

from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from stochflow import channel_files, formats, image_sets, patches
from stochflow.cli import UserError, note
from stochflow.config import Config
from stochflow.data import Dataset, Recipe
from stochflow.entries import entries_at, half_of
from stochflow.listing import find_images
from stochflow.survey import Entry
from stochflow.tasks import layouts, pairs, split_rules, splits

PRESET: dict[str, Any] = {}  # the defaults in config.py were chosen for this task
PAIRED: dict[str, Any] = {  # chosen on the validation split of radar and optical pairs (docs/floweo.md)
    "coupling": "paired", "source_noise": 0.0, "gamma_scale": 0.0, "crop": 0.5, "flips": True, "batch": 32,
    "lr": 1.5e-3, "steps": 3800, "solver": "euler", "solver_steps": 2,
}  # fmt: skip
SIDES, HELD_OUT = ("source", "target"), ("val", "test")
FEW = 20  # with fewer large images on a side, regions of them are held out, and not whole ones

Recipes = dict[str, Recipe]


def load(config: Config) -> Dataset:
    root = Path(config.data)
    if not root.is_dir():
        cure = root.is_file() and formats.advice(root)
        raise UserError(f"--data {root} is neither a folder nor a task. {cure or '--help lists the tasks.'}")
    if config.root:
        raise UserError("--root is for the published datasets. With a folder, --data alone says where it is.")
    return load_folder(root, config)


def load_folder(root: Path, config: Config) -> Dataset:
    recipes, spellings = find_recipes(root, config), dict[str, str]()
    given = {name: list_split(root, name, config, recipes, spellings) for name in ("train", *HELD_OUT)}
    train, letter = given["train"], letters(config)
    unit, rule = split_rules.choose(train, config)
    lacking = {
        name: [side for side in SIDES if side not in given[name] or name + letter[side] in config.carved]
        for name in HELD_OUT
    }
    by_region = few_and_large(train, config) if rule == split_rules.BY_IMAGE and not config.split_by else []
    by_image = {name: [side for side in sides if side not in by_region] for name, sides in lacking.items()}
    if names := [name for name in HELD_OUT if by_image[name]]:
        note(f"Holding out {' and '.join(names)} images {rule}. --split-by changes that.")
    if sides := [side for side in by_region if any(side in own for own in lacking.values())]:
        note(f"Holding out strips of the {' and '.join(sides)} images, which no training patch touches.")
    listing = splits.hold_out(train, dict(by_image), unit, uneven=not rule.startswith(split_rules.BY_IMAGE))
    for name in HELD_OUT:  # a folder that was added later replaces the images held out for it, which stay untrained
        listing[name] |= {
            side: own for side, own in given[name].items() if side not in by_region or side not in lacking[name]
        }
    bands = assign_bands(config.bands, train)
    source, target = (replace(recipes[side], bands=bands.get(side)) for side in SIDES)
    return splits.finish(listing, config, None, source, target, config.paired)


def letters(config: Config) -> dict[str, str]:
    return dict(zip(SIDES, "BA" if config.swap else "AB", strict=True))


def find_folders(root: Path, split: str, config: Config) -> dict[str, Path]:
    """The folder of each side that a split has. Both have the same one if its files hold both sides."""
    found = {side: layouts.find_part(root, split, letter) for side, letter in letters(config).items()}
    shared = layouts.find_shared(root, split)
    if config.source_bands and config.target_bands and not layouts.find_part(root, "train", "B"):
        shared = shared or layouts.find_part(root, split, "A")
    return {side: folder for side in SIDES if (folder := shared or found[side])}


def missing_parts(config: Config) -> tuple[str, ...]:
    """Those of valA, valB, testA and testB that a folder lacks, and so takes from its training images."""
    folders = {name: find_folders(Path(config.data), name, config) for name in HELD_OUT}
    return tuple(name + own for name in HELD_OUT for side, own in letters(config).items() if side not in folders[name])


def find_recipes(root: Path, config: Config) -> Recipes:
    """How each side's files make up its images."""
    folders, recipes = find_folders(root, "train", config), {}
    for side, letter in letters(config).items():
        if side not in folders:
            raise UserError(f"{root} has no train{letter}/. Put the sources in trainA/ and the targets in trainB/.")
    side_by_side = bool(layouts.find_shared(root, "train")) and not (config.source_bands and config.target_bands)
    if side_by_side and not config.paired:
        raise UserError(
            f"{root} has train/ and no trainA/. If each file holds a pair side by side, add --paired.\n"
            "If its bands hold both sides, give --source-bands and --target-bands too."
        )
    for side, letter in letters(config).items():
        files = find_images(folders[side], quiet=True)
        if config.channel_files is None:
            channel_files.refuse_unsaid(
                files, config.pages, in_folders=not config.classes and config.coupling != "grouped"
            )
        endings = channel_files.present(files, config.channel_files or ())
        recipes[side] = Recipe(
            pages=config.pages, channel_files=endings, half="AB".index(letter) if side_by_side else None
        )
    if unused := [
        e for e in config.channel_files or () if not any(e in (r.channel_files or ()) for r in recipes.values())
    ]:
        raise UserError(f"--channel-files names {unused[0]}, and no training file's name has that.")
    return recipes


def list_split(root: Path, split: str, config: Config, recipes: Recipes, spellings: dict[str, str]) -> splits.Sides:
    """A split's entries. `spellings` keeps the first spelling of each subfolder, so that Dose5 and dose5 are one."""

    def described(entry: Entry, side: str) -> Entry:
        folders, half = iter(PurePosixPath(entry.name).parts[:-1]), recipes[side].half

        def next_folder(flag: str) -> str:
            if (spelling := next(folders, None)) is None:
                raise UserError(
                    f"{flag} needs every image in a subfolder that names it, and {entry.files[0]} is in none."
                )
            return spellings.setdefault(spelling.casefold(), spelling)

        label = next_folder("--classes") if config.classes and side == "target" else ""
        group = next_folder("--coupling grouped") if config.coupling == "grouped" and split == "train" else ""
        return replace(entry if half is None else half_of(entry, half), label=label, group=group)

    folders = find_folders(root, split, config)
    sides = {side: [described(e, side) for e in entries_at(path, recipes[side])] for side, path in folders.items()}
    if (masks := layouts.find_part(root, split, "Masks")) and any(masks.iterdir()):
        sides = pairs.with_masks(sides, masks, config.pages)
    if config.paired and len(sides) == 1 and f"{split}A" in config.carved and f"{split}B" in config.carved:
        return {}  # half of a split, in a run that has its own
    return pairs.pair_up(sides, split) if config.paired and sides else sides


def few_and_large(train: splits.Sides, config: Config) -> list[str]:
    """The sides that have too few images to spare whole ones, but room in them for a patch of every split."""
    sizes = {
        side: [image_sets.new_size((e.header.height, e.header.width), config.size) for e in entries if e.header]
        for side, entries in train.items()
    }
    sizes |= {"target": sizes["source"]} if config.paired else {}
    both = [size for own in sizes.values() for size in own]
    if not both or (patches.whole_side(config, both) and not config.patch):
        return []
    room = 3 * patches.choose_side(config, both)
    return [side for side in SIDES if len(train[side]) < FEW and any(max(size) >= room for size in sizes[side])]


def assign_bands(bands: tuple[int, ...] | None, train: splits.Sides) -> dict[str, tuple[int, ...]]:
    """A side that lacks the bands stays whole, so that 3,2,1 serves gray radar against 13-band optical."""
    channels = {
        side: header.bands
        for side, own in train.items()
        if (header := next(filter(None, (e.header for e in own)), None))
    }
    if bands is None or not channels:
        return {}
    picked = {side: bands for side, n in channels.items() if max(bands) < n}
    if not picked:
        raise UserError(f"--bands asks for band {max(bands)}, but the images have 0 to {max(channels.values()) - 1}.")
    note(f"--bands applies to the {' and the '.join(picked)}.")
    return picked
