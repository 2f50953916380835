"""A pass has to be earned, goes wherever the draws go, and each cure works when it is followed."""

import re
import warnings

import pytest
import torch
import torch.distributions as D
from helpers import Conjugate, Named, Regression, errors_from, fit, prior_only, said, sampled, summary
from torch import nn

from sgmcmc import (
    BAOAB,
    HMC,
    SGHMC,
    SGLD,
    BayesianModule,
    Categorical,
    Cyclical,
    Density,
    DivergenceError,
    Gaussian,
    Metropolis,
    Normal,
    Posterior,
    VerdictWarning,
)
from sgmcmc.cli.train import train
from sgmcmc.errors import StoreError

PASS, NOT_SHOWN = "no problem found", "convergence not shown"
PROBLEM = Conjugate(outputs=1)


def regression(**options):
    settings = {"kernel": SGHMC(0.003), "steps": 600, "chains": 8, "batch_size": 100} | options
    return sampled(PROBLEM.bayesian(), PROBLEM.x, PROBLEM.y, **settings)


def two_modes(prior=None, **options):
    model = BayesianModule(Named(lambda m, x: m.theta**2 + x, theta=0.1), Normal(1.0), prior)
    return sampled(model, torch.zeros(50), torch.full([50], 2.0), **{"steps": 500} | options)


def funnel(centred, **options):
    prior = {"v": D.Normal(0, 3), "x": (lambda p: D.Normal(0, (p["v"] / 2).exp())) if centred else Gaussian()}
    return sampled(*prior_only(prior, v=0.0, x=torch.zeros(1)), steps=1000, **options)


SHORT_CYCLES = {"kernel": SGLD(0.04), "steps": 2400, "burn_in": 0.3}


@pytest.mark.parametrize(
    ("make", "fault", "verdict", "words", "cure"),
    [
        (regression, {"chains": 1, "steps": 2000}, NOT_SHOWN, "One chain.*chains=4", {"chains": 4}),
        (regression, {"same_start": True}, NOT_SHOWN, "not start apart.*same_start=False", {"same_start": False}),
        (regression, {"samples": 10}, NOT_SHOWN, "a pass needs 100: keep more samples", {"samples": 100}),
        (regression, {"samples": 4}, NOT_SHOWN, "too few different draws.*keep 8 or more", {"samples": 100}),
        (
            regression,
            {"kernel": SGLD(0.01), "steps": 400},
            NOT_SHOWN,
            "needs at most 1.05.*run longer",
            {"steps": 2400},
        ),
        (regression, {"kernel": SGLD(3e-4)}, "unreliable", "disagree.*above 1.2.*raise lr", {"kernel": SGLD(0.04)}),
        (regression, {"kernel": SGLD(0.2)}, "unreliable", "too hot.*1.2.*lower lr", {"kernel": SGLD(0.02)}),
        (regression, {"kernel": SGHMC(0.01), "batch_size": 4}, "unreliable", "raise the batch", {"batch_size": 100}),
        (
            regression,
            SHORT_CYCLES | {"schedule": Cyclical(60, exploration=0.8)},
            "unreliable",
            "too narrow.*noise_throughout=True",
            {"schedule": Cyclical(60, exploration=0.8, noise_throughout=True)},
        ),
        (regression, {"kernel": Metropolis(3.0)}, "unreliable", "under 2%.*adapted", {"kernel": Metropolis()}),
        (two_modes, {}, "unreliable", "mode of its own.*support", {"prior": D.HalfNormal(1.0)}),
        (funnel, {"centred": True}, "unreliable", "divergent, above 1%.*non-centred", {"centred": False}),
    ],
    ids=lambda value: value if isinstance(value, str) and " found" not in value else "",
)
def test_a_finding_names_a_cure_that_earns_the_pass(make, fault, verdict, words, cure):
    wrong = make(**fault)
    assert wrong.verdict == verdict and re.search(words, said(wrong)), said(wrong)
    cured = make(**fault | cure, directory="cured")
    assert cured.verdict == PASS, said(cured)


def test_auto_says_when_a_larger_batch_is_the_cure():
    problem = Conjugate(1000, 1)
    reloading = {"reload_dataloaders_every_n_epochs": 1}  # Or Auto would take all the rows at each step.
    slow = fit(Regression(problem), problem.loader(2), None, steps=300, prior=problem.prior, trainer=reloading)
    assert "raise the batch size, since its noise" in said(slow)
    larger = fit(Regression(problem), problem.loader(1000), None, steps=300, prior=problem.prior, directory="large")
    assert "its noise" not in said(larger) and larger.summary["diagnostics"]["ess"] > slow.summary["diagnostics"]["ess"]


@pytest.mark.parametrize("kernel", [None, SGLD(0.02), HMC(leapfrog_steps=3)], ids=repr)
def test_chains_start_apart_by_default_and_so_find_a_second_mode(kernel):
    def mixture(theta):
        return torch.logaddexp(-1.2 - (theta + 4) ** 2 / 2, -0.36 - (theta - 4) ** 2 / 2)

    assert "chains disagree" in said(sampled(Density(mixture, [0.0]), kernel=kernel, chains=16, steps=200))
    assert "chains disagree" in said(two_modes(kernel=kernel, chains=16, steps=200, directory="bare"))


def test_no_draw_lies_where_the_density_is_zero():
    def inside(theta):
        return torch.where((theta > 0) & (theta < 1), -theta, -torch.inf)

    posterior = sampled(Density(inside, [0.5]), steps=1000)
    draws = posterior.draws("theta")
    assert 0 < draws.min() < draws.max() < 1 and posterior.verdict == PASS
    assert errors_from(draws.mean(1), 0.418) < 4 < errors_from(draws.mean(1), 0.5)
    with pytest.raises(DivergenceError, match=r"density is zero.*HMC\(\)"):
        sampled(Density(inside, [0.5]), kernel=SGLD(0.01), steps=500, directory="langevin")
    assert sampled(Density(inside, [0.5]), kernel=HMC(), chains=8, steps=50, directory="hmc").draws("theta").min() > 0


def test_varying_intercepts_are_judged_one_by_one():
    class Intercepts(nn.Module):
        def __init__(self):
            super().__init__()
            self.county, self.floor = nn.Embedding(600, 1), nn.Linear(1, 1)

        def forward(self, x):
            return self.county(x[:, 0]) + self.floor(x[:, 1:].float())

    x = torch.stack([torch.arange(1200) % 600, torch.arange(1200) // 600], 1)
    posterior = sampled(
        BayesianModule(Intercepts(), Normal(1.0)), x, torch.randn(1200), kernel=BAOAB(3), chains=4, steps=200
    )
    parameters = posterior.summary["parameters"]
    assert len(parameters) == 602 and posterior.verdict != PASS
    assert posterior.summary["diagnostics"]["ess"] == min(entry["ess"] for entry in parameters.values())


def test_short_cycles_on_the_default_regression_do_not_pass():
    train(["sampler=csgld", "sampler.schedule.cycles=100", "hydra.run.dir=run"])
    assert summary()["verdict"] != PASS


def own_runs(kernel, count=3, steps=500, batch_size=100, **options):
    for seed in range(count):
        module = Regression(PROBLEM)
        nn.init.normal_(module.linear.weight, std=0.1)
        settings = {"prior": PROBLEM.prior, "seed": seed, "directory": f"runs/{seed}"} | options
        fit(module, PROBLEM.loader(batch_size), kernel, steps=steps, **settings)
    return Posterior.load("runs")


@pytest.mark.parametrize(
    ("kernel", "schedule", "verdict"),
    [(BAOAB(0.05, 0.6), None, PASS), (SGLD(0.25), None, "unreliable"), (SGLD(0.02), Cyclical(20), "unreliable")],
    ids=["right", "hot", "narrow"],
)
def test_single_chains_of_ones_own_module_are_judged_together(kernel, schedule, verdict):
    pooled = own_runs(kernel, schedule=schedule)
    assert pooled.verdict == verdict, said(pooled)
    assert all(own["verdict"] != PASS for own in pooled.summary["runs"])


def test_networks_are_pooled_and_judged_on_held_out_data():
    x = torch.randn(12, 2)

    def run(seed, **options):
        model = BayesianModule(nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)), Categorical(), Gaussian(0.5))
        return sampled(model, x, x.argmax(1), kernel=BAOAB(0.4, 0.7), steps=600, samples=150, seed=seed, **options)

    assert "judged on validation" in said(run(0, chains=4))
    for seed in (1, 2, 3):
        assert run(seed, validation=(x, x.argmax(1)), directory=f"runs/{seed}").verdict == NOT_SHOWN
    assert Posterior.load("runs").verdict == PASS


def test_runs_with_no_seed_differ_and_runs_with_one_seed_do_not_pool():
    first, second = (regression(seed=None, steps=20, directory=name).draws("weight") for name in "ab")
    assert not torch.equal(first, second) and Posterior.load("a", "b").num_chains == 16
    regression(steps=20, directory="c"), regression(steps=20, directory="d")
    with pytest.raises(StoreError, match="the same draws"):
        Posterior.load("c", "d")


@pytest.mark.parametrize(
    ("options", "words"), [({"kernel": SGLD(0.2)}, "is unreliable.*too hot"), ({"temperature": 0.1}, "temperature 0.1")]
)
def test_a_wrong_run_says_so_at_every_door(options, words):
    posterior, model = regression(**options), PROBLEM.bayesian()
    regression(**options, seed=1, directory="other")
    doors = [
        lambda: Posterior.load("run"),
        lambda: Posterior.load("run", "other"),
        lambda: posterior.thinned(8).predict(model, PROBLEM.x),
        lambda: posterior.outputs(model, PROBLEM.x),
        lambda: posterior.score(model, (PROBLEM.x, PROBLEM.y)),
        lambda: posterior.as_module(model),
        posterior.to_arviz,
    ]
    for door in doors:
        with pytest.warns(VerdictWarning, match=words):
            door()
    assert posterior.predict(model, PROBLEM.x).verdict == posterior.verdict == summary()["verdict"]
    with warnings.catch_warnings():
        warnings.simplefilter("error", VerdictWarning)
        regression(directory="right").predict(model, PROBLEM.x)


@pytest.mark.parametrize(
    ("log_prob", "mean"),
    [(D.Gamma(2.0, 1.0).log_prob, 2.0), (lambda theta: 0.0 if 0 < theta < 3 else -float("inf"), 1.5)],
    ids=["a torch distribution", "a branch"],
)
def test_other_ways_of_writing_a_bounded_density(log_prob, mean):
    draws = sampled(Density(log_prob, [1.0]), steps=300, chains=8).draws("theta")
    assert draws.min() > 0 and errors_from(draws.mean(1), mean) < 4 < errors_from(draws.mean(1), 0)
