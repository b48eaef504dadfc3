"""One file for each channel, as microscopes and satellites write them: well1_w1.tif and well1_w2.tif, or tile5/B02.png.

The part of a path that names the channel is usually the end of its stem. Where no stem ends so, it may stand anywhere,
as in DAPI/well1.tif or well1_ch2_t05.tif. Paths that are equal without it are one image.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from stochflow import UserError, formats
from stochflow.cli import note
from stochflow.data import transforms

# Some microscopes add to each name an identifier, or the number of the action that took it.
FILE_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$|A\d\d(?=Z\d+C\d\d$)", re.I)
NAMES = "|".join([
    "dapi|hoechst|[egrycm]?[gryc]fp|fitc|tritc|cy[2357]|mcherry|texas ?red|brightfield|bf|dic|phase",  # dyes and lamps
    "dna|rna|agp|er|mito|actin|tubulin|red|green|blue|yellow|nir|[vh][vh]",  # what is stained; colours; radar
    r"(?<!\d)(?:af|alexa)?(?:405|445|488|514|555|561|568|594|633|640|647)(?:nm)?",  # wavelengths
])  # fmt: skip
ANYWHERE = [r"(?:channel|chan|ch|band)[ _-]?\d{1,3}", rf"(?:{NAMES})(?![a-z])"]
IN_FILE_NAME = [
    r"w\d{1,2}(?:[a-z][a-z0-9]*)?",  # a wavelength: w1, w1DAPI
    r"(?<!r\d)(?<!r\d\d)(?<!r\d{3})(?<!r\d[_-])(?<!r\d\d[_-])(?<!r\d{3}[_-])c\d{1,3}",  # r0_c1 is a row and a column
    r"(?<=f\d\d)d\d",  # a field's dye: A01f01d1
    r"b\d{1,2}a?(?:_\d0m)?(?![a-z])",  # a satellite's band: B02, B8A_20m
    r"(?<=[_.-])[ubgrizy]$",  # a telescope's filter
]
USUAL = re.compile(rf"(?<![a-z])(?:{'|'.join(ANYWHERE)}|(?:{'|'.join(IN_FILE_NAME)})(?=[^/]*$))(?!\d)", re.I)
WORD_START = r"(?-i:(?!(?<=[a-z])[a-z]|(?<=[A-Z])[A-Z]))"  # patch1 does not end in the channel ch1
ORDERS = [["red", "green", "blue", "yellow", "nir"], ["u", "g", "r", "i", "z", "y"], ["r", "g", "b"]]
MOST_ALONE = 16  # more files than this are not the channels of a single image


def bare(name: str) -> str:
    return FILE_ID.sub("", formats.stem(name))


def without(name: str, start: int, end: int) -> str:
    """A file's name less the part that names its channel, and less the separators that this leaves over."""
    before, after = bare(name)[:start].rstrip("_-. "), bare(name)[end:]
    rest = before + after if before and not before.endswith("/") else before + after.lstrip("_-. /")
    return (rest.rstrip("/") or "image") + name[len(formats.stem(name)) :].lower()


def find(names: Collection[str], endings: Sequence[str]) -> dict[str, tuple[str, int]]:
    """For each name that holds one of the endings: its image's name, and the ending's index."""
    either = "|".join(map(re.escape, sorted(endings, key=len, reverse=True)))
    index = {ending.lower(): i for i, ending in enumerate(endings)}
    for pattern in (f"{WORD_START}(?:{either})$", rf"(?<![a-z])(?:{either})(?!\d)"):
        matches = {name: found[-1] for name in names if (found := list(re.finditer(pattern, bare(name), re.I)))}
        if matches:
            return {name: (without(name, *match.span()), index[match[0].lower()]) for name, match in matches.items()}
    return {}


def present(names: Collection[str], endings: Sequence[str]) -> tuple[str, ...]:
    """Those of the endings that any of the names has. One side may have other channels than the other."""
    return tuple(endings[i] for i in sorted({i for _, i in find(names, endings).values()})) if endings else ()


def gather(files: Mapping[str, Path], endings: Sequence[str]) -> dict[str, tuple[Path, ...]]:
    """Each image's name and its files, in the endings' order. If no file has an ending, each is an image."""
    if not (found := find(files, endings) if endings else {}):
        return {name: (path,) for name, path in files.items()}
    images: dict[str, dict[int, Path]] = defaultdict(dict)
    for name, (image, index) in found.items():
        if (other := images[image].setdefault(index, files[name])) != files[name]:
            raise UserError(f"{other} and {files[name]} are both channel {endings[index]} of one image. Keep one.")
    for channels in images.values():
        if missing := [ending for i, ending in enumerate(endings) if i not in channels]:
            raise UserError(f"{min(channels.values())} lacks its channel {missing[0]}. Add that file, or remove this.")
    if others := [path for name, path in files.items() if name not in found]:
        note(f"Leaving out {len(others)} files that are none of the channels {','.join(endings)}, such as {others[0]}.")
    return {image: tuple(path for _, path in sorted(channels.items())) for image, channels in sorted(images.items())}


def guess(names: Collection[str], in_folders: bool = True, fewest: int = 2) -> tuple[str, ...]:
    """The endings that the names plainly follow, if any: most form images that have the same channels."""
    images = defaultdict(list)
    for name in names:
        if matches := list(USUAL.finditer(bare(name), 0 if in_folders else name.rfind("/") + 1)):
            images[without(name, *matches[-1].span())].append(matches[-1][0])
    kinds = Counter(in_order(own) for own in images.values() if len(own) >= fewest)
    usual, count = max(kinds.items(), key=lambda kind: kind[1], default=((), 0))
    telling = len(usual) <= MOST_ALONE and all(len(ending) > 2 for ending in usual)  # c1 and c2 may be anything
    covers_most = len(usual) * count > len(names) / 2
    return usual if covers_most and (count > 1 or telling) and not are_places(usual) else ()


def are_places(endings: Sequence[str]) -> bool:
    """Whether endings such as B02 or c17 are more likely the wells of a plate, or numbered crops, than channels."""
    short = {ending.lower() for ending in endings if re.fullmatch(r"[bc]\d+", ending, re.I)}
    rows = {ending[0] for ending in short}
    inner_wells = {"b09", "b10"} <= short and not short & {"b01", "b12"}  # no satellite's product has just those
    return len(rows) > 1 or inner_wells or len(short) > MOST_ALONE


def in_order(endings: Sequence[str]) -> tuple[str, ...]:
    """The endings in their usual order if they have one, or else by their numbers."""
    for order in ORDERS:
        if {ending.lower() for ending in endings} <= set(order):
            return tuple(sorted(endings, key=lambda ending: order.index(ending.lower())))
    return tuple(sorted(endings, key=lambda ending: (int(re.sub(r"\D", "", ending) or 0), ending)))


def refuse_undeclared(
    sides: Collection[Mapping[str, Path]], given: Sequence[str], pages: str | None, in_folders: bool
) -> None:
    """Stop if a side's files seem to be channels, other than those `given`. They would train as unrelated images."""
    undeclared = [files for files in sides if not present(files, given)]
    for files in undeclared:
        if not (endings := guess(files, in_folders)):
            continue
        example = files[min(find(files, endings))]
        index = 0 if formats.header(example, pages).slices else None
        if not transforms.is_gray(transforms.load(example, pages=pages, index=index)[0]):
            continue
        needed = list(given)
        for names in undeclared:  # the other side may have a single channel
            needed += guess(names, in_folders) or guess(names, in_folders, fewest=1)
        flag = ",".join({ending.lower(): ending for ending in needed}.values())
        raise UserError(
            f"{example} looks like one channel of an image, whose others lie beside it.\n"
            f"If so, add --channel-files {flag}. If each file is an image, add --channel-files none."
        )
