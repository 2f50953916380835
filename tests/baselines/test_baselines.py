import pytest
import torch
from helpers import (
    Classifier,
    Conjugate,
    Regression,
    bayesian_classifier,
    class_data,
    class_loader,
    errors_from,
    fit,
    summary,
)
from torch import nn

from sgmcmc import SGD, SWAG, VI, BayesianModule, Categorical, Cyclical, MCDropout

DECAY = Cyclical(1, exploration=0)


@pytest.mark.parametrize("resident", [True, False])
def test_vi_finds_the_mean_field_optimum(resident):
    problem = Conjugate()
    problem.x[:, 1] += 1.5 * problem.x[:, 0]  # Correlated, so that the optimum is well inside the marginals.
    precision = problem.x.T @ problem.x / problem.sigma**2 + torch.eye(2) / 0.1**2
    mean = torch.linalg.solve(precision, problem.x.T @ problem.y / problem.sigma**2).T
    module, prior = (problem.bayesian(), None) if resident else (Regression(problem), problem.prior)
    posterior = fit(module, problem.loader(50), VI(0.002), schedule=DECAY, steps=1500, prior=prior)
    squares = (posterior.draws(posterior.names[0]) - mean).square().mean((0, 1))
    assert (squares * precision.diagonal()).mean().item() == pytest.approx(1, abs=0.04)
    assert (squares / precision.inverse().diagonal()).mean() < 0.6 and "approximate" in summary()["verdict"]


def test_swag_draws_have_the_iterates_mean_and_covariance():
    problem = Conjugate(outputs=1)
    draws = fit(problem.bayesian(), problem.loader(5), SWAG(0.02, 0.5), steps=3200, samples=3000).draws("weight")[
        0, :, 0
    ]
    iterates = torch.cat(
        torch.load("run/resume.ckpt", "cpu")["callbacks"]["Sampler"]["adapters"]["SwagCollector"]["iterates"]
    )
    covariance = (iterates.T.cov() + iterates.var(0).diag()) / 2
    white = (draws - iterates.mean(0)) @ torch.linalg.cholesky(covariance.inverse())
    assert len(iterates) == 20 and errors_from(white, 0) < 4 and errors_from(white.square(), 1) < 4
    assert errors_from(white.prod(1), 0) < 4


@pytest.mark.parametrize(("make", "prefix"), [(bayesian_classifier, "network"), (Classifier, "net")])
def test_batchnorm_statistics_are_refreshed_for_unvisited_weights(make, prefix):
    posterior = fit(make(), class_loader(batch_size=60), VI(0.01, initial_sd=0.5), steps=20, samples=3)
    states = next(posterior.runs[0].states(range(3)))
    expected = states[f"{prefix}.body.0.weight"] @ class_data().tensors[0].mean(0) + states[f"{prefix}.body.0.bias"]
    torch.testing.assert_close(states[f"{prefix}.body.1.running_mean"], expected, atol=0.01, rtol=0)


def test_dropout_draws_have_the_law_of_the_network_with_dropout_on():
    module = BayesianModule(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 3)), Categorical())
    x = class_data().tensors[0][:1]
    outputs = fit(module, class_loader(), MCDropout(1e-9), steps=1500, samples=1400).outputs(module, x)[0, :, 0, 0]
    expected = module.train()(x.expand(200_000, -1))[:, 0].detach()
    assert (
        errors_from(outputs, expected.mean()) < 4 and errors_from((outputs - expected.mean()) ** 2, expected.var()) < 4
    )


def test_ensembles_and_snapshots_keep_each_chains_and_cycles_end():
    posterior = fit(bayesian_classifier(), class_loader(), SGD(0.1), schedule=Cyclical(3), steps=30, chains=2)
    assert posterior.steps.tolist() == [[10, 20, 30]] * 2 and summary()["gradients"] == 60
