from itertools import chain, permutations

import pytest
import torch
from stochflow.interpolants import GAMMAS, PATHS, interpolate, make_gamma, perturb_source

from stochflow import interpolants, train
from stochflow.config import Config


@pytest.mark.parametrize("schedule", [*chain(*PATHS.values()), *(make_gamma(name, 0.7) for name in GAMMAS)])
def test_derivatives_match_autograd(schedule):
    t = torch.linspace(0.001, 0.999, 101, dtype=torch.float64, requires_grad=True)
    value, slope = schedule(t)
    torch.testing.assert_close(slope, torch.autograd.grad(value.sum(), t)[0])


@pytest.mark.parametrize(("name", "at_quarter"), [("sqrt", 0.375**0.5), ("sin2", 0.5), ("quadratic", 3 / 16)])
def test_gamma_is_equation_13(name, at_quarter):
    value, _ = make_gamma(name, 2.0)(torch.tensor([0, 0.25, 1]))
    torch.testing.assert_close(value, torch.tensor([0, 2 * at_quarter, 0]))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", GAMMAS)
def test_the_path_joins_its_ends_and_the_velocity_is_its_slope(name, path):
    x0, x1, z = torch.randn(3, 5, 2, 3, 3, dtype=torch.float64)
    gamma, t = make_gamma(name, 0.8), torch.rand(5, dtype=torch.float64)
    (_, velocity), (slope, _) = torch.func.jvp(
        lambda t: interpolate(x0, x1, z, t, gamma, path), (t,), (torch.ones_like(t),)
    )
    torch.testing.assert_close(velocity, slope)
    torch.testing.assert_close(interpolate(x0, x1, z, 0 * t, gamma, path)[0], x0)
    torch.testing.assert_close(interpolate(x0, x1, z, 0 * t + 1, gamma, path)[0], x1)


def test_stage_one_replaces_the_source_and_stage_two_jitters_it():
    x0, z = torch.randn(2, 4, 3)
    assert torch.equal(perturb_source(x0, z, 0.3, in_stage_one=True), z)
    assert torch.equal(perturb_source(x0, z, 0.3), x0 + 0.3 * z)
    assert torch.equal(perturb_source(x0, z, 0.0), x0)


@pytest.mark.parametrize("name", GAMMAS)
def test_a_model_that_knows_the_pair_has_no_loss_and_eta_is_plus_z(name, monkeypatch):
    monkeypatch.setattr(interpolants, "T_MARGIN", 0.05)  # z is recovered by dividing by gamma
    x0, x1 = torch.randn(2, 4000, 1, dtype=torch.float64)
    gamma = make_gamma(name, 1.0)

    def oracle(sign):
        def model(x, t, _):
            g, g_dot = gamma(t[:, None])
            z = (x - x0.lerp(x1, t[:, None].double())) / g
            return x1 - x0 + g_dot * z, sign * z

        return model

    batch = train.noisy_batch(x0, x1, torch.zeros(4000), Config(gamma=name, gamma_scale=1, source_noise=0), False)
    assert max(interpolants.losses(oracle(+1), *batch)) < 1e-8
    assert interpolants.losses(oracle(-1), *batch)[1] == pytest.approx(4, rel=0.1)


def test_times_are_uniform_and_keep_the_square_root_finite():
    t = interpolants.draw_times(torch.empty(200_000))
    assert (t.sort().values - torch.linspace(0, 1, len(t))).abs().max() < 0.01
    assert interpolants.sqrt(t)[1].abs().max() < 23


def test_early_times_are_the_eighth_power_of_uniform_ones():
    t = interpolants.draw_times(torch.empty(200_000), early=True)
    assert [(t < limit**8).float().mean() for limit in (0.5, 0.9)] == pytest.approx([0.5, 0.9], abs=0.01)
    assert interpolants.sqrt(t)[1].abs().max() < 23


def test_ot_is_the_cheapest_permutation():
    for _ in range(10):
        x0, x1 = torch.randn(2, 5, 2, 2)
        best = min(permutations(range(5)), key=lambda p, x0=x0, x1=x1: float((x0[list(p)] - x1).square().sum()))
        assert interpolants.ot_coupling(x0, x1, torch.zeros(5)).tolist() == list(best)


def test_ot_stays_within_each_class():
    x0, x1 = torch.tensor([[9.0], [1], [8], [0]]), torch.tensor([[0.0], [1], [8], [9]])
    assert interpolants.ot_coupling(x0, x1, torch.tensor([1, 1, 1, 1])).tolist() == [3, 1, 2, 0]
    assert interpolants.ot_coupling(x0, x1, torch.tensor([1, 1, 2, 2])).tolist() == [1, 0, 3, 2]


def test_grouped_draws_evenly_from_each_targets_own_group():
    source_groups, target_groups = torch.tensor([7, 2, 7, 5, 7, 2]), torch.tensor([2, 7]).repeat(3000)
    chosen = interpolants.grouped_coupling(source_groups, target_groups, torch.Generator().manual_seed(0))
    assert torch.equal(source_groups[chosen], target_groups)
    assert chosen.bincount().tolist() == pytest.approx([1000, 1500, 1000, 0, 1000, 1500], rel=0.07)
