"""BBBC021 (Caie et al. 2010): untreated cells to cells under one of 26 compounds, which are the classes.

The paper does not say how it cut out single cells. Its 26 compounds and its counts fit IMPA's published crops less
the eight compounds that CellFlux holds out, so those are what we read. They are 96 px, and the paper says 256.
"""

from typing import Any

from stochflow import UserError
from stochflow.cli import note
from stochflow.config import Config
from stochflow.data import Dataset, Listing, Recipe
from stochflow.survey import file_entry
from stochflow.tasks import published, splits

# Appendix D: the autoencoder is trained from scratch. For how long is our choice.
PRESET: dict[str, Any] = published.INJECTIONS | {"epochs": 200, "vae": "kl-f4-scratch", "classes": True}
SIZE, COMPOUNDS = 256, 26
LEFT_OUT = {
    "docetaxel", "az841", "cytochalasin d", "simvastatin", "cyclohexamide", "latrunculin b", "epothilone b",
    "lactacystin",
}  # fmt: skip
STATES = {0: "source", 1: "target", "control": "source", "trt": "target"}  # both codings are in use
TABLE = "metadata/bbbc021_df_all.csv"
INSTRUCTIONS = """\
Download IMPA_reproducibility.zip (12.5 GB) from https://zenodo.org/record/8307629, unzip it, and unpack
datasets/bbbc021_all.tar from it. Expected:
  DIR/bbbc021_all/metadata/bbbc021_df_all.csv
  DIR/bbbc021_all/Week1/22123/1_11_3.0.npy ..."""


def load(config: Config) -> Dataset:
    root = published.locate(config, TABLE, INSTRUCTIONS)
    table, spellings = root / TABLE, dict[str, str]()
    given: Listing = {name: {"source": [], "target": []} for name in ("train", "test")}
    for key, compound, batch, split, state in published.read_table(
        table, ["SAMPLE_KEY", "CPD_NAME", "BATCH", "SPLIT", "STATE"]
    ):
        if key.count("_") < 2:
            raise UserError(f"{table}: SAMPLE_KEY is {key!r}, where one like Week1_22123_1_11_3.0 is expected.")
        if compound.lower() not in LEFT_OUT:
            side = published.code(state, STATES, "STATE", table)
            if side == "target" and not compound:
                raise UserError(f"{table}: {key} is treated, but its CPD_NAME is empty.")
            label = spellings.setdefault(compound.lower(), compound) if side == "target" else ""
            item = file_entry(f"{key}.npy", root.joinpath(*f"{key}.npy".split("_", 2)), label, batch.lower())
            published.code(split, given, "SPLIT", table)[side].append(item)
    if len(spellings) != COMPOUNDS:
        note(f"{table} gives {len(spellings)} compounds, where the paper has {COMPOUNDS}.")
    listing = splits.hold_out(given["train"], {"val": ["source", "target"]}) | {"test": given["test"]}
    recipe = Recipe(config.bands)
    dataset = splits.finish(listing, config, SIZE, recipe, recipe)
    return published.expect(dataset, config, channels=3, dtype="uint8")
