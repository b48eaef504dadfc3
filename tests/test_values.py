"""Every band counts, values keep their range and units, and a negative is not mistaken for its positive."""

import os
from pathlib import Path

import numpy as np
import pytest
from conftest import FILE_CASES, fit, make_floats, scores
from PIL import Image
from scipy.ndimage import gaussian_filter

import stochflow
from stochflow import UserError, metrics, read_image, sample, tasks
from stochflow.data import checks, transforms


def reflectance_and_kelvin(rng, *_):
    return np.dstack([rng.random((16, 16, 3)), rng.normal(290, 5, (16, 16))])


def test_an_error_in_a_fourth_band_shows_in_every_score(tmp_path, quick_features, capsys):
    root = make_floats(tmp_path / "data", reflectance_and_kelvin, lambda _, x: x + np.array([0, 0, 0, 100]))
    result = scores(capsys, "--generated", root / "trainB", "--target", root / "trainA", "--truth", root / "trainA")
    half_range = 3.09 * 5  # to the 99.9th percentile
    assert result["mse_truth"] == pytest.approx((100 / half_range) ** 2 / 4, rel=0.1)
    assert result["ssim"] < 0.9 and result["fid"] > 1


def test_previews_show_every_band_on_its_own_scale(tmp_path):
    run = fit("--data", make_floats(tmp_path / "data", reflectance_and_kelvin, reflectance_and_kelvin))
    sample.main([str(run), "--out", "out", "--steps", "1", "--animate"])
    image, preview = read_image("out/target/0.tif"), read_image("out/previews/target/0.png")
    for band, shown in [(0, preview[:16, :, 0]), (3, preview[16:, :, 0])]:
        assert np.corrcoef(image[..., band].ravel(), shown.ravel())[0, 1] > 0.99


@pytest.mark.parametrize("bands", [1, 2, 4, 13, 200])
def test_no_band_is_missing_from_the_panels(bands):
    one_hot = transforms.to_tensor(np.ma.asarray(np.eye(bands)[None]))[0].permute(2, 0, 1)[..., None]
    assert (transforms.rgb_panels(one_hot).flatten(1).amax(dim=1) > 0).all()


def test_a_star_brighter_than_any_training_pixel_keeps_its_flux(tmp_path):
    root = make_floats(tmp_path / "data", lambda rng: 100 * rng.random((16, 16, 1)), lambda _, x: x)
    star = 1 + 300 * np.exp(-(np.hypot(*np.mgrid[-8:8, -8:8]) ** 2) / 8)
    ours = stochflow.load(fit("--data", root, "--paired"))(star)
    assert (ours.max(), ours.sum()) == pytest.approx((301, star.sum()), rel=0.02)


def test_outputs_are_clamped_to_what_their_number_type_can_hold():
    image = transforms.to_tensor(np.ma.array([[[-1e9, 1e9]]]))[0]
    found = [transforms.to_array(image, dtype).ravel().tolist() for dtype in ("uint8", "int16", "float16")]
    assert found == [[0, 255], [-32768, 32767], [-65504, 65504]]


@pytest.mark.parametrize(
    ("mean", "deviation", "convert"),
    [
        (-12, 5, lambda x: 10 ** (x / 10)),  # decibels to linear power
        (0.3, 0.1, lambda x: 10 * np.log10(np.abs(x))),
        (0.3, 0.1, lambda x: 10_000 * x),
        (1500, 1000, lambda x: x / 10_000),
        (290, 5, lambda x: x - 273),
        (0, 1, lambda x: 1000 * x),
    ],
)
def test_inputs_in_other_units_are_refused_with_both_ranges(mean, deviation, convert, tmp_path):
    def draw(rng, *_):
        return rng.normal(mean, deviation, (16, 16, 1))

    run = fit("--data", make_floats(tmp_path / "data", draw, draw), "--steps", 1)
    flow, x = stochflow.load(run), np.load("data/testA/0.npy")
    for usual in (x, x + 2 * deviation, mean + (x - mean) / 20, 0 * x + mean):  # brighter, calm and blank
        assert flow(usual, steps=1).shape == x.shape
    np.save("other.npy", convert(x))
    with pytest.raises(UserError, match=r"other.npy: band 0 runs from \S+ to \S+, and the run has seen \S+ to"):
        sample.main([str(run), "--out", "out", "--input", "other.npy"])
    with pytest.raises(UserError, match="the run has seen"):
        flow(convert(x))
    assert flow(convert(x), any_units=True, steps=1).shape == x.shape


def test_a_calm_scene_among_others_is_accepted(tmp_path):
    def rain(rng, *_):
        return rng.random((16, 16, 1)) * rng.choice([0.5, 250])

    run = fit("--data", make_floats(tmp_path / "data", rain, rain), "--steps", 1)
    sample.main([str(run), "--out", "out", "--input", "data/trainA", "--steps", "1"])
    assert len(list(tmp_path.glob("out/generated/*"))) == 24


def test_negatives_must_be_declared_and_then_keep_their_objects():
    root = FILE_CASES / "polarity"
    with pytest.raises(UserError, match=r"--invert .* --no-invert"):
        fit("--data", root)
    x = read_image(next(root.glob("trainA/*")))
    for flag, sign in [("--invert", -1), ("--no-invert", 1)]:
        y = stochflow.load(fit("--data", root, flag))(x, steps=2)
        assert sign * np.corrcoef(x.ravel(), y.ravel())[0, 1] > 0.9


def test_a_blurred_negative_is_noticed_where_the_values_lean_neither_way(tmp_path):
    def lakes(rng):
        """Smooth dark water and rough bright land, with values that are spread evenly."""
        land, rough = (gaussian_filter(rng.normal(size=(32, 32, 1)), sigma) for sigma in (6, 3))
        image = land + 2 * (land > 0) * np.abs(rough)
        return image.ravel().argsort().argsort().reshape(image.shape) / 1024

    for name, sign in [("negative", -1), ("positive", 1)]:
        make_floats(
            tmp_path / name, lakes, lambda rng, _, sign=sign: sign * gaussian_filter(lakes(rng), 0.6), train=260
        )
    with pytest.raises(UserError, match="look like negatives"):
        fit("--data", "negative")
    assert fit("--data", "positive").exists()


def test_bright_field_against_fluorescence_is_opposite_too(tmp_path):
    def spots(rng, share):
        return rng.normal(0, 3, (16, 16, 1)) + 80 * (rng.random((16, 16, 1)) < share)

    root = make_floats(tmp_path / "data", lambda rng: 200 - spots(rng, 0.2), lambda rng, _: spots(rng, 0.04))
    with pytest.raises(UserError, match="sources look dark on bright"):
        fit("--data", root)


@pytest.mark.slow
@pytest.mark.skipif("STOCHFLOW_TEST_DATA" not in os.environ, reason="set STOCHFLOW_TEST_DATA to the real sets' folder")
@pytest.mark.parametrize("name", ["sdss", "cells", "yosemite", "floods"])
def test_no_real_set_is_taken_for_a_negative_or_for_copies(name):
    dataset = tasks.load(tasks.configure({"data": str(Path(os.environ["STOCHFLOW_TEST_DATA"], name))}))
    checks.refuse_opposite(dataset["train"])
    assert [sum(item.duplicate for item in images) for images in dataset["test"].values()] == [0, 0]


def test_a_weak_fid_says_so(folder, tmp_path, quick_features, capsys):
    (tmp_path / "jpeg").mkdir()
    for path in folder.glob("trainB/*"):
        Image.open(path).save(f"jpeg/{path.stem}.jpg")
    metrics.main(["--generated", str(folder / "trainB"), "--target", "jpeg"])
    said = capsys.readouterr().err
    assert "an FID from 12 images" in said and "the target images are JPEG and the generated ones lossless" in said
    metrics.main(["--generated", "jpeg", "--target", "jpeg"])
    assert "JPEG" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif("STOCHFLOW_TEST_DATA" not in os.environ, reason="set STOCHFLOW_TEST_DATA to the real sets' folder")
def test_real_radar_chips_are_told_from_their_blurred_negatives(tmp_path):
    for number, path in enumerate(sorted(Path(os.environ["STOCHFLOW_TEST_DATA"], "floods/trainA").iterdir())):
        image = np.asarray(Image.open(path).convert("L").resize((32, 32)))
        (folder := tmp_path / f"data/train{'AB'[number % 2]}").mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{number}.npy", 255 - gaussian_filter(image, 1) if number % 2 else image)
    with pytest.raises(UserError, match="--invert"):
        fit("--data", "data")
