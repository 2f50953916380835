"""The model that is sampled is the user's: nothing in it is frozen, cast or shared by mistake."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from helpers import Classifier, Named, assert_same_draws, class_data, class_loader, fit, sampled
from torch import nn

from sgmcmc import SGD, SGHMC, SGLD, BayesianModule, Categorical, Flat, Gaussian, GaussianGamma, Normal, Sampler
from sgmcmc.errors import SettingError
from sgmcmc.lightning.refusals import refuse_unsupported
from sgmcmc.posterior.metrics import Mixture, scores
from sgmcmc.zoo.pmf import pmf

pytestmark = pytest.mark.usefixtures("as_recorded")


def fitted(function, compile, x=None, y=None, **options):
    """The slope after each step of an optimiser."""
    x, y = (torch.ones(2), torch.zeros(2)) if x is None else (x, y)
    model = BayesianModule(Named(function, slope=0.0), Normal(1.0), Flat())
    settings = {"kernel": SGD(1.0), "steps": 60, "burn_in": 0, "samples": 60, "compile": compile} | options
    return sampled(model, x, y, **settings).draws("slope").flatten()


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    "through",
    [
        lambda x: torch.from_numpy(x.numpy().copy()),
        lambda x: torch.tensor(x.tolist()),
        lambda x: x * (x[x > 0].mean() / x.clamp_min(0).sum() * (x > 0).sum()).nan_to_num(1),
    ],
    ids=["numpy", "list", "mask"],
)
def test_a_batch_is_not_frozen_into_a_recording(through, compile):
    x = torch.randn(200)
    slopes = fitted(lambda m, x: m.slope * through(x), compile, x, 2 * x, kernel=SGD(0.3), batch_size=10)
    assert slopes[-1].item() == pytest.approx(2, abs=1e-3)


class Counter:
    total = 0

    def __init__(self):
        self.calls, self.ticks, self.tensor = SimpleNamespace(count=0), itertools.count(), torch.zeros(())

    def in_an_object(self):
        self.calls.count += 1
        return self.calls.count

    def in_an_iterator(self):
        return next(self.ticks)

    def in_the_class(self):
        Counter.total += 1
        return Counter.total


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("kept", ["in_an_object", "in_an_iterator", "in_the_class"])
def test_a_counter_in_another_object_is_not_frozen(kept, compile):
    count, Counter.total = getattr(Counter(), kept), 0
    slopes = fitted(lambda m, x: x * m.slope - 5.0 * (count() > 40), compile)
    assert slopes[[0, -1]].tolist() == [0, 5]


@pytest.mark.parametrize("compile", [False, True])
def test_a_recording_gives_way_once_the_model_is_changed_from_outside(compile, monkeypatch):
    from sgmcmc.engine.chain import Chain

    shift, end_step = SimpleNamespace(value=0.0), Chain.end_step

    def changing(chain, count=1):
        shift.value = 5.0 * (chain.step > 20)
        end_step(chain, count)

    monkeypatch.setattr(Chain, "end_step", changing)
    assert fitted(lambda m, x: x * m.slope - shift.value, compile)[[10, -1]].tolist() == [0, 5]


def test_a_bfloat16_backbone_and_a_float32_head_keep_their_types():
    class Mixed(Classifier):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__()
            self.net.body.bfloat16().requires_grad_(False).eval()

        def forward(self, x):
            return self.net.head(self.net.body(x.bfloat16()).float())

    def run(directory, epochs, **options):
        return fit(
            Mixed(),
            class_loader(batch_size=60, shuffle=False),
            SGHMC(0.01),
            epochs=epochs,
            directory=directory,
            **options,
        )

    run("run", 5, burn_in=0)
    resumed, x = run("run", 10, burn_in=0, ckpt_path="run/resume.ckpt"), class_data().tensors[0]
    assert_same_draws(resumed, run("whole", 10, burn_in=0))
    assert resumed.outputs(Mixed(), x).dtype == resumed.as_module(Mixed(), Categorical())(x).dtype == torch.float32


def test_a_sparse_buffer_is_data():
    network = Named(lambda m, x: x * torch.sparse.mm(m.edges, m.slope).sum(), slope=torch.zeros(2, 1))
    network.register_buffer("edges", torch.eye(2).to_sparse())
    model, x = BayesianModule(network, Normal(0.1)), torch.randn(30)
    posterior = sampled(model, x, 2 * x, kernel=SGLD(0.002), steps=60, chains=2)
    assert posterior.predict(model, torch.ones(1)).mean.item() == pytest.approx(2, abs=0.1)


def test_threads_get_the_right_predictions_from_one_served_posterior():
    served = fit(Classifier(), class_loader(), SGHMC(0.01), steps=40, samples=10).as_module(Classifier(), Categorical())
    inputs = torch.randn(60, 50, 4).unbind()
    with ThreadPoolExecutor(4) as threads:
        torch.testing.assert_close(list(threads.map(served, inputs)), list(map(served, inputs)))


@pytest.mark.parametrize("prior", [Gaussian(0.3), GaussianGamma(1e6, 0.09e6, 1 / 0.09)], ids=repr)
def test_an_unseen_user_and_film_have_the_priors_spread(prior):
    model = pmf({"user_ids": range(4), "film_ids": range(3), "mean": 3.0}, prior, GaussianGamma(precision=16), rank=5)
    pairs = torch.cartesian_prod(torch.arange(4), torch.arange(3))
    posterior = sampled(model, pairs, torch.full([12], 3.0), kernel=SGLD(0.01), steps=50)
    found = posterior.predict(model, torch.tensor([[-1, -1], [-1, 0], [0, 0]]))
    assert found.epistemic[0].item() == pytest.approx(4 * (2 * 0.09 + 5 * 0.09**2) ** 0.5, rel=0.01)
    assert found.epistemic[1] > 4 * 0.3 and found.aleatoric.std() < 1e-4


def test_calibration_error_at_full_confidence_and_on_many_rows():
    def error(confidence, right):
        mixture = Mixture()
        mixture.add({"nll": confidence[None], "probabilities": torch.stack([1 - confidence, confidence], 1)[None]})
        return scores([mixture], [right])["ece"]

    assert error(torch.tensor([1.0] * 10 + [0.95] * 10), torch.arange(20) > 0) == pytest.approx(0.025)
    assert error(torch.full([10**6], 0.9), torch.arange(10**6) % 10 > 0) < 1e-4


def test_apples_gpus_are_refused_where_float64_is_needed():
    trainer = pl.Trainer(max_steps=1, accelerator="cpu", logger=False)
    trainer.strategy._root_device = torch.device("mps")  # This is as near to one as most machines get.
    with pytest.raises(SettingError, match="accelerator='cpu'"):
        refuse_unsupported(trainer, BayesianModule(nn.Linear(1, 1), Normal()), Sampler().settings)
