"""The five datasets of the stochastic-injections paper, on miniature files."""

import csv
import gzip
import shutil

import h5py
import miniatures
import numpy as np
import pytest
import torch
from conftest import contents, scores
from stochflow.vae import Autoencoder

from stochflow import UserError, devices, sample, tasks, train, unet
from stochflow.run import checkpoints
from stochflow.tasks import published, yosemite

PAPER = {  # epochs, autoencoder, whether it is trained, and the side
    "bbbc": (200, "kl-f4-scratch", True, 256),
    "seasonet": (100, "kl-f4", True, 120),
    "yosemite": (2000, "kl-f4", False, 256),
    "mimic": (60, "kl-f4", True, 256),
    "galaxiesml": (80, "kl-f4", True, 127),
}


def load(name, root="root", **flags):
    return tasks.load(tasks.configure({"data": name, "root": root and str(root), **flags}))


def named(images, name):
    return images.items[images.names.index(name)]


def names(dataset, side):
    return {split: dataset[split][side].names for split in dataset}


@pytest.mark.parametrize("name", PAPER)
def test_every_preset_is_the_papers_and_trains_samples_and_scores(
    name, tmp_path, narrow_published, quick_features, capsys
):
    getattr(miniatures, name)(tmp_path / "root")
    c = tasks.configure({"data": name})
    assert (c.epochs, c.vae, c.vae_steps > 0, load(name)["train"]["target"].shape[-1]) == PAPER[name]
    assert (c.lr, c.gamma, c.gamma_scale, c.source_noise, c.coupling) == (1e-4, "sin2", 1, 1, "independent")
    small = f"--size 30 --width 8 --batch 4 --steps 5 --vae-steps {min(c.vae_steps, 2)}"
    run = train.main(["--data", name, "--root", "root", *small.split()])
    checkpoint = checkpoints.load(run)
    assert (checkpoint["step"], checkpoint["stage_one"], checkpoint["unet"]["channels"]) == (5, 1, 3)
    sample.main([str(run), "--out", "out", "--steps", "2"])
    result = scores(capsys, "out")
    assert result["n_generated"] >= 2 and np.isfinite(result["fid"])
    assert set(result.get("classes", [])) == ({"taxol", "mevinolin/lovastatin"} if name == "bbbc" else set())


@pytest.mark.slow
@pytest.mark.parametrize("name", PAPER)
def test_each_paper_size_model_takes_a_step(name):
    config, side = tasks.configure({"data": name}), PAPER[name][-1]
    with torch.no_grad():
        x = Autoencoder().encode(torch.randn(1, 3, side, side)).repeat(2, 1, 1, 1).to(devices.pick())
    model = devices.place(unet.UNet(**unet.architecture(3, x.shape[-1], config.width), classes=26 * config.classes))
    optimiser = torch.optim.AdamW(model.parameters())
    label = torch.ones(2, dtype=torch.long, device=x.device)
    batch, losses = train.Batch(x, -x, label, torch.ones_like(x)), []
    for _ in range(2):
        torch.manual_seed(0)  # the same times and noise
        losses.append(train.training_step(model, optimiser, batch, config, step=1000, in_stage_one=False))
    assert sum(p.numel() for p in model.parameters()) > 10e6  # the default UNet has half a million
    assert (losses[1] < losses[0]).all()


@pytest.mark.parametrize("name", ["galaxiesml", "bbbc", "seasonet", "mimic"])
@pytest.mark.parametrize("root", [None, ".", "nowhere"])
def test_missing_data_gets_the_address_the_size_and_the_layout(name, root):
    with pytest.raises(UserError) as error:
        load(name, root)
    assert all(word in str(error.value) for word in ("https://", "GB", "DIR/"))


def test_galaxiesml_selects_by_redshift_and_takes_three_bands(tmp_path):
    miniatures.galaxiesml(tmp_path / "root", side=64)
    split = load("galaxiesml")["train"]
    assert [[int(n[:6]) for n in split[side].names] for side in ("source", "target")] == [[1, 2, 3], [4, 5, 6, 7]]
    assert split["source"].recipe.softening == pytest.approx(0.05, abs=0.002)
    flux = split["target"].pixels()[0, :, 60, 60].sinh() * split["target"].recipe.softening
    assert flux.tolist() == pytest.approx([300, 200, 100], rel=1e-4)


def test_galaxiesml_checks_its_axes(tmp_path):
    miniatures.galaxiesml(tmp_path / "root", side=64)
    with h5py.File(next(tmp_path.glob("root/*testing*")), "w") as file:
        file.update(image=np.zeros((10, 64, 64, 5)), specz_redshift=np.zeros(10))
    with pytest.raises(UserError, match=r"\(10, 5, size, size\) is expected"):
        load("galaxiesml")


@pytest.mark.parametrize("states", [(0, 1), ("control", "trt")])
def test_bbbc_keeps_the_papers_compounds_and_the_published_test_split(states, tmp_path):
    miniatures.bbbc(tmp_path / "root", states)
    dataset = load("bbbc", size=96)
    assert [len(n) for n in names(dataset, "target").values()] == [10, 2, 4]
    cell = named(dataset["test"]["target"], "Week2_22123_1_33_3.0.npy")
    assert (cell.label, cell.group) == ("mevinolin/lovastatin", "week2")
    assert np.array_equal(cell.read().permute(1, 2, 0), np.load(next(tmp_path.rglob("1_33_3.0.npy"))))


def test_bbbc_names_what_differs_from_its_description(tmp_path):
    miniatures.bbbc(tmp_path / "a", states=(0, 2))
    with pytest.raises(UserError, match="STATE is '2'"):
        load("bbbc", "a")
    miniatures.bbbc(tmp_path / "c")
    (table,) = tmp_path.glob("c/**/*.csv")
    table.write_text(table.read_text().replace("taxol", "", 1))
    with pytest.raises(UserError, match="CPD_NAME is empty"):
        load("bbbc", "c")
    miniatures.bbbc(tmp_path / "b")
    for path in tmp_path.glob("b/**/*.npy"):
        np.save(path, np.load(path) / 255)
    with pytest.raises(UserError, match="should have 3 x uint8"):
        load("bbbc", "b")
    next(tmp_path.glob("b/**/1_2_3.0.npy")).unlink()
    with pytest.raises(UserError, match=r"1_2_3\.0\.npy"):
        load("bbbc", "b")


def assert_apart(dataset, unit):
    units = [{unit(name) for images in split.values() for name in images.names} for split in dataset.values()]
    assert sum(map(len, units)) == len(set().union(*units))


def test_seasonet_takes_one_grid_of_two_seasons_and_keeps_places_apart(tmp_path):
    miniatures.seasonet(tmp_path / "root")
    dataset = load("seasonet")
    for side, month in [("source", "201807"), ("target", "201801")]:
        assert all(month in n and "_069500_" in n for found in names(dataset, side).values() for n in found)
    assert dataset["train"]["target"].pixels().min() >= 4200  # 16 bits, and winter
    assert_apart(dataset, lambda name: name[-6:])


def test_mimic_selects_by_view_and_finding_and_keeps_patients_apart(tmp_path, capsys):
    miniatures.mimic(tmp_path / "root")
    dataset = load("mimic")
    for side, case in [("source", "case0"), ("target", "case1")]:
        found = [name for split in names(dataset, side).values() for name in split]
        assert len(found) == 11 and all(case in name for name in found)
    assert "2 of the selected images are not on disk" in capsys.readouterr().err
    assert dataset["train"]["source"].pixels()[..., -10:, :].min() > 200
    assert_apart(dataset, lambda name: name[:8])


def test_mimic_rows_with_a_trailing_period_are_kept(tmp_path):
    miniatures.mimic(tmp_path / "root")
    before = names(load("mimic"), "source")
    for table in tmp_path.glob("root/*metadata*"):
        header, *rows = gzip.decompress(table.read_bytes()).decode().splitlines()
        table.write_bytes(gzip.compress("\n".join([header, *(row.replace(",", ".,") + "." for row in rows)]).encode()))
    assert names(load("mimic"), "source") == before


def test_yosemite_downloads_itself_once(tmp_path, monkeypatch):
    miniatures.yosemite(tmp_path / "server")
    monkeypatch.setattr(yosemite, "URL", next(tmp_path.glob("server/*.zip")).as_uri())
    first = load("yosemite", None)
    shutil.rmtree(tmp_path / "server")
    assert load("yosemite", None)["test"]["source"].origin() == first["test"]["source"].origin()
    with pytest.raises(UserError, match=r"126 MB.*\n.*trainA"):
        load("yosemite", "elsewhere")
    assert not contents(tmp_path / "elsewhere")


def test_a_table_reads_the_same_however_a_spreadsheet_saved_it(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "table.csv"
    words = ["a", "1.0", "", "x, y", "p;q", 'say "no"', "é", "two\nlines", "-1"]
    for _ in range(300):
        rows = [[f"k{i}", *rng.choice(words, 2)] for i in range(rng.integers(0, 5))]
        header = [rng.choice([str.lower, str.upper, " {} ".format])(name) for name in ("Key", "Other", "Some Value")]
        order = rng.permutation(3)
        with path.open("w", encoding=rng.choice(["utf-8", "utf-8-sig"]), newline="") as file:
            writer = csv.writer(file, delimiter=rng.choice(list(",;\t")), lineterminator=rng.choice(["\n", "\r\n"]))
            writer.writerows([["A title, with a comma"], []][: rng.integers(3)])
            for row in [header, *rows]:
                writer.writerows([[row[i] for i in order]] + [["", "", ""]] * rng.integers(2))
        assert list(published.read_table(path, ["Some Value", "key"])) == [[row[2], row[0]] for row in rows]


@pytest.mark.parametrize(
    ("content", "cause"), [(b"a,c\n1,2\n", "no header"), (b"a,b\n1\n", "does not fit"), (b"a,b\n\xff,1", "UTF-8")]
)
def test_a_table_that_cannot_be_read_says_why(content, cause, tmp_path):
    (tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        list(published.read_table(tmp_path / "table.csv", ["a", "b"]))


def test_flags_replace_the_presets_length_and_autoencoder():
    config = tasks.configure({"data": "mimic", "steps": 9, "vae": "train"})
    assert (config.epochs, config.steps, config.vae_steps) == (None, 9, 600)
    assert tasks.configure({"data": "mimic", "vae": "model.ckpt"}).vae_steps == 20_000
    assert tasks.configure({"data": "folder", "vae": "kl-f4"}).vae_steps == 0
