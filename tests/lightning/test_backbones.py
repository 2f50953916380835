"""Adapters and heads on a frozen backbone, and parameters that are not float32."""

import shutil
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from helpers import Classifier, Conjugate, assert_same_draws, class_data, class_loader, errors_from, fit
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from sgmcmc import BAOAB, HMC, SGHMC, SGLD, BayesianModule, Gaussian, Normal
from sgmcmc.errors import SettingError

both_packages = pytest.mark.parametrize("package", [pl, lightning.pytorch], ids=lambda package: package.__name__)


def adapted(package=pl, width=640, dtype=torch.float32):
    class Adapted(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.stem, self.body = (
                nn.Linear(4, width).requires_grad_(False),
                nn.Linear(width, width).requires_grad_(False),
            )
            self.down, self.up = nn.Linear(width, 2, bias=False), nn.Linear(2, width, bias=False)
            self.head, self.addresses = nn.Linear(width, 3), set()
            nn.init.zeros_(self.up.weight)

        def forward(self, x):
            self.addresses.add(self.body.weight.data_ptr())
            hidden = self.stem(x.to(self.stem.weight)).tanh()
            return self.head((self.body(hidden) + self.up(self.down(hidden))).tanh()).float()

        training_step, configure_optimizers = Classifier.training_step, Classifier.configure_optimizers

    return Adapted().to(dtype)


def test_the_default_prior_is_centred_on_the_start_and_scaled_to_each_layer():
    module = adapted(width=400)
    nn.init.normal_(module.head.weight)  # As training leaves it: beyond the bounds of torch's initialisation.
    module.training_step = lambda batch: 0 * module(batch[0]).sum()
    before = {name: p.detach().clone() for name, p in module.named_parameters()}
    posterior = fit(module, class_loader(), BAOAB(0.05, 0.3), steps=30, samples=1)
    assert posterior.target["prior"] == "Gaussian(std=0.029, mean='initial')"
    for name in ("down.weight", "up.weight", "head.weight"):
        assert errors_from((posterior.draws(name) - before[name]).square(), 0.029**2) < 4
    assert errors_from(posterior.draws("down.weight").square(), 0.029**2) > 4


@pytest.mark.parametrize(
    ("parameters", "std"),
    [("head.*", 1.0), (["up.*", "head.*"], (0.029, 1.0)), (["up.*", "head.bias"], (0.029, 0.1))],
    ids=str,
)
def test_a_head_that_is_alone_or_untrained_gets_a_wide_prior(parameters, std):
    posterior = fit(adapted(width=400), class_loader(), SGLD(0.01), steps=2, parameters=parameters)
    assert posterior.target["prior"] == repr(Gaussian(std, "initial"))


def test_a_model_with_a_few_frozen_numbers_keeps_the_standard_normal():
    module = Classifier()
    module.net.head.requires_grad_(False)
    assert fit(module, class_loader(), SGLD(0.01), steps=2).target["prior"] == repr(Gaussian())


@both_packages
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_backbone_is_stored_once_shared_by_all_chains_and_keeps_its_type(dtype, package):
    module = adapted(package, 800, dtype)
    size, address = module.body.weight.nbytes, module.body.weight.data_ptr()
    posterior = fit(module, class_loader(), None, steps=120, chains=3, samples=2, package=package)
    large = [path.name for path in Path("run").rglob("*") if path.stat().st_size >= size]
    assert large == ["fixed.safetensors"] and Path("run/samples", *large).stat().st_size < 1.05 * size
    assert module.addresses == {address} and {parameter.dtype for parameter in module.parameters()} == {dtype}
    assert posterior.runs[0].fixed()["body.weight"].dtype == dtype
    x, y = class_data().tensors
    assert (posterior.outputs(module, x).softmax(-1).mean((0, 1)).argmax(1) == y).float().mean() > 0.8


def test_a_checkpoint_without_its_backbone_resumes_from_the_stored_one():
    def run(seed, directory, epochs, **options):
        torch.manual_seed(seed)
        return fit(adapted(), class_loader(), SGHMC(0.01), epochs=epochs, chains=2, directory=directory, **options)

    run(0, "first", 1)
    shutil.copytree("first", "second")
    shutil.copy("first/resume.ckpt", "moved.ckpt")
    with pytest.raises(SettingError, match="frozen weights"):
        run(1, "first", 2, ckpt_path="moved.ckpt")
    assert_same_draws(run(1, "second", 2, ckpt_path="second/resume.ckpt"), run(0, "first", 2, ckpt_path="moved.ckpt"))


class Complex(nn.Module):
    """Conjugate's two weights for each output, as the parts of one number. The odd scalar misaligns them."""

    def __init__(self, outputs, dtype=torch.complex64):
        super().__init__()
        self.unused, self.weight = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(outputs, dtype=dtype))

    def forward(self, x):
        return (torch.view_as_complex(x)[:, None].conj() * self.weight).real


def complex_module(problem, package, **options):
    class Theirs(package.LightningModule):
        def training_step(self, batch, index):
            return F.mse_loss(self.net(batch[0]), batch[1]) / (2 * problem.sigma**2)

        configure_optimizers = Classifier.configure_optimizers

    module = Theirs()
    module.net = Complex(problem.y.shape[1], **options)
    return module


@pytest.mark.parametrize("package", [pl, lightning.pytorch, None], ids=["pl", "lightning", "resident"])
@pytest.mark.parametrize("kernel", [BAOAB(0.2, 0.7), HMC(epsilon=0.015, leapfrog_steps=4)], ids=["baoab", "hmc"])
def test_complex_parameters_have_the_posterior_of_their_parts(kernel, package):
    problem = Conjugate(outputs=60)
    module = complex_module(problem, package) if package else BayesianModule(Complex(60), Normal(problem.sigma))
    kernel, steps = (kernel, 40) if kernel.proposes else (kernel if package else BAOAB(0.2 / 60, 0.7), 250)
    options = {"chains": 2, "prior": problem.prior, "burn_in": 0.4, "package": package or pl}
    posterior = fit(module, problem.loader(), kernel, steps=steps, **options)
    white = (torch.view_as_real(posterior.draws(posterior.names[1])) - problem.mean) @ torch.linalg.cholesky(
        problem.precision
    )
    squares = white.square().mean((0, 1))
    assert errors_from(squares, 1.02) < 4 < errors_from(squares, 1.4)
    assert list(module.parameters())[1].dtype == torch.complex64


def test_complex128_is_refused_by_name():
    problem = Conjugate(outputs=2)
    loader = DataLoader(TensorDataset(problem.x.double(), problem.y.double()), 50)
    with pytest.raises(SettingError, match="complex128"):
        fit(complex_module(problem, pl, dtype=torch.complex128), loader, SGLD(0.01), steps=2)
