"""A flow whose fields are known exactly: from N(-1, 0.5^2) to N(2, 1.5^2), with sin^2 noise at a = 1."""

from math import pi

from torch import Tensor

M0, S0, M1, S1 = -1.0, 0.5, 2.0, 1.5


def exact_fields(x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """v and eta. x_t, its velocity and z are jointly Gaussian, so each expectation is a linear regression on x_t."""
    noise = (pi * t).sin()
    variance = (1 - t) ** 2 * S0**2 + t**2 * S1**2 + noise**4
    half_its_slope = t * S1**2 - (1 - t) * S0**2 + 2 * pi * noise**3 * (pi * t).cos()
    offset = (x - M0 - t * (M1 - M0)) / variance
    return M1 - M0 + half_its_slope * offset, noise**2 * offset
