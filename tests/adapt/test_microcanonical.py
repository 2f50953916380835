"""MCLMC against exact laws, with and without its accept step."""

import math

import pytest
import torch
from helpers import Conjugate, assert_same_draws, class_data, class_loader, errors_from, fit, said, summary
from torch import nn
from torch.utils.data import DataLoader

from sgmcmc import MCLMC, BayesianModule, Categorical, Density, Gaussian, GaussianGamma, SgmcmcError
from sgmcmc.adapt import choices
from sgmcmc.engine.recorded.steps import RecordedSteps
from sgmcmc.kernels import mclmc
from sgmcmc.zoo.densities import GaussianGrid

pytestmark = pytest.mark.filterwarnings("ignore:The verdict")
EULER = 0.5772157


def log_exponentials(size, kernel, **options):
    """Ends of short chains on a skewed target: each coordinate is the logarithm of an exponential variable."""
    density = Density(lambda theta: (theta - theta.exp()).sum(-1), [0.0] * size, spread=1)
    options = {"steps": 300, "chains": 3000 // size, "burn_in": 0.6, "samples": 1} | options
    return fit(density, None, kernel, **options).draws("theta")


@pytest.mark.parametrize("size", [1, 2, 6])
def test_with_the_accept_step_a_skewed_target_is_exact(size):
    draws = log_exponentials(size, MCLMC())
    assert errors_from(draws, -EULER) < 4 and errors_from((draws + EULER).square(), math.pi**2 / 6) < 4


def test_a_temperature_is_kept():
    draws = log_exponentials(3, MCLMC(), temperature=0.25).exp()  # Gamma(4, 4)
    assert errors_from(draws, 1) < 4 and errors_from((draws - 1).square(), 0.25) < 4


def test_a_wrong_kinetic_energy_is_caught(monkeypatch):
    turned = mclmc._turned
    monkeypatch.setattr(mclmc, "_turned", lambda *given: (lambda p, rise: (p, rise / 2))(*turned(*given)))
    assert errors_from((log_exponentials(2, MCLMC()) + EULER).square(), math.pi**2 / 6) > 4


@pytest.mark.parametrize(
    ("error", "mass"),
    [(5e-4, None), (5e-4, "diagonal"), (5e-4, "kronecker"), (None, "kronecker"), (None, {"network.weight": 400})],
    ids=str,
)
def test_every_mass_keeps_the_law_at_a_small_energy_error_or_with_the_accept_step(error, mass):
    problem = Conjugate(outputs=100, mixing=torch.tensor([[1, 0.6], [0, 0.8]]))
    posterior = fit(problem.bayesian(), problem.loader(), MCLMC(error), steps=800, chains=2, samples=40, mass=mass)
    assert problem.matches(posterior), problem.found
    assert not problem.matches(posterior, temperature=1.2) and "approximate" not in posterior.verdict


@pytest.mark.parametrize("wanted", [1e-4, 1e-2])
def test_the_warm_up_finds_the_energy_error_and_freezes_the_step(wanted, monkeypatch):
    errors, scales, judge = [], [], MCLMC.judge

    def watched(self, state, error, temperature):
        errors.append(error), scales.append(state.extra["scale"].clone())
        return judge(self, state, error, temperature)

    monkeypatch.setattr(MCLMC, "judge", watched)
    problem = Conjugate(outputs=50)
    fit(problem.bayesian(), problem.loader(), MCLMC(wanted), steps=700, burn_in=0.5, chains=4, samples=4)
    assert 0.4 < torch.cat(errors[-350:]).square().mean() / 100 / wanted < 2.5
    assert torch.equal(scales[-349], scales[-1])


def test_a_density_that_is_zero_in_places_is_respected():
    density = Density(lambda theta: torch.where((theta > 0).all(-1), -theta.sum(-1), -math.inf), [1.0, 1.0])
    draws = fit(density, None, MCLMC(), steps=600, chains=1000, burn_in=0.5, samples=1).draws("theta")
    assert draws.min() > 0 and errors_from(draws, 1) < 4


def network_run(kernel=None, **options):
    torch.manual_seed(0)
    module = BayesianModule(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), Categorical(), Gaussian())
    options = {"steps": 200, "chains": 2, "samples": 10, "val": DataLoader(class_data(20), 20)} | options
    return fit(module, class_loader(batch_size=60), kernel, **options)


@pytest.mark.parametrize("kernel", [None, MCLMC()], ids=str)
def test_a_network_on_all_its_data_gets_a_large_step_and_says_that_it_is_approximate(kernel, monkeypatch):
    monkeypatch.setattr(choices, "KRONECKER_STEPS", 100)
    posterior = network_run(kernel)
    assert posterior.verdict.startswith("approximate") and "energy_error=0.0005" in said(posterior)
    assert summary()["metrics"]["val/accuracy"] >= 0.9 and "r_hat" in summary()["diagnostics"]


def test_a_run_that_is_extended_goes_on_from_its_frozen_settings():
    first = network_run(MCLMC()).draws("0.weight")
    longer = network_run(MCLMC(), steps=340, ckpt_path="run/resume.ckpt").draws("0.weight")
    assert torch.equal(longer[:, :10], first) and longer.shape[1] == 20


def test_recorded_steps_adapt_as_plain_ones_do(monkeypatch):
    taken, advance, problem = [], RecordedSteps.advance, Conjugate(40, 3)
    monkeypatch.setattr(RecordedSteps, "advance", lambda *arguments: taken.append(advance(*arguments)) or taken[-1])
    monkeypatch.setattr(torch._inductor, "standalone_compile", lambda graph, *arguments, **options: graph)
    options = {"steps": 100, "burn_in": 0.4, "chains": 2, "samples": 9}
    options["trainer"] = {"accelerator": "cpu", "precision": "64-true"}  # Adapting magnifies the energy's rounding.
    plain, recorded = (
        fit(problem.bayesian(), problem.loader(), MCLMC(1e-3), directory=str(compile), compile=compile, **options)
        for compile in (False, True)
    )
    assert_same_draws(plain, recorded, rtol=1e-2, atol=1e-3)
    assert any(taken[:10]) and any(taken[-10:])


@pytest.mark.parametrize("error", [0, -1, "small", math.nan])
def test_an_impossible_energy_error_is_refused(error):
    with pytest.raises(SgmcmcError, match="energy_error"):
        MCLMC(error)


def test_gibbs_steps_are_refused_since_each_would_undo_the_proposal():
    module = BayesianModule(nn.Linear(4, 3), Categorical(), GaussianGamma())
    with pytest.raises(SgmcmcError, match="MCLMC needs one fixed U"):
        fit(module, class_loader(), MCLMC(), steps=100)


def test_approximate_chains_that_are_far_apart_are_unreliable():
    fit(Density(GaussianGrid(), [0.0, 0.0], spread=5), None, MCLMC(0.01), steps=300)
    assert summary()["verdict"] == "unreliable" and "chains disagree" in summary()["warnings"][0]
