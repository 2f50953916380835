"""`sgmcmc.sample`, with nothing tuned."""

import inspect

import numpy as np
import pytest
import torch
import torch.distributions as D
from helpers import Conjugate, Named, Regression, assert_same_draws, fit, said, sampled
from torch import nn

from sgmcmc import SGLD, BayesianModule, Normal, Sampler
from sgmcmc.errors import SettingError
from sgmcmc.lightning.one_call import SamplerKeywords


def assert_right(posterior, draws, mean, sd):
    found_sd, found_mean = torch.std_mean(draws.flatten(0, 1), 0)
    assert ((found_mean - mean).abs() < 0.15 * sd).all() and ((found_sd / sd - 1).abs() < 0.1).all()
    assert posterior.verdict == "no problem found" and posterior.summary["diagnostics"]["ess"] >= 2000, said(posterior)


def test_a_beta_bernoulli():
    model = BayesianModule(Named(lambda m, x: m.p, p=0.0), D.Bernoulli, D.Beta(1.0, 1.0))
    posterior, exact = sampled(model, np.arange(20), np.arange(20) < 2), D.Beta(3.0, 19.0)
    assert_right(posterior, posterior.draws("p"), exact.mean, exact.stddev)
    assert posterior.predict(model, torch.zeros(3)).probabilities.tolist() == pytest.approx([3 / 22] * 3, rel=0.05)


def test_a_dirichlet_categorical():
    y = torch.tensor([0] * 9 + [1] * 3 + [3])
    model = BayesianModule(Named(lambda m, x: m.p, p=torch.zeros(4)), D.Categorical, D.Dirichlet(torch.ones(4)))
    posterior, exact = sampled(model, y, y), D.Dirichlet(y.bincount() + 1.0)
    assert_right(posterior, posterior.draws("p"), exact.mean, exact.stddev)


def test_until_ess_stops_at_the_goal_or_the_budget_and_resumes_to_a_higher_one(monkeypatch):
    monkeypatch.setattr("sgmcmc.sampling.planning.FIRST_STEPS", 100)
    problem = Conjugate(outputs=1)

    def run(directory, wanted, steps=3000, **options):
        settings = {"steps": steps, "chains": 4, "until_ess": wanted, "directory": directory} | options
        return fit(problem.bayesian(), problem.loader(100), SGLD(0.03), **settings)

    first = run("run", 150).summary
    assert 100 < first["steps"] < 3000 and first["diagnostics"]["ess"] >= 150 and first["verdict"] == "no problem found"
    assert run("run", 400, ckpt_path="run/resume.ckpt").summary["diagnostics"]["ess"] >= 400
    short = run("short", 400, steps=200)
    assert short.finished and short.summary["steps"] == 200 and "where 400 were wanted" in said(short)
    own = fit(Regression(problem), problem.loader(100), SGLD(0.03), steps=3000, until_ess=40, directory="own")
    assert own.finished and own.summary["steps"] < 3000 and own.summary["diagnostics"]["ess"] >= 40


def test_arrays_tensors_and_a_loader_give_one_chain():
    problem, options = Conjugate(outputs=2), {"kernel": SGLD(0.01), "epochs": 2}
    arrays = sampled(problem.bayesian(), problem.x.double().numpy(), problem.y.tolist(), batch_size=32, **options)
    assert_same_draws(arrays, sampled(problem.bayesian(), problem.loader(32), directory="b", **options), atol=1e-6)
    assert arrays.summary["steps"] == 8


def test_it_takes_every_keyword_of_sampler():
    assert set(SamplerKeywords.__annotations__) == set(inspect.signature(Sampler).parameters)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((torch.ones(3, 1), torch.ones(4)), {}, "x has 3 rows and y has 4"),
        ((torch.ones(3, 1),), {}, "y must be numbers"),
        (((torch.ones(3), torch.ones(3)), torch.ones(2)), {}, "Join several inputs"),
        ((torch.ones(3, 1), [1, np.nan, 2]), {}, "y is not finite in row 1"),
        ((Conjugate().loader(),), {"batch_size": 2}, "its own targets and batch size"),
        ((torch.ones(3, 1), torch.ones(3)), {"steps": 5, "epochs": 5}, "not both"),
        ((torch.ones(3, 1), torch.ones(3)), {"chains": 10**6}, "chains must be at most 100,000"),
        ((torch.ones(3, 1), torch.ones(3)), {"samples": 10**10, "steps": 10**11}, "samples must be at most"),
    ],
)
def test_a_mistake_is_named(data, options, message):
    with pytest.raises(SettingError, match=message):
        sampled(BayesianModule(nn.Linear(1, 1), Normal()), *data, **options)


@pytest.mark.parametrize(
    ("first", "batch_size", "cause"),
    [
        (nn.Hardtanh(-0.1, 0.1, inplace=True), 10, "changes its input in place"),
        (nn.Dropout(inplace=True), 30, "changes its input in place"),
        (nn.Embedding(2, 1, max_norm=1.0), 10, "max_norm"),
    ],
    ids=str,
)
def test_a_layer_that_changes_the_data_or_its_weights_is_refused_and_the_data_are_kept(first, batch_size, cause):
    x = torch.ones(30, 1)
    model = BayesianModule(nn.Sequential(first, nn.Linear(1, 1)), Normal())
    with pytest.raises(SettingError, match=cause):
        sampled(model, x, torch.randn(30), steps=50, batch_size=batch_size)
    assert (x == 1).all()


@pytest.mark.parametrize(("units", "advised"), [({}, True), ({"offset": 100, "unit": 20}, False)])
def test_a_network_whose_targets_are_far_from_a_standard_scale_is_told_the_cure(units, advised):
    model = BayesianModule(nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)), Normal(**units))
    posterior = sampled(model, torch.randn(30, 1), 100 + 20 * torch.tensor([-1.0, 1.0] * 15), steps=50)
    assert any("Normal(offset=100, unit=20.3)" in line for line in posterior.summary["advice"]) == advised
