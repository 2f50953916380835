"""Any distribution as a prior: its law, its support, and what is refused."""

import pytest
import torch
import torch.distributions as D
from helpers import (
    Conjugate,
    Named,
    Regression,
    StepByStep,
    assert_same_draws,
    errors_from,
    fit,
    independent_draws,
    prior_only,
    sampled,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sgmcmc import BAOAB, SGD, SGHMC, SGLD, BayesianModule, Categorical, Gaussian, GaussianGamma, Normal, Posterior
from sgmcmc.errors import SettingError, StoreError
from sgmcmc.model.distributions import bijection_onto
from sgmcmc.model.joint_prior import JointPrior

SHIFTED_BETA = D.TransformedDistribution(D.Beta(2.0, 4.0), D.AffineTransform(1.0, 3.0))
LAWS = {
    "positive": (D.Gamma(3.0, 2.0), 0.0, 1.5),
    "interval": (D.Uniform(-1.0, 4.0), 4.0, 1.5),
    "shifted": (SHIFTED_BETA, 0.0, 2.0),
    "heavy": (D.StudentT(5.0, 1.0, 0.5), 0.0, 1.0),
    "simplex": (D.Dirichlet(torch.tensor([4.0, 1.0, 3.0])), torch.zeros(3), 0.5),
    "covariance": (D.Wishart(torch.tensor(6.0), torch.eye(2) / 3), torch.zeros(2, 2), 2.0),
    "correlated": (D.MultivariateNormal(torch.ones(2), torch.eye(2) + 1), torch.zeros(2), 1.0),
}


def test_each_prior_has_its_law_on_its_own_scale_from_a_start_outside_it():
    model, x, y = prior_only({name: law for name, (law, *_) in LAWS.items()}, **{n: v[1] for n, v in LAWS.items()})
    posterior = independent_draws(model, x, y, steps=400, chains=800)
    for name, (law, _, mean) in LAWS.items():
        draws, exact = posterior.draws(name), law.sample([50_000]).reshape(50_000, -1)[:, 0]
        first = draws.reshape(len(draws), -1)[:, 0]
        assert law.support.check(draws).all() and law.support.check(getattr(model.network, name)).all()
        assert errors_from(first, mean) < 4 and errors_from((first - mean) ** 2, exact.var()) < 4, name
    assert errors_from(posterior.draws("positive"), 1.0) > 4  # The law without the Jacobian.


@given(st.integers(1, 4), st.integers(0, 100))
def test_the_jacobian_of_a_covariance_matrix(size, seed):
    onto = bijection_onto(D.Wishart(torch.tensor(9.0), torch.eye(size)))
    free = torch.randn(size * (size + 1) // 2, generator=torch.Generator().manual_seed(seed)).double() / 2
    jacobian = torch.autograd.functional.jacobian(lambda u: onto(u)[tuple(torch.tril_indices(size, size))], free)
    torch.testing.assert_close(onto.log_abs_det_jacobian(free, onto(free)), jacobian.slogdet()[1])
    torch.testing.assert_close(onto.inv(onto(free)), free)


def test_a_hierarchy_may_set_a_support_and_be_written_in_any_order():
    prior = {"b": lambda p: D.Uniform(0.0, 1 - p["a"]), "c": lambda p: D.Normal(p["b"], 1.0), "a": D.Beta(2.0, 2.0)}
    posterior = independent_draws(*prior_only(prior, b=0.9, c=0.0, a=0.5))
    a, b, c = map(posterior.draws, "abc")
    assert (b < 1 - a).all() and errors_from(b, 0.25) < 4 and errors_from(c, 0.25) < 4 < errors_from(c, 0)


def test_a_temperature_applies_on_the_parameters_own_scale():
    draws = independent_draws(*prior_only(D.Gamma(3.0, 2.0), a=1.0), temperature=0.5).draws("a")
    assert errors_from(draws, 5 / 4) < 4 < errors_from(draws, 6 / 4)  # Gamma(5, 4); a tempered Jacobian gives (6, 4).
    optimum = sampled(*prior_only(D.Gamma(3.0, 2.0), a=3.0), kernel=SGD(0.5), steps=100, directory="mode").draws("a")
    assert optimum.item() == pytest.approx(1.0, abs=1e-3)


@pytest.mark.parametrize("size", [2000, 20_001], ids=["any LightningModule", "a large BayesianModule"])
def test_constraints_hold_where_the_model_cannot_be_batched(size):
    model, x, y = prior_only(D.Gamma(3.0, 2.0), a=torch.ones(size))
    loader, options = DataLoader(TensorDataset(x, y), 4), {}
    if size == 2000:
        model = Regression(Conjugate(outputs=1000, sigma=1e3))
        loader, options = Conjugate(4, 1000).loader(4), {"prior": D.Gamma(3.0, 2.0)}
    posterior = fit(model, loader, BAOAB(0.1, 0.8), steps=150, samples=1, **options)
    draws = posterior.draws(posterior.names[0])
    assert errors_from(draws, 1.5) < 4 < errors_from(draws, 1.0) and torch.equal(next(model.parameters()), draws[0, 0])


def test_a_normal_distribution_takes_the_gaussians_fused_form():
    problem = Conjugate(outputs=3)

    def run(prior, directory):
        model = BayesianModule(problem.network(), Normal(0.5), prior)
        assert JointPrior(model, None).is_plain
        return fit(model, problem.loader(), SGHMC(0.003), steps=20, directory=directory)

    assert_same_draws(run(D.Normal(1.0, 0.5), "torch"), run(Gaussian(0.5, 1.0), "ours"))


def test_the_first_matching_pattern_gives_each_tensor_its_prior():
    prior = {"*bias": Gaussian(2.0), "head*": GaussianGamma(50, 50), "*": Gaussian("fan_in")}
    model, x, y = prior_only(prior, weight=torch.zeros(200, 25), head=torch.zeros(3), head_bias=torch.zeros(5000))
    posterior = sampled(model, x, y, kernel=BAOAB(0.2, 0.9), steps=300, samples=1)
    assert (
        errors_from(posterior.draws("weight") ** 2, 1 / 25) < 4
        and errors_from(posterior.draws("head_bias") ** 2, 4) < 4
    )
    assert posterior.quantities == ["precision/network.head"]


class Narrow(nn.Linear):
    def log_prior(self):
        return -self.weight.square().sum() / (2 * 0.01**2)


@pytest.mark.parametrize(
    "prior", [D.Laplace(0.0, 0.007), {"weight": D.Normal(0, 0.01)}, lambda p: D.Normal(0, 0.01), None]
)
def test_no_prior_is_replaced_by_the_default(prior):
    network = (nn.Linear if prior else Narrow)(1, 1, bias=False)
    x = torch.randn(50, 1)
    draws = sampled(BayesianModule(network, Normal(1.0), prior), x, 0 * x, steps=400).draws("weight")
    assert draws.std().item() == pytest.approx(0.01, rel=0.15) and abs(draws.mean()) < 0.002


def test_auto_keeps_a_log_prior_on_a_tensor_that_the_data_do_not_touch():
    class Theirs(Regression):
        def log_prior(self):
            return -sum(parameter.square().sum() for parameter in self.parameters()) / (2 * 0.141**2)

    module = Theirs(Conjugate(outputs=2))
    module.untouched = nn.Parameter(torch.zeros(300))
    squares = fit(module, Conjugate(outputs=2).loader(), None, steps=600).draws("untouched").square().mean((0, 1))
    assert errors_from(squares, 0.141**2) < 4 < errors_from(squares, 1.5 * 0.141**2)


@pytest.mark.parametrize("tied", [False, True])
def test_a_padding_row_stays_as_it_was_unless_another_layer_trains_it(tied):
    network = nn.Sequential(nn.Embedding(5, 3, padding_idx=1), nn.Linear(3, 5))
    network[1].weight = network[0].weight if tied else network[1].weight
    tokens, model = torch.arange(20) % 5, BayesianModule(network, Categorical())
    table = sampled(model, tokens, tokens, kernel=SGLD(0.1), steps=20, chains=2).draws("0.weight")
    assert table[:, :, 1].any() == network[0].weight[1].any() == tied and table[:, :, [0, 2, 3, 4]].all()


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({"a": Gaussian()}, "No pattern of the prior matches b"),
        ({"*": Gaussian(), "sigma": D.HalfNormal(1)}, "'sigma' matches no parameter"),
        ({"*": Gaussian(), "a": D.HalfNormal(1)}, "'a' comes after others"),
        (D.MixtureSameFamily(D.Categorical(torch.ones(2)), D.Uniform(0, torch.tensor([1.0, 3]))), "one support"),
        (D.Poisson(1.0), "Poisson cannot be a prior"),
        (D.Normal(torch.zeros(3), 1), r"has shape \[3\]"),
        (D.Dirichlet(torch.ones(3)), "Dirichlet"),
        (lambda p: D.Normal(p["a"], 1), "depends on a itself"),
        (lambda p: D.Normal(p["c"], 1), "'c', which is no parameter"),
        (lambda p: -torch.ones(()), "must return a torch distribution"),
        (D.Normal(nn.Parameter(torch.zeros(())), 1), "no part of the module"),
        (0.1, "is no prior"),
        (Gaussian, "is no prior"),
    ],
)
def test_a_prior_that_cannot_be_used_is_refused_by_name(prior, message):
    with pytest.raises(SettingError, match=message):
        sampled(*prior_only(prior, a=0.5, b=torch.zeros(2)), steps=50)


def test_a_prior_that_would_be_overlooked_is_refused():
    network = Named(lambda m, x: m.a + x, a=0.0, mu=0.0)
    stale = {"a": D.Normal(network.mu, 1.0), "mu": Gaussian()}
    with pytest.raises(SettingError, match=r"holds on to network\.mu"):
        sampled(BayesianModule(network, Normal(1.0), stale), torch.zeros(3), torch.zeros(3), steps=50)
    with pytest.raises(SettingError, match=r"network\.0 has a log_prior"):
        sampled(BayesianModule(nn.Sequential(Narrow(1, 1)), Normal(1.0)), torch.zeros(3, 1), torch.zeros(3), steps=50)
    theirs = Regression(Conjugate())
    for theirs.prior in (D.Normal(0, 1), lambda p: D.Normal(0, 1)):
        with pytest.raises(SettingError, match="The module has a `prior`"):
            fit(theirs, Conjugate().loader(), SGLD(0.01), steps=2)
    both = type("Both", (BayesianModule,), {"log_prior": lambda self: self.network.bias.sum()})
    with pytest.raises(SettingError, match="two priors"):
        JointPrior(both(Narrow(1, 1), Normal(1.0)), None)
    network.prior = Gaussian(0.01)
    assert "std=0.01" in JointPrior(BayesianModule(network, Normal(1.0)), None).text


def test_only_a_start_outside_the_support_or_on_its_edge_is_drawn_afresh():
    prior = {"a": D.LogNormal(15.0, 2.0), "b": D.Beta(2.0, 2.0), "c": D.Dirichlet(torch.ones(3))}
    start = {"a": [5e6, 1e-9, 0, -1], "b": [0.3, 0, 1], "c": [[0.2, 0.3, 0.5], [0, 0.5, 0.5], [0.5, 0.5, 0], [1, 1, 1]]}
    joint = JointPrior(prior_only(prior, **start)[0], None)
    for (name, found), kept in zip(joint.values(joint.start)[0].items(), [2, 1, 1], strict=True):
        torch.testing.assert_close(found[:kept], torch.tensor(start[name[-1]])[:kept], rtol=1e-5, atol=0)
        assert found[kept:].min() > 0.02 and joint.start[name][kept:].abs().max() <= 1


@pytest.mark.parametrize("part", ["prior", "likelihood", "model"])
def test_functions_are_compared_by_their_values_on_pooling_and_resuming(part):
    def run(directory, scale, steps=5, **options):
        scales = {"prior": 1.0, "likelihood": 1.0} | {part.replace("model", "likelihood"): scale}
        options["trainer"] = {"callbacks": [StepByStep()] * (part == "model")}
        prior, likelihood = lambda p: D.Laplace(0.0, scales["prior"]), lambda out: D.Laplace(out, scales["likelihood"])
        model = BayesianModule(nn.Linear(2, 2), likelihood, prior)
        return fit(model, Conjugate(outputs=2).loader(), SGLD(0.01), steps=steps, directory=directory, **options)

    run("a", 1.0), run("b", 1.0, seed=1), run("c", 1.01, seed=2)
    assert Posterior.load("a", "b").num_chains == 2
    with pytest.raises(StoreError, match=f"their {part}s have different values"):
        Posterior.load("a", "c")
    with pytest.raises(SettingError, match=f"different {part}"):
        run("a", 1.01, 10, ckpt_path="a/resume.ckpt")
    assert run("a", 1.0, 10, ckpt_path="a/resume.ckpt").steps.max() == 10
