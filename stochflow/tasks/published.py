"""What the readers of published datasets share: the papers' settings, finding the download, and its tables."""

import csv
import gzip
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from stochflow import UserError
from stochflow.config import Config
from stochflow.data import Dataset

INJECTIONS: dict[str, Any] = {
    # From appendix D.3 of the stochastic-injections paper. Its betas and EMA are our defaults.
    "lr": 1e-4, "gamma": "sin2", "gamma_scale": 1.0, "source_noise": 1.0, "coupling": "independent",
    "solver": "heun", "solver_steps": 50, "plain": True,
    # The paper does not give these.
    "two_stage": 0.2, "batch": 64, "width": 128, "weight_decay": 0.01, "save_every": 2000,
}  # fmt: skip
FINE_TUNED: dict[str, Any] = {"vae": "kl-f4", "vae_steps": 20_000}  # appendix D.2; the length is ours


def locate(config: Config, marker: str, instructions: str) -> Path:
    """The folder in or below --root that holds `marker`, since archives unpack into folders of their own."""
    level = [Path(config.root)] if config.root and Path(config.root).is_dir() else []
    for _ in range(6):
        for folder in level:
            if any(folder.glob(marker)):
                return folder
        level = [path for folder in level for path in sorted(folder.iterdir()) if path.is_dir()][:500]
    problem = f"found no {marker} in {config.root}" if config.root else f"--data {config.data} needs --root DIR"
    raise UserError(f"{problem}.\n{instructions}")


def read_table(path: Path, columns: Sequence[str]) -> Iterator[list[str]]:
    """Those columns of each row of a CSV file, also after a spreadsheet has saved it again."""
    wanted = [column.lower() for column in columns]
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
        try:
            header, separator = find_header(file, wanted, path)
            places = [header.index(column) for column in wanted]
            for row in csv.reader(file, delimiter=separator, skipinitialspace=True):
                if not any(cell.strip() for cell in row):
                    continue
                if any(cell.strip() for cell in row[len(header) :]) or len(row) <= max(places):
                    raise UserError(f"{path}: the row that begins with {row[0]!r} does not fit the header.")
                yield [row[place].strip() for place in places]
        except (UnicodeError, EOFError, csv.Error, gzip.BadGzipFile) as error:
            raise UserError(f"{path} is damaged, or is not UTF-8 text ({error}). Download it again.") from None


def find_header(lines: Iterator[str], wanted: list[str], path: Path) -> tuple[list[str], str]:
    for _, line in zip(range(20), lines, strict=False):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            header = [cell.strip().lower() for cell in cells]
            if set(wanted) <= set(header):
                return header, separator
    raise UserError(f"{path} has no header with the columns {', '.join(wanted)}. Download it again.")


def code(cell: str, meanings: dict[Any, Any], column: str, path: Path) -> Any:
    """What a cell stands for, whether it says 1, 1.0 or 1,0. A code that we do not know is never guessed at."""
    try:
        key: float | str = float(cell.replace(",", "."))
    except ValueError:
        key = cell.lower()
    if key not in meanings:
        raise UserError(f"{path}: {column} is {cell!r}, and only {', '.join(map(repr, meanings))} are known.")
    return meanings[key]


def expect(dataset: Dataset, config: Config, channels: int, dtype: str) -> Dataset:
    """The readers were written from descriptions of the files, so what they find is checked against those."""
    for side, images in dataset["train"].items():
        found = channels if config.bands else images.shape[0], images.recipe.file_dtype
        if found != (channels, dtype):
            raise UserError(
                f"the {side} files hold {found[0]} x {found[1]}, where {config.data} should have {channels} x {dtype}. "
                "If they were converted, read them as a folder with trainA/ and trainB/."
            )
    return dataset
