"""Any function to a distribution as a likelihood, and the named ones against SciPy."""

import numpy as np
import pytest
import torch
import torch.distributions as D
from helpers import Named, errors_from, independent_draws, sampled
from scipy import stats
from torch import nn
from torch.nn import functional as F

from sgmcmc import (
    SGLD,
    BayesianModule,
    Bernoulli,
    Categorical,
    Heteroscedastic,
    NegativeBinomial,
    Normal,
    Poisson,
    StudentT,
)
from sgmcmc.errors import SettingError

OUTPUT = torch.tensor([[0.3, -1.0], [1.2, 0.4], [-0.5, 2.0]])
COUNTS = torch.tensor([[0, 1], [1, 0], [1, 1]])


@pytest.mark.parametrize(
    ("likelihood", "exact"),
    [
        (Normal(0.5, 1e9, 2.0), lambda y: stats.norm.logpdf(y, 1e9 + 2 * OUTPUT.double(), 1.0)),
        (StudentT(3, 0.5), lambda y: stats.t.logpdf(y, 3, OUTPUT, 0.5)),
        (Poisson(2.0), lambda y: stats.poisson.logpmf(y, 2 * OUTPUT.exp())),
        (NegativeBinomial(), lambda y: stats.nbinom.logpmf(y, 1, 1 / (1 + OUTPUT.exp()))),
        (Bernoulli(), lambda y: stats.bernoulli.logpmf(y, OUTPUT.sigmoid())),
        (Heteroscedastic(), lambda y: stats.norm.logpdf(y, OUTPUT[:, :1], F.softplus(OUTPUT[:, 1:]))),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_named_likelihood_is_its_distribution(likelihood, exact):
    targets = COUNTS[:, :1] if isinstance(likelihood, Heteroscedastic) else COUNTS
    targets = targets.double() + 1e9 if isinstance(likelihood, Normal) else targets
    np.testing.assert_allclose(likelihood.nll(OUTPUT, targets).detach(), -exact(targets).sum(1), rtol=1e-5)


def test_logits_with_a_time_axis_say_where_their_classes_are():
    logits, labels = torch.randn(2, 4, 4), torch.tensor([[0, 3, 1, -100], [2, 2, 0, 1]])
    expected = F.cross_entropy(logits.mT, labels, reduction="none").sum(1)
    torch.testing.assert_close(Categorical(dim=-1).nll(logits, labels), expected)
    torch.testing.assert_close(Categorical(dim=1).nll(logits.mT, labels), expected)
    with pytest.raises(SettingError, match=r"Categorical\(dim=-1\)"):
        Categorical().nll(logits, labels)


def test_a_multivariate_normal_over_a_single_datum():
    covariance, y = torch.eye(5) * 0.5 + 0.5, torch.tensor([[1.0, 2, 0, 1, 3]])
    network = Named(lambda m, x: m.mu + x, mu=0.0)
    model = BayesianModule(network, lambda out: D.MultivariateNormal(out, covariance), D.Normal(0, 2))
    weights = covariance.inverse().sum(0)
    variance = 1 / (weights.sum() + 1 / 4)
    draws, mean = independent_draws(model, torch.zeros(1, 5), y).draws("mu"), variance * weights @ y[0]
    assert errors_from(draws, mean) < 4 and errors_from((draws - mean) ** 2, variance) < 4
    assert errors_from((draws - mean) ** 2, 1 / (5 + 1 / 4)) > 4  # As if the five were independent.
    with pytest.raises(SettingError, match="single datum"):
        sampled(model, torch.zeros(5), y[0], steps=50, directory="rows")


def test_a_likelihood_is_zero_where_its_arguments_are_out_of_range():
    """torch would clamp the probability, and the chain would leave (0, 1)."""
    model = BayesianModule(Named(lambda m, x: m.p + x, p=0.5), D.Bernoulli, D.Normal(0, 100))
    draws = independent_draws(model, torch.zeros(3), torch.ones(3), chains=500).draws("p")
    assert 0 <= draws.min() < draws.max() <= 1 and errors_from(draws, 0.8) < 4


def test_counts_are_predicted_scored_and_checked_from_their_distribution():
    y, x = torch.tensor([3, 7, 4, 6, 5]), torch.zeros(5)
    network = Named(lambda m, x: x, rate=1.0)
    model = BayesianModule(network, lambda out: D.Poisson(network.rate + out), D.Gamma(2.0, 1.0))
    posterior, exact = sampled(model, x, y, steps=600), stats.nbinom(27, 6 / 7)
    found = posterior.predict(model, x, quantiles=[0.1, 0.5, 0.93])
    assert [values.unique().tolist() for values in found.quantiles.values()] == [
        [q] for q in exact.ppf([0.1, 0.5, 0.93])
    ]
    assert [found.mean[0], found.sd[0], found.epistemic[0]] == pytest.approx([4.5, exact.std(), 27**0.5 / 6], rel=0.05)
    assert posterior.as_module(model)(x)[0].item() == pytest.approx(found.mean[0].item(), rel=1e-4)
    scores = posterior.score(model, (x, y))
    assert scores == pytest.approx({"nll": -exact.logpmf(y).mean(), "rmse": 1.5, "coverage": 1}, rel=0.02)
    assert errors_from(posterior.predictive_draws(model, x[:1]) <= 4, exact.cdf(4)) < 4
    tree = posterior.to_arviz(model, (x, y))
    assert tree["log_likelihood"]["y"].shape == tree["posterior_predictive"]["y"].shape == (16, 200, 5)
    with pytest.raises(SettingError, match="predicting needs the likelihood"):
        posterior.predict(network, x)
    with pytest.raises(SettingError, match="two likelihoods"):
        posterior.predict(model, x, Poisson())


STRAY = nn.Parameter(torch.ones(()))


@pytest.mark.parametrize(
    ("likelihood", "targets", "message"),
    [
        (Poisson(), torch.tensor([1.0] * 39 + [2.5]), "2.5 is impossible under Poisson"),
        (D.Exponential, -torch.ones(40), "impossible under Exponential"),
        (Categorical(), torch.full([40], 0.95), "0.95 is no class"),
        (Normal(), torch.zeros(40, 3), r"shape \[8, 1\].*\[8, 3\]"),
        (lambda out: -out, torch.zeros(40), "must return a torch distribution"),
        (lambda out: D.Normal(out, STRAY), torch.zeros(40), "no part of the module"),
        (F.mse_loss, torch.zeros(40), "likelihood must be"),
        (Poisson, torch.zeros(40), "likelihood must be"),
    ],
)
def test_what_does_not_fit_a_likelihood_is_refused_by_name(likelihood, targets, message):
    with pytest.raises(SettingError, match=message):
        sampled(
            BayesianModule(nn.Linear(1, 1), likelihood), torch.ones(40, 1), targets, kernel=SGLD(0.01), batch_size=8
        )


def test_a_float64_network_takes_a_named_likelihood_and_predicts_with_no_other():
    x, model = torch.randn(9, 1), BayesianModule(nn.Linear(1, 1).double(), Normal())
    posterior = sampled(model, x, x, kernel=SGLD(0.01), steps=9)
    assert posterior.draws("sigma").dtype == torch.float64
    with pytest.raises(SettingError, match="not the model that was sampled: its likelihood is StudentT"):
        posterior.predict(BayesianModule(nn.Linear(1, 1), StudentT()), x)


def test_a_distribution_with_no_mean_is_served_from_draws_and_one_with_no_draws_is_named():
    def shifted(out):
        return D.TransformedDistribution(D.Normal(out, 0.1), D.AffineTransform(5.0, 1.0))

    x, model = torch.zeros(9), BayesianModule(Named(lambda m, x: m.a + x, a=0.0), shifted)
    posterior = sampled(model, x, x + 6, kernel=SGLD(0.003), steps=60)
    assert posterior.as_module(model)(x).tolist() == pytest.approx([1 + 5] * 9, abs=0.05)
    silent = BayesianModule(
        model.network, lambda out: type("Censored", (D.Distribution,), {"arg_constraints": {}})(out.shape)
    )
    with pytest.raises(SettingError, match=r"give Censored a sample\(\)"):
        posterior.predict(silent, x)
