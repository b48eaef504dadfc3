"""One check for each exercise. They test properties and known values, and need no later exercise.

python -m pytest course              all of them
python -m pytest course -k test_2    assignment 2
"""

import math
from functools import partial
from itertools import permutations
from unittest import mock

import pytest
import torch

from course.gaussians import exact_fields
from stochflow import interpolants, metrics, sample, shells, train
from stochflow.config import Config

close = partial(torch.testing.assert_close, check_dtype=False, atol=1e-5, rtol=1e-5)
near = pytest.approx


def check_schedule(schedule, at_0, at_quarter, at_1):
    close(schedule(torch.tensor([0, 0.25, 1]))[0], torch.tensor([at_0, at_quarter, at_1]))
    t, h = torch.linspace(0.05, 0.95, 19, dtype=torch.float64), 1e-6
    close(schedule(t)[1], (schedule(t + h)[0] - schedule(t - h)[0]) / (2 * h), msg="the slope is not the value's")


def test_1_1():
    check_schedule(interpolants.alpha, 1, 0.75, 0)
    check_schedule(interpolants.beta, 0, 0.25, 1)


def test_1_2():
    for schedule, at_quarter in [
        (interpolants.sqrt, 0.612372),
        (interpolants.sin2, 0.5),
        (interpolants.quadratic, 0.1875),
    ]:
        check_schedule(schedule, 0, at_quarter, 0)


def test_1_3():
    for shape in [(3, 3), (3, 2, 3, 3)]:
        x0, x1, z = torch.randn(3, *shape, dtype=torch.float64)
        path = partial(interpolants.interpolate, x0, x1, z, gamma=lambda t: (t - t**3, 1 - 3 * t**2))
        expected = torch.stack([x0[0], (x0[1] + x1[1]) / 2 + 0.375 * z[1], x1[2]])
        close(path(torch.tensor([0, 0.5, 1]).double())[0], expected, msg="x_t is wrong at t = 0, 1/2 or 1")
        t, h = torch.rand(3, dtype=torch.float64), 1e-6
        close(path(t)[1], (path(t + h)[0] - path(t - h)[0]) / (2 * h), msg="the velocity is not the slope of x_t")


def test_1_4():
    (x_t, velocity, z), t, label = torch.randn(3, 4, 2, 3, 3), torch.rand(4), torch.arange(4)
    error = torch.tensor(2.0, requires_grad=True)

    def model(*given):
        close(given, (x_t, t, label), msg="the model takes x_t, t and the label")
        return velocity + error, z - 3

    found = interpolants.losses(model, x_t, t, label, velocity, z)
    close(found, torch.tensor([4.0, 9.0]), msg=f"errors of 2 in v and -3 in eta should give (4, 9), not {found}")
    found = interpolants.losses(model, x_t, t, label, velocity, z, torch.tensor([1.0, 0, 0, 0]).view(4, 1, 1, 1))
    close(found, torch.tensor([1.0, 2.25]), msg="multiply the squared errors by `weight`, and then take their mean")
    assert found.requires_grad, "the losses must keep their gradients"


def check_ode(solver, evaluations, order, area):
    """`area` is what one step makes of the integral of 3 t^2, which tells where it takes its slopes."""
    times, x = [], torch.ones(2, dtype=torch.float64)
    states = list(solver(lambda x, t: times.append(t) or 0 * x + 2, x, torch.tensor([1, 0.75, 0.125, 0])))
    close(torch.stack(states)[:, 0], torch.tensor([0.5, -0.75, -1]), msg="wrong states at a constant velocity")
    assert len(times) == 3 * evaluations, f"{solver.__name__} should call v {evaluations} times a step"
    assert all(map(torch.is_tensor, times)), "give v its times as tensors, as the grid holds them"
    assert x.tolist() == [1, 1], "do not change x in place"
    assert float(sample.last(solver(lambda x, t: 3 * t**2, x, sample.linear_grid(1)))[0]) == near(1 + area)
    coarse, fine = (
        sample.last(solver(lambda x, t: (1 + t) * x, x, sample.linear_grid(n)))[0] - math.exp(1.5) for n in (32, 64)
    )
    assert math.log2(abs(coarse / fine)) == near(order, abs=0.15), f"{solver.__name__} should be of order {order}"


def test_2_1():
    check_ode(sample.euler, evaluations=1, order=1, area=0)


def test_2_2():
    check_ode(sample.heun, evaluations=2, order=2, area=1.5)
    check_ode(sample.midpoint, evaluations=2, order=2, area=0.75)


def test_2_3():
    v, eta = torch.tensor([1.0, 2.0]), torch.tensor([3.0, -1.0])
    close(sample.sde_drift(v, eta, torch.tensor(0.25), torch.tensor(0.25)), torch.tensor([-5.0, 4.0]))
    for end in (0.0, 1.0):
        close(sample.sde_drift(v, eta, torch.tensor(0.0), torch.tensor(end)), v, msg="at the ends the drift is v")


def test_2_4():
    def drift(x, t):  # this flow's gamma equals the diffusion, so the check does without sde_drift
        return torch.sub(*exact_fields(x, t))

    def variance(solver, steps):  # the drift is linear, so we can add up the response to each draw of the noise
        impulses = iter(torch.eye(steps + 2, dtype=torch.float64)[1:])
        x1 = sample.last(solver(drift, -1 + 0.5 * next(impulses), sample.linear_grid(steps), lambda _: next(impulses)))
        assert float(x1[0]) == near(2, abs=0.02), f"{solver.__name__} misses the target's mean"
        return float((x1 - x1[0]).square().sum())

    for solver, order in [(sample.euler_maruyama, 1), (sample.stochastic_heun, 2)]:
        coarse, fine = (variance(solver, steps) - 1.5**2 for steps in (128, 256))
        assert abs(fine) < 0.05, f"{solver.__name__} misses the target's variance"
        assert math.log2(abs(coarse / fine)) == near(order, abs=0.2), f"{solver.__name__} should be of order {order}"


def test_3_1():
    x0, z = torch.tensor([1.0, 2.0]), torch.tensor([10.0, -20.0])
    close(interpolants.perturb_source(x0, z, 0.1), torch.tensor([2.0, 0.0]))
    close(interpolants.perturb_source(x0, z, 0.1, in_stage_one=True), torch.tensor([10.0, -20.0]))
    assert x0.tolist() == [1, 2], "do not change x0 in place"


def check_paths(x_t, t, velocity, start, end, noise, a):
    """Between two fixed points, under source noise and a sin^2 interpolant, each time has a known Gaussian."""
    t = t[:, None]
    assert [float(f(t)) for f in (torch.min, torch.mean, torch.max)] == near((0, 0.5, 1), abs=0.03), (
        "the times should be uniform"
    )
    g, g_dot = interpolants.make_gamma("sin2", a)(t)
    dx, dv = x_t - start - t * (end - start), velocity - (end - start)
    for name, found, expected in [
        ("x_t", dx**2, ((1 - t) * noise) ** 2 + g**2),
        ("the velocity", dv**2, noise**2 + g_dot**2),
        ("x_t with the velocity", dx * dv, -(1 - t) * noise**2 + g * g_dot),
    ]:
        for part in (t[:, 0] < 0.3, t[:, 0] > 0.7):
            close(found[part].mean(), expected[part].mean(), rtol=0.1, atol=0.01, msg=f"wrong noise in {name}")


def test_3_2():
    def batch(sources, targets, method, in_stage_one=False):
        return map(
            torch.cat, zip(*(shells.draw_batch(sources, targets, method, in_stage_one) for _ in range(60)), strict=True)
        )

    start, end = torch.tensor([2.0, -2.0] * 4), torch.tensor([5.0] * 8)  # the sources' deviation is 2
    method = shells.Method(source_noise=0.5, gamma_scale=0.25)
    check_paths(*batch(start.repeat(64, 1), end[None], method), start, end, noise=1, a=0.5)
    check_paths(*batch(start.repeat(64, 1), end[None], method, in_stage_one=True), 0, end, noise=2, a=0.5)
    *_, velocity = batch(torch.tensor([[0.0], [1], [2]]), torch.tensor([[10.0], [20], [30]]), shells.Method())
    assert len(velocity.round().unique()) == 9, "every source should meet every target"


def test_3_3():
    x0, x1, label = torch.full((20_000, 4), 2.0), torch.full((20_000, 4), 5.0), torch.ones(20_000, dtype=torch.long)
    for in_stage_one, start, noise in [(False, 2, 0.7), (True, 0, 1)]:
        x_t, t, kept, velocity, z = train.noisy_batch(
            x0, x1, label, Config(source_noise=0.7, gamma_scale=0.4), in_stage_one
        )
        check_paths(x_t, t, velocity, start, 5, noise, a=0.4)
        g, g_dot = interpolants.make_gamma("sin2", 0.4)(t[:, None])
        end = x_t - g * z + (1 - t[:, None]) * (velocity - g_dot * z)
        close(end, x1, atol=1e-3, msg="with the z that you return, the path does not end on the target")
        assert float(kept.float().mean()) == near(0.8, abs=0.02), "pass the labels through drop_labels"
    _, t, _, _, z = train.noisy_batch(x0, x1, label, Config(gamma_scale=0, times="early"), False)
    assert not z.any(), "without interpolant noise, eta's target is 0"
    assert t.median() < 0.1, "tell draw_times when config.times is 'early'"


def test_3_4():
    label = torch.tensor([1])

    def model(x, t, given):
        assert given is label, "pass the label on"
        return 0 * x + 4 * t, 0 * x

    def states(in_stage_one=False, **options):
        flow, sampler = (
            sample.Flow(model, None, None, 0.5, in_stage_one=in_stage_one),
            sample.Sampler("euler", 2, **options),
        )
        return [float(x) for x in sample.trajectory(flow, sampler, torch.tensor([5.0]), label, torch.ones_like)]

    assert states() == near([5.5, 6.5])
    assert states(noise=2) == near([7, 8]), "the sampler's noise, where it has one, replaces the flow's"
    assert states(in_stage_one=True) == near([1, 2])
    assert states(reverse=True) == near([3, 2])
    with mock.patch.object(sample, "sigmoid_grid", lambda steps, kappa: torch.tensor([0, kappa, 1])):
        assert states(kappa=0.25) == near([5.5, 6.25]), "take the grid from the sampler"


def test_4_1():
    x = torch.randn(50, 6)
    assert metrics.fid(x, x + 2) == near(6 * 2**2, rel=1e-3), "a shift alone costs its squared length"
    # Points on two lines, 60 degrees apart, with variances 2 and 8. Their covariances do not commute, and are singular.
    x, y = torch.tensor([[1.0, 0], [-1, 0]]), torch.tensor([[1.0, 3**0.5], [-1, -(3**0.5)]])
    assert metrics.fid(x, y) == near(2 + 8 - 2 * 4 * 0.5, rel=1e-3)


def test_4_2():
    def share(source, generated):
        return metrics.matched(*(torch.tensor(x).float().reshape(len(x), 1, 1, -1) for x in (source, generated)))

    assert share([0, 10, 20, 30], [1, 11, 31, 21]) == 0.5
    assert share([[0, 0], [1, 10]], [[9, 0], [9, 4]]) == 1, "both outputs are nearest to one source: assign one to one"
    assert share([[0, 0], [4, 0]], [[0, 0], [-2, 4]]) == 1, "the paper adds up distances, not their squares"
    assert share([0] * 100, [0] * 100) < 0.1, "where all images are alike, a match is luck"


def test_5_1():
    for _ in range(10):
        x0, x1 = torch.randn(2, 5, 1, 2, 2)
        orders = torch.tensor(list(permutations(range(5))))
        best = orders[(x0[orders] - x1).square().flatten(1).sum(dim=1).argmin()]
        assert interpolants.ot_coupling(x0, x1, torch.zeros(5)).tolist() == best.tolist(), "not the cheapest pairing"
    x0, x1 = torch.tensor([[9.0], [1], [8], [0]]), torch.tensor([[0.0], [1], [8], [9]])
    assert interpolants.ot_coupling(x0, x1, torch.tensor([1, 1, 2, 2])).tolist() == [1, 0, 3, 2], (
        "stay within each class"
    )


def test_5_2():
    sources, targets = torch.tensor([7, 2, 7, 5, 7, 2]), torch.tensor([2, 7]).repeat(1500)
    chosen, again = (
        interpolants.grouped_coupling(sources, targets, torch.Generator().manual_seed(0)) for _ in range(2)
    )
    assert torch.equal(sources[chosen], targets), "a source comes from another group"
    assert chosen.bincount().tolist() == near([500, 750, 500, 0, 500, 750], rel=0.15), "the draws are uneven"
    assert torch.equal(chosen, again), "draw from the generator, so that a resumed run finds the same pairs"


def test_5_3():
    close(sample.sigmoid_grid(4, 10), torch.tensor([0, 0.070104, 0.5, 0.929896, 1]))
    close(sample.sigmoid_grid(4, 1e-6), sample.linear_grid(4), msg="a small kappa loses precision")
    assert sample.sigmoid_grid(4, 10).dtype == torch.float32, "compute in float64, but return float32"
