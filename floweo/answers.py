"""The right answers for a downstream model: a mask of class numbers for each image, or a flag for each label."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import torch
import torch.nn.functional as F
from torch import Tensor

from stochflow.cli import UserError, note
from stochflow.data import Images, in_parallel
from stochflow.transforms import centre_square

from .accuracy import IGNORED

MOST_CLASSES = 64


def spelled(code: float) -> str:
    return f"#{-int(code):06x}" if code < 0 else f"{code:g}"


def mask_value(text: str) -> int:
    """The inverse, for a flag."""
    if not text.startswith("#"):
        return int(text)
    red, green, blue = bytes.fromhex(text[1:])
    return red if red == green == blue else -int(text[1:], 16)


@dataclass(frozen=True)
class Legend:
    classes: list[str]
    codes: list[int]  # what a mask holds for each class
    ignored: list[int]
    multi_label: bool

    def answers(self, images: Images) -> Tensor:
        """(B, H, W) class numbers on the images' own grid, or (B, K) flags."""
        masks = in_parallel(lambda name: images.masks[name](), images.names)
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
        return numbers


def with_masks(images: Images, what: str) -> Images:
    found = [i for i, name in enumerate(images.names) if name in images.masks]
    if not found:
        raise UserError(f"no {what} image has a mask. Put them in trainMasks/ and testMasks/, under the images' stems.")
    if len(found) < len(images):
        example = next(name for name in images.names if name not in images.masks)
        note(f"Leaving out {len(images) - len(found)} {what} images that have no mask, such as {example}.")
    return images.take(found)


def find_legend(train: Images, classes: Sequence[str] | None, ignored: Sequence[int]) -> Legend:
    """A task names its classes. In a folder, they are the values that the training masks hold."""
    if classes:
        kept = {code: name for code, name in enumerate(classes) if code not in ignored}
        multi_label = train.masks[train.names[0]]().ndim == 1
        return Legend(list(classes if multi_label else kept.values()), list(kept), list(ignored), multi_label)
    found: set[float] = set()
    for name in train.names:
        mask = train.masks[name]()
        found |= set(mask[~mask.isnan()].unique().tolist()) - set(ignored)
        if len(found) > MOST_CLASSES or any(value % 1 for value in found):
            raise UserError(
                f"with {name}, the masks hold fractions or over {MOST_CLASSES} values. "
                "Save them without smoothing, as PNG or TIFF: JPEG blurs their classes."
            )
    codes = sorted(map(int, found))
    if len(codes) > 2 and codes == [*range(codes[0], codes[0] + len(codes) - 1), 255] and codes[0] in (0, 1):
        note("The masks count their classes from 0 or 1, so 255 is taken to mean `ignore`.")
        codes, ignored = codes[:-1], [*ignored, 255]
    if len(codes) < 2:
        raise UserError("the training masks hold fewer than two classes.")
    return Legend(list(map(spelled, codes)), codes, list(ignored), multi_label=False)


def without_scenes(train: Images, held: Images) -> Images:
    """An unpaired run holds out each side by itself, so a held-out source's scene may be among the training targets."""
    twins = {PurePosixPath(name).stem.casefold(): name for name in held.names}

    def seen(name: str) -> bool:
        twin = twins.get(PurePosixPath(name).stem.casefold())
        return twin is not None and torch.equal(train.masks[name]().nan_to_num(), held.masks[twin]().nan_to_num())

    return train if train.paired else replace(train, names=[name for name in train.names if not seen(name)])
