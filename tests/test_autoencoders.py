"""The published autoencoders: their files, their layers and their training."""

import math
import os

import published_files
import pytest
import seeded
import torch
from conftest import ORACLES, fit, make_folder, stop_after
from stochflow.vae import Autoencoder, build, load_or_train

from stochflow import UserError, sample, storage
from stochflow.config import Config
from stochflow.hashing import digest
from stochflow.pretrained import weights
from stochflow.pretrained.lpips import LPIPS
from stochflow.run import AUTOENCODER, autoencoders, fine_tuning


def as_it_is(name):
    job = autoencoders.AutoencoderJob(autoencoders.find(str(name)), Config(vae_steps=0), {}, 3, normalise=None)
    return build(load_or_train(job)).cpu().requires_grad_(False)


def test_a_checkpoint_in_the_published_layout_computes_what_diffusers_does(tmp_path):
    with torch.device("meta"):  # only its shapes are needed
        layout = Autoencoder()
    vae = as_it_is(published_files.write_checkpoint(tmp_path / "model.ckpt", layout))
    assert (sum(p.numel() for p in vae.parameters()), len(vae.state_dict())) == (55_312_063, 204)
    mean, logvar = vae.posterior(seeded.array("image", 1, 3, 12, 12))
    ours = {"mean": mean, "logvar": logvar, "image": vae.decode(seeded.array("latent", 1, 3, 2, 2))}
    for name, theirs in ORACLES["kl-f4"].items():
        torch.testing.assert_close(ours[name].flatten(), torch.tensor(theirs), atol=1e-4, rtol=0)


def test_taesd3_computes_what_diffusers_does():
    published_files.install_taesd3()
    vae = as_it_is("taesd3")
    assert [sum(p.numel() for p in half.parameters()) for half in (vae.encoder, vae.decoder)] == [1_229_456, 1_229_443]
    ours = {"latent": vae.encode(seeded.array("image", 1, 3, 16, 16))}
    ours["image"] = vae.decode(seeded.array("latent", 1, 16, 1, 1))
    for name, x in ours.items():
        torch.testing.assert_close(x.flatten(), torch.tensor(ORACLES["taesd3"][name]), atol=1e-4, rtol=0)


def test_code_in_a_checkpoint_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": {}, "callbacks": Payload()}, "model.ckpt")
    with pytest.raises(UserError, match="more than tensors"):
        autoencoders.find("model.ckpt")
    assert not (tmp_path / "ran").exists()


def test_another_model_or_a_missing_download_is_named(folder, monkeypatch):
    published_files.write_checkpoint("f8.ckpt", Autoencoder(width=4, latent=4))
    with pytest.raises(UserError, match="another model"):
        fit("--data", folder, "--vae", "f8.ckpt", "--vae-steps", 0)
    monkeypatch.setattr(weights, "download", lambda *_: 1 / 0)
    with pytest.raises(UserError, match=r"Save https://ommer-lab.com/.* as .*kl-f4.zip"):
        fit("--data", folder, "--vae", "kl-f4")


def test_the_kl_f4_loss_term_by_term():
    """A stand-in whose copy is w everywhere, so that every term and gradient has a closed form."""
    vae, x = Autoencoder(width=4), torch.ones(2, 3, 8, 8)
    last = vae.decoder.conv_out.weight
    last.data.zero_().view(-1)[0] = 0.25
    vae.posterior = lambda x: (torch.full((2, 3, 2, 2), 100.0), torch.zeros(2, 3, 2, 2))
    vae.decode = lambda _: last.view(-1)[0].expand(2, 3, 8, 8)

    def loss(critic):
        return fine_tuning.kl_f4_loss(vae, x, lambda x, y: torch.tensor([0.1, 0.3]), critic)[0]

    plain = 192 * (0.75 + 0.2) + 1e-6 * 12 * 100**2 / 2
    assert loss(None).item() == pytest.approx(plain)
    assert loss(lambda y: 3 * y).item() == pytest.approx(plain - 0.5 * (192 / 3.0001) * 0.75)
    (gradient,) = torch.autograd.grad(loss(lambda y: 3 * y), last)
    assert gradient.sum() == pytest.approx(-192 * 1.5, rel=1e-4)  # the critic pulls half as hard as the error


@pytest.mark.parametrize("name", ["kl-f4", "taesd3"])
def test_published_weights_are_used_as_they_are_or_tuned(name, narrow_published, tmp_path):
    root = make_folder(tmp_path / "data", size=26)
    published = autoencoders.find(name).state
    changed = []
    for steps in (0, 2):
        run = fit("--data", root, "--vae", name, "--vae-steps", steps, "--steps", 1)
        own = storage.load(run / AUTOENCODER)["weights"]
        changed.append({key.split(".")[0] for key in own if not torch.equal(own[key], published[key])})
    assert changed[0] == set()
    assert changed[1] == ({"decoder"} if name == "taesd3" else {"encoder", "decoder", "quant_conv", "post_quant_conv"})

    codec, seen = sample.load(run).codec, []
    encode = codec.vae.encode
    codec.vae.encode = lambda x: seen.append(x) or encode(x)
    codec.encode(torch.tensor([0.0, 127.5, 255])[None, :, None, None].expand(1, 3, 8, 8), "source")
    assert seen[0][0, :, 0, 0].tolist() == [-1, 0, 1]
    again = fit("--data", root, "--vae", run / AUTOENCODER, "--steps", 1)
    assert digest(storage.load(again / AUTOENCODER)["weights"]) == digest(own)


def test_fine_tuning_resumes(narrow_published, tmp_path):
    flags = ["--data", make_folder(tmp_path / "data", size=24), "--vae", "kl-f4", "--vae-steps", 2, "--steps", 1]
    stop_after(1, fit, *flags, "--out", "broken")
    broken = storage.load(fit(*flags, "--out", "broken") / AUTOENCODER)
    for path in (tmp_path / "cache/autoencoders").glob("*.pt"):
        path.unlink()
    assert digest(storage.load(fit(*flags, "--out", "whole") / AUTOENCODER)) == digest(broken)


def test_the_decoders_rate_follows_appendix_a2():
    rates = [fine_tuning.tiny_rate(step, 5000) / 1e-4 for step in (124, 249, 250 + 2375, 4999)]
    assert rates == pytest.approx([0.5, 1, 0.5, 0], abs=1e-6)


@pytest.mark.slow
def test_lpips_gives_the_value_of_its_authors_package():
    """lpips 0.1.4 computed it, with the same VGG16."""
    network, i = LPIPS(), torch.arange(12288, dtype=torch.float64).reshape(1, 3, 64, 64)
    network.load_state_dict(weights.lpips())
    assert network((0.1 * i).sin().float(), (0.07 * i).cos().float()).item() == pytest.approx(0.86509, abs=1e-4)


@pytest.mark.slow
def test_full_width_kl_f4_takes_a_step_of_fine_tuning(tmp_path, monkeypatch):
    monkeypatch.setattr(fine_tuning, "BATCH", 2)
    checkpoint = published_files.write_checkpoint(tmp_path / "model.ckpt", Autoencoder())
    run = fit("--data", make_folder(tmp_path / "data", 4, 2, size=32), "--vae", checkpoint, "--vae-steps", 1)
    key = "decoder.conv_out.weight"
    moved = storage.load(run / AUTOENCODER)["weights"][key] - weights.read(checkpoint)["state_dict"][key]
    assert math.isclose(moved.abs().max(), fine_tuning.LR, rel_tol=0.01)  # Adam's first step is its rate
