import json

import numpy as np
import pytest
import seeded
import torch
from conftest import ORACLES
from scipy import stats
from scipy.spatial.distance import cdist

from stochflow import UserError, interpolants, sample, shells


@pytest.mark.parametrize("scale", [0.1, 0.3])
def test_sinkhorn_matches_pot(scale):
    x, y = seeded.features()
    ours = shells.sinkhorn(scale * x + 20, scale * y[:45] + 20, tolerance=1e-7)
    assert ours == pytest.approx(ORACLES["sinkhorn"][str(scale)], rel=1e-5)


def test_sinkhorn_survives_costs_whose_kernel_underflows():
    x, y = torch.randn(30, 2), torch.randn(20, 2)
    x, y = x - x.mean(0), y - y.mean(0)  # then a shift adds its squared length to the cost of any plan
    assert shells.sinkhorn(x, y + 100) == pytest.approx(shells.sinkhorn(x, y) + 20_000, abs=0.5)


def test_energy_and_radial_w1_against_closed_forms():
    x, y = torch.randn(3000, 1), torch.randn(3000, 1) + 1
    expected = 2 * stats.foldnorm(2**-0.5, scale=2**0.5).mean() - 4 / np.pi**0.5
    assert shells.energy(x, y) == pytest.approx(expected, abs=0.06)
    small = torch.tensor([shells.energy(torch.randn(4, 3), torch.randn(6, 3)) for _ in range(2000)])
    assert small.mean().abs() < 3 * small.std() / 2000**0.5
    assert shells.radial_w1(x, -3 * x) == pytest.approx(2 * float(x.abs().mean()))


def test_in_high_dimensions_sinkhorn_rewards_shrinking_and_the_others_do_not():
    points = shells.draw_points(512, 1, seed=0)
    table = shells.evaluate(points, {})
    nothing, fresh = table["doing nothing"], table["fresh sample"]
    assert nothing["sinkhorn"] < fresh["sinkhorn"]
    assert nothing["radial_w1"] > 0.9 > 0.05 > fresh["radial_w1"]
    assert nothing["energy"] > 0.2 > 0.01 > fresh["energy"]


def test_lemma_1_n_sources_give_n_outputs_until_they_are_jittered():
    """The exact field from five points, each blurred by `noise`, to N(0, 1)."""
    atoms = torch.linspace(-2, 2, 5, dtype=torch.float64)

    def outputs(noise):
        def v(x, t):
            variance, offsets = ((1 - t) * noise) ** 2 + t**2 + 1e-12, x[:, None] - (1 - t) * atoms
            posterior = (-(offsets**2) / (2 * variance)).softmax(dim=1)
            return (posterior * ((t - (1 - t) * noise**2) * offsets / variance - atoms)).sum(dim=1)

        x0 = atoms.repeat(400) + noise * torch.randn(2000)
        *_, x1 = sample.heun(v, x0, sample.linear_grid(200).double())
        return x1

    bare, jittered = outputs(0.0), outputs(0.3)
    assert len(bare.round(decimals=8).unique()) == 5
    assert stats.kstest(bare, "norm").statistic >= 0.1  # no five points come closer
    assert stats.kstest(jittered, "norm").statistic < 0.03


@pytest.mark.parametrize("t", [0.1, 0.5, 0.8])
def test_theorem_1_interpolant_noise_brings_the_sample_closer_to_the_population(t):
    """x_t from 12 pairs, each under 2,000 evenly spread values of z, against x_t's exact distribution."""
    quantiles = stats.norm.ppf((np.arange(24_000) + 0.5) / 24_000)
    z, times = torch.from_numpy(quantiles[6::12]).repeat(12), torch.full((24_000,), t)
    spread = np.hypot((1 - t) * 0.5, t * 1.5)  # of x_t without noise, from N(0, 0.5^2) to N(0, 1.5^2)

    def w1(x0, x1, a):
        x_t, _ = interpolants.interpolate(x0, x1, z, times, interpolants.make_gamma("sin2", a))
        return stats.wasserstein_distance(x_t, np.hypot(spread, a * np.sin(np.pi * t) ** 2) * quantiles)

    rng = np.random.default_rng(0)
    for _ in range(10):
        x0, x1 = torch.from_numpy(rng.normal(0, [[0.5], [1.5]], (2, 12))).repeat_interleave(2000, dim=1)
        gaps = [w1(x0, x1, a) for a in (0, 0.3, 1, 2)]
        assert (np.diff(gaps) < 1e-3).all()
        assert gaps[-1] < gaps[0] - 1e-3


def test_the_gain_model_is_not_told_the_answer():
    """It also learns a target that is shifted, and stretched along some axes only."""
    d, method = 16, shells.METHODS["gain"]
    stretch, shift = torch.tensor([3.0] * 4 + [1.0] * 12), torch.tensor([0.0] * 12 + [1.0] * 4)
    x0, expected = shells.shell(2000, d, 1), stretch * shells.shell(2000, d, 1) + shift
    model = shells.fit(shells.shell(1024, d, 1), stretch * shells.shell(1024, d, 1) + shift, method)
    x1 = shells.trajectories(model, x0, method)[-1]
    torch.testing.assert_close(x1.mean(0), shift, atol=0.1, rtol=0)
    torch.testing.assert_close(x1.std(0), expected.std(0), atol=0, rtol=0.15)
    assert (cdist(x1[:200], (stretch * x0 + shift)[:200]).argmin(axis=1) == np.arange(200)).mean() > 0.95


def test_the_commands_print_and_draw(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(shells, "STEPS", 3)
    monkeypatch.setattr(shells, "TEST_POINTS", 8)
    monkeypatch.setattr(shells, "SWEEPS", {"n": [4, 8]})
    shells.main(["--dim", "3", "--n", "8", "--method", "gain+injections", "--json"])
    assert set(json.loads(capsys.readouterr().out)) == {"cosine", "sinkhorn", "sinkhorn_fresh", "radial_w1", "energy"}
    for flags in ([], ["--sweep", "n"]):
        shells.main(flags)
        assert "doing nothing" in capsys.readouterr().out
    assert {path.name for path in (tmp_path / "runs/shells").iterdir()} == {"injections.png", "sweep-n.png"}
    with pytest.raises(UserError, match="--sweep sets"):
        shells.main(["--sweep", "n", "--dim", "4"])


@pytest.mark.slow
def test_injections_rescue_the_sparse_case():
    tables = [shells.compare(["standard", "injections", "gain+injections"], 512, 128, seed) for seed in range(3)]
    energy = {name: np.mean([table[name]["energy"] for table in tables]) for name in tables[0]}
    assert energy["standard"] > 1
    assert energy["injections"] <= 0.12
    assert energy["gain+injections"] <= 0.04
