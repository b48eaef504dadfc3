import copy
from itertools import islice

import pytest
import torch
from conftest import TRAINED_VAE, fit, numbered, save_png
from stochflow.interpolants import Scale
from torch.optim.optimizer import register_optimizer_step_post_hook

from stochflow import UserError, devices, interpolants, read_image, sample, tasks, train, vae
from stochflow.config import Config
from stochflow.run import Run, checkpoints
from stochflow.run.options import stored_config


@pytest.mark.parametrize("stage_one", [False, True])
@pytest.mark.parametrize("source_noise", [0, 0.6])
@pytest.mark.parametrize("a", [0, 1.5])
def test_each_injection_changes_the_batch_as_algorithm_1_says(stage_one, source_noise, a):
    x0, x1, label = torch.full((32, 20_000), 5.0), torch.full((32, 20_000), -3.0), torch.ones(32, dtype=torch.long)
    config = Config(source_noise=source_noise, gamma="quadratic", gamma_scale=a)
    x, t, *_ = batch = train.noisy_batch(x0, x1, label, config, stage_one)
    v_loss, eta_loss = interpolants.losses(lambda x, *_: (0 * x, 0 * x), *batch)
    start, spread = (0, 1) if stage_one else (5, source_noise)
    torch.testing.assert_close(x.mean(1), (1 - t) * start - 3 * t, atol=0.03, rtol=0)
    torch.testing.assert_close(x.std(1), torch.hypot((1 - t) * spread, a * t * (1 - t)), atol=1e-5, rtol=0.03)
    assert v_loss == pytest.approx((3 + start) ** 2 + spread**2 + (a * (1 - 2 * t)).square().mean().item(), rel=0.003)
    assert eta_loss == pytest.approx(1 if a else 0, rel=0.01)


def test_stage_one_lasts_for_its_share_of_the_steps(folder):
    """Stage 1 replaces the source, and so only stage 2 has its loud noise in the velocity."""
    run = fit("--data", folder, "--vae", "none", "--steps", 10, "--two-stage", 0.3, "--source-noise", 100)
    v_losses = checkpoints.load(run)["losses"][:, 0]
    assert (v_losses < 100).tolist() == [True] * 3 + [False] * 7


@pytest.mark.parametrize("coupling", ["independent", "ot"])
def test_an_epoch_covers_the_targets_and_can_be_entered_anywhere(coupling):
    sides, config = (numbered(70), numbered(64)), Config(batch=4, coupling=coupling)
    drawn = torch.stack([torch.stack(batch[:2]).cpu() for batch in islice(train.training_batches(*sides, config), 35)])
    assert drawn[:16, 1].flatten().sort().values.tolist() == list(range(64))
    assert not torch.equal(drawn[:16], drawn[16:32])
    assert torch.equal(torch.stack(next(train.training_batches(*sides, config, first_step=19))[:2]).cpu(), drawn[19])
    sources, targets = drawn[:4].transpose(0, 1).flatten(1)
    assert torch.equal(sources.argsort(), targets.argsort()) == (coupling == "ot")  # in one dimension, OT sorts


def test_the_ema_forgets_the_initial_weights_and_reaches_its_decay():
    model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    ema = copy.deepcopy(model)
    model.weight.fill_(5)
    train.update_ema(ema, model, 0)
    assert ema.weight.item() == 5
    model.weight.fill_(6)
    train.update_ema(ema, model, 10**6)
    assert ema.weight.item() == pytest.approx(5.001)


def test_the_flow_learns_more_than_the_normalisation_gives(tmp_path):
    """Both sides have the same pixel values, on different halves of the image."""
    for side, half in [("A", slice(0, 4)), ("B", slice(4, 8))]:
        for i in range(40):
            image = torch.randint(20, (8, 8), dtype=torch.uint8)
            image[half] += 200
            save_png(tmp_path / f"data/train{side}/{i}.png", image.numpy())
    run = fit("--data", "data", "--steps", 400, "--width", 16, "--batch", 8, "--two-stage")
    sample.main([str(run), "--out", "out", "--steps", "8"])
    for path in (tmp_path / "out/generated").iterdir():
        image = read_image(path)
        assert image[:4].mean() < 40 < 180 < image[4:].mean()


def all_latents(codec, images):
    return torch.cat([codec.encode(pixels, domain) for domain, pixels in images.items()])


def test_latents_are_standardised(run):
    split = tasks.load(stored_config(Run.load(run)))["train"]
    x = all_latents(sample.load(run).codec, {domain: images.pixels() for domain, images in split.items()})
    assert x.mean(dim=(0, 2, 3)).abs().max() < 1e-4
    assert x.std() == pytest.approx(1, abs=0.02)


def test_latents_are_whitened_halfway_and_coupled_by_their_distance_in_pixels():
    x = torch.randn(2, 64, 3, 16, 16).cumsum(3).cumsum(4)
    split = {"source": x[0], "target": x[1]}
    linear, scale = vae.LinearAutoencoder(3, 48), Scale(*torch.tensor([0, 10, -1e9, 1e9]).double().view(4, 1, 1, 1))
    linear.fit(x[0])
    codec = vae.Codec(dict.fromkeys(split, scale), 3, vae=devices.place(linear)).whitened(split.items(), 0.5)
    raw = linear.encode(devices.send(x.flatten(0, 1)) / 10).std(dim=(0, 2, 3)).cpu()
    spread = all_latents(codec, split).std(dim=(0, 2, 3)).cpu()
    torch.testing.assert_close(spread, (raw / raw.mean()).sqrt(), rtol=1e-3, atol=0)
    ours = torch.cdist(*(all_latents(codec, split).cpu() * codec.std).flatten(1).chunk(2))
    assert torch.corrcoef(torch.stack([ours.flatten(), torch.cdist(*x.flatten(2)).flatten()]))[0, 1] > 0.999


@pytest.mark.parametrize(
    ("flags", "given", "nfe"),
    [
        ({"data": "x"}, {}, 8),
        ({"data": "x", "source_noise": 1}, {}, 20),
        ({"data": "x"}, {"solver": "stochastic-heun"}, 100),
        ({"data": "mimic"}, {}, 100),
        ({"data": "reben"}, {}, 50),
    ],
)
def test_the_default_sampler_takes_as_many_evaluations_as_the_noise_calls_for(flags, given, nfe):
    assert sample.choose_sampler(vars(tasks.configure(flags)), given).nfe == nfe


def test_folders_get_the_linear_autoencoder_and_the_galaxies_a_trained_one():
    typed = [{"data": "x"}, {"data": "x", "paired": True}, {"data": "galaxies"}, {"data": "mimic"}]
    assert [tasks.configure(flags).vae for flags in typed] == ["linear", "linear", "train", "kl-f4"]


def test_the_compact_autoencoder_has_four_channels_and_serves_another_run(folder):
    usual, compact = fit("--data", folder, *TRAINED_VAE), fit("--data", folder, *TRAINED_VAE, "--vae", "compact")
    again = fit("--data", folder, "--vae", compact / "autoencoder.pt")
    found = [checkpoints.load(run) for run in (usual, compact, again)]
    assert [checkpoint["unet"]["channels"] for checkpoint in found] == [32, 4, 4]
    assert torch.equal(found[1]["losses"], found[2]["losses"])
    for checkpoint in found[1:]:  # standardised, as for the usual one, and not scaled as for a published one
        torch.testing.assert_close(checkpoint["codec"]["scales"], found[0]["codec"]["scales"])


def test_autoencoder_and_latents_are_shared_until_the_data_changes(folder, tmp_path, monkeypatch):
    def work(*flags):
        """A run of one step of the flow, and whether it updated any other network."""
        updates = []
        with register_optimizer_step_post_hook(lambda *_: updates.append(1)):
            run = fit("--data", folder, *TRAINED_VAE, "--steps", 1, *flags)
        return run, len(updates) > 1

    def cached():
        files = (path for path in tmp_path.glob("cache/*/*") if path.suffix != ".lock")
        return {path: path.stat().st_mtime_ns for path in files}

    def losses(run):
        checkpoint = checkpoints.load(run)
        return checkpoint["losses"].tolist(), checkpoint["held_out_losses"]

    first, trained = work()
    before, reused = cached(), ["--vae", first / "autoencoder.pt"]
    assert trained and any(path.parent.name == "latents" for path in before)
    assert not work("--seed", 1, "--gamma-scale", 0.2)[1] and not work(*reused)[1]
    assert cached() == before

    for path in (folder / "trainB").iterdir():
        save_png(path, 255 - read_image(path))
    for flags, trains in [([], True), (["--size", 4], True), (reused, False)]:
        run, trained = work(*flags)
        assert run != first and trained == trains
        with monkeypatch.context() as patch:  # stale latents would give other losses than an empty cache does
            patch.setenv("STOCHFLOW_CACHE", str(run / "empty cache"))
            fresh, _ = work(*flags, "--vae", run / "autoencoder.pt", "--out", run / "fresh")
        assert losses(run) == losses(fresh)


def test_flags_beat_the_preset_which_beats_the_defaults():
    config = tasks.configure({"data": "galaxies", "steps": 7})
    assert (config.steps, config.size, config.gamma) == (7, 32, "sin2")


def test_standard_flow_matching_draws_uniform_times():
    found = [tasks.configure({"data": "x", "coupling": name}).times for name in ("independent", "ot", "paired")]
    assert found == ["uniform", "uniform", "early"]
    assert tasks.configure({"data": "reben"}).times == "uniform"


def test_epochs_count_passes_over_the_targets(folder):
    run = train.main(["--data", str(folder), "--vae", "none", "--width", "8", "--batch", "4", "--epochs", "2"])
    assert checkpoints.load(run)["step"] == 6  # 10 training targets, in batches of 4


@pytest.mark.parametrize(
    "flags",
    [
        "--source-noise -1", "--source-noise nan", "--gamma-scale inf", "--two-stage 1.5", "--size 0", "--steps 0",
        "--bands 1,x", "--max-train 0", "--save-every 0", "--gamma cubic", "--epochs 2", "--vae missing.pt",
    ],
)  # fmt: skip
def test_impossible_options_are_refused_before_any_work(flags, tmp_path):
    with pytest.raises(UserError, match=flags.split()[0]):
        fit("--data", "galaxies", *flags.split())
    assert not list(tmp_path.iterdir())
