"""The Kronecker mass: its algebra, and exact laws under it."""

import pytest
import torch
from helpers import (
    Conjugate,
    Regression,
    assert_same_draws,
    bayesian_classifier,
    class_loader,
    fit,
    summary,
)
from torch import nn

from sgmcmc import BAOAB, HMC, SGHMC, Auto, BayesianModule, Categorical, Gaussian, Normal
from sgmcmc.adapt import choices, kronecker, kronecker_tuner
from sgmcmc.adapt.kronecker import Moments, kronecker_bytes, layers, unit_mass
from sgmcmc.engine.mass import Coordinates
from sgmcmc.engine.recorded.steps import RecordedSteps
from sgmcmc.engine.weights import Weights
from sgmcmc.model.joint_prior import JointPrior

pytestmark = pytest.mark.filterwarnings("ignore:The verdict")  # Runs this short pin the law, but not each weight.


def weights_of(*modules, chains=1):
    return Weights(JointPrior(nn.Sequential(*modules), Gaussian(), True), chains)


def correlated(size=200):
    """The inputs' correlation is 0.95."""
    return Conjugate(size, outputs=100, mixing=torch.tensor([[1, 0.95], [0, 0.31]]))


def test_a_bias_joins_its_matrix_and_long_sides_and_tables_stay_diagonal():
    weights = weights_of(nn.Embedding(30, 4), nn.Conv2d(2, 5, 3), nn.LayerNorm(6, bias=False), nn.Linear(3000, 2))
    assert layers(weights) == [
        ((30, 4, False), [0, 4]),
        ((5, 18, True), [5, 19]),
        ((6, 1, False), [6, 0]),
        ((2, 3000, True), [2, 0]),
    ]
    assert kronecker_bytes(weights) == 4 * (2 * (4**2 + 5**2 + 19**2 + 6**2 + 2**2) + 5 * weights.size)


def test_the_gradient_is_pulled_back_by_the_chain_rule_and_momentum_keeps_its_direction():
    torch.manual_seed(0)
    weights = weights_of(nn.Embedding(7, 4), nn.Conv1d(2, 5, 3), nn.LayerNorm(6), chains=2)
    unit, moments = unit_mass(weights).basis, Moments()
    gradient, root, u, velocity = torch.randn(4, 2, weights.size)
    moments.add(unit, gradient, rate=1)
    coordinates, momentum = Coordinates(weights.position, root, False, unit), unit.inward(velocity)
    coordinates.rotate(moments.new_basis(unit)[0], momentum)
    torch.testing.assert_close(coordinates.basis.outward(momentum), velocity)
    (exact,) = torch.autograd.grad(coordinates.weights(u.requires_grad_()), u, gradient)
    torch.testing.assert_close(coordinates.pull_back(gradient), exact)


def test_the_basis_decorrelates_gradients_with_a_kronecker_covariance():
    torch.manual_seed(0)
    basis, moments = unit_mass(weights_of(nn.Linear(2, 3))).basis, Moments()
    matrices = torch.randn(3, 3) @ torch.randn(2000, 3, 3) @ torch.randn(3, 3)
    gradients = torch.cat([matrices[..., :2].flatten(1), matrices[..., 2]], 1)
    for gradient in gradients:
        moments.add(basis, gradient[None], rate=0)
    before, after = (
        (torch.corrcoef(values.T) - torch.eye(9)).abs().max()
        for values in (gradients, moments.new_basis(basis)[0].inward(gradients))
    )
    assert after < 4 / 500**0.5 and before > 0.5  # The factors see a quarter of the gradients.


@pytest.mark.parametrize(
    ("kernel", "batch_size", "options"),
    [
        (None, 4, {"chains": 4}),
        (None, 10, {"chains": 1, "control_variates": True}),
        (None, 200, {"chains": 1}),
        (SGHMC(4e-4, noise_estimate="fisher"), 40, {"burn_in": 0.4}),
        (HMC(leapfrog_steps=3), 200, {"steps": 200, "burn_in": 0.6}),
    ],
    ids=str,
)
def test_kernels_keep_their_target_under_it(kernel, batch_size, options):
    problem = correlated()
    options = {"steps": 800, "mass": "kronecker", "samples": 40} | options
    posterior = fit(problem.bayesian(), problem.loader(batch_size), kernel, **options)
    assert problem.matches(posterior), problem.found
    assert not problem.matches(posterior, temperature=1.25)


@pytest.mark.parametrize("shape", [(40, 3), (3, 40), (30, 50)])
def test_a_long_side_is_orthogonal_and_decorrelates_its_leading_directions(shape, monkeypatch):
    monkeypatch.setattr(kronecker, "LEADING", 4)
    weights, moments = weights_of(nn.Linear(*shape, bias=False), chains=2), Moments()
    unit, vectors = unit_mass(weights).basis, torch.randn(20, 2, weights.size)
    for gradient in vectors:
        moments.add(unit, gradient, rate=0)
    basis, change = moments.new_basis(unit)
    assert any(side.shape[1] > side.shape[2] for side in basis.tensors())
    torch.testing.assert_close(basis.outward(basis.inward(vectors)), vectors)
    torch.testing.assert_close(basis.inward(vectors).norm(dim=2), vectors.norm(dim=2))
    torch.testing.assert_close(change.inward(vectors), basis.inward(vectors))
    turned = basis.matrices(basis.inward(vectors))[0]
    for products, factor in zip([turned @ turned.mT, turned.mT @ turned], moments.factors, strict=True):
        largest = products.mean(0).diagonal(dim1=1, dim2=2).topk(3).values
        torch.testing.assert_close(largest, torch.linalg.eigvalsh(factor).topk(3).values, rtol=1e-4, atol=0)


def test_the_law_holds_where_only_the_leading_directions_are_turned(monkeypatch):
    monkeypatch.setattr(kronecker, "LEADING", 8)
    problem = correlated()
    posterior = fit(problem.bayesian(), problem.loader(4), None, steps=800, mass="kronecker", chains=4, samples=40)
    assert problem.matches(posterior), problem.found
    assert not problem.matches(posterior, temperature=1.25)


def test_the_law_under_dropout_is_that_of_the_mean_loss():
    problem = correlated()
    model = BayesianModule(nn.Sequential(nn.Dropout(0.2), problem.network()), Normal(problem.sigma), problem.prior)
    posterior = fit(model, problem.loader(8), None, steps=1500, mass="kronecker", chains=4, samples=40)
    assert not problem.matches(posterior)
    ridge = problem.x.square().sum(0).diag() * 0.2 / (1 - 0.2) / problem.sigma**2
    pull, problem.precision = problem.mean @ problem.precision, problem.precision + ridge
    problem.mean = pull @ problem.precision.inverse()
    assert problem.matches(posterior), problem.found


def test_without_the_discount_the_gradient_noise_overheats_the_chain(monkeypatch):
    monkeypatch.setattr("sgmcmc.kernels.baoab.injected_sd", lambda state, variance, step_size: variance.sqrt())
    problem = correlated()
    posterior = fit(problem.bayesian(), problem.loader(4), None, steps=800, mass="kronecker", chains=4, samples=40)
    assert not problem.matches(posterior) and problem.found > 1.2, problem.found


def test_a_strangers_shuffled_loader_does_not_cool_the_chain():
    problem = correlated()
    posterior = fit(Regression(problem), problem.loader(20), None, steps=800, mass="kronecker", prior=problem.prior)
    assert problem.matches(posterior), problem.found
    assert not problem.matches(posterior, temperature=1.25)


def test_recorded_steps_follow_the_basis_as_it_changes(monkeypatch):
    taken, advance, problem = [], RecordedSteps.advance, Conjugate(40, 3)
    monkeypatch.setattr(RecordedSteps, "advance", lambda *arguments: taken.append(advance(*arguments)) or taken[-1])
    monkeypatch.setattr(torch._inductor, "standalone_compile", lambda graph, *arguments, **options: graph)
    monkeypatch.setattr(kronecker_tuner, "PAIRS", 15)
    monkeypatch.setattr("sgmcmc.adapt.tuner.SNAPSHOTS", 2)
    options = {"steps": 200, "chains": 2, "samples": 9, "mass": "kronecker", "trainer": {"accelerator": "cpu"}}
    plain, recorded = (
        fit(problem.bayesian(), problem.loader(8), None, directory=str(compile), compile=compile, **options)
        for compile in (False, True)
    )
    assert_same_draws(plain, recorded, rtol=1e-3, atol=1e-4)
    assert any(taken[:60]) and any(taken[-10:])


@pytest.mark.parametrize("kernel", [None, BAOAB(0.01)], ids=str)
def test_it_is_frozen_before_the_first_draw_and_the_plan_gives_its_memory(kernel, capsys):
    def coordinates(steps, **options):
        options |= {"mass": "kronecker", "chains": 16, "samples": 4, "verbose": True}
        fit(bayesian_classifier(), class_loader(), kernel, steps=steps, **options)
        saved = torch.load("run/resume.ckpt")["callbacks"]["Sampler"]["chain"]["coordinates"]
        return Coordinates(**saved).tensors()

    first = coordinates(50)
    assert all(map(torch.equal, first, coordinates(80, ckpt_path="run/resume.ckpt"))) and summary()["steps"] == 80
    assert "The mass takes 0.1 MB of memory." in capsys.readouterr().out


def mass_of_a_network(kernel=None, batch_size=16, **options):
    module = BayesianModule(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), Categorical(), Gaussian())
    fit(module, class_loader(batch_size=batch_size), kernel, **{"steps": 50, "chains": 1, "samples": 4} | options)
    return torch.load("run/resume.ckpt")["callbacks"]["Sampler"]["method"]["mass"]


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 49},
        {"chains": 2},
        {"kernel": Auto(0.01)},
    ],
    ids=["short", "large", "given lr"],
)
def test_auto_takes_it_for_a_network_only_within_its_bounds(options, monkeypatch):
    monkeypatch.setattr(choices, "KRONECKER_STEPS", 50)
    monkeypatch.setattr(choices, "KRONECKER_LIMIT", 100)
    assert mass_of_a_network(**options) != "kronecker"


@pytest.mark.parametrize(("first", "then", "mass"), [(50, 1000, "kronecker"), (1000, 50, "diagonal")])
def test_a_resumed_run_keeps_its_mass_whatever_the_default_has_become(first, then, mass, monkeypatch):
    monkeypatch.setattr(choices, "KRONECKER_STEPS", first)
    assert mass_of_a_network() == mass
    monkeypatch.setattr(choices, "KRONECKER_STEPS", then)
    assert mass_of_a_network(steps=60, ckpt_path="run/resume.ckpt") == mass and summary()["steps"] == 60
