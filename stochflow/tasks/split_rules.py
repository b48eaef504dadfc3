"""Which of a folder's images belong together, and so stay in one split: a patient's, a slide's or a plate's."""

import posixpath
import re
from collections.abc import Collection, Hashable
from dataclasses import replace
from pathlib import PurePosixPath
from typing import NamedTuple

from stochflow import UserError
from stochflow.config import Config
from stochflow.survey import Entry
from stochflow.tasks import splits

ENOUGH_SUBFOLDERS = 4  # one for validation, one for the test, and two to train on


class Rule(NamedTuple):
    unit: splits.Unit
    phrase: str  # as in "Holding out images ..."
    grouped: Collection[str] = ()  # the sides that it splits by subfolder or by pattern
    uneven: bool = False  # whether some units may hold many more images than others


def choose(train: splits.Sides, config: Config) -> Rule:
    """The rule that --split-by asks for, or else the default one."""
    same_files = config.paired or (config.source_bands and config.target_bands)
    by_image = splits.by_name if same_files else splits.alone
    if config.split_by == "image":
        return Rule(by_image, "by image")
    if config.split_by is not None:
        return Rule(by_pattern(config.split_by), f"by the match of {config.split_by} in each path", list(train), True)

    stacked = [side for side, own in train.items() if any(e.stack for e in own) and len({e.files for e in own}) > 1]

    def single(side: str, entry: Entry) -> Hashable:
        """A stack's slices stay together, unless it is its side's only file."""
        return by_image(side, replace(entry, name=entry.stack) if entry.stack and side in stacked else entry)

    def subfolders(entry: Entry) -> tuple[str, ...]:
        below_class = bool(entry.label) and not config.paired  # a partner goes by its source's name
        return PurePosixPath(entry.name.casefold()).parts[below_class:-1]

    paths = {side: {subfolders(entry) for entry in entries} for side, entries in train.items()}
    # Folders around all of a side's images, as in trainB/stained/patient1/, are no part of a patient's name.
    shared = {
        side: len(PurePosixPath(posixpath.commonpath(["/".join(p) for p in own])).parts) for side, own in paths.items()
    }
    depths = {side: depth for side, own in paths.items() if (depth := shallowest_with_enough(own))}
    if not depths:
        has_subfolders = any(path for own in paths.values() for path in own)
        why = f", as there are fewer than {ENOUGH_SUBFOLDERS} subfolders to split by" * has_subfolders
        return Rule(single, ("by file" if stacked else "by image") + why, uneven=bool(stacked))

    def unit(side: str, entry: Entry) -> Hashable:
        return (side in depths and subfolders(entry)[shared[side] : depths[side]]) or single(side, entry)

    others = "".join(f", but the {side}s, which have too few, by image" for side in train if side not in depths)
    return Rule(unit, f"by subfolder{others}", depths, True)


def shallowest_with_enough(paths: set[tuple[str, ...]]) -> int:
    """The least depth at which there are enough subfolders to split by, or 0 if there is none."""
    depths = range(1, max(map(len, paths)) + 1)
    return next((d for d in depths if len({path[:d] for path in paths if path}) >= ENOUGH_SUBFOLDERS), 0)


def by_pattern(pattern: str) -> splits.Unit:
    def unit(_: str, entry: Entry) -> Hashable:
        if not (match := re.search(pattern, entry.name)) or not match[0]:
            raise UserError(f"--split-by {pattern} matches nothing in {entry.name}. It must match every image's path.")
        return match[0].casefold()

    return unit
