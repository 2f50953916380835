"""Plain LightningModules under Sampler(), with no setting but the prior."""

import json
import tempfile
import time

import pytorch_lightning as pl
import torch
import torch.distributions as D
from references.agreement import report
from references.models import by_quadrature, joined, reference
from shared import quiet_trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from sgmcmc import SGHMC, Gaussian, Sampler
from sgmcmc.compat import quiet_lightning

STEPS, BATCH = 3000, 32


class Module(pl.LightningModule):
    def __init__(self, loss, **parts):
        super().__init__()
        self.loss = loss
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else nn.Parameter(torch.as_tensor(part)))

    def training_step(self, batch, batch_idx):
        loss = self.loss(self, *batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def sampled(module, tensors, folder, kernel=None, steps=STEPS, **options):
    sampler = Sampler(kernel, directory=tempfile.mkdtemp(dir=folder), verbose=False, **options)
    quiet_trainer(steps, sampler).fit(module, DataLoader(TensorDataset(*tensors), BATCH, shuffle=True))
    return sampler.posterior


def one_parameter(models, folder):
    y = (torch.arange(200) < 40).float()
    truth = by_quadrature(lambda theta: 40 * theta - 200 * F.softplus(theta) - theta**2 / 2, (-4, 1))
    module = Module(lambda m, y: F.binary_cross_entropy_with_logits(m.theta.expand_as(y), y), theta=0.0)
    return sampled(module, [y], folder), joined("theta"), truth


def epilepsy(models, folder):
    data = models["epilepsy"]["data"]
    module = Module(lambda m, x, y: F.poisson_nll_loss(m.linear(x)[:, 0], y), linear=nn.Linear(4, 1))
    posterior = sampled(module, [torch.tensor(data["X"]), torch.tensor(data["y"]).float()], folder, prior=Gaussian(2.5))
    return posterior, joined("linear.bias", "linear.weight"), reference(models["epilepsy"])


def ark(models, folder):
    windows = torch.tensor(models["arK"]["data"]["y"]).unfold(0, 6, 1)
    module = Module(
        lambda m, x, y: -D.Normal(m.lags(x)[:, 0], m.sigma).log_prob(y).mean(), lags=nn.Linear(5, 1), sigma=1.0
    )
    prior = {"sigma": D.HalfCauchy(2.5), "*": Gaussian(10.0)}
    posterior = sampled(module, [windows[:, :5].flip(1), windows[:, 5]], folder, prior=prior)
    return posterior, joined("lags.bias", "lags.weight", "sigma"), reference(models["arK"])


def radon(models, folder):
    def loss(m, county, floor, y):
        return -D.Normal(m.a[county - 1] + m.beta * floor, m.sigma_y).log_prob(y).mean()

    data = [torch.tensor(models["radon"]["data"][name]) for name in ("county_idx", "floor_measure", "log_radon")]
    module = Module(loss, a=torch.zeros(85), mu=0.0, beta=0.0, sigma_a=1.0, sigma_y=1.0)
    prior = {"a": lambda p: D.Normal(p["mu"], p["sigma_a"]), "sigma_*": D.HalfNormal(1.0), "*": Gaussian(10.0)}
    posterior = sampled(module, data, folder, prior=prior)
    return posterior, joined("a", "mu", "beta", "sigma_a", "sigma_y"), reference(models["radon"])


def convolution(folder):
    """The NLL of the posterior average for each image, summed over its pixels."""
    images = torch.randn(256, 1, 8, 8)
    with torch.no_grad():
        labels = D.Categorical(logits=20 * nn.Conv2d(1, 3, 3)(images).movedim(1, -1)).sample()

    def loss(m, x, y):
        return F.cross_entropy(m.conv(x), y, reduction="none").sum((1, 2)).mean()

    for name, kernel in [("untuned", None), ("SGHMC(0.01)", SGHMC(0.01))]:
        posterior = sampled(Module(loss, conv=nn.Conv2d(1, 3, 3)), [images[:128], labels[:128]], folder, kernel, 400)
        draws = zip(*(posterior.draws(f"conv.{part}").flatten(0, 1) for part in ("weight", "bias")), strict=True)
        average = sum(F.conv2d(images[128:], *draw).softmax(1) for draw in draws) / posterior.summary["samples"]
        print(
            f"convolution, {name}: held-out NLL {36 * F.nll_loss(average.log(), labels[128:]):.3f}; {posterior.verdict}"
        )


def check(path, names, seed):
    models = json.loads(path.read_text())
    cases = {"one_parameter": one_parameter, "epilepsy": epilepsy, "arK": ark, "radon": radon}
    pl.seed_everything(seed, verbose=False)
    with tempfile.TemporaryDirectory() as folder, quiet_lightning():
        for name in names or [*cases, "convolution"]:
            started = time.process_time()
            if name == "convolution":
                convolution(folder)
            else:
                report(name, *cases[name](models, folder), time.process_time() - started)
