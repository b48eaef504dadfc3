"""Your own images: a folder with trainA/ (source) and trainB/ (target), and optionally valA/, testA/ and their Bs.

With --classes, the subfolders of trainB/ are classes. With --coupling grouped, the next subfolders on both sides
are groups, as in trainA/plate1/ and trainB/dose5/plate1/. `layouts.py` knows the folders' other names, and
`pairs.py` finds partners and masks.
"""

from dataclasses import replace
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Any

from stochflow import UserError, channel_files, formats, image_sets, patches
from stochflow.cli import note
from stochflow.config import Config
from stochflow.data import Dataset, Recipe
from stochflow.entries import entries_at, half_of
from stochflow.listing import find_images
from stochflow.survey import Entry
from stochflow.tasks import layouts, pairs, split_rules, splits

PRESET: dict[str, Any] = {}  # the defaults in config.py were chosen for this task
PAIRED: dict[str, Any] = {  # chosen on the validation split of radar and optical pairs (docs/floweo.md)
    "coupling": "paired", "source_noise": 0.0, "gamma_scale": 0.0, "crop": 0.5, "flips": True, "batch": 32,
    "lr": 1.5e-3, "steps": 3800, "solver": "euler", "solver_steps": 2, "leap": 0.85,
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
    """The splits that a folder has, and the others taken from its training images: whole ones, or strips of them."""
    recipes, spellings = find_recipes(root, config), dict[str, str]()
    given = {name: list_split(root, name, config, recipes, spellings) for name in ("train", *HELD_OUT)}
    train, rule = given["train"], split_rules.choose(given["train"], config)
    lacking = {
        side: tuple(name for name in HELD_OUT if side not in given[name] or name + letter in config.carved)
        for side, letter in letters(config).items()
    }
    strips = {side: lacking[side] for side in few_and_large(train, rule, config) if lacking[side]}
    whole = {name: [side for side in SIDES if name in lacking[side] and side not in strips] for name in HELD_OUT}
    if names := [name for name in HELD_OUT if whole[name]]:
        note(f"Holding out {' and '.join(names)} images {rule.phrase}. --split-by changes that.")
    if strips:
        note(f"Holding out strips of the {' and '.join(strips)} images, which no training patch touches.")
    listing = splits.hold_out(train, dict(whole), rule.unit, rule.uneven)
    for name in HELD_OUT:  # a folder that was added later replaces what was held out for it, which stays untrained
        listing[name] |= {side: listing["train"][side] for side in strips} | given[name]
    bands = assign_bands(config.bands, train)
    source, target = (replace(recipes[side], bands=bands.get(side)) for side in SIDES)
    dataset = splits.finish(listing, config, None, source, target, config.paired)
    for name, side in product(dataset, strips):
        if name == "train" or side not in given[name]:
            dataset[name][side] = replace(dataset[name][side], strips=strips[side])
    return dataset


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
    files = {side: find_images(folder, quiet=True) for side, folder in folders.items()}
    if config.channel_files != ():
        in_folders = not config.classes and config.coupling != "grouped"
        channel_files.refuse_unsaid(files.values(), config.channel_files or (), config.pages, in_folders)
    for side, letter in letters(config).items():
        endings = channel_files.present(files[side], config.channel_files or ())
        half = "AB".index(letter) if side_by_side else None
        recipes[side] = Recipe(pages=config.pages, channel_files=endings, half=half)
    used = {ending for recipe in recipes.values() for ending in recipe.channel_files or ()}
    if unused := [ending for ending in config.channel_files or () if ending not in used]:
        raise UserError(f"--channel-files names {unused[0]}, and no training file's name has that.")
    return recipes


def list_split(root: Path, split: str, config: Config, recipes: Recipes, spellings: dict[str, str]) -> splits.Sides:
    """A split's entries. `spellings` keeps the first spelling of each subfolder, so that Dose5 and dose5 are one."""

    def described(entry: Entry, side: str) -> Entry:
        folders, half = iter(PurePosixPath(entry.name).parts[:-1]), recipes[side].half

        def next_folder(flag: str) -> str:
            if (spelling := next(folders, None)) is None:
                raise UserError(f"{flag} needs every image in a subfolder that names it. {entry.files[0]} is in none.")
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


def few_and_large(train: splits.Sides, rule: split_rules.Rule, config: Config) -> list[str]:
    """The sides that have too few images to spare whole ones, but room in them for a patch of every split."""
    sizes = {
        side: [image_sets.new_size((e.header.height, e.header.width), config.size) for e in entries if e.header]
        for side, entries in train.items()
    }
    sizes |= {"target": sizes["source"]} if config.paired else {}
    if not all(sizes.values()):
        return []
    patch = min(patches.choose_side(config, own) for own in sizes.values())

    def is_few(side: str) -> bool:
        units = len({rule.unit(side, entry) for entry in train[side]})
        return units < (FEW if units == len(train[side]) else 3)  # whole stacks are kept apart if they can be

    def is_large(side: str) -> bool:
        has_room = any(height // patch * (width // patch) >= 3 for height, width in sizes[side])
        return has_room and bool(config.patch or not patches.whole_side(config, sizes[side]))

    return [side for side in SIDES if side not in rule.grouped and is_few(side) and is_large(side)]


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
