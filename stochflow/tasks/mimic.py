"""MIMIC-CXR-JPG (Johnson et al. 2019): antero-posterior chest X-rays, from no pleural effusion to effusion.

The paper names neither its label file nor its split. We take CheXpert's labels, and hold out whole patients.
The data may not be shared, and a run folder holds some of it.
"""

import re
from pathlib import Path
from typing import Any

from stochflow import UserError
from stochflow.cli import note
from stochflow.config import Config
from stochflow.data import Dataset, Recipe, Sides
from stochflow.survey import file_entry
from stochflow.tasks import published, splits

PRESET: dict[str, Any] = published.INJECTIONS | published.FINE_TUNED | {"epochs": 60}
SIZE = 256
EFFUSION = {0: "source", 1: "target", -1: None, "": None}  # -1 is uncertain; empty is "not mentioned", and no 0
INSTRUCTIONS = """\
MIMIC-CXR-JPG (about 560 GB; a part will do) needs a credentialed account and a signed agreement at
https://physionet.org/content/mimic-cxr-jpg/2.1.0. Expected:
  DIR/mimic-cxr-2.0.0-{metadata,chexpert}.csv.gz
  DIR/files/p10/pSUBJECT/sSTUDY/DICOM.jpg"""


def find_table(config: Config, kind: str) -> Path:
    pattern = f"mimic-cxr-2.0.0-{kind}.csv*"  # packed or not
    return min(published.locate(config, pattern, INSTRUCTIONS).glob(pattern))


def plain(cell: str) -> str:
    """A cell without the ".0" that a spreadsheet adds to a number, and without a trailing period."""
    return re.sub(r"\.0*$", "", cell)


def load(config: Config) -> Dataset:
    metadata, labels = find_table(config, "metadata"), find_table(config, "chexpert")
    side_of = {
        plain(study): published.code(finding, EFFUSION, "Pleural Effusion", labels)
        for study, finding in published.read_table(labels, ["study_id", "Pleural Effusion"])
    }
    sides, absent = Sides(source=[], target=[]), 0
    columns = ["dicom_id", "subject_id", "study_id", "ViewPosition"]
    for row in published.read_table(metadata, columns):
        dicom, patient, study, view = map(plain, row)
        if view.upper() == "AP" and (side := side_of.get(study)):
            path = metadata.parent / "files" / f"p{patient[:2]}" / f"p{patient}" / f"s{study}" / f"{dicom}.jpg"
            if path.exists():
                sides[side].append(file_entry(path.name, path))
            else:
                absent += 1
    if not all(sides.values()):
        raise UserError(f"found no AP images of both kinds in {metadata.parent / 'files'}.\n{INSTRUCTIONS}")
    if absent:
        note(f"{absent} of the selected images are not on disk, and are left out.")
    both = dict.fromkeys(["test", "val"], ("source", "target"))
    listing = splits.hold_out(sides, dict(both), unit=lambda _, item: item.files[0].parent.parent)
    recipe = Recipe(config.bands, squash=True)  # a central square could cut off the lungs' bases, where fluid gathers
    return published.expect(splits.finish(listing, config, SIZE, recipe, recipe), config, channels=1, dtype="uint8")
