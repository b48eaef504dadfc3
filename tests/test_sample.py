import errno
import json
import shutil

import numpy as np
import pytest
import tifffile
from conftest import CASES, TRAINED_VAE, contents, fit, make_folder, save_png, stop_after
from PIL import Image

from stochflow import UserError, read_image, sample, tasks


def translate(run, *arguments, out="out"):
    sample.main([str(run), "--out", str(out), "--steps", "2", *map(str, arguments)])


@pytest.mark.parametrize("solver", [*sample.ODE_SOLVERS, *sample.SDE_SOLVERS])
def test_the_test_split_is_written_losslessly_with_its_record(run, solver, tmp_path):
    translate(run, "--solver", solver, "--seed", 5)
    for kind, original in [("source", "testA"), ("target", "testB")]:
        for path in (run.parent / "data" / original).iterdir():
            assert np.array_equal(read_image(tmp_path / "out" / kind / path.name), read_image(path))
    assert set(contents(tmp_path / "out/generated")) == set(contents(tmp_path / "out/source"))
    assert (tmp_path / "out/grid.png").exists()
    record = json.loads((tmp_path / "out/sampling.json").read_text())
    assert [record[key] for key in ("solver", "steps", "seed", "guidance")] == [solver, 2, 5, 1]
    assert record["noise"] == json.loads((run / "options.json").read_text())["source_noise"]


def test_an_output_depends_on_the_seed_and_not_on_its_batch(run):
    translate(run, out="all")
    translate(run, "--seed", 1, out="other")
    translate(run, "--input", run.parent / "data/testA/2.png", out="one")
    together, other, alone = (read_image(f"{out}/generated/2.png").astype(int) for out in ("all", "other", "one"))
    assert np.abs(together - alone).max() <= 1
    assert np.abs(together - other).max() > 1


def test_every_input_is_translated_whole_into_a_file_of_its_own(run, tmp_path):
    inputs = shutil.copytree(CASES / "same_stem", tmp_path / "in")
    save_png(inputs / "$wide$.png", np.zeros((16, 42), np.uint8))
    before = contents(inputs)
    translate(run, "--input", inputs)
    assert set(contents(tmp_path / "out/generated")) == {"scan.png.png", "scan.jpg.png", "day2/scan.png", "$wide$.png"}
    assert read_image("out/generated/$wide$.png").shape == (16, 42, 3)
    assert contents(inputs) == before


def test_inputs_and_other_peoples_files_are_never_disturbed(run, tmp_path):
    save_png(tmp_path / "mine/generated/a.png", np.zeros((8, 8, 3), np.uint8))
    before = contents(tmp_path / "mine")
    for flags in (["--input", "mine/generated"], ["--input", "mine"], []):
        with pytest.raises(UserError, match="Choose another"):
            translate(run, *flags, out="mine")
    assert contents(tmp_path / "mine") == before


def test_an_earlier_calls_files_are_kept_but_never_mixed_in(run, tmp_path):
    translate(run)
    first = contents(tmp_path / "out/generated")
    translate(run, "--input", CASES / "reference.png")
    assert list(contents(tmp_path / "out/generated")) == ["reference.png"]
    assert not (tmp_path / "out/target").exists()
    assert contents(tmp_path / "out/earlier/1/generated") == first


def test_inputs_of_another_kind_are_refused(run, folder):
    with pytest.raises(UserError, match="uint16 but the run's source is uint8"):
        translate(run, "--input", CASES / "scientific/rgb16.png")
    np.save("five.npy", np.zeros((8, 8, 5), np.uint8))
    with pytest.raises(UserError, match="5 channels but the run's source has 3"):
        translate(run, "--input", "five.npy")
    np.save("strip.npy", np.zeros((2, 100), np.uint8))
    with pytest.raises(UserError, match="32 times"):
        translate(fit("--data", folder, "--size", 8), "--input", "strip.npy")


@pytest.mark.parametrize("vae", ["linear", "train", "none"])
@pytest.mark.parametrize(("source", "target"), [((1, "float32"), (5, "uint16")), ((3, "uint8"), (1, "float32"))])
def test_outputs_have_the_targets_units_depth_and_channels(source, target, vae, tmp_path):
    rng = np.random.default_rng(0)
    for side, (channels, dtype), mean in [("A", source, 100), ("B", target, 20_000)]:
        (tmp_path / f"data/train{side}").mkdir(parents=True)
        for i in range(20):
            image = rng.normal(mean, mean / 20, (channels, 10, 10)).astype(dtype)
            if dtype == "float32":
                image[0, 0, 0] = np.nan
            tifffile.imwrite(f"data/train{side}/{i}.tif", image, photometric="minisblack")
    translate(fit("--data", "data", *TRAINED_VAE, "--vae", vae, "--pages", "bands"))
    images = np.stack([read_image(path) for path in (tmp_path / "out/generated").iterdir()])
    assert images.shape == (2, 10, 10, target[0])
    assert {tifffile.imread(path).dtype.name for path in (tmp_path / "out/generated").iterdir()} == {target[1]}
    assert (np.nanmean(images), np.nanstd(images)) == (pytest.approx(20_000, abs=400), pytest.approx(1000, rel=0.6))
    previews = np.stack([read_image(path) for path in (tmp_path / "out/previews/generated").iterdir()])
    assert len(previews) == 2
    assert previews.std() > 15


def test_duplicates_of_training_images_are_reported_and_left_out(tmp_path, capsys):
    root = make_folder(tmp_path / "data")
    for i in range(12):
        shutil.copy(root / f"trainB/{i}.png", root / f"trainB/again{i}.png")
    np.save(root / "testB/copy.npy", read_image(root / "trainB/0.png"))
    run = fit("--data", root, "--vae", "none")
    assert "1 of the 5 test target images duplicate a training image" in capsys.readouterr().err
    translate(run)
    assert len(contents(tmp_path / "out/target")) == 4
    translate(run, "--keep-duplicates")
    assert len(contents(tmp_path / "out/target")) == 5


def test_an_sde_without_interpolant_noise_is_refused(folder, tmp_path):
    run = fit("--data", folder, "--vae", "none", "--gamma-scale", 0)
    with pytest.raises(UserError, match="--gamma-scale 0"):
        translate(run, "--solver", "euler-maruyama")
    assert not (tmp_path / "out").exists()


def test_a_run_in_stage_one_is_refused(folder):
    stop_after(1, fit, "--data", folder, "--vae", "none", "--two-stage", 0.5, "--out", "run")
    with pytest.raises(UserError, match="stage 1"):
        translate("run")


def test_pairs_leap_unless_another_grid_is_asked_for():
    trained = vars(tasks.configure({"data": "x", "paired": True}))
    for given, middle in [
        ({}, 0.85),
        ({"steps": 2}, 0.85),
        ({"fast": True}, 0.85),
        ({"kappa": 1}, 0.5),
        ({"reverse": True}, 0.5),
    ]:
        assert sample.choose_sampler(trained, given).grid.tolist() == pytest.approx([0, middle, 1])


def test_fast_takes_at_most_four_evaluations_and_no_other_solver(run, folder, tmp_path):
    paired = fit("--data", folder, "--coupling", "paired")
    for own, sampler in [(run, ("midpoint", 4)), (paired, ("euler", 2))]:
        sample.main([str(own), "--out", "out", "--fast"])
        record = json.loads((tmp_path / "out/sampling.json").read_text())
        assert (record["solver"], record["nfe"]) == sampler
    with pytest.raises(UserError, match="--fast chooses"):
        translate(run, "--fast")


def test_without_noise_the_seed_does_not_matter(run, tmp_path):
    for seed in (0, 1):
        translate(run, "--noise", 0, "--seed", seed, out=seed)
    assert contents(tmp_path / "0/generated") == contents(tmp_path / "1/generated")


def test_the_film_runs_from_the_sources_to_their_translations(folder):
    translate(fit("--data", folder, "--vae", "none"), "--animate")
    film = Image.open("out/flow.gif")
    assert film.n_frames == 3
    for frame, kind in [(0, "source"), (2, "generated")]:
        film.seek(frame)
        first = np.asarray(film.convert("RGB"))[::12, :96:12]
        assert np.abs(first.astype(int) - read_image(f"out/{kind}/0.png")).mean() < 5


def test_own_inputs_need_no_cache(run, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STOCHFLOW_CACHE", str(tmp_path / "file/cache"))  # which not even root can write in
    translate(run, "--input", run.parent / "data/testA")
    assert len(contents(tmp_path / "out/generated")) == 4


def test_a_full_disk_is_named_and_leaves_the_earlier_outputs_alone(run, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    translate(run)
    before = contents(tmp_path / "out")
    monkeypatch.setattr(Image.Image, "save", full)
    with pytest.raises(UserError, match="cannot write in out: No space left"):
        translate(run)
    assert contents(tmp_path / "out") == before and not (tmp_path / "out/.unfinished").exists()
