"""Whole runs against exact answers, through both gradient sources."""

import random
import shutil

import numpy as np
import pytest
import torch
from helpers import Conjugate, Regression, StepByStep, assert_same_draws, errors_from, fit, summary
from scipy import integrate, stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sgmcmc import (
    BAOAB,
    HMC,
    SGD,
    SGHMC,
    SGLD,
    SGNHT,
    BayesianModule,
    Cyclical,
    Density,
    Flat,
    Gaussian,
    GaussianGamma,
    Metropolis,
    NaiveSGHMC,
    Normal,
    Polynomial,
)
from sgmcmc.data.tensors import Batches, Split
from sgmcmc.engine.recorded.steps import RecordedSteps
from sgmcmc.errors import SettingError
from sgmcmc.zoo.densities import CorrelatedGaussian


class NoData(nn.Module):
    """Weights that the likelihood does not depend on."""

    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))

    def forward(self, x):
        return 0 * x + 0 * self.weight[0]


both_sources = pytest.mark.parametrize("trainer", [{}, {"callbacks": [StepByStep()]}], ids=["resident", "closure"])


def without_data(size, prior, kernel, num_data=50, **options):
    loader = DataLoader(TensorDataset(torch.zeros(num_data), torch.zeros(num_data)), num_data)
    return fit(BayesianModule(NoData(size), Normal(1.0), prior), loader, kernel, **options)


@both_sources
def test_one_sgld_step_has_variance_two_lr_t_over_n(trainer):
    moves = without_data(100_000, Flat(), SGLD(0.3), steps=1, temperature=0.5, trainer=trainer).draws("weight")
    assert errors_from(moves.square(), 2 * 0.3 * 0.5 / 50) < 4
    assert errors_from(moves.square(), 1.05 * 2 * 0.3 * 0.5 / 50) > 4
    assert stats.kstest(moves.flatten() / 0.006**0.5, "norm").pvalue > 0.001


@both_sources
@pytest.mark.parametrize("temperature", [1.0, 0.25])
def test_the_prior_alone_is_sampled_at_the_temperature(trainer, temperature):
    options = {"steps": 100, "samples": 1, "temperature": temperature, "trainer": trainer}
    draws = without_data(20_000, Gaussian(2, mean=1), BAOAB(50, 0.5), **options).draws("weight")
    assert errors_from(draws, 1) < 4 and errors_from((draws - 1).square(), 4 * temperature) < 4


@pytest.mark.parametrize("temperature", [1.0, 0.25])
def test_gibbs_precisions_follow_the_tempered_joint_law(temperature):
    prior, size = GaussianGamma(shape=5, rate=2, every=2), 3
    options = {"steps": 400, "samples": 1, "chains": 4000, "temperature": temperature}
    precision = without_data(size, prior, BAOAB(2.5, 0.6), **options).draws("precision/network.weight")
    # Integrating the weights out of exp(−U / T) leaves this Gamma law.
    shape = (4 + size / 2) / temperature + 1 - size / 2
    assert errors_from(precision, shape * temperature / 2) < 4
    assert errors_from(precision, 1.05 * shape * temperature / 2) > 4


@pytest.mark.parametrize("noise_throughout", [None, False])
def test_cycles_leave_gibbs_precisions_their_law_by_default(noise_throughout):
    schedule = Cyclical(4, noise_throughout=noise_throughout)
    options = {"steps": 400, "samples": 1, "chains": 2000, "schedule": schedule, "same_start": True}
    precision = without_data(10, GaussianGamma(5, 2, 2.5, every=5), SGLD(0.4), **options).draws(
        "precision/network.weight"
    )
    assert (errors_from(precision, 5 / 2) < 4) == (noise_throughout is None)


def test_a_gibbs_noise_level_has_its_conditional_law():
    y = torch.randn(40)
    module = BayesianModule(NoData(1), Normal(GaussianGamma(every=1)), Gaussian())
    posterior = fit(module, DataLoader(TensorDataset(y, y), 40), SGLD(0.1), steps=300, burn_in=0, samples=300)
    assert errors_from(posterior.draws("sigma") ** -2, 21 / (1 + y.square().sum() / 2)) < 4


def test_gibbs_precisions_stay_fixed_without_noise():
    posterior = without_data(3, GaussianGamma(precision=7, every=1), SGD(0.1), steps=10)
    assert posterior.draws("precision/network.weight").item() == 7


@pytest.mark.parametrize("size", [100, 1000])
@pytest.mark.parametrize("source", ["resident", "closure"])
def test_minibatches_with_a_short_last_one_give_the_conjugate_posterior(size, source):
    problem = Conjugate(size)
    module, prior = (problem.bayesian(), None) if source == "resident" else (Regression(problem), problem.prior)
    posterior = fit(module, problem.loader(48), SGHMC(3e-4, 0.9), steps=1200, burn_in=0.4, prior=prior)
    assert problem.matches(posterior), problem.found
    assert not problem.matches(posterior, temperature=1.3)


def test_the_wrong_n_does_not():
    problem = Conjugate()
    posterior = fit(Regression(problem), problem.loader(), SGHMC(5e-4), steps=400, prior=problem.prior, num_data=200)
    assert not problem.matches(posterior)


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (SGLD(0.004), {"schedule": Cyclical(4, exploration=0.2, floor=0.2, noise_throughout=True)}),
        (SGHMC(1e-3), {"schedule": Polynomial(0.33, 100)}),
        (SGHMC(4e-4, resample_every=20), {}),
        (SGNHT(4e-4), {"burn_in": 0.5}),
        (SGLD(0.004), {"mass": "diagonal", "burn_in": 0.4}),
        (SGHMC(4e-4), {"mass": "tensor"}),
        (SGHMC(4e-4), {"mass": torch.linspace(0.5, 3, 400)}),
        (BAOAB(0.01, 0.7), {"control_variates": True}),
        (SGHMC(2e-3, 0.9, noise_estimate="fisher"), {"burn_in": 0.4}),
    ],
    ids=str,
)
def test_every_option_keeps_the_target(kernel, options):
    problem = Conjugate()
    posterior = fit(problem.bayesian(), problem.loader(25), kernel, steps=1000, **options)
    assert problem.matches(posterior), problem.found


def test_draws_after_a_noiseless_phase_have_the_variance_that_sglds_recursion_gives():
    """The phase shrinks the spread, and in cycles this short the first draws come before it has grown back."""
    problem, schedule = Conjugate(outputs=2000), Cyclical(4, exploration=0.2, floor=0.2)
    posterior = fit(problem.bayesian(), problem.loader(100), SGLD(0.004), steps=1000, schedule=schedule, burn_in=0.25)
    curvatures, variances = torch.linalg.eigvalsh(problem.precision).numpy(), [0.0]
    for step, size in enumerate(0.004 / 100 * schedule.scale(np.arange(1000), 1000)):
        variances.append((1 - size * curvatures) ** 2 * variances[-1] + 2 * size * (step % 250 >= 50))
    expected = np.mean([variances[step] * curvatures for step in posterior.steps[0]])
    assert problem.matches(posterior, temperature=expected, bias=0), (problem.found, expected)
    assert not problem.matches(posterior, bias=0)


def test_control_variates_and_the_fisher_estimate_are_what_made_those_steps_safe():
    problem = Conjugate()
    assert not problem.matches(fit(problem.bayesian(), problem.loader(5), BAOAB(0.01, 0.7), steps=400))
    naive = SGHMC(2e-3, 0.9, noise_estimate=1e-9)  # Independent batches, with their noise not discounted.
    assert not problem.matches(fit(problem.bayesian(), problem.loader(25), naive, steps=600, directory="b"))


@pytest.mark.parametrize("kernel", [HMC(leapfrog_steps=4), NaiveSGHMC(leapfrog_steps=3), Metropolis()], ids=repr)
def test_the_correction_uses_all_the_data(kernel, monkeypatch):
    monkeypatch.setattr("sgmcmc.functional.PIECE", 32 * 40)
    problem = Conjugate(outputs=1)
    posterior = fit(problem.bayesian(), problem.loader(25), kernel, steps=200, chains=300, burn_in=0.5, samples=5)
    white = (posterior.draws("weight") - problem.mean) @ torch.linalg.cholesky(problem.precision)
    assert errors_from(white.square().mean((1, 2, 3)), 1) < 4 and errors_from(white.mean((1, 2, 3)), 0) < 4
    assert summary()["diagnostics"]["acceptance"] == pytest.approx(kernel.best_acceptance, abs=0.1)


@pytest.mark.parametrize("kernel", [BAOAB(0.02, 0.8), HMC(leapfrog_steps=3)], ids=repr)
def test_a_learned_dense_mass_samples_a_narrow_ridge(kernel):
    density = Density(CorrelatedGaussian(0.99), [0.0, 0.0], spread=0.1)
    draws = fit(density, None, kernel, steps=600, chains=500, mass="dense", burn_in=0.7, samples=1).draws("theta")
    assert errors_from(draws.sum(-1).square(), 3.98) < 4 and errors_from(draws.diff().square(), 0.02) < 4


def test_a_users_own_log_density_is_sampled():
    density = Density(lambda theta: 3 * theta - theta.exp(), [0.0])
    draws = fit(density, None, HMC(leapfrog_steps=3), steps=80, chains=2000, burn_in=0.5, samples=1).draws("theta")
    assert errors_from(draws.exp(), integrate.quad(lambda x: x * stats.gamma.pdf(x, 3), 0, 50)[0]) < 4


def test_more_noise_than_friction_is_refused():
    with pytest.raises(SettingError, match="B̂ = 4 is above C·T = 3"):
        fit(Density(CorrelatedGaussian(), [0.0]), None, SGHMC(epsilon=0.1, friction=3, b_hat=4), steps=10)


@both_sources
@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_temperature_zero_is_torchs_sgd(trainer, momentum):
    problem = Conjugate(outputs=3)
    posterior = fit(problem.bayesian(), problem.loader(100), SGD(0.01, momentum), steps=25, trainer=trainer)
    twin = problem.bayesian()
    optimizer = torch.optim.SGD(twin.parameters(), 0.01, momentum, weight_decay=problem.prior.std**-2 / 100)
    for _ in range(25):
        optimizer.zero_grad()
        twin.loss(problem.x, problem.y).backward()
        optimizer.step()
    torch.testing.assert_close(posterior.draws("weight")[0, 0], twin.network.weight.detach())


def test_an_optimiser_refuses_a_temperature():
    with pytest.raises(SettingError, match="optimiser"):
        without_data(1, Flat(), SGD(0.1), steps=1, temperature=1)


@pytest.mark.parametrize("outputs", [3, 10_001], ids=["batched", "in turn"])
def test_both_sources_give_the_same_chain(outputs):
    problem = Conjugate(40, outputs)

    def run(directory, **trainer):
        module = BayesianModule(problem.network(), Normal(), GaussianGamma())
        loader = Batches(Split(problem.x, problem.y), 16, seed=0)
        options = {
            "schedule": Cyclical(2, noise_throughout=False),
            "steps": 30,
            "samples": 4,
            "directory": directory,
            "trainer": trainer | {"accelerator": "cpu"},  # A GPU shuffles in its own way.
        }
        return fit(module, loader, SGHMC(0.01 / outputs), **options)

    assert_same_draws(run("resident"), run("closure", callbacks=[StepByStep()]), rtol=1e-4, atol=1e-5)


def test_compiled_steps_give_the_same_chain(monkeypatch):
    taken, advance, problem = [], RecordedSteps.advance, Conjugate(40, 2)
    monkeypatch.setattr(RecordedSteps, "advance", lambda *arguments: taken.append(advance(*arguments)) or taken[-1])
    monkeypatch.setattr("sgmcmc.engine.recorded.compiled.UNROLLED", 3)
    monkeypatch.setattr("sgmcmc.engine.recorded.compiled.LONG", 0)

    def run(directory, compile):
        module = BayesianModule(problem.network(), Normal(), GaussianGamma(every=7))
        options = {
            "schedule": Cyclical(2, noise_throughout=False),
            "steps": 300,
            "samples": 9,
            "chains": 2,
            "mass": "diagonal",
        }
        options["trainer"] = {"accelerator": "cpu"}
        return fit(module, problem.loader(16), SGHMC(0.002), directory=directory, compile=compile, **options)

    plain = run("plain", False)
    assert_same_draws(plain, run("compiled", True), rtol=1e-3, atol=1e-4)
    assert any(taken) or not shutil.which("g++")
    monkeypatch.setattr(torch._inductor, "standalone_compile", lambda *arguments, **options: 1 / 0)
    assert_same_draws(plain, run("no compiler", True))


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
@pytest.mark.parametrize("compile", [False, True])
def test_a_random_number_from_outside_torch_is_not_frozen_by_tracing(draw, compile):
    class Tilted(NoData):
        def forward(self, x):
            return 0 * x + self.weight[0] - draw()

    random.seed(0), np.random.seed(0)
    loader = DataLoader(TensorDataset(torch.zeros(2), torch.zeros(2)), 2)
    options = {"steps": 200, "burn_in": 0, "samples": 200, "compile": compile}
    draws = fit(BayesianModule(Tilted(1), Normal(1.0), Flat()), loader, SGD(1.0), **options).draws("weight")
    assert stats.kstest(draws.flatten(), "uniform").pvalue > 0.001  # Each step lands on that step's number.


@pytest.mark.parametrize(
    ("kept_as", "chains", "compile"),
    [
        *((kept_as, 1, compile) for kept_as in ("number", "tensor", "buffer") for compile in (False, True)),
        ("buffer", 3, False),
        ("buffer", 3, True),
    ],
)
def test_what_a_model_changes_as_it_runs_is_not_frozen_by_tracing(kept_as, chains, compile):
    class Counting(NoData):
        def forward(self, x):
            self.calls = self.calls + self.training
            return 0 * x + self.weight[0] - self.calls

    network = Counting(1)
    if kept_as == "buffer":
        network.register_buffer("calls", torch.zeros(()))
    else:
        network.calls = 0 if kept_as == "number" else torch.zeros(())
    loader = DataLoader(TensorDataset(torch.zeros(2), torch.zeros(2)), 2)
    options = {"steps": 20, "burn_in": 0, "samples": 20, "chains": chains, "compile": compile}
    draws = fit(BayesianModule(network, Normal(1.0), Flat()), loader, SGD(1.0), **options).draws("weight")
    torch.testing.assert_close(draws[..., 0], torch.arange(1.0, 21).expand(chains, -1))  # Each step lands on its count.


@pytest.mark.parametrize("compile", [False, True])
def test_a_counter_outside_the_model_is_not_frozen_by_tracing(compile):
    calls = 0

    class Switching(NoData):
        def forward(self, x):
            nonlocal calls
            calls += 1
            return 0 * x + self.weight[0] - float(calls > 10)

    loader = DataLoader(TensorDataset(torch.zeros(2), torch.zeros(2)), 2)
    options = {"steps": 20, "burn_in": 0, "samples": 20, "compile": compile}
    draws = fit(BayesianModule(Switching(1), Normal(1.0), Flat()), loader, SGD(1.0), **options).draws("weight")
    assert draws.flatten()[[0, -1]].tolist() == [0, 1]


def test_chains_and_seeds_differ_and_a_rerun_does_not():
    problem = Conjugate(outputs=2)

    def run(directory, seed):
        return fit(
            problem.bayesian(),
            problem.loader(),
            SGLD(0.01),
            steps=20,
            chains=2,
            seed=seed,
            directory=directory,
        )

    first = run("a", 0)
    assert_same_draws(first, run("b", 0))
    assert not torch.equal(first.draws("weight"), run("c", 1).draws("weight"))
    assert not torch.equal(*first.draws("weight"))
