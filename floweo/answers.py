"""The right answers for a downstream model: a mask of class numbers for each image, or a flag for each label."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from stochflow import UserError
from stochflow.cli import note
from stochflow.data import ImageSet, Item, in_parallel
from stochflow.data.pairs import scene_key
from stochflow.data.transforms import centre_square
from stochflow.pixels import where_missing

from .accuracy import IGNORED

MOST_CLASSES = 64


def spelled(code: float) -> str:
    """A mask's code as people write it: a number, or a colour as #rrggbb."""
    return f"#{-int(code):06x}" if code < 0 else f"{code:g}"


def mask_value(text: str) -> int:
    """The code of a mask's value as it is typed: a number, or a colour as #rrggbb."""
    if not text.startswith("#"):
        return int(text)
    red, green, blue = bytes.fromhex(text[1:])
    return red if red == green == blue else -int(text[1:], 16)


def mask_of(item: Item) -> Tensor:
    assert item.mask
    return item.mask()


@dataclass(frozen=True)
class Legend:
    classes: list[str]
    codes: list[int]  # what a mask holds for each class
    ignored: list[int]
    multi_label: bool

    def answers(self, images: ImageSet, *others: ImageSet) -> Tensor:
        """(B, K) flags, or (B, H, W) class numbers: IGNORED where the images or the `others` have no data."""
        masks = in_parallel(mask_of, images.items)
        if self.multi_label:
            return torch.stack(masks).bool()
        coded = torch.cat(
            [F.interpolate(centre_square(m)[None], images.shape[1:], mode="nearest-exact")[0] for m in masks]
        )
        numbers = torch.full(coded.shape, IGNORED)
        for number, code in enumerate(self.codes):
            numbers[coded == code] = number
        strange = (numbers == IGNORED) & ~coded.isnan() & ~torch.isin(coded, torch.tensor(self.ignored).float())
        if strange.any():
            name = images.names[int(strange.nonzero()[0, 0])]
            raise UserError(
                f"the mask of {name} holds {spelled(float(coded[strange][0]))}, which is no class. See --ignore."
            )
        missing = where_missing(torch.cat([x.pixels() for x in (images, *others)], dim=1))
        return numbers.masked_fill(missing[:, 0], IGNORED)


def with_masks(images: ImageSet, what: str) -> ImageSet:
    found = [item for item in images if item.mask]
    if not found:
        raise UserError(f"no {what} image has a mask. Put them in trainMasks/ and testMasks/, under the images' stems.")
    if len(found) < len(images):
        example = next(item.name for item in images if not item.mask)
        note(f"Leaving out {len(images) - len(found)} {what} images that have no mask, such as {example}.")
    return images.of(found)


def find_legend(train: ImageSet, classes: Sequence[str] | None, ignored: Sequence[int]) -> Legend:
    """A task names its classes. In a folder, they are the values that the training masks hold."""
    if classes:
        kept = {code: name for code, name in enumerate(classes) if code not in ignored}
        multi_label = mask_of(train.items[0]).ndim == 1
        return Legend(list(classes if multi_label else kept.values()), list(kept), list(ignored), multi_label)
    found: set[float] = set()
    for item in train:
        mask = mask_of(item)
        found |= set(mask[~mask.isnan()].unique().tolist()) - set(ignored)
        if len(found) > MOST_CLASSES or any(value % 1 for value in found):
            raise UserError(
                f"with {item.name}, the masks hold fractions or over {MOST_CLASSES} values. "
                "Save them without smoothing, as PNG or TIFF: JPEG blurs their classes."
            )
    codes = sorted(map(int, found), key=lambda code: -code if code < 0 else code * 0x010101)  # as colours, grays too
    if len(codes) > 2 and codes == [*range(codes[0], codes[0] + len(codes) - 1), 255] and codes[0] in (0, 1):
        note("The masks count their classes from 0 or 1, so 255 is taken to mean `ignore`.")
        codes, ignored = codes[:-1], [*ignored, 255]
    if len(codes) < 2:
        raise UserError("the training masks hold fewer than two classes.")
    return Legend(list(map(spelled, codes)), codes, list(ignored), multi_label=False)


def same_scenes(sources: ImageSet, targets: ImageSet) -> tuple[ImageSet, ImageSet]:
    """The scenes that are held out on both sides, in one order and under the sources' names."""
    if sources.paired:
        return sources, targets
    by_key = {scene_key(item.name, bool(item.label)): item for item in targets}
    partner = {item: by_key[key] for item in sources if (key := scene_key(item.name, False)) in by_key}
    if 2 * len(partner) <= len(sources):
        raise UserError(
            "this run holds out other scenes on each side, so the scores could not be compared.\n"
            "Train with --paired, under any --coupling, or give testA/ and testB/ the same scenes."
        )
    for other in partner.values():  # each side checks that it has its mask's proportions, and so its partner's
        if other.mask:
            other.mask()
    renamed = [replace(target, name=source.name) for source, target in partner.items()]
    return replace(sources, items=list(partner), paired=True), replace(targets, items=renamed, paired=True)
