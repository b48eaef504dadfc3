"""Where a folder keeps each part of its data. These all mean the same, in any letter case:

    trainA/    train_A/    train-A/    train/A/    A/train/

pix2pix's layout has no A or B: each file in train/ holds a pair, side by side.
"""

from pathlib import Path

from stochflow import UserError


def subfolders(root: Path, name: str) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.name.lower() == name.lower() and path.is_dir())


def find_part(root: Path, split: str, part: str) -> Path | None:
    """The folder with the "A", "B" or "Masks" of a split, if there is one."""
    found = [path for separator in ("", "_", "-") for path in subfolders(root, split + separator + part)]
    if not found:
        nested = [(split, part), (part, split)]
        found = [
            path for outer, inner in nested for above in subfolders(root, outer) for path in subfolders(above, inner)
        ]
    if len(found) > 1:
        raise UserError(f"{root} has both {found[0].relative_to(root)} and {found[1].relative_to(root)}. Keep one.")
    return found[0] if found else None


def find_shared(root: Path, split: str) -> Path | None:
    """The one folder of a split whose files hold both sides, in a layout without A and B."""
    return None if find_part(root, "train", "A") else next(iter(subfolders(root, split)), None)


def refuse_output_among(root: Path, out: Path) -> None:
    """Refuse to write within one of a dataset's folders of images."""
    if not root.is_dir() or not out.resolve().is_relative_to(root.resolve()):
        return
    for split in ("train", "val", "test"):
        for folder in (find_shared(root, split), *(find_part(root, split, part) for part in ("A", "B", "Masks"))):
            if folder and out.resolve().is_relative_to(folder.resolve()):
                raise UserError(f"--out {out} lies within {folder}, where outputs would pass for data. Choose another.")


def holds_images(root: Path) -> bool:
    """Whether a path is a folder in one of the layouts."""
    return root.is_dir() and (find_part(root, "train", "A") or find_shared(root, "train")) is not None
