import json
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import contents, make_folder, save_png, stop_after
from stochflow.baselines import adversarial, bridge, cyclegan, networks, pix2pix, pixels, stegogan, unsb

from stochflow import UserError, read_image, tasks
from stochflow.run import Run, checkpoints

METHODS = {"pix2pix": pix2pix, "cyclegan": cyclegan, "stegogan": stegogan, "unsb": unsb, "bridge": bridge}
SHIFT = np.array([70, 0, -70])


def make_shifted(root, count=40):
    """Gray blobs, and the same made orange."""
    for i in range(count):
        blob = F.interpolate(torch.rand(1, 1, 4, 4), 16, mode="bilinear")[0, 0, :, :, None].numpy() * 110 + 72
        for side, shift in [("A", 0 * SHIFT), ("B", SHIFT)]:
            save_png(root / f"train{side}/{i}.png", (blob + shift).astype(np.uint8))
    return root


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_each_learns_a_colour_shift(name, tmp_path):
    own = {"pix2pix": ["--paired"], "bridge": []}.get(name, ["--lr", "5e-4"])  # at higher rates, the colours swing
    data = make_shifted(tmp_path / "data")
    METHODS[name].main(["--data", str(data), "--out", "out", "--width", "8", "--steps", "400", *own])
    source, generated = (
        np.stack([read_image(path) for path in sorted(tmp_path.glob(f"out/{kind}/*"))]).astype(float)
        for kind in ("source", "generated")
    )
    assert (generated - source).mean(axis=(0, 1, 2)) == pytest.approx(SHIFT, abs=20)
    # Unpaired sets do not tell a blob from its negative, so either is right.
    assert abs(np.corrcoef(source.mean(axis=3).ravel(), generated.mean(axis=3).ravel())[0, 1]) > 0.5


@pytest.mark.parametrize("name", METHODS)
def test_a_stopped_run_ends_as_an_unbroken_one(name, tmp_path, monkeypatch):
    monkeypatch.setattr(adversarial, "POOL", 2)
    monkeypatch.setattr(bridge, "STEPS", 3)
    flags = ["--data", str(make_folder(tmp_path / "data", size=18)), "--paired", "--width", "4", "--steps", "4"]
    METHODS[name].main([*flags, "--run", "whole", "--out", "a"])
    networks_trained = {"bridge": 1, "unsb": 3}.get(name, 2)
    stop_after(networks_trained + 1, METHODS[name].main, [*flags, "--run", "broken", "--out", "b"])
    assert Run.load(tmp_path / "broken").step == 2
    METHODS[name].main([*flags, "--run", "broken", "--out", "b"])
    network = "ema" if name == "bridge" else "G"
    if not torch.cuda.is_available():
        whole, broken = (checkpoints.load(tmp_path / run)[network] for run in ("whole", "broken"))
        torch.testing.assert_close(whole, broken, rtol=0, atol=0)
        assert contents(tmp_path / "a/generated") == contents(tmp_path / "b/generated")
    assert read_image("b/generated/0.png").shape == (18, 18, 3)
    assert json.loads((tmp_path / "b/sampling.json").read_text())["method"] == name


def test_images_too_small_for_the_patchgan_are_refused(folder):
    with pytest.raises(UserError, match="16 px, not 8"):
        cyclegan.main(["--data", str(folder), "--out", "out"])


@pytest.mark.parametrize(
    ("flags", "width", "steps", "coupling"),
    [
        ({"data": "folder"}, 8, 3000, "independent"),
        ({"data": "folder", "size": 128, "steps": 9}, 64, 9, "independent"),
        ({"data": "yosemite", "size": 32}, 8, 3000, "independent"),
        ({"data": "spacenet8"}, 64, 200_000, "paired"),
    ],
)
def test_the_size_follows_the_images_and_yields_to_flags(flags, width, steps, coupling):
    config = tasks.configure(flags, pixels.settings(flags, pixels.PAPER, pixels.LAPTOP))
    assert (config.width, config.steps, config.coupling) == (width, steps, coupling)
    assert (config.vae, config.epochs) == ("none", None)


def test_at_full_width_the_networks_have_the_published_sizes():
    with torch.device("meta"):
        G, D, x = networks.Generator(3, 64), networks.PatchGAN(3, 64), torch.empty(1, 3, 256, 256)
        assert (G(x).shape, D(x).shape) == (x.shape, (1, 1, 30, 30))
    assert [sum(p.numel() for p in net.parameters()) for net in (G, D)] == [11_378_179, 2_764_737]


@pytest.mark.parametrize(("width", "side"), [(64, 70), (8, 34)])
def test_a_verdict_sees_one_patch(width, side, monkeypatch):
    monkeypatch.setattr(networks, "norm", lambda x: x)  # its statistics see the whole image
    x = torch.randn(1, 3, 96, 96, requires_grad=True)
    networks.PatchGAN(3, width)(x)[0, 0, 5, 5].backward()
    assert int(x.grad.abs().sum(dim=(0, 1, 2)).count_nonzero()) == side


def test_the_norm_and_the_smooth_halving_are_the_usual_ones():
    x, taps = torch.randn(2, 1, 9, 9), torch.tensor([0.25, 0.5, 0.25])
    torch.testing.assert_close(networks.norm(x), F.instance_norm(x))
    blurred = F.conv2d(F.pad(x, (1, 1, 1, 1), mode="reflect"), taps.outer(taps)[None, None], stride=2)
    torch.testing.assert_close(networks.halve_smoothly(x), blurred)


def test_the_pool_shows_old_fakes_half_of_the_time():
    fakes, pool = torch.arange(2050.0)[:, None], adversarial.Pool()
    shown = pool(fakes)
    assert torch.equal(shown[:50], fakes[:50])
    assert (shown[50:] < fakes[50:]).float().mean() == pytest.approx(0.5, abs=0.04)
    assert len(shown[shown < fakes].unique()) == int((shown < fakes).sum())


def test_steps_along_a_bridge_keep_its_mean_and_variance():
    x, times = torch.zeros(50_000), [0, 0.2, 0.7, 1]
    for t, s in pairwise(times):
        x = bridge.bridge_step(x, torch.tensor(3.0), t, s, 2.0, torch.randn_like)
        assert (x.mean(), x.var()) == pytest.approx((3 * s, 4 * s * (1 - s)), abs=0.02)


def test_unsb_hears_its_step_and_its_noise():
    G, D, x = unsb.Predictor(3, 4), networks.PatchGAN(3, 4, steps=5), torch.randn(1, 3, 16, 16)
    usual = G(x, 0, torch.ones_like)
    assert min((G(x, 4, torch.ones_like) - usual).abs().max(), (G(x, 0) - usual).abs().max()) > 1e-3
    assert (D(x, torch.tensor([0])) - D(x, torch.tensor([4]))).abs().max() > 1e-3


def test_patch_nce_prefers_the_same_layout():
    G, x = unsb.Predictor(3, 4), torch.randn(2, 3, 16, 16)
    heads = [torch.nn.Identity()] * 5
    assert unsb.patch_nce(G, heads, x, x) < 0.5 * unsb.patch_nce(G, heads, x, x.flip(2))
