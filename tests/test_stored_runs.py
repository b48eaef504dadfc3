"""Run folders that earlier versions wrote must open in every later one. Never write them again: migrate."""

import shutil

import numpy as np
import pytest
from conftest import ROOT

from stochflow import read_image, sample, train
from stochflow.run import checkpoints

STORED = ROOT / "tests" / "stored-runs"
FLAGS = {  # that each format's run was made with
    1: "--size 8 --two-stage --width 8 --vae-width 4 --vae-steps 20 --batch 4 --source-noise 0.1",
    2: "--size 8 --two-stage --width 8 --batch 4",
    3: "--size 8 --two-stage --width 8 --batch 4",
    4: "--size 8 --two-stage --width 8 --batch 4",
}


@pytest.fixture(params=range(1, checkpoints.FORMAT + 1))
def stored(request, tmp_path):
    """Holds data/, the run/ that `FLAGS` and 60 steps made of it, and that run's generated/ test images."""
    return shutil.copytree(STORED / f"format-{request.param}", tmp_path / str(request.param))


def test_it_samples_as_it_did(stored):
    sample.main([str(stored / "run"), "--out", "out", "--solver", "heun", "--steps", "4"])
    for name in ("0.png", "1.png"):
        then, now = read_image(stored / "generated" / name), read_image(f"out/generated/{name}")
        assert np.abs(then.astype(int) - now).max() <= 2


def test_it_trains_on(stored):
    before = checkpoints.load(stored / "run")["losses"]
    flags = FLAGS[int(stored.name)].split()
    train.main(["--data", str(stored / "data"), "--out", str(stored / "run"), *flags, "--steps", "62"])
    after = checkpoints.load(stored / "run")["losses"]
    assert len(after) == 62 and after[:60].equal(before)
    assert checkpoints.load(stored / "run")["options"]["plain"] == (int(stored.name) < 3)


def test_it_translates_without_its_held_out_images(stored):
    (stored / "run/held_out.npz").unlink()
    sample.main(
        [str(stored / "run"), "--out", "out", "--input", str(stored / "data/testA"), "--solver", "heun", "--steps", "4"]
    )
    assert np.abs(read_image(stored / "generated/0.png").astype(int) - read_image("out/generated/0.png")).max() <= 2


@pytest.mark.parametrize("added", [False, True])
def test_a_run_of_format_1_keeps_the_test_images_that_it_took_from_its_training_folders(added, tmp_path):
    """Its data had subfolders and no test folders, so today's rule would split it otherwise."""
    stored = shutil.copytree(STORED / "format-1-carved", tmp_path / "stored")
    if added:
        shutil.copytree(STORED / "format-1/data/testA", stored / "data/testA")
    for steps in ("2", "3"):
        train.main(["--data", str(stored / "data"), "--out", str(stored / "run"), "--steps", steps])
    assert checkpoints.load(stored / "run")["step"] == 3
