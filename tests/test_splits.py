"""Nothing that was trained on is scored: not the same patient, and not the same image saved again."""

import shutil

import numpy as np
import pytest
from conftest import FILE_CASES, contents, fit, make_floats, make_folder, save_png
from PIL import Image
from scipy.ndimage import gaussian_filter

from stochflow import UserError, sample, tasks


def load(root, **flags):
    return tasks.load(tasks.configure({"data": str(root), **flags}))


def write_images(root, names):
    rng = np.random.default_rng(0)
    for name in names:
        save_png(root / name, rng.integers(0, 256, (4, 4), np.uint8))
    return root


def units(dataset, unit):
    return [{unit(name) for images in split.values() for name in images.names} for split in dataset.values()]


def duplicates(images):
    return tuple(item.name for item in images if item.duplicate)


def apart(found):
    return sum(map(len, found)) == len(set().union(*found))


@pytest.mark.parametrize("flags", [{}, {"paired": True}, {"coupling": "grouped"}])
def test_a_subfolder_stays_whole_in_one_split_on_both_sides(flags, capsys):
    dataset = load(FILE_CASES / "subject_leak", **flags)
    assert apart(units(dataset, lambda name: name.split("/")[0]))
    assert [len(split["target"].paths()) for split in dataset.values()] == [12, 4, 4]
    assert "by subfolder" in capsys.readouterr().err


def test_patients_stay_apart_in_any_layout(tmp_path):
    rng = np.random.default_rng(0)
    for trial in range(12):
        classes, site = rng.random() < 0.5, rng.choice(["", "site/"])
        names = [
            f"train{side}/{rng.choice(['x/', 'y/']) * int(classes and side == 'B')}{site}{word}{patient}/{i}.png"
            for side, word in [("A", "patient"), ("B", "Patient")]
            for patient in range(rng.integers(6, 12))
            for i in range(rng.integers(1, 5))
        ]
        dataset = load(write_images(tmp_path / str(trial), names), classes=classes)
        assert apart(units(dataset, lambda name: name.split("/")[-2].lower()))
        assert sum(len(images) for split in dataset.values() for images in split.values()) == len(names)


def test_split_by_gives_another_rule_and_a_few_subfolders_are_split_by_image(tmp_path, capsys):
    names = [f"train{side}/day{i % 2}/slide{n}_{i}.png" for side in "AB" for n in range(8) for i in range(4)]
    root = write_images(tmp_path / "data", names)
    assert not apart(units(load(root), lambda name: name[5:11]))
    assert "by image, as there are fewer than 4 subfolders" in capsys.readouterr().err
    assert apart(units(load(root, split_by=r"slide\d+"), lambda name: name[5:11]))
    assert not apart(units(load(FILE_CASES / "subject_leak", split_by="image"), lambda name: name.split("/")[0]))
    for pattern, cause in [("patient", "matches nothing in day0/"), ("(", "no regular expression"), ("png", "too few")]:
        with pytest.raises(UserError, match=cause):
            fit("--data", root, "--split-by", pattern)


def test_the_users_own_validation_images_are_used(tmp_path):
    run = fit("--data", FILE_CASES / "own_val", "--size", 8)
    sample.main([str(run), "--out", "out", "--split", "val", "--steps", "1", "--keep-duplicates"])
    assert set(contents(tmp_path / "out/generated")) == {"10.png", "11.png", "12.png"}


def texture(rng):
    return 128 + 400 * gaussian_filter(rng.normal(size=(64, 64)), 3) + rng.normal(0, 5, (64, 64))


def spots(rng, count, noise):
    y, x = np.mgrid[:64, :64]
    light = sum(150 * np.exp(-((x - a) ** 2 + (y - b) ** 2) / 6) for a, b in rng.uniform(4, 60, (count, 2)))
    return 20 + light + rng.normal(0, noise, (64, 64))


def galaxy(rng):
    return 10 + rng.uniform(150, 200) * np.exp(-np.hypot(*np.mgrid[-32:32, -32:32]) / 8) + rng.normal(0, 3, (64, 64))


@pytest.mark.parametrize("draw", [texture, galaxy, lambda rng: spots(rng, 1, 3), lambda rng: spots(rng, 3, 0)])
def test_recompressed_copies_are_found_and_look_alikes_are_not(draw, tmp_path):
    root, rng = make_folder(tmp_path / "data", size=64), np.random.default_rng(0)
    for split, count in [("train", 200), ("test", 60)]:
        shutil.rmtree(root / f"{split}A")
        for i in range(count):
            save_png(root / f"{split}A/{i}.png", draw(rng).clip(0, 255).astype(np.uint8))
    trained = load(root)["train"]["source"].names[:5]
    for i, name in enumerate(trained):
        Image.open(root / "trainA" / name).save(root / f"testA/copy{i}.jpg", quality=85)
    assert duplicates(load(root)["test"]["source"]) == tuple(f"copy{i}.jpg" for i in range(5))
    (root / "valA").mkdir()  # one search serves both splits, whose names may be the same
    (root / "testA/copy0.jpg").rename(root / "valA/1.jpg")
    (root / "testA/0.png").rename(root / "valA/copy1.png")
    dataset = load(root)
    assert duplicates(dataset["val"]["source"]) == ("1.jpg",) and len(duplicates(dataset["test"]["source"])) == 4


def test_large_subfolders_are_trained_on_and_every_class_is_held_out(tmp_path):
    for large in range(5):
        names = [f"train{s}/p{p}/{i}.png" for s in "AB" for p in range(5) for i in range(40 if p == large else 2)]
        assert len(load(write_images(tmp_path / str(large), names))["train"]["source"]) >= 40
    names = [f"trainB/{c}/{c}{p}/{i}.png" for c in "xyz" for p in range(3) for i in range(4)]
    dataset = load(write_images(tmp_path / "classes", names + [f"trainA/{i}.png" for i in range(20)]), classes=True)
    assert [split["target"].class_counts() for split in dataset.values()] == [dict.fromkeys("xyz", 4)] * 3


def test_a_folder_around_all_of_one_side_does_not_hide_its_patients(tmp_path):
    names = [f"{side}/p{p}/{i}.png" for side in ("trainA", "trainB/stained") for p in range(8) for i in range(2)]
    assert apart(units(load(write_images(tmp_path / "data", names)), lambda name: name.split("/")[-2]))


def test_images_that_share_only_their_gaps_are_no_copies(tmp_path):
    def draw(rng, *_):
        return np.where(np.arange(16)[:, None, None] % 8 == rng.integers(8), np.nan, rng.normal(300, 5, (16, 16, 1)))

    root = make_floats(tmp_path / "data", draw, draw, train=16, test=12)
    assert duplicates(load(root)["test"]["source"]) == ()
