import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import train

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "image-cases"
ORACLES = json.loads((ROOT / "tests" / "oracles.json").read_text())
TINY = ["--width", "8", "--vae-width", "4", "--vae-steps", "4", "--batch", "4", "--steps", "6"]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Every test has its own seed, cache and working folder."""
    torch.manual_seed(0)
    monkeypatch.setenv("STOCHFLOW_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def save_png(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path)


def make_folder(root, train=12, test=4, side=8):
    """Dark noise to be turned into bright noise."""
    rng = np.random.default_rng(0)
    for name, count, low in [("trainA", train, 0), ("trainB", train, 150), ("testA", test, 0), ("testB", test, 150)]:
        for i in range(count):
            save_png(root / name / f"{i}.png", rng.integers(low, low + 100, (side, side, 3), dtype=np.uint8))
    return root


def fit(*arguments):
    return train.main([*TINY, *map(str, arguments)])


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def folder(tmp_path):
    return make_folder(tmp_path / "data")


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A finished run that tests may read but not change."""
    root = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOCHFLOW_CACHE", str(root / "cache"))
        return fit("--data", make_folder(root / "data"), "--out", root / "run", "--two-stage", 0.5)
