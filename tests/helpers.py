"""Small problems with exact answers, and modules written as a stranger would write them."""

import json
import os
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from sgmcmc import BayesianModule, Categorical, Gaussian, Normal, Posterior, Sampler, sample

ROOT = Path(__file__).parents[1]
real_data = pytest.mark.skipif("SGMCMC_DATA" not in os.environ, reason="SGMCMC_DATA is not set")
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": os.environ.get("SGMCMC_TEST_ACCELERATOR", "cpu"),
}


def fit(
    module,
    loader,
    kernel,
    *,
    steps=-1,
    epochs=None,
    trainer=None,
    val=None,
    ckpt_path=None,
    package=pl,
    **options,
):
    """Sample, and return the posterior."""
    sampler = Sampler(kernel, **{"directory": "run", "seed": 0, "verbose": False} | options)
    trainer = QUIET | (trainer or {})
    trainer["callbacks"] = [sampler, *trainer.get("callbacks", [])]
    package.Trainer(max_steps=steps, max_epochs=epochs, **trainer).fit(module, loader, val, ckpt_path=ckpt_path)
    return Posterior.load(sampler.directory)


def summary(directory="run"):
    return json.loads((Path(directory) / "summary.json").read_text())


def assert_same_draws(first, second, **tolerance):
    assert torch.equal(first.steps, second.steps)
    for name in first.names + first.quantities:
        torch.testing.assert_close(first.draws(name), second.draws(name), **{"rtol": 0, "atol": 0} | tolerance)


def errors_from(values, exact):
    """How many standard errors the mean of independent values is from `exact`."""
    values = values.double().flatten()
    return abs((values.mean() - exact) / (values.std() / len(values) ** 0.5)).item()


class StepByStep(pl.Callback):
    """Sends a BayesianModule through Lightning's own loop."""

    def on_train_batch_end(self, *arguments):
        pass


class Conjugate:
    """Many independent regressions on one design, so that a short chain measures the law precisely."""

    def __init__(self, size=100, outputs=200, sigma=0.5, prior_std=0.1, mixing=None):
        random = torch.Generator().manual_seed(1)
        self.x = torch.randn(size, 2, generator=random)
        self.x = self.x if mixing is None else self.x @ mixing
        self.truth = prior_std * torch.randn(2, outputs, generator=random)
        self.y = self.x @ self.truth + sigma * torch.randn(size, outputs, generator=random)
        self.sigma, self.prior = sigma, Gaussian(prior_std)
        self.precision = self.x.T @ self.x / sigma**2 + torch.eye(2) / prior_std**2
        self.mean = torch.linalg.solve(self.precision, self.x.T @ self.y / sigma**2).T

    def loader(self, batch_size=32, **options):
        return DataLoader(TensorDataset(self.x, self.y), batch_size, **{"shuffle": True} | options)

    def network(self):
        network = nn.Linear(2, self.y.shape[1], bias=False)
        nn.init.zeros_(network.weight)
        return network

    def bayesian(self):
        return BayesianModule(self.network(), Normal(self.sigma), self.prior)

    def matches(self, posterior, temperature=1.0, bias=0.04):
        """Whitened draws have a mean square of 1, within four standard errors and the finite step's bias."""
        white = (posterior.draws(posterior.names[0]) - self.mean) @ torch.linalg.cholesky(self.precision)
        squares = white.square().mean((0, 1)).flatten() / temperature
        self.found, error = squares.mean().item(), squares.std().item() / len(squares) ** 0.5
        return abs(self.found - 1) < 4 * error + bias


def regression_class(package=pl):
    class Regression(package.LightningModule):
        def __init__(self, problem):
            super().__init__()
            self.linear, self.sigma = problem.network(), problem.sigma

        def forward(self, x):
            return self.linear(x)

        def training_step(self, batch, batch_idx):
            x, y = batch
            loss = ((self(x) - y) ** 2).sum(1).mean() / (2 * self.sigma**2)
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.5)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1)]

    return Regression


class Regression(regression_class()):
    pass


def classifier_network(dropout=0.2):
    body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(dropout))
    network = nn.Sequential()
    network.body, network.head = body, nn.Linear(8, 3)
    return network


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = classifier_network()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def bayesian_classifier(prior=None):
    return BayesianModule(classifier_network(), Categorical(), prior or Gaussian())


def class_data(size=60):
    x = torch.randn(size, 4, generator=torch.Generator().manual_seed(2))
    return TensorDataset(x, x[:, :3].argmax(1))


def class_loader(**options):
    return DataLoader(class_data(), **{"batch_size": 16, "shuffle": True} | options)


class Named(nn.Module):
    """Parameters by name, and a function of them and the inputs."""

    def __init__(self, function, **start):
        super().__init__()
        self.function = function
        for name, value in start.items():
            setattr(self, name, nn.Parameter(torch.as_tensor(value).float()))

    def forward(self, x):
        return self.function(self, x)


def prior_only(prior, **start):
    """A model whose data say nothing, with those data."""
    network = Named(lambda m, x: 0 * x + 0 * next(m.parameters()).sum(), **start)
    return BayesianModule(network, Normal(1.0), prior), torch.zeros(4), torch.zeros(4)


def sampled(*arguments, **options):
    return sample(*arguments, **{"directory": "run", "seed": 0, "verbose": False} | options)


def independent_draws(*arguments, **options):
    """The ends of many short chains."""
    return sampled(*arguments, **{"chains": 1500, "steps": 250, "burn_in": 0.7, "samples": 1} | options)


def said(posterior):
    return " ".join(posterior.summary["warnings"] + posterior.summary["advice"])
