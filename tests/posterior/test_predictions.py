import math
import pickle

import pytest
import pytorch_lightning as pl
import torch
from helpers import QUIET, Classifier, Conjugate, class_data, class_loader, errors_from, fit, summary
from scipy import optimize, stats
from torch import nn

from sgmcmc import BAOAB, Categorical, Normal, Posterior
from sgmcmc.errors import SettingError
from sgmcmc.posterior.metrics import Mixture, score_output, scores
from sgmcmc.runs import store


def with_biases(tmp_path, biases):
    """A posterior whose samples of a layer with no weights give exactly these outputs."""
    layer = nn.Linear(1, biases.shape[1])
    manifest = {
        "target": {"parameters": {"bias": [biases.shape[1]]}},
        "chains": 1,
        "steps": 1,
        "draws": len(biases),
        "quantities": [],
    }
    store.create(tmp_path, manifest, {"weight": torch.zeros_like(layer.weight)})
    writer = store.Writer(tmp_path)
    for index, bias in enumerate(biases):
        writer.append(index, {"parameter/bias": bias[None], "draw/step": torch.tensor(index)})
        writer.flush()
    return Posterior.load(tmp_path), layer


def test_probabilities_are_averaged_not_logits(tmp_path):
    probabilities = torch.tensor([[0.01, 0.99], [0.5, 0.5]])
    posterior, layer = with_biases(tmp_path, probabilities.log())
    prediction = posterior.predict(layer, torch.ones(1, 1), likelihood=Categorical())
    assert prediction.probabilities[0, 1].item() == pytest.approx(0.745)
    assert prediction.total.item() == pytest.approx(stats.entropy([0.255, 0.745]))
    assert prediction.aleatoric.item() == pytest.approx(stats.entropy(probabilities, axis=1).mean())
    assert prediction.epistemic.item() == pytest.approx((prediction.total - prediction.aleatoric).item())


def scored(likelihood, outputs, targets):
    mixture = Mixture()
    for output in outputs:
        mixture.add({name: value[None] for name, value in score_output(likelihood, output, targets).items()})
    return scores([mixture], [targets])


def test_the_nll_stays_finite_at_huge_logits():
    outputs = torch.tensor([[[1000.0, 0]], [[1000.0, 0]]])
    assert scored(Categorical(), outputs, torch.tensor([1]))["nll"] == pytest.approx(1000)


def test_class_metrics_agree_with_a_computation_by_hand():
    outputs, labels = 2 * torch.randn(5, 400, 3), torch.randint(3, [400])
    confidence, guess = (average := outputs.softmax(-1).mean(0)).max(1)
    gaps = torch.zeros(15).index_add(0, (confidence * 15).long(), confidence - (guess == labels).float())
    expected = {"nll": -average[range(400), labels].log().mean(), "accuracy": (guess == labels).float().mean()}
    expected["brier"] = (average - torch.eye(3)[labels]).square().sum(1).mean()
    expected["ece"] = gaps.abs().sum() / 400
    assert scored(Categorical(), outputs, labels) == pytest.approx({k: v.item() for k, v in expected.items()}, rel=1e-4)


def test_one_logit_is_a_binary_classifier():
    logits, labels = torch.randn(9, 1), torch.randint(2, [9])
    expected = nn.functional.binary_cross_entropy_with_logits(logits[:, 0], labels.float(), reduction="none")
    torch.testing.assert_close(Categorical().nll(logits, labels), expected)
    for wrong in (labels + 1, 2 * labels - 1):
        with pytest.raises(SettingError, match="is no class"):
            Categorical().check(logits, wrong)


def test_a_regression_predicts_the_mixture(tmp_path):
    means = torch.tensor([[-1.0], [1.0]])
    posterior, layer = with_biases(tmp_path, means)
    prediction = posterior.predict(layer, torch.ones(3, 1), Normal(0.5), quantiles=[0.01, 0.3, 0.95])
    assert prediction.mean.tolist() == [0, 0, 0] and prediction.sd.square().tolist() == pytest.approx([1.25] * 3)
    for level, found in prediction.quantiles.items():
        exact = optimize.brentq(lambda y, level=level: stats.norm.cdf(y, [-1, 1], 0.5).mean() - level, -5, 5)
        assert found[0].item() == pytest.approx(exact, abs=0.01)
    nll = scored(Normal(0.5), means[:, None], torch.tensor([0.3]))["nll"]
    assert nll == pytest.approx(-math.log(stats.norm.pdf(0.3, [-1, 1], 0.5).mean()))
    with pytest.raises(SettingError, match="known"):
        posterior.predict(layer, torch.ones(3, 1), Normal())
    with pytest.raises(SettingError, match="not the module that was sampled"):
        posterior.outputs(nn.Linear(1, 2), torch.ones(3, 1))


def test_ninety_percent_intervals_cover_ninety_percent():
    problem, x = Conjugate(size=10, outputs=2000, prior_std=1.0), torch.tensor([[2.0, -3.0]])
    posterior = fit(problem.bayesian(), problem.loader(10), BAOAB(0.05, 0.6), steps=1000)
    quantiles = posterior.predict(problem.bayesian(), x).quantiles
    new = x @ problem.truth + problem.sigma * torch.randn(2000)
    assert errors_from((quantiles[0.05] < new) & (new < quantiles[0.95]), 0.9) < 4
    assert errors_from((new - quantiles[0.5]).abs() < 1.645 * problem.sigma, 0.9) > 4  # The noise alone does not.
    assert not summary()["warnings"]


def test_a_thinned_posterior_serves_and_tests_as_an_ordinary_module():
    whole = fit(Classifier(), class_loader(), BAOAB(0.01), steps=40, samples=10)
    posterior, (x, y) = whole.thinned(4), class_data().tensors
    assert torch.equal(posterior.draws("net.head.bias"), whole.draws("net.head.bias")[:, [0, 3, 6, 9]])
    torch.testing.assert_close(posterior.outputs(Classifier(), x), whole.outputs(Classifier(), x)[:, ::3])
    served = pickle.loads(pickle.dumps(posterior.as_module(Classifier(), Categorical())))
    expected = posterior.predict(Classifier(), x, Categorical()).probabilities
    torch.testing.assert_close(served(x).exp(), expected.float())
    (tested,) = pl.Trainer(**QUIET).test(served, class_loader(), verbose=False)
    assert tested["test/nll"] == pytest.approx(-expected[range(60), y].log().mean().item(), rel=1e-5)
