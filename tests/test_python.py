"""stochflow.load(run)(array): the same translation as sample.py --input, between NumPy arrays."""

import shutil

import numpy as np
import pytest
from conftest import fit, save_png
from test_classes import make_classes

import stochflow
from stochflow import UserError, read_image, sample


@pytest.fixture
def image(run):
    return read_image(run.parent / "data/testA/0.png")


def test_an_array_is_translated_as_its_file_is(run, tmp_path):
    wide = np.random.default_rng(0).integers(0, 100, (16, 24, 3), np.uint8)
    save_png(tmp_path / "wide.png", wide)
    sample.main([str(run), "--out", "out", "--input", "wide.png", "--noise", "0", "--solver", "euler", "--steps", "3"])
    ours = stochflow.load(str(run))(wide, noise=0, solver="euler", steps=3)
    np.testing.assert_array_equal(ours, read_image("out/generated/wide.png"), strict=True)
    assert ours.mean() > 150


def test_a_result_depends_on_the_image_and_the_seed_and_not_on_its_stack(run, image):
    flow, before = stochflow.load(run), image.copy()
    stack = flow(np.stack([99 - image, image, image]), steps=2).astype(int)
    assert stack.shape == (3, 8, 8, 3) and np.array_equal(image, before)
    assert np.abs(stack[1:] - flow(image, steps=2)).max() <= 1 < np.abs(stack[1] - flow(image, steps=2, seed=1)).max()


def test_a_gray_image_keeps_its_two_axes_where_the_target_is_gray(run, image, tmp_path):
    assert stochflow.load(run)(image[..., 0], fast=True).shape == (8, 8, 3)
    for side in "AB":
        for i, gray in enumerate(np.random.default_rng(0).integers(0, 4000, (8, 8, 8), np.uint16)):
            save_png(tmp_path / f"gray/train{side}/{i}.png", gray + ord(side))
    flow = stochflow.load(fit("--data", "gray"))
    assert [(x.shape, x.dtype) for x in (flow(gray), flow(gray[..., None]))] == [((8, 8), "u2"), ((8, 8, 1), "u2")]


def test_a_run_without_any_of_its_images_translates_alike(run, image, tmp_path):
    (tmp_path / "shared").mkdir()
    for path in run.glob("*.pt"):
        shutil.copy(path, tmp_path / "shared")
    assert np.array_equal(stochflow.load("shared")(image, steps=2), stochflow.load(run)(image, steps=2))
    sample.main(["shared", "--out", "out", "--input", str(run.parent / "data/testA"), "--fast", "--animate"])
    assert len(list(tmp_path.glob("out/generated/*"))) == 4
    with pytest.raises(UserError, match="--input"):
        sample.main(["shared", "--out", "out"])


def test_the_label_and_the_guidance_reach_the_network(tmp_path):
    flow = stochflow.load(fit("--data", make_classes(tmp_path / "data"), "--classes", "--steps", 30, "--lr", 0.02))
    image = read_image(tmp_path / "data/testA/plate0/0_0.png")
    red, again, green, guided = (
        flow(image, steps=2, label=label, guidance=w) for label, w in [("red", 1), ("RED", 1), ("green", 1), ("red", 5)]
    )
    assert np.array_equal(red, again) and not np.array_equal(red, green) and not np.array_equal(red, guided)


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda x: x / 255, {}, "float64 but the run's source is uint8"),
        (lambda x: x.transpose(2, 0, 1), {}, "8 channels but the run's source has 3"),
        (lambda x: x.flatten(), {}, r"\(H, W\)"),
        (lambda x: x[:0], {}, "shape"),
        (lambda x: x.astype(complex), {}, "complex"),
        (lambda x: "field.png", {}, "read_image"),
        (np.copy, {"solver": "rk9"}, "not one of euler"),
        (np.copy, {"steps": 0}, "steps needs a whole number"),
        (np.copy, {"steps": 2.5}, "steps needs a whole number"),
        (np.copy, {"step": 2}, "no option"),
        (np.copy, {"label": "red"}, "--classes"),
        (np.copy, {"guidance": 2}, "--classes"),
    ],
)
def test_a_mistake_raises_a_user_error(run, image, change, options, cause):
    with pytest.raises(UserError, match=cause):
        stochflow.load(run)(change(image), **options)


def test_a_folder_that_is_no_run_raises_one_too(tmp_path):
    with pytest.raises(UserError, match=r"no checkpoint\.pt"):
        stochflow.load(tmp_path)
