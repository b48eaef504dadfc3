import hashlib
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import seeded
import torch
from conftest import ORACLES, fit, save_png, scores
from stochflow.experiments import references
from stochflow.metrics import fid, kid, matched, psnr, ssim

from stochflow import UserError, metrics, read_image, sample, storage
from stochflow.pretrained import weights
from stochflow.scores import comparisons, features
from stochflow.tasks import galaxies


def test_fid_and_kid_match_torchmetrics():
    assert fid(*seeded.features()) == pytest.approx(ORACLES["fid"], rel=1e-9)
    assert kid(*seeded.features()) == pytest.approx(ORACLES["kid"], rel=1e-9)


def test_fid_matches_scipy_for_unequal_counts():
    x, y = torch.randn(40, 6).double(), 2 * torch.rand(25, 6).double()
    cx, cy = np.cov(x.T), np.cov(y.T)
    expected = (x.mean(0) - y.mean(0)).square().sum() + np.trace(cx + cy - 2 * scipy.linalg.sqrtm(cx @ cy).real)
    assert fid(x, y) == pytest.approx(float(expected))


def test_fid_is_exact_with_fewer_images_than_features():
    x = torch.randn(10, 200).double()
    x -= x.mean(0)
    assert fid(x, 3 * x + 0.5) == pytest.approx(200 * 0.25 + 4 * float(x.var(0).sum()))


@pytest.mark.parametrize("block", [4096, 3])
def test_kid_is_unbiased_also_in_blocks(block, monkeypatch):
    monkeypatch.setattr("stochflow.metrics.KID_BLOCK", block)
    estimates = torch.tensor([kid(torch.randn(5, 8), torch.randn(9, 8)) for _ in range(2000)])
    assert estimates.mean().abs() < 3 * estimates.std() / 2000**0.5
    assert kid(torch.ones(5, 8), torch.zeros(9, 8)) == pytest.approx(2**3 + 1 - 2)


def test_matched_is_an_assignment_and_gives_collapse_no_credit():
    source = torch.arange(100.0)[:, None] * torch.tensor([1.0, 0])
    assert matched(source, source + torch.tensor([3.0, 5])) == 1  # each is nearest to another's source
    assert matched(source, source[[1, 0, *range(2, 100)]] + torch.tensor([0.0, 5])) == 0.98
    assert matched(source, torch.zeros_like(source)) < 0.1


def test_psnr_and_ssim_match_scikit_image():
    assert psnr(*seeded.pair()).tolist() == pytest.approx(ORACLES["psnr"], abs=1e-4)
    assert ssim(*seeded.pair()).tolist() == pytest.approx(ORACLES["ssim"], abs=1e-7)


def test_matching_past_its_limit_says_so(folder, quick_features, monkeypatch, capsys):
    monkeypatch.setattr(comparisons, "MATCH_VALUES", 5 * 3 * 8 * 8)
    metrics.main([f"--{kind}={folder / 'trainA'}" for kind in ("generated", "source", "target")])
    assert "a seeded sample of 5 images" in capsys.readouterr().out


def test_scores_of_a_known_change(folder, tmp_path, quick_features, capsys):
    for path in (folder / "testA").iterdir():
        save_png(tmp_path / "ours" / path.name, read_image(path) + 51)
    result = scores(capsys, "--generated", "ours", "--target", "ours", "--source", folder / "testA")
    assert result["mse"] == pytest.approx(0.4**2)  # 51 of 255, on a range of 2
    assert result["fid_source"] == pytest.approx(12 * 0.4**2, rel=1e-4)
    assert (result["fid"], result["matched"]) == (pytest.approx(0, abs=1e-9), 1)
    assert [result[f"{key}_rescaled"] for key in ("fid", "mse", "matched")] == pytest.approx([0, 0.4**2, 1], abs=1e-6)


def test_several_folders_share_a_table_that_names_what_differs(run, folder, quick_features, monkeypatch, capsys):
    other = fit("--data", folder, "--seed", 1, "--steps", 2)
    for out, source, steps in [("a", run, "1"), ("b", run, "2"), ("c", other, "2")]:
        sample.main([str(source), "--out", out, "--steps", steps])
    loads, extractor = [], features.feature_extractor
    monkeypatch.setattr(features, "feature_extractor", lambda name: loads.append(name) or extractor(name))
    both = scores(capsys, "a", "b")
    assert len(loads) == 1
    assert both["b"] == scores(capsys, "b") | {"run": {}, "sampling": {"steps": 2, "nfe": 4}}
    metrics.main(["b", "c"])
    rows = capsys.readouterr().out.splitlines()[1:]
    assert [row[:15].strip() for row in rows] == ["doing nothing", "rescaling alone", "b", "c"]
    assert f"{both['b']['kid']:.4f}" in rows[2] and "seed=1" in rows[3] and "steps=2" in rows[3]
    assert "batch" not in rows[3]
    before = scores(capsys, "b", "c")["c"]["run"]
    shutil.rmtree(other)
    fit("--data", folder, "--seed", 2, "--out", other)  # another run in its place does not speak for its outputs
    assert scores(capsys, "b", "c")["c"]["run"] == before and before["seed"] == 1
    with pytest.raises(UserError, match="no generated images in d"):
        metrics.main(["a", "d"])


def test_the_floor_is_refused_once_the_training_images_have_changed(folder, quick_features, capsys):
    run = fit("--data", folder, "--steps", 1)
    capsys.readouterr()
    references.main([str(run)])
    found = json.loads(capsys.readouterr().out)
    assert found["autoencoder"] == pytest.approx(found["floor"])  # the default one is lossless
    shutil.rmtree(folder / "trainB")
    shutil.copytree(folder / "trainA", folder / "trainB")
    with pytest.raises(UserError, match="have changed"):
        references.main([str(run)])
    shutil.rmtree(folder)
    with pytest.raises(UserError, match="no longer at"):
        references.main([str(run)])


def mean_radius(folder):
    """Of the galaxies' light, above each image's own sky."""
    light = np.stack([read_image(path).mean(axis=2) for path in folder.iterdir()])
    light = (light - np.percentile(light, 10, axis=(1, 2), keepdims=True)).clip(0) ** 2
    return np.mean([np.average(np.hypot(*np.mgrid[-7.5:8, -7.5:8]), weights=image) for image in light])


@pytest.mark.pictures
def test_train_sample_score_on_the_built_in_task(monkeypatch, quick_features, capsys):
    monkeypatch.setattr(galaxies, "COUNTS", {"train": 256, "val": 32, "test": 24})
    run = fit(
        "--data",
        "galaxies",
        "--two-stage",
        "--size",
        16,
        "--vae-steps",
        4,
        "--steps",
        300,
        "--width",
        32,
        "--batch",
        16,
    )
    printed = capsys.readouterr()
    assert "simulated" in printed.err
    assert all(text in printed.out for text in ("source noise", "coupling", str(run / "samples.png"), "Next:"))
    assert re.findall(r"\? +(\w+):", printed.out) == ["yes", "yes", "yes", "no", "no"]
    ours, rescaled = map(float, re.findall(r"radius error +([\d.]+)% +([\d.]+)%", printed.out)[0])
    assert ours < 0.6 * rescaled
    assert (run / "samples.png").exists() and (run / "loss.png").exists()
    sample.main([str(run), "--out", "out", "--steps", "4"])
    result = scores(capsys, "out")
    assert (result["n_generated"], result["n_target"], result["inception"]) == (24, 24, "standard")
    assert result["fid"] < result["fid_source"]
    assert result["mse_truth"] < result["mse_truth_source"]
    assert result["psnr_rescaled"] > result["psnr_source"]
    metrics.main(["out", "--inception", "torchvision"])
    assert "not comparable with published FID" in capsys.readouterr().out
    references.main([str(run)])
    reference = json.loads(capsys.readouterr().out)
    assert reference["floor"] < result["fid_source"]
    # Normalisation alone beats doing nothing on those scores. Only the network can shrink the galaxies.
    source, ours, truth = (mean_radius(Path("out", kind)) for kind in ("source", "generated", "truth"))
    assert abs(ours - truth) < 0.7 * (source - truth)


@pytest.mark.parametrize(
    ("image", "cause"),
    [(np.zeros((16, 16, 3), np.uint8), "16 x 16 px"), (np.zeros((8, 8, 3), np.uint16), "3 x uint16")],
)
def test_sets_prepared_differently_are_refused(folder, tmp_path, image, cause):
    (tmp_path / "ours").mkdir()
    for i in range(2):
        np.save(f"ours/{i}.npy", image)
    with pytest.raises(UserError, match=f"{cause}.* but the targets are 8 x 8 px, 3 x uint8"):
        metrics.main(["--generated", "ours", "--target", str(folder / "testB")])


def test_one_number_type_can_hide_two_units(tmp_path, quick_features, capsys):
    for i, image in enumerate(np.random.default_rng(0).random((20, 8, 8), np.float32)):
        for name, values in [("decibels", 20 * image - 25), ("reflectance", 0.4 * image)]:
            (tmp_path / name).mkdir(exist_ok=True)
            np.save(f"{name}/{i}.npy", values)
    result = scores(capsys, "--generated", "reflectance", "--target", "reflectance", "--source", "decibels")
    assert (result["matched"], result["fid_source"]) == (1, pytest.approx(0, abs=1e-6))
    with pytest.raises(UserError, match="same units"):
        metrics.main(["--generated", "decibels", "--target", "reflectance"])


def test_outputs_are_paired_with_sources_by_name(folder, quick_features, capsys):
    shutil.copytree(folder / "trainA", "ours", ignore=shutil.ignore_patterns("1*"))
    assert scores(capsys, "--generated", "ours", "--target", "ours", "--source", folder / "trainA")["mse"] == 0
    with pytest.raises(UserError, match="no source image of the same name"):
        metrics.main(["--generated", "ours", "--target", "ours", "--source", str(folder / "testA")])


@pytest.mark.parametrize(("name", "other"), [("standard", "torchvision"), ("torchvision", "standard")])
def test_a_failed_download_says_where_the_file_goes_and_names_the_other_choice(name, other, tmp_path, monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr(weights, "download", offline)
    with pytest.raises(UserError, match=f"--inception {other}") as error:
        weights.inception(name)
    assert str(tmp_path / "cache/weights" / weights.FILES[name].name) in str(error.value)


def test_weights_are_checked_by_hash(monkeypatch):
    path = storage.cache_folder("weights") / weights.FILES["standard"].name
    torch.save({"fc.weight": torch.zeros(1), "trunk": torch.ones(1)}, path)
    with pytest.raises(UserError, match="hash differs"):
        weights.inception("standard")
    known = replace(weights.FILES["standard"], sha256=hashlib.sha256(path.read_bytes()).hexdigest())
    monkeypatch.setitem(weights.FILES, "standard", known)
    assert list(weights.inception("standard")) == ["trunk"]
