"""Your own images: a folder with trainA/ (source) and trainB/ (target), and optionally valA/, testA/ and their Bs.

With --classes, the subfolders of trainB/ are classes. With --coupling grouped, the next subfolders on both sides
are groups, as in trainA/plate1/ and trainB/dose5/plate1/. data/layouts.py knows the folders' other names, and
data/pairs.py finds partners and masks.
"""

from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from stochflow import UserError, formats
from stochflow.config import Config
from stochflow.data import Dataset, Item, Recipe, Sides, channel_files, layouts, pairs
from stochflow.data.folders import half_of, items_at
from stochflow.data.listing import find_images
from stochflow.tasks import split_rules
from stochflow.tasks.split_rules import HELD_OUT, SIDES, letters

PRESET: dict[str, Any] = {}  # the defaults in config.py were chosen for this task
PAIRED: dict[str, Any] = {  # chosen on the validation split of radar and optical pairs (docs/floweo.md)
    "coupling": "paired", "source_noise": 0.0, "gamma_scale": 0.0, "crop": 0.5, "flips": True, "batch": 32,
    "lr": 1.5e-3, "steps": 3800, "solver": "euler", "solver_steps": 2, "leap": 0.85,
}  # fmt: skip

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
    return split_rules.split(given, recipes, config)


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
        channel_files.refuse_undeclared(files.values(), config.channel_files or (), config.pages, in_folders)
    for side, letter in letters(config).items():
        endings = channel_files.present(files[side], config.channel_files or ())
        half = "AB".index(letter) if side_by_side else None
        recipes[side] = Recipe(pages=config.pages, channel_files=endings, half=half)
    used = {ending for recipe in recipes.values() for ending in recipe.channel_files or ()}
    if unused := [ending for ending in config.channel_files or () if ending not in used]:
        raise UserError(f"--channel-files names {unused[0]}, and no training file's name has that.")
    return recipes


def list_split(root: Path, split: str, config: Config, recipes: Recipes, spellings: dict[str, str]) -> Sides:
    """A split's items. `spellings` keeps the first spelling of each subfolder, so that Dose5 and dose5 are one."""

    def described(item: Item, side: str) -> Item:
        folders, half = iter(PurePosixPath(item.name).parts[:-1]), recipes[side].half

        def next_folder(flag: str) -> str:
            if (spelling := next(folders, None)) is None:
                raise UserError(f"{flag} needs every image in a subfolder that names it. {item.title} is in none.")
            return spellings.setdefault(spelling.casefold(), spelling)

        label = next_folder("--classes") if config.classes and side == "target" else ""
        group = next_folder("--coupling grouped") if config.coupling == "grouped" and split == "train" else ""
        return replace(item if half is None else half_of(item, half), label=label, group=group)

    folders = find_folders(root, split, config)
    sides = {
        side: [described(e, side) for e in items_at(path, recipes[side], config.headers)]
        for side, path in folders.items()
    }
    if (masks := layouts.find_part(root, split, "Masks")) and any(masks.iterdir()):
        sides = pairs.with_masks(sides, masks, config.pages, config.headers)
    if config.paired and len(sides) == 1 and f"{split}A" in config.carved and f"{split}B" in config.carved:
        return {}  # only one side's folder was added to a paired run, which keeps the pairs that it held out
    return pairs.pair_up(sides, split, config.headers) if config.paired and sides else sides
