"""FlowEO's four datasets, on miniature files and on the few real ones at hand."""

import json
import os
import shutil
from pathlib import Path

import miniatures
import numpy as np
import pyarrow.parquet
import pytest
import tifffile
import torch
from conftest import scores
from stochflow.floweo import adapt
from test_published_tasks import load, named

from stochflow import UserError, sample, tasks, train
from stochflow.tasks import reben, sen1floods11, shapes, spacenet6, spacenet8, tiles

NAMES = ["sen1floods11", "spacenet6", "spacenet8", "reben"]
NATIVE = Path(os.environ.get("STOCHFLOW_TEST_DATA", "unset")) / "native"
real_files = pytest.mark.skipif(not NATIVE.is_dir(), reason="set STOCHFLOW_TEST_DATA to a folder with native/")


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_preset_is_floweos_and_runs_to_its_scores(name, tmp_path, narrow_published, quick_features, capsys):
    getattr(miniatures, name)(tmp_path / "root")
    c = tasks.configure({"data": name})
    assert (c.coupling, c.vae, c.two_stage, c.source_noise, c.gamma_scale) == ("paired", "taesd3", 0, 0, 0)
    assert c.vae_steps == (5000 if name in ("sen1floods11", "reben") else 0)
    small = f"--size 16 --width 8 --batch 4 --steps 2 --max-train 6 --vae-steps {min(c.vae_steps, 1)}"
    run = train.main(["--data", name, "--root", "root", *small.split()])
    sample.main([str(run), "--out", "out"])
    record = json.loads((tmp_path / "out/sampling.json").read_text())
    assert [record[key] for key in ("solver", "nfe", "kappa")] == ["euler", 50, 10]
    assert np.isfinite(scores(capsys, "out")["ssim"])
    adapt.main(["out", "--model-steps", "2", "--json"])
    result = json.loads(capsys.readouterr().out)["adapted"]
    assert list(result["classes"]) == tasks.TASKS[name].CLASSES
    assert 0 <= result["ap_micro" if name == "reben" else "miou"] <= 100


@pytest.mark.parametrize("name", NAMES)
def test_missing_data_gets_the_address_the_size_and_the_layout(name):
    with pytest.raises(UserError) as error:
        load(name, ".")
    assert all(word in str(error.value) for word in ("https://", "GB", "DIR/"))


def counts(dataset):
    assert all(split["source"].names == split["target"].names for split in dataset.values())
    return [len(split["target"]) for split in dataset.values()]


def test_sen1floods11_crops_both_images_and_the_mask_alike(tmp_path):
    miniatures.sen1floods11(tmp_path / "root")
    dataset = load("sen1floods11")
    assert counts(dataset) == [256, 4, 4]
    source, target = dataset["train"].values()
    for a, b in zip(source.first(20), target.first(20), strict=True):
        radar, optical, mask = a.read(), b.read(), b.mask()[0]
        assert radar.shape == optical.shape == (3, 256, 256) and torch.equal(radar[1], radar[2])
        assert torch.equal(radar[1] < -20, optical[0] == 2000) and optical.max() == 10_000
        assert torch.equal(mask[9:] == 1, radar[1, 9:] < -20)
    assert named(dataset["test"]["source"], "Spain_3_0_256.tif").mask()[0, :9].isnan().all()


def test_spacenet6_is_split_by_position_and_drops_crops_without_data(tmp_path):
    miniatures.spacenet6(tmp_path / "root")
    dataset = load("spacenet6")
    assert counts(dataset) == [12, 9, 9]  # of the 6 x 6 training crops, two rows lie mostly above the cut
    assert [{n.split("_")[3] for n in split["source"].names} for split in dataset.values()] == [{"2"}, {"0"}, {"3"}]
    test = dataset["test"]["source"]
    assert (test.items[0].read()[:, 0, 0] // 10).tolist() == [4, 1, 3]
    mask = test.items[0].mask()[0]
    assert (mask.sum(), mask[20, 10], mask[19, 10], mask[35, 35]) == (100 * 50 - 10 * 10, 1, 0, 0)


def test_spacenet8_has_the_papers_crops_and_roads_of_six_metres(tmp_path):
    miniatures.spacenet8(tmp_path / "root")
    assert counts(load("spacenet8", size=8)) == [72, 8, 8]
    dataset = load("spacenet8", "root/Germany_Training_Public")
    assert counts(dataset) == [36, 4, 4]
    assert dataset["test"]["target"].pixels().max() == 255  # and not NaN, whatever the tag says
    test = dataset["test"]["source"]
    mask = test.items[0].mask()[0]
    assert (test.shape, mask.shape) == ((3, 256, 256), (512, 512))
    assert [int(x.sum()) for x in (mask[:, 200] == 2, mask[400] == 2, mask == 1)] == [12, 24, 40 * 40]


def test_reben_stacks_its_bands_in_order_and_keeps_the_labels(tmp_path):
    miniatures.reben(tmp_path / "root")
    dataset = load("reben")
    assert counts(dataset) == [6, 2, 3]
    source, target = dataset["train"].values()
    assert source.pixels().mean((0, 2, 3)).tolist() == pytest.approx([-10.5, -20.5, -20.5], abs=0.01)
    assert (target.shape, (target.pixels()[0, :, 0, 0] // 1000).tolist()) == ((3, 256, 256), [4, 3, 2])
    assert target.items[1].mask().nonzero().flatten().tolist() == [14, 18]


def test_written_outlines_fill_exactly_their_pixels():
    rng = np.random.default_rng(0)
    for _ in range(200):
        (left, right), (top, bottom) = np.sort(rng.uniform(-5, 25, (2, 2)))
        corners = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
        height, gap = rng.choice(["", " 0"]), rng.choice([",", ", "])
        ring = gap.join(f"{x} {y}{height}" for x, y in corners)
        mask = np.zeros((16, 20))
        shapes.fill(mask, spacenet6.rings(rng.choice([f"POLYGON (({ring}))", f"MULTIPOLYGON Z ((({ring})))"])), 1)
        rows, columns = np.mgrid[:16, :20] + 0.5
        assert np.array_equal(mask, (left < columns) & (columns < right) & (top < rows) & (rows < bottom))
    with pytest.raises(UserError, match="no polygon"):
        spacenet6.rings("POLYGON ((1 2, 3))")


@real_files
def test_sen1floods11s_own_files(tmp_path):
    root = shutil.copytree(NATIVE / "sen1floods11", tmp_path / "root")
    assert all("_" in name for name in sen1floods11.listed(root / "splits_excerpt/flood_test_data.csv"))
    shutil.rmtree(root / "splits_excerpt")
    shutil.copy(root / "S2Hand/Spain_7370579_S2Hand.tif", root / "S2Hand/Paraguay_34417_S2Hand.tif")
    for split in ("train", "valid", "test"):
        (root / f"flood_{split}_data.csv").write_text("Spain_7370579_S1Hand.tif,x\r\nParaguay_34417_S1Hand.tif,x\r\n")
    test = load("sen1floods11", max_train=8)["test"]
    assert len(test["target"]) == 4  # Paraguay's radar is all NaN
    name, files = "Spain_7370579_256_0.tif", {f.parent.name: tifffile.imread(f) for f in root.glob("*/Spain*")}
    radar, optical = named(test["source"], name), named(test["target"], name)
    assert np.array_equal(radar.read(), files["S1Hand"][[0, 1, 1], 256:, :256].clip(-50, 1))
    assert np.array_equal(optical.read(), files["S2Hand"][[3, 2, 1], 256:, :256].clip(0, 10_000))
    assert np.array_equal(optical.mask()[0].nan_to_num(-1), files["LabelHand"][256:, :256])


@real_files
def test_rebens_own_files(tmp_path):
    """The radar and the optical patch at hand show different places, so the table's rows are made to join them."""
    root = shutil.copytree(NATIVE / "reben", tmp_path / "root")
    rows = pyarrow.parquet.read_table(root / "metadata_excerpt/metadata.parquet").to_pylist()
    assert all(reben.flags(row["labels"]).sum() == len(row["labels"]) for row in rows)
    radar, patch = (next(root.glob(f"BigEarthNet-S{n}/*/*")) for n in (1, 2))
    joined = [rows[0] | {"patch_id": patch.name, "s1_name": radar.name, "split": split} for split in reben.SPLITS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(joined), root / "metadata.parquet")
    source, target = load("reben", size=120)["test"].values()
    assert np.array_equal(source.pixels()[0, 2], tifffile.imread(next(radar.glob("*VH.tif"))).clip(-50, 1))
    assert np.array_equal(target.pixels()[0, 0], tifffile.imread(next(patch.glob("*B04.tif"))))


@real_files
def test_spacenets_own_georeferencing_and_outlines():
    x, y, width, height = tiles.georeference(NATIVE / "spacenet/rotterdam/sar_masked.tif")
    assert 580e3 < x < 610e3 and 5.74e6 < y < 5.76e6 and width == pytest.approx(height)  # Rotterdam, in UTM zone 31
    features = json.loads((NATIVE / "spacenet/atlanta/geotiff_labels.geojson").read_text())["features"]
    rings = [np.array(polygon[0])[:, :2] for f in features for polygon in spacenet8.parts(f["geometry"], "Polygon")]
    for ring in (4 * (ring - ring.min(axis=0)) for ring in rings):
        mask, (xs, ys) = np.zeros((400, 400)), ring.T
        shapes.fill(mask, [ring], 1)
        assert mask.sum() == pytest.approx(abs(xs[:-1] @ ys[1:] - xs[1:] @ ys[:-1]) / 2, rel=0.05, abs=10)  # shoelace
    assert len(rings) >= len(features) > 0
