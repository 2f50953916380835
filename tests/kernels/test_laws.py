import pytest
import torch
from helpers import errors_from

from sgmcmc import BAOAB, HMC, SGHMC, SGLD, SGNHT, Metropolis, NaiveSGHMC
from sgmcmc.errors import SettingError
from sgmcmc.testing import check_kernel


def stationary_draws(kernel, step_size, precision, temperature=1.0, gradient_sd=0.0, steps=400, extra=None):
    random = torch.Generator().manual_seed(0)
    state = kernel.init(torch.zeros(1, 20_000))
    state.extra |= extra or {}
    for _ in range(steps):
        kick, noise = torch.randn(2, 1, 20_000, generator=random)
        gradient = precision * state.position + gradient_sd * kick
        kernel.update(state, gradient, torch.tensor(step_size), torch.tensor(temperature), noise)
    return state.position


@pytest.mark.parametrize("kernel", [SGLD(1), SGHMC(1), BAOAB(1), SGNHT(1)], ids=repr)
def test_gradient_kernels_sample_the_right_law(kernel):
    check_kernel(kernel)


@pytest.mark.parametrize("kernel", [Metropolis(), HMC(leapfrog_steps=2), NaiveSGHMC(leapfrog_steps=2)], ids=repr)
def test_corrected_kernels_are_exact_at_a_large_step(kernel):
    check_kernel(kernel, step_size=0.5, steps=80, bias=0)


def test_without_its_correction_hmc_is_not():
    with pytest.raises(AssertionError, match="variance"):
        check_kernel(HMC(leapfrog_steps=2, correction=False), step_size=0.5, steps=80, bias=0)


def faulty(change):
    class Faulty(SGLD):
        def update(self, state, gradient, step_size, temperature, noise):
            super().update(state, *change(gradient, step_size, temperature, noise))

    return Faulty(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g, h, t, z: (g, h, t, 1.1 * z), "variance"),
        (
            lambda g, h, t, z: (g, h, t, (h / 2).sqrt() * z),
            "variance",
        ),  # The tutorial's fault: sd = step size.
        (lambda g, h, t, z: (g, h, t * t, z), "T = 0.25"),
        (lambda g, h, t, z: (g, 0 * h, t, z), "mean"),
        (lambda g, h, t, z: (g, h, t + 1, z), "temperature 0"),
        (lambda g, h, t, z: (g, h, t, torch.randn_like(z)), "resumed"),
        (lambda g, h, t, z: (g.mul_(2), h, t, z), "only read"),
    ],
)
def test_check_kernel_names_each_fault(change, message):
    with pytest.raises(AssertionError, match=message):
        check_kernel(faulty(change))


@pytest.mark.parametrize("momentum", [0.0, 0.5, 0.9])
def test_sghmc_has_the_exact_variance_of_its_finite_step(momentum):
    step, precision, temperature = 0.2, 3.0, 0.5
    squares = stationary_draws(SGHMC(1, momentum), step, precision, temperature).square()
    assert errors_from(squares, temperature / (precision * (1 - step * precision / (2 * (1 + momentum))))) < 4
    assert errors_from(squares, temperature / precision) > 8


def test_baoab_is_exact_on_a_gaussian_at_a_large_step():
    assert errors_from(stationary_draws(BAOAB(1, 0.7), 0.6, 3.0).square(), 1 / 3) < 4


def test_the_thermostat_and_the_noise_estimate_absorb_gradient_noise():
    def errors(kernel, **options):
        return errors_from(stationary_draws(kernel, 0.01, 1.0, gradient_sd=4.0, steps=1200, **options).square(), 1)

    assert errors(SGNHT(1)) < 4
    assert errors(SGHMC(1), extra={"gradient_variance": torch.tensor(16.0)}) < 4
    assert errors(SGHMC(1)) > 20


def test_the_papers_symbols_convert():
    kernel = SGHMC(epsilon=0.1, friction=3, b_hat=0.2)
    assert (kernel.step_size(500), kernel.momentum, kernel.noise_estimate) == pytest.approx((0.01, 0.7, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either lr or epsilon"),
        ({"lr": 0.1, "epsilon": 0.1}, "either lr or epsilon"),
        ({"lr": -1}, "lr must be above 0"),
        ({"lr": "fast"}, "finite number"),
        ({"lr": 0.1, "momentum": 1}, "below 1"),
        ({"lr": 0.1, "friction": 1}, "goes with epsilon"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(SettingError, match=message):
        SGHMC(**options)
