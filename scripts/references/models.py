"""Small models whose posterior is known: from posteriordb's reference draws, a closed form or quadrature."""

import json
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributions as D
from references.agreement import Moments, report
from references.fixtures import Named
from scipy import special
from torch import nn

from sgmcmc import BayesianModule, Categorical, Density, Flat, Gaussian, Normal, Poisson, StudentT, sample
from sgmcmc.compat import quiet_lightning


@dataclass
class Problem:
    """`make` gives a fresh model. `read` gives, from a posterior, the draws [chain, draw, number] that are known."""

    make: Callable
    x: torch.Tensor | None
    y: torch.Tensor | None
    read: Callable
    means: np.ndarray
    sds: np.ndarray


def joined(*names):
    return lambda posterior: torch.cat([(d := posterior.draws(name)).reshape(*d.shape[:2], -1) for name in names], 2)


def by_quadrature(log_density, *axes):
    grid = torch.cartesian_prod(*(torch.linspace(*axis, 601, dtype=torch.float64) for axis in axes)).view(-1, len(axes))
    weights = log_density(*grid.T[..., None]).sum(-1).softmax(0)[:, None]
    means = (weights * grid).sum(0)
    return means.numpy(), (weights * (grid - means).square()).sum(0).sqrt().numpy()


def regression(rows, columns, correlation):
    random = np.random.default_rng(rows)
    x = random.multivariate_normal(np.zeros(columns), correlation + (1 - correlation) * np.eye(columns), rows)
    y = x @ random.normal(0, 0.5, columns) + random.normal(0, 0.7, rows)
    design, freedom = np.column_stack([x, np.ones(rows)]), rows - columns - 2
    slopes, (squares,), *_ = np.linalg.lstsq(design, y)
    variance, sigma = squares / (freedom - 2), (squares / 2) ** 0.5 / special.poch(freedom / 2 - 0.5, 0.5)
    sds = np.sqrt([*variance * np.linalg.inv(design.T @ design).diagonal(), variance - sigma**2])
    data = (torch.tensor(values).float() for values in (x, y))
    read = joined("weight", "bias", "sigma")
    return Problem(lambda: BayesianModule(nn.Linear(columns, 1), Normal(), Flat()), *data, read, [*slopes, sigma], sds)


def beta_bernoulli():
    y, law = (torch.arange(24) % 12 == 0).float(), D.Beta(3.0, 23.0)

    def make():
        return BayesianModule(Named(lambda m, x: m.p.expand(len(x)), p=0.5), D.Bernoulli, D.Beta(1.0, 1.0))

    return Problem(make, torch.arange(24), y, joined("p"), [law.mean], [law.stddev])


def dirichlet_categorical():
    y = torch.tensor([0] * 14 + [1] * 7 + [2] * 2 + [3])[torch.randperm(24, generator=torch.Generator().manual_seed(0))]
    law = D.Dirichlet(y.bincount() + 1.0)

    def make():
        network = Named(lambda m, x: m.p.expand(len(x), -1), p=torch.full([4], 0.25))
        return BayesianModule(network, D.Categorical, D.Dirichlet(torch.ones(4)))

    return Problem(make, torch.arange(24), y, joined("p"), law.mean.numpy(), law.stddev.numpy())


def gamma_poisson():
    y, law = torch.tensor([0, 0, 1, 0, 0, 0, 0, 1.0] * 2), D.Gamma(4.5, 17.0)

    def make():
        return BayesianModule(Named(lambda m, x: m.rate.expand(len(x)), rate=1.0), D.Poisson, D.Gamma(0.5, 1.0))

    return Problem(make, torch.arange(16), y, joined("rate"), [law.mean], [law.stddev])


def nearly_separated():
    """A logistic regression, whose slope is skewed."""
    x = torch.linspace(-2, 2, 24)[torch.randperm(24, generator=torch.Generator().manual_seed(0))]
    y = ((x > 0.2) ^ (x.abs() < 0.1)).long()

    def log_density(slope, bias):
        return D.Bernoulli(logits=slope * x + bias).log_prob(y.double()) - (slope**2 + bias**2) / (2 * 9 * len(x))

    truth = by_quadrature(log_density, (-2, 18), (-8, 8))
    read = joined("weight", "bias")
    return Problem(lambda: BayesianModule(nn.Linear(1, 1), Categorical(), Gaussian(3)), x[:, None], y, read, *truth)


def robust_location():
    y = torch.tensor([-0.4, 0.3, 8.0, 0.9, -1.2, 0.1, 0.5, -0.2, 1.4, -6.0, 0.2, 0.7])

    def log_density(mu, sigma):
        return D.StudentT(3.0, mu, sigma).log_prob(y) - (mu**2 / 50 + sigma**2 / 8) / len(y)

    def make():
        network = Named(lambda m, x: m.mu.expand(len(x)), mu=0.0)
        return BayesianModule(network, StudentT(3, D.HalfNormal(2.0)), Gaussian(5))

    return Problem(make, torch.arange(12), y, joined("mu", "sigma"), *by_quadrature(log_density, (-5, 5), (0.05, 8)))


def two_modes():
    """Only the parameter's square is seen, and the prior favours one sign."""
    y = 2 + torch.randn(32, generator=torch.Generator().manual_seed(0))
    truth = by_quadrature(lambda theta: -((y - theta**2) ** 2) / 2 - (theta - 0.3) ** 2 / (2 * len(y)), (-3, 3))

    def make():
        network = Named(lambda m, x: m.theta.square().expand(len(x)), theta=0.1 * torch.randn(()))
        return BayesianModule(network, Normal(1.0), Gaussian(1, 0.3))

    return Problem(make, torch.arange(32), y, joined("theta"), *truth)


def density(log_prob, start, *axes):
    truth = by_quadrature(lambda *parts: log_prob(torch.cat(parts, -1)).reshape(len(parts[0]), -1), *axes)
    return Problem(lambda: Density(log_prob, start), None, None, joined("theta"), *truth)


def mixture(theta):
    return torch.logaddexp(np.log(0.3) - (theta + 4) ** 2 / 2, np.log(0.7) - (theta - 4) ** 2 / 2)


def banana(theta):
    return -(theta[..., 0] ** 2) / 2 - (theta[..., 1] - theta[..., 0] ** 2 / 2) ** 2 / 2


def unit_interval(theta):
    return torch.where((theta > 0) & (theta < 1), -2 * theta, -torch.inf)


def reference(entry):
    return Moments.of_entries(entry["posterior"].values())


def eight_schools(entry, centred):
    y, sigma = (torch.tensor(entry["data"][name]).float() for name in ("y", "sigma"))
    prior = {"mu": D.Normal(0, 5), "tau": D.HalfCauchy(5)}
    prior["theta"] = (lambda p: D.Normal(p["mu"], p["tau"])) if centred else D.Normal(0, 1)

    def forward(m, school):
        return (m.theta if centred else m.mu + m.tau * m.theta)[school], sigma[school]

    def read(posterior):
        theta, (mu, tau) = posterior.draws("theta"), joined("mu", "tau")(posterior).split(1, 2)
        return torch.cat([theta if centred else mu + tau * theta, mu, tau], 2)

    def make():
        return BayesianModule(Named(forward, mu=0.0, tau=1.0, theta=torch.zeros(8)), lambda out: D.Normal(*out), prior)

    return Problem(make, torch.arange(8), y, read, *reference(entry))


def autoregression(entry):
    series = torch.tensor(entry["data"]["y"])
    prior = {"sigma": D.HalfCauchy(2.5), "*": D.Normal(0, 10)}

    def make():
        network = Named(lambda m, x: (m.alpha + x @ m.beta, m.sigma), alpha=0.0, beta=torch.zeros(5), sigma=1.0)
        return BayesianModule(network, lambda out: D.Normal(*out), prior)

    lags = series.unfold(0, 5, 1)[:-1].flip(1)
    return Problem(make, lags, series[5:], joined("alpha", "beta", "sigma"), *reference(entry))


def epilepsy(entry):
    x, y = torch.tensor(entry["data"]["X"]), torch.tensor(entry["data"]["y"])
    read = joined("bias", "weight")
    return Problem(lambda: BayesianModule(nn.Linear(4, 1), Poisson(), D.Normal(0, 2.5)), x, y, read, *reference(entry))


def radon(entry, centred=True):
    data = {name: torch.tensor(values) for name, values in entry["data"].items()}
    x = torch.stack([data["county_idx"] - 1, data["floor_measure"]], 1)
    of_a = (lambda p: D.Normal(p["mu"], p["sigma_a"])) if centred else D.Normal(0, 1)
    prior = {"sigma*": D.HalfNormal(1), "a": of_a, "*": D.Normal(0, 10)}
    start = {"a": torch.zeros(85), "mu": 0.0, "beta": 0.0, "sigma_a": 1.0, "sigma_y": 1.0}

    def forward(m, x):
        return (m.a if centred else m.mu + m.sigma_a * m.a)[x[:, 0]] + m.beta * x[:, 1], m.sigma_y

    def read(posterior):
        a, mu, beta, sigma_a, sigma_y = joined(*start)(posterior).split([85, 1, 1, 1, 1], 2)
        return torch.cat([a if centred else mu + sigma_a * a, mu, beta, sigma_a, sigma_y], 2)

    def make():
        return BayesianModule(Named(forward, **start), lambda out: D.Normal(*out), prior)

    return Problem(make, x, data["log_radon"], read, *reference(entry))


def funnel():
    """Neal's, in ten dimensions. Only the log variance is compared."""

    def log_prob(theta):
        level, others = theta[..., 0], theta[..., 1:]
        return -(level**2) / 18 - (others.square().sum(-1) * (-level).exp() + 9 * level) / 2

    return Problem(lambda: Density(log_prob, [0.0] * 10), None, None, lambda p: p.draws("theta")[..., :1], [0], [3])


def problems(posteriordb):
    """The half on which the verdict's thresholds were fixed, and the half that is held out."""
    entries = json.loads(posteriordb.read_text())
    fixing = {
        "regression": regression(60, 2, 0.0),
        "beta_bernoulli": beta_bernoulli(),
        "nearly_separated": nearly_separated(),
        "eight_schools_centred": eight_schools(entries["eight_schools"], centred=True),
        "eight_schools": eight_schools(entries["eight_schools"], centred=False),
        "arK": autoregression(entries["arK"]),
        "mixture": density(mixture, [0.0], (-10, 10)),
        "unit_interval": density(unit_interval, [0.5], (0, 1)),
    }
    held_out = {
        "correlated_regression": regression(400, 6, 0.7),
        "dirichlet_categorical": dirichlet_categorical(),
        "gamma_poisson": gamma_poisson(),
        "robust_location": robust_location(),
        "epilepsy": epilepsy(entries["epilepsy"]),
        "radon": radon(entries["radon"]),
        "two_modes": two_modes(),
        "banana": density(banana, [0.0, 0.0], (-6, 6), (-6, 22)),
    }
    return fixing, held_out


def check(path, names, seed):
    """`sgmcmc.sample` with no settings."""
    warnings.simplefilter("ignore")
    fixing, held_out = problems(path)
    harder = {"radon_non_centred": radon(json.loads(path.read_text())["radon"], centred=False), "funnel": funnel()}
    known = fixing | held_out | harder
    for name in names or known:
        problem, started = known[name], time.process_time()
        torch.manual_seed(1000 * seed)
        with tempfile.TemporaryDirectory() as run, quiet_lightning():
            posterior = sample(problem.make(), problem.x, problem.y, directory=run, verbose=False)
            report(name, posterior, problem.read, (problem.means, problem.sds), time.process_time() - started)
