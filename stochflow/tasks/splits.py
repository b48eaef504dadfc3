"""Which images are trained on, and which are held out?

Every choice here follows from the names alone, never from --seed, so all runs on a dataset are judged on the same
images.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from stochflow import UserError, image_sets
from stochflow.config import Config, nodata_codes
from stochflow.data import Dataset, Recipe
from stochflow.storage import seed_from
from stochflow.survey import Entry, Listing

HELD_OUT_SHARE, HELD_OUT_MOST = 0.1, 1024  # the second is the size of the paper's test sets

Sides = dict[str, list[Entry]]
Unit = Callable[[str, Entry], Hashable]  # (side, entry) -> what must not lie in two splits, such as a patient


def alone(side: str, entry: Entry) -> Hashable:
    """The unit of unpaired images: each by itself."""
    return side, entry.name


def by_name(_: str, entry: Entry) -> Hashable:
    """The unit of pairs: an image and its partner."""
    return entry.name


def kind(entry: Entry) -> str:
    """Training needs a target of every class, and a source of every group."""
    return entry.label or entry.group


def hold_out(sides: Sides, wanted: dict[str, Sequence[str]], unit: Unit = alone, uneven: bool = False) -> Listing:
    """Move a tenth of the entries to each `wanted` split, for the sides that it lists. The rest are "train".

    If the units are `uneven`, as subfolders are, very large ones come last, and each class gets one where it can.
    """
    units: dict[Hashable, list[tuple[str, Entry]]] = defaultdict(list)
    for side, entries in sides.items():
        for entry in entries:
            units[unit(side, entry)].append((side, entry))
    quota = {side: held_out_count(len(entries)) for side, entries in sides.items()}
    left = Counter((side, kind(entry)) for side, entries in sides.items() for entry in entries)
    group_sizes = Counter(entry.group for entries in sides.values() for entry in entries)

    def overshoot(key: Hashable) -> float:
        return max(3, *(count / quota[side] for side, count in Counter(side for side, _ in units[key]).items()))

    def can_leave(key: Hashable, members: Counter[tuple[str, str]]) -> bool:
        """Training keeps some of both sides and of every kind, except of a group that leaves whole."""
        groups = Counter(entry.group for _, entry in units[key] if entry.group)
        gone, after = {group for group, count in groups.items() if count == group_sizes[group]}, left - members
        return {side for side, _ in after} == set(sides) and all(m in after or m[1] in gone for m in members)

    listing: Listing = {name: {side: [] for side in its_sides} for name, its_sides in wanted.items()}
    taken, order = set(), sorted(units, key=seed_from)
    for name, split in listing.items():
        lacking = {entry.label for side in split for entry in sides[side] if entry.label and uneven}
        for key in sorted(order, key=overshoot) if uneven else order:
            short = {side for side in split if len(split[side]) < quota[side]}
            if not short and not lacking:
                break
            members = Counter((side, kind(entry)) for side, entry in units[key])
            if key not in taken and any(s in short or k in lacking for s, k in members) and can_leave(key, members):
                taken.add(key)
                left, lacking = left - members, lacking - {entry.label for _, entry in units[key]}
                for side, entry in units[key]:
                    if side in split and len(split[side]) < HELD_OUT_MOST:  # any others stay unused
                        split[side].append(entry)
        for side, entries in split.items():
            if not entries:
                cure = " and keep whole groups apart. Add more, or give --split-by image" * uneven
                raise UserError(
                    f"too few {side} images ({len(sides[side])}) to hold some out for the {name} split{cure}."
                )
            entries.sort(key=lambda entry: entry.name)
    return {"train": {s: [e for e in entries if unit(s, e) not in taken] for s, entries in sides.items()}} | listing


def held_out_count(n: int) -> int:
    return max(2 if n >= 8 else 1, min(int(HELD_OUT_SHARE * n), HELD_OUT_MOST))  # a score needs 2


def at_most(entries: list[Entry], count: int | None) -> list[Entry]:
    """A seeded sample, in the order given. It has an image of every kind, and lies within each larger sample."""
    if count is None or count >= len(entries):
        return entries
    order = sorted(entries, key=lambda entry: seed_from("sample", entry.name))
    one_of_each = {kind(entry): entry.name for entry in reversed(order)}
    chosen = set(list(dict.fromkeys([*one_of_each.values(), *(entry.name for entry in order)]))[:count])
    return [entry for entry in entries if entry.name in chosen]


def finish(
    listing: Listing, config: Config, size: int | None, source: Recipe, target: Recipe, paired: bool = False
) -> Dataset:
    """What every task ends with: apply --max-train, --size and each side's bands, and check the files.

    `size` is the task's own, for its central squares; None keeps each image as it is.
    """
    for name, split in listing.items():
        for side, entries in split.items():
            if not entries:
                raise UserError(f"--data {config.data} has no {side} images in its {name} split.")
    train = {side: at_most(entries, config.max_train) for side, entries in listing["train"].items()}
    if paired:
        chosen = {entry.name for entry in train["target"]}
        train["source"] = [entry for entry in listing["train"]["source"] if entry.name in chosen]
    listing = {"train": train, "val": listing["val"], "test": listing["test"]}
    recipes = {
        side: replace(
            recipe,
            bands=bands or recipe.bands,
            nodata=nodata_codes(config.nodata, side),
            own_resolution=not config.size,
            negative=bool(config.invert),
        )
        for side, recipe, bands in [("source", source, config.source_bands), ("target", target, config.target_bands)]
    }
    size = config.size or size
    return image_sets.build_dataset(listing, size, recipes, paired, square=bool(size) and not config.patch)
