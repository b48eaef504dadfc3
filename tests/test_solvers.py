"""From N(-1, 0.5^2) to N(2, 1.5^2), where the fields and the flow are known exactly."""

import math

import pytest
import torch
from stochflow.interpolants import GAMMAS, make_gamma
from stochflow.sample import Flow, Sampler

from stochflow import sample

M0, S0, M1, S1 = -1.0, 0.5, 2.0, 1.5
SOLVERS = sample.ODE_SOLVERS | sample.SDE_SOLVERS


def exact_model(name, s0=S0, sign=1):
    def model(x, t, label=None):
        g = make_gamma(name, 1.0)(t)[0]
        g_g_dot = 1 - 2 * t if name == "sqrt" else g * make_gamma(name, 1.0)(t)[1]  # finite at the ends
        variance = (1 - t) ** 2 * s0**2 + t**2 * S1**2 + g**2
        offset = (x - (1 - t) * M0 - t * M1) / variance
        return M1 - M0 + (t * S1**2 - (1 - t) * s0**2 + g_g_dot) * offset, sign * g * offset

    return model


def moments(model, name, solver, source_noise=0.0, sigma_scale=1.0):
    flow = Flow(model, None, make_gamma(name, 1.0), source_noise, sigma_scale=sigma_scale)
    x1 = sample.last(
        sample.trajectory(flow, Sampler(solver, 200), M0 + S0 * torch.randn(40_000), None, torch.randn_like)
    )
    return float(x1.mean()), float(x1.std())


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", GAMMAS)
def test_every_solver_reaches_the_targets_mean_and_variance(name, solver):
    assert moments(exact_model(name), name, solver) == pytest.approx((M1, S1), abs=0.03)


@pytest.mark.parametrize("solver", sample.SDE_SOLVERS)
def test_a_smaller_sigma_reaches_them_too(solver):
    assert moments(exact_model("sin2"), "sin2", solver, sigma_scale=0.5) == pytest.approx((M1, S1), abs=0.03)


def test_the_other_sign_of_eta_keeps_the_mean_but_not_the_variance():
    mean, std = moments(exact_model("sin2", sign=-1), "sin2", "stochastic-heun")
    assert mean == pytest.approx(M1, abs=0.06)
    assert std > 2.5


def test_sampling_adds_the_source_noise_that_training_saw():
    model = exact_model("sin2", s0=math.hypot(S0, 0.8))
    assert moments(model, "sin2", "heun", source_noise=0.8) == pytest.approx((M1, S1), abs=0.03)
    assert moments(model, "sin2", "heun", source_noise=0.0)[1] < 1


def grid(steps):
    return sample.linear_grid(steps).double()


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("heun", 2), ("midpoint", 2)])
def test_ode_order(solver, order):
    x0 = torch.tensor([0.3], dtype=torch.float64)

    def error(steps):  # dx/dt = t x ends at x0 sqrt(e)
        *_, x1 = SOLVERS[solver](lambda x, t: t * x, x0, grid(steps))
        return float((x1 - x0 * math.exp(0.5)).abs())

    assert math.log2(error(32) / error(64)) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize(("solver", "order"), [("euler-maruyama", 1), ("stochastic-heun", 2)])
def test_sde_order_in_distribution(solver, order):
    """The drift is linear, so the end variance is a sum of squared responses to each input, with no sampling error."""

    def drift(x, t):
        return sample.sde_drift(*exact_model("sin2")(x, t), make_gamma("sin2", 1.0)(t)[0], t)

    def error(steps):
        impulses = iter(torch.eye(steps + 2, dtype=torch.float64)[1:])  # coordinate 0 gets none
        *_, x1 = SOLVERS[solver](drift, M0 + S0 * next(impulses), grid(steps), lambda _: next(impulses))
        return abs(float((x1 - x1[0]).square().sum()) - S1**2)

    assert math.log2(error(128) / error(256)) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_reported_nfe_is_the_number_of_evaluations(solver):
    calls = []
    flow = Flow(lambda x, t, _: calls.append(t) or (x, x), None, make_gamma("sin2", 1.0), 0.0)
    sample.last(sample.trajectory(flow, Sampler(solver, 7), torch.zeros(1), None, torch.randn_like))
    assert len(calls) == Sampler(solver, 7).nfe


def test_diffusion_is_sine_squared_and_off_near_the_ends():
    t = torch.tensor([0, 0.0009, 0.25, 0.5, 0.9991, 1])
    assert sample.diffusion(t).tolist() == pytest.approx([0, 0, 0.5, 1, 0, 0], abs=1e-7)


def test_between_like_distributions_two_midpoint_steps_keep_the_spread_that_euler_loses():
    def v(x, t):  # independent draws from N(0, 1) at both ends, so the flow ends where it began
        return (2 * t - 1) / ((1 - t) ** 2 + t**2) * x

    *_, ours = sample.midpoint(v, torch.ones(1), grid(2))
    *_, euler = sample.euler(v, torch.ones(1), grid(4))
    assert (float(ours), float(euler)) == pytest.approx((0.98, 0.72))
