import json
import os
import shutil
import sys
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from conftest import fit, save_png, scores

from stochflow import UserError, interpolants, metrics, read_image, sample, tasks, train
from stochflow.run.encoding import encode_split
from stochflow.run.options import stored_config
from stochflow.translate.classes import in_proportion


def make_classes(root, count=24):
    """Each class lights another channel. All share one normalisation, so only the label can tell them apart."""
    rng = np.random.default_rng(0)
    for split, counts in [("train", [count] * 3), ("test", [6, 3, 3])]:
        for channel, (name, n) in enumerate(zip(["red", "green", "blue $1$"], counts, strict=True)):
            for i in range(n):
                source, target = rng.integers(0, 40, (2, 8, 8, 3), dtype=np.uint8)
                target[..., channel] += 200
                save_png(root / f"{split}A/plate{i % 2}/{channel}_{i}.png", source)
                save_png(root / f"{split}B/{name}/plate{i % 2}/{i}.png", target)
    return root


def load(root, **flags):
    return tasks.load(tasks.configure({"data": str(root), "classes": True, **flags}))


def test_outputs_follow_the_label_and_are_scored_by_class(tmp_path, quick_features, capsys):
    flags = ["--classes", "--vae", "none", "--steps", 300, "--width", 16, "--batch", 16]
    run = fit("--data", make_classes(tmp_path / "data"), *flags)

    def colours(*arguments):
        sample.main([str(run), "--out", "out", "--steps", "8", *arguments])
        return {p.name: read_image(p).mean(axis=(0, 1)) for p in tmp_path.glob("out/generated/*/*.png")}

    for channel, name in enumerate(["red", "GREEN", "blue $1$"]):
        assert {int(colour.argmax()) for colour in colours("--class", name).values()} == {channel}
    assert scores(capsys, "out")["n_target"] == 3
    assert {int(c.argmax()) for c in colours("--class", "red", "--guidance", "0").values()} != {0}
    assert json.loads((tmp_path / "out/sampling.json").read_text())["guidance"] == 0

    assert Counter(int(colour.argmax()) for colour in colours().values()) == {0: 6, 1: 3, 2: 3}
    by_class = scores(capsys, "out")["classes"]
    assert {name: own["n_generated"] for name, own in by_class.items()} == {"red": 6, "green": 3, "blue $1$": 3}
    assert all(own["fid"] < 0.1 * own["fid_source"] for own in by_class.values())
    with pytest.raises(UserError, match="green, red"):
        colours("--class", "pink")


def test_guidance_extrapolates_in_one_doubled_batch():
    calls = []

    def model(x, t, label):
        calls.append(len(x))
        return x + label, x * label

    x, label = torch.tensor([1.0, 2.0]), torch.tensor([3, 5])
    v, eta = sample.guided(model, x, torch.tensor(0.5), label, 2.5)
    assert (v.tolist(), eta.tolist(), calls) == ([8.5, 14.5], [7.5, 25], [4])
    assert sample.guided(model, x, torch.tensor(0.5), label, 1)[0].tolist() == [4, 7]
    assert calls == [4, 2]


def test_a_fifth_of_the_labels_are_dropped():
    assert interpolants.drop_labels(torch.full((20_000,), 2)).bincount().tolist() == pytest.approx(
        [4000, 0, 16_000], rel=0.04
    )


def test_proportions_are_kept_to_within_one_image():
    rng = np.random.default_rng(0)
    for _ in range(200):
        counts = Counter(map(str, rng.integers(0, 6, rng.integers(1, 40))))
        names = list(map(str, range(rng.integers(1, 60))))
        given = Counter(in_proportion(names, counts, 0).values())
        assert given.total() == len(names)
        assert all(abs(given[c] - n * len(names) / counts.total()) < 1 for c, n in counts.items())


def test_the_grouped_coupling_reads_its_groups_from_the_subfolders(tmp_path):
    root = make_classes(tmp_path / "data")
    for path in root.glob("trainA/plate1/*"):
        save_png(path, read_image(path) + 100)
    for path in root.glob("trainB/*/plate1/*"):
        save_png(path, read_image(path) // 20)
    flow = sample.load(fit("--data", root, "--classes", "--coupling", "grouped", "--vae", "none"))
    config = stored_config(flow.run)
    sources, targets = encode_split(flow.codec, tasks.load(config)["train"], flow.run.classes)
    drawn = list(islice(train.training_batches(sources, targets, config), 12))
    x0, x1 = torch.cat([batch.x0 for batch in drawn]), torch.cat([batch.x1 for batch in drawn])
    assert torch.equal(x0.mean((1, 2, 3)) > 0, x1.mean((1, 2, 3)) < 0)
    shutil.rmtree(root / "trainA/plate1")
    with pytest.raises(UserError, match="plate1 has targets but no training source"):
        fit("--data", root, "--classes", "--coupling", "grouped", "--vae", "none")


def test_no_class_is_lost_to_the_validation_split_or_to_max_train(tmp_path):
    root = make_classes(tmp_path / "data")
    for i in range(30):
        save_png(root / f"trainB/rare{i}/0.png", np.full((8, 8, 3), i, np.uint8))
    targets = load(root, max_train=33)["train"]["target"]
    assert len({item.label for item in targets}) == 33


def test_mistakes_with_classes_are_named(tmp_path, folder, run):
    with pytest.raises(UserError, match="in a subfolder"):
        load(folder)
    with pytest.raises(UserError, match="trained with --classes"):
        sample.main([str(run), "--out", "out", "--guidance", "2"])
    root = make_classes(tmp_path / "classes")
    (root / "testB/red").rename(root / "testB/Red")
    assert {item.label for item in load(root)["test"]["target"]} == {"red", "green", "blue $1$"}
    (root / "testB/Red").rename(root / "testB/pink")
    with pytest.raises(UserError, match="without training images: pink"):
        load(root)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_class_with_a_latin_1_name_is_trained_sampled_and_scored(tmp_path, quick_features, capsys):
    root, name = make_classes(tmp_path / "data"), os.fsdecode(b"trait\xe9")
    for split in ("trainB", "testB"):
        (root / split / "red").rename(root / split / name)
    sample.main([str(fit("--data", root, "--classes")), "--out", "out", "--steps", "1", "--class", name])
    metrics.main(["out"])
    assert r"trait\xe9: 12 generated" in capsys.readouterr().out
