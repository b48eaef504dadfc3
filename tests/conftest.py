import itertools
import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook

from stochflow import metrics, train, vae
from stochflow.latents import Latents
from stochflow.pretrained import lpips, weights
from stochflow.run import fine_tuning, training
from stochflow.scores import features

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "image-cases"
FILE_CASES = ROOT / "tests" / "file-cases"
ORACLES = json.loads((ROOT / "tests" / "oracles.json").read_text())
TINY = ["--width", "8", "--batch", "4", "--steps", "6"]
TRAINED_VAE = ["--vae", "train", "--vae-width", "4", "--vae-steps", "4"]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Every test has its own seed, cache and working folder."""
    torch.manual_seed(0)
    monkeypatch.setenv("STOCHFLOW_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_training_pictures(request, monkeypatch):
    """loss.png and samples.png slow every tiny training, so only the tests that are marked `pictures` draw them."""
    if not request.node.get_closest_marker("pictures"):
        monkeypatch.setattr(training, "draw_losses", lambda *_: None)
        monkeypatch.setattr(training, "draw_grid", lambda *_: None)


def save_png(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path)


def make_folder(root, train=12, test=4, size=8):
    """Dark noise to be turned into bright noise."""
    rng = np.random.default_rng(0)
    for name, count, low in [("trainA", train, 0), ("trainB", train, 150), ("testA", test, 0), ("testB", test, 150)]:
        for i in range(count):
            save_png(root / name / f"{i}.png", rng.integers(low, low + 100, (size, size, 3), dtype=np.uint8))
    return root


def make_pairs(root, train=24, test=6, size=8):
    """The target is the source's negative, which no unpaired method could know. The mask is where it is bright."""
    rng = np.random.default_rng(0)
    for split, count in [("train", train), ("test", test)]:
        for i in range(count):
            mask = np.kron(rng.integers(0, 2, (size // 2,) * 2), np.ones((2, 2))).astype(np.uint8)
            image = 200 * mask + rng.integers(0, 55, (size, size), dtype=np.uint8)
            save_png(root / f"{split}A/x{i}.png", 255 - image)
            save_png(root / f"{split}B/X{i}.tif", image)
            save_png(root / f"{split}Masks/x{i}.png", 255 * mask)
    return root


def make_floats(root, source, target, train=24, test=4):
    """A folder of .npy files. source(rng) draws an image (H, W, C), and target(rng, it) one for the other side."""
    rng = np.random.default_rng(0)
    for split, count in [("train", train), ("test", test)]:
        for i in range(count):
            a = source(rng)
            for side, image in [("A", a), ("B", target(rng, a.copy()))]:
                (root / f"{split}{side}").mkdir(parents=True, exist_ok=True)
                np.save(root / f"{split}{side}/{i}.npy", image.astype(np.float32))
    return root


def fit(*arguments):
    return train.main([*TINY, *map(str, arguments)])


def stop_after(updates, main, *arguments, number=signal.SIGTERM):
    """Call a command's main, and signal it after that many updates of any network, as a scheduler would."""
    count = itertools.count(1)
    hook = register_optimizer_step_post_hook(lambda *_: signal.raise_signal(number) if next(count) == updates else None)
    with hook, pytest.raises(SystemExit) as stop:
        main(*arguments)
    assert stop.value.code == 128 + number


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def numbered(count, labels=None, groups=None):
    """Latents that hold their own index."""
    return Latents.of(torch.arange(count).float().reshape(-1, 1, 1, 1), labels, groups)


def scores(capsys, *arguments):
    capsys.readouterr()
    metrics.main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def quick_features(monkeypatch):
    """A 2 x 2 thumbnail in place of Inception, and no LPIPS. test_networks.py checks both; the slow tests run them."""

    def thumbnail(images):
        return torch.nn.functional.adaptive_avg_pool2d(features.as_rgb(images.pixels()), 2).view(len(images), -1).cpu()

    monkeypatch.setattr(features, "feature_extractor", lambda _: thumbnail)
    monkeypatch.setattr(features, "lpips_function", lambda: None)


@pytest.fixture
def folder(tmp_path):
    return make_folder(tmp_path / "data")


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A finished run that tests may read but not change."""
    root = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOCHFLOW_CACHE", str(root / "cache"))
        return fit("--data", make_folder(root / "data"), "--out", root / "run", "--two-stage", 0.5, *TRAINED_VAE)


@pytest.fixture
def narrow_published(monkeypatch):
    """kl-f4, LPIPS and TAESD3 in the cache, in their published layouts. The first two are narrow, for speed."""
    import published_files

    class Narrow(vae.Autoencoder):
        def __init__(self, **shape):
            super().__init__(**{"width": 4} | shape)

    monkeypatch.setattr(vae, "Autoencoder", Narrow)
    monkeypatch.setattr(lpips, "STAGES", [(4, depth) for _, depth in lpips.STAGES])
    monkeypatch.setattr(weights, "lpips", lambda: weights.as_lpips(published_files.loss_tensors()))
    monkeypatch.setattr(fine_tuning, "BATCH", 2)
    monkeypatch.setattr(fine_tuning, "TINY_BATCH", 2)
    published_files.install_kl_f4(Narrow())
    published_files.install_taesd3()
