"""No-data stays no-data, from the file to the score."""

import numpy as np
import pytest
import tifffile
import torch
from conftest import fit, make_floats, scores
from stochflow.baselines import pix2pix

import stochflow
from stochflow import UserError, metrics, read_image, sample, tasks
from stochflow.run import Run, checkpoints

LEARNS = ["--width", 32, "--batch", 16, "--steps", 300]


def noise(rng, *_, mean=10, side=16):
    return rng.normal(mean, 3, (side, side, 1))


def with_gap(rng, image, share=0.4):
    if rng.random() < share:
        image[:, 4:] = np.nan
    return image


@pytest.mark.parametrize("space", [[], ["--vae", "none"]])
@pytest.mark.slow
def test_gaps_in_paired_targets_do_not_flatten_what_is_learned(space, tmp_path):
    root = make_floats(tmp_path / "data", noise, lambda rng, x: with_gap(rng, 2 * x), train=80)
    x = read_image(root / "testA/0.npy")
    y = stochflow.load(fit("--data", root, "--paired", *LEARNS, *space))(x)
    assert np.polyfit(x.ravel(), y.ravel(), 1)[0] == pytest.approx(2, abs=0.06)


@pytest.mark.slow
def test_an_unpaired_flow_does_not_learn_to_draw_its_targets_gaps(tmp_path):
    root = make_floats(tmp_path / "data", noise, lambda rng, _: with_gap(rng, noise(rng), 0.7), train=200, test=16)
    sources = np.stack([read_image(path) for path in root.glob("testA/*")])
    outputs = stochflow.load(fit("--data", root, *LEARNS))(sources)
    assert outputs[:, :, 4:].std() == pytest.approx(3, rel=0.1)  # flat gaps would bring it to about 1.6


def test_gaps_in_nearly_every_block_are_refused_with_the_way_out(tmp_path):
    root = make_floats(tmp_path / "data", noise, lambda rng, x: np.where(rng.random(x.shape) < 0.7, np.nan, x))
    with pytest.raises(UserError, match="--vae none"):
        fit("--data", root)
    assert checkpoints.load(fit("--data", root, "--vae", "none"))["losses"].isfinite().all()


def test_outputs_carry_the_inputs_mask_through_every_interface(tmp_path):
    root = make_floats(tmp_path / "data", lambda rng: with_gap(rng, noise(rng), 1), noise)
    run, x = fit("--data", root, "--paired"), read_image(root / "testA/0.npy")
    sample.main([str(run), "--out", "split"])
    sample.main([str(run), "--out", "input", "--input", str(root / "testA"), "--animate"])
    pix2pix.main(["--data", str(root), "--out", "gan", "--steps", "2"])
    files = [read_image(f"{folder}/generated/0.tif") for folder in ("split", "input", "gan")]
    for output in [*files, stochflow.load(run)(x)]:
        assert np.array_equal(np.isnan(output), np.isnan(x))


def test_an_8_bit_image_with_no_data_goes_through_python(run):
    image = read_image(run.parent / "data/testA/0.png").astype(np.float32)  # as read_image gives a transparent one
    image[:2] = np.nan
    assert np.array_equal(np.isnan(stochflow.load(run)(image, steps=2)), np.isnan(image))


def test_a_perfect_output_scores_perfectly_against_a_truth_with_gaps(tmp_path, quick_features, capsys):
    def quarter_missing(_, x):
        x[:8] = np.nan
        return x

    root = make_floats(tmp_path / "data", lambda rng: noise(rng, side=32), quarter_missing)
    result = scores(capsys, "--generated", root / "trainA", "--target", root / "trainB", "--truth", root / "trainB")
    assert [result[key] for key in ("psnr", "ssim", "mse_truth", "fid")] == pytest.approx([100, 1, 0, 0], abs=1e-6)


def test_matching_takes_no_hint_from_the_shape_of_the_gaps():
    source, unrelated = torch.randn(2, 100, 1, 16, 16)
    gaps = torch.rand(100, 1, 16, 16) < 0.5
    source, unrelated = source.masked_fill(gaps, torch.nan), unrelated.masked_fill(gaps, torch.nan)
    assert metrics.matched(source, unrelated) < 0.1 and metrics.matched(source, source + 0.1) == 1


@pytest.mark.parametrize(("code", "typed"), [(-9999, "-9999"), (-3.4028235e38, "-3.40282e38"), (5000, "7,5000")])
def test_an_untagged_code_is_named_and_then_left_out(code, typed, tmp_path):
    root = make_floats(
        tmp_path / "data", lambda rng: np.where(np.arange(16)[:, None, None] == 0, code, noise(rng)), noise
    )
    with pytest.raises(UserError, match=f"--nodata {code:.7g}".replace("+", ".")):
        fit("--data", root, "--size", 8)
    run = fit("--data", root, "--nodata", typed)
    assert float(stochflow.load(run).codec.scales["source"].std) == pytest.approx(3, rel=0.1)
    assert np.isnan(stochflow.load(run)(np.load(root / "testA/0.npy"), steps=1)).sum() == 16
    assert Run.load(fit("--data", root, "--nodata", "none")).step == 6


def test_an_untagged_code_in_new_images_is_named_too(tmp_path, quick_features, capsys):
    root = make_floats(tmp_path / "data", noise, noise)
    run, x = fit("--data", root), np.load(root / "testA/0.npy")
    x[3, 3] = -9999
    np.save(root / "testA/0.npy", x)
    tifffile.imwrite("x.tif", x[..., 0])
    for command in (
        lambda *flags: sample.main([str(run), "--out", "out", "--input", "x.tif", *flags]),
        lambda *flags: scores(capsys, "--generated", root / "testA", "--target", root / "testB", *flags),
    ):
        with pytest.raises(UserError, match="--nodata -9999"):
            command()
        command("--nodata", "-9999")
    outputs = read_image("out/generated/x.tif"), stochflow.load(run)(x, nodata=-9999)
    assert [np.argwhere(np.isnan(output)).tolist() for output in outputs] == [[[3, 3, 0]]] * 2


@pytest.mark.parametrize(
    "source",
    [
        lambda rng: rng.poisson(0.3, (16, 16, 1)),  # photon counts
        lambda rng: 1000 * (rng.random((16, 16, 1)) < 0.1),  # a mask
        lambda rng: rng.lognormal(0, 2, (16, 16, 1)),  # linear radar
        lambda rng: noise(rng).clip(max=12),  # saturated
        lambda rng: np.dstack([noise(rng), np.full((16, 16), 5000)]),  # a constant band
    ],
)
def test_ordinary_extremes_are_not_taken_for_a_code(source, tmp_path):
    assert Run.load(fit("--data", make_floats(tmp_path / "data", source, noise), "--steps", 1)).step == 1


def test_a_zero_for_no_data_is_asked_for_on_its_own_side_only(tmp_path):
    def first_row_zero(image):
        return np.where(np.arange(16)[:, None, None] == 0, 0, image)

    root = make_floats(
        tmp_path / "data", lambda rng: first_row_zero(noise(rng, mean=290)), lambda rng, _: first_row_zero(noise(rng))
    )
    with pytest.raises(UserError, match="--nodata source:0"):
        fit("--data", root)
    train = tasks.load(tasks.configure({"data": str(root), "nodata": "source:0"}))["train"]
    assert [bool(images.pixels().isnan().any()) for images in train.values()] == [True, False]


@pytest.mark.parametrize(("values", "named"), [([-9999, -8888], -9999), ([65535] * 2, 65535)])
def test_a_usual_code_is_found_beside_another_or_beside_large_values(values, named, tmp_path):
    def draw(rng):
        image = rng.uniform(0, 15_000, (16, 16, 1))
        image[0, :2, 0] = values
        return image

    with pytest.raises(UserError, match=f"--nodata {named}"):
        fit("--data", make_floats(tmp_path / "data", draw, noise))
