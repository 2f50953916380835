"""Judging, predicting and serving for modules of one's own, against their samples loaded and run by hand."""

import copy
import math
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
import torch.distributions as D
import torchmetrics
from helpers import QUIET, fit, said, summary
from posterior import styles
from posterior.styles import STYLES, loader_of, module_of
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from sgmcmc import SGD, SGHMC, BayesianModule, Categorical, Normal, Posterior, Sampler
from sgmcmc.cli.report import report
from sgmcmc.errors import SettingError, StoreError
from sgmcmc.posterior import predictor
from sgmcmc.sampling import evaluation

pytestmark = pytest.mark.filterwarnings("ignore::sgmcmc.VerdictWarning")


@pytest.fixture(params=[pytorch_lightning, lightning.pytorch], ids=["separate", "unified"])
def package(request):
    return request.param


def sampled(style, package, module=None, **options):
    module, val = module_of(style, package) if module is None else module, loader_of(style, 23)
    options = {"steps": 24, "samples": 8, "package": package, "val": val} | options
    return fit(module, loader_of(style, 40, shuffle=True), SGHMC(0.002), **options), val


@torch.no_grad()
def under_each(posterior, module, function):
    run, found = posterior.runs[0], []
    for group in run.states(range(run.count)):
        for index in range(len(next(iter(group.values())))):
            module.load_state_dict(run.fixed() | {name: tensor[index] for name, tensor in group.items()})
            found.append(function(module.eval()))
    return found


def by_hand(posterior, module, loader):
    """The average's NLL, and its mean or class probabilities for each counted term."""

    def terms(module):
        pairs = [module.by_hand(batch) for batch in loader]
        means = [each.probs if isinstance(each, D.Categorical) else each.mean for each, _ in pairs]
        return torch.cat([each.log_prob(targets) for each, targets in pairs]), torch.cat(means)

    densities, means = map(torch.stack, zip(*under_each(posterior, module, terms), strict=True))
    return (math.log(len(means)) - densities.logsumexp(0)).mean().item(), means.mean(0)


def centre(prediction):
    return (prediction.probabilities if hasattr(prediction, "probabilities") else prediction.mean).float()


@pytest.mark.parametrize("style", STYLES)
def test_any_style_is_judged_scored_and_predicted_with_no_argument(style, package):
    posterior, val = sampled(style, package)
    module = module_of(style, package)
    nll, expected = by_hand(posterior, copy.deepcopy(module), val)
    assert summary()["metrics"]["val/nll"] == pytest.approx(nll, rel=1e-4) and summary()["diagnostics"]["r_hat"] > 0
    before = copy.deepcopy(module.state_dict())
    assert posterior.score(module, val)["nll"] == pytest.approx(nll, rel=1e-4)
    found = centre(posterior.predict(module, val))
    assert len(found) == 23 and not vars(module).get("seen")
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    if style.unlabelled:
        unlabelled = posterior.predict(module, (style.unlabelled(batch) for batch in val))
        torch.testing.assert_close(centre(unlabelled), found, equal_nan=True)
    if style is styles.UNet:
        found = found[torch.cat([batch["mask"] for batch in val]) != 255]
    if style is styles.PackedTagger:
        found = torch.cat([rows[: len(words)] for rows, (words, _) in zip(found, val.dataset, strict=True)])
    torch.testing.assert_close(found.view_as(expected), expected, rtol=1e-4, atol=1e-5)
    densities = posterior.log_likelihoods(module, val)[0]
    assert (math.log(8) - densities.logsumexp(0)).mean().item() == pytest.approx(nll, rel=1e-4)
    assert posterior.predictive_draws(module, val).shape[:3] == (1, 8, 23)
    (tested,) = package.Trainer(**QUIET).test(posterior.as_module(module), val, verbose=False)
    assert tested["test/nll"] == pytest.approx(nll, rel=1e-4)
    assert len(package.Trainer(**QUIET).predict(posterior.as_module(module), val)) == 3


def test_outputs_keep_their_containers(package):
    posterior, val = sampled(styles.Keywords, package)
    module, batch = module_of(styles.Keywords, package), next(iter(val))
    expected = torch.stack(under_each(posterior, module, lambda module: module(**batch)["scores"]))
    torch.testing.assert_close(posterior.outputs(module, val)["scores"][0, :, :10], expected)
    torch.testing.assert_close(posterior.outputs(module, module.unlabelled(batch))["scores"][0], expected)
    given = posterior.score(module, val, Categorical())
    assert given == pytest.approx(posterior.score(module, val))
    with pytest.raises(SettingError, match="scale"):
        posterior.predict(module, {"features": batch["features"]})
    with pytest.raises(SettingError, match="answer"):
        posterior.score(module, module.unlabelled(batch))

    posterior, val = sampled(styles.TwoInputs, package, directory="two")
    module, (a, b, y) = module_of(styles.TwoInputs, package), next(iter(val))
    for batch in [(a, b), (a.numpy(), b.numpy()), (a, b, y)]:
        squares, logits = posterior.outputs(module, batch)
        assert squares.shape == (1, 8, 10, 3) and logits.shape == (1, 8, 10, 1)
    with pytest.raises(SettingError, match="lack"):
        posterior.predict(module, a)


def test_a_transformer_gives_its_model_output(package):
    posterior, val = sampled(styles.Transformer, package)
    module, batch = module_of(styles.Transformer, package), styles.Transformer.unlabelled(next(iter(val)))
    outputs = posterior.outputs(module, batch)
    assert type(outputs).__name__ == "SequenceClassifierOutput" and outputs.loss is None
    expected = torch.stack(under_each(posterior, module, lambda module: module.model(**batch).logits))
    torch.testing.assert_close(outputs.logits[0], expected)
    torch.testing.assert_close(posterior.as_module(module)(batch).logits.exp(), expected.softmax(-1).mean(0))


def test_ragged_batches_are_padded_and_blocks_change_nothing(package, monkeypatch):
    monkeypatch.setattr(evaluation, "MOST_HELD", 1)
    posterior, val = sampled(styles.PackedTagger, package)
    module, val = module_of(styles.PackedTagger, package), DataLoader(val.dataset, 2, collate_fn=val.collate_fn)
    whole, scores = posterior.predict(module, val).probabilities, posterior.score(module, val)
    assert whole.shape == (23, 8, 3) and whole.isnan().any()
    assert summary()["metrics"]["val/nll"] == pytest.approx(scores["nll"])  # On all the batches, not the first alone.
    monkeypatch.setattr(predictor, "BLOCK", 200)
    monkeypatch.setattr(predictor, "RESULTS", 200)
    torch.testing.assert_close(posterior.predict(module, val).probabilities, whole, equal_nan=True)
    assert posterior.score(module, val) == pytest.approx(scores)
    assert posterior.outputs(module, val)[0].shape == (1, 8, 23, 8, 3)


def test_a_given_likelihood_gets_the_prepared_inputs(package):
    posterior, val = sampled(styles.Prepares, package, likelihood=Categorical())
    module, (x, _) = module_of(styles.Prepares, package), next(iter(val))
    nll, expected = by_hand(posterior, module, val)
    assert summary()["metrics"]["val/nll"] == pytest.approx(nll, rel=1e-4)
    for inputs in [(x,), x]:
        torch.testing.assert_close(centre(posterior.predict(module, inputs)), expected[:10])
    with pytest.warns(UserWarning, match="bare tensor"):
        torch.testing.assert_close(centre(posterior.predict(module, x / 4 + 1, Categorical())), expected[:10])


def test_several_heads(package):
    class TwoHeads(styles.Style):
        item = staticmethod(lambda: (x := torch.randn(4), x[:3].argmax(), x[3]))

        def __init__(self):
            super().__init__()
            self.classes, self.number = styles.mlp(), styles.mlp(outputs=1)

        def training_step(self, batch, batch_idx):
            x, label, value = batch
            self.log("for show", F.mse_loss(self.classes(x)[:, 0], value))
            return F.cross_entropy(self.classes(x), label) + F.mse_loss(self.number(x)[:, 0], value) / (2 * 0.4**2)

    posterior, val = sampled(TwoHeads, package)
    classes, number = posterior.predict(module_of(TwoHeads, package), val)
    assert classes.probabilities.shape == (23, 3) and number.aleatoric.tolist() == pytest.approx([0.4] * 23)
    assert {"val/accuracy", "val/rmse"} <= summary()["metrics"].keys()


NOISE_FROM_THE_BATCH = {
    "log_prob": lambda mean, y, sd: -D.Normal(mean, sd).log_prob(y).mean(),
    "gaussian_nll_loss": lambda mean, y, sd: F.gaussian_nll_loss(mean, y, sd**2),
    "squares": lambda mean, y, sd: ((mean - y) / sd).square().mean() / 2,
}


@pytest.mark.parametrize("loss", NOISE_FROM_THE_BATCH.values(), ids=NOISE_FROM_THE_BATCH)
def test_a_noise_level_in_the_batch_is_never_made_up(loss):
    class KnownNoise(styles.Squares):
        item = staticmethod(lambda: (*styles.Squares.item(), 0.2 + 0.1 * torch.rand(2)))

        def training_step(self, batch, batch_idx):
            return loss(self(batch[0]), *batch[1:])

    posterior, val = sampled(KnownNoise, pytorch_lightning)
    module, (x, _, sd) = module_of(KnownNoise, pytorch_lightning), next(iter(val))
    torch.testing.assert_close(posterior.predict(module, (x, sd)).aleatoric.float(), sd)
    with pytest.raises(SettingError, match="entries 0, 2, which these data lack"):
        posterior.predict(module, x)


def test_a_large_batch_is_not_cut_along_its_time_axis(monkeypatch):
    class TimeFirst(styles.Squares):
        item = staticmethod(lambda: (torch.randn(5, 4), torch.randn(5, 2)))
        collate = staticmethod(lambda items: [torch.stack(same, 1) for same in zip(*items, strict=True)])

        def forward(self, x):
            return self.net(x).cumsum(0)

    posterior, val = sampled(TimeFirst, pytorch_lightning)
    module, (x, _) = module_of(TimeFirst, pytorch_lightning), next(iter(val))
    expected = torch.stack(under_each(posterior, module, lambda module: module(x)))
    monkeypatch.setattr(predictor, "BLOCK", 50)
    monkeypatch.setattr("sgmcmc.functional.PIECE", 50)
    torch.testing.assert_close(posterior.outputs(module, x)[0], expected)
    torch.testing.assert_close(centre(posterior.predict(module, x, Normal(0.3))), expected.mean(0))


def test_runs_pool_only_if_their_steps_give_the_same_loss():
    class Noisier(styles.Squares):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) / 4

    rows = loader_of(styles.Squares, 40).dataset
    for seed, style in enumerate([styles.Squares, styles.Squares, Noisier]):
        loader = DataLoader(rows, 5 + 5 * seed, shuffle=True)
        fit(module_of(style, pytorch_lightning), loader, SGHMC(0.002), steps=8, seed=seed, directory=str(seed))
    assert Posterior.load("0", "1").num_chains == 2
    with pytest.raises(StoreError, match="training_steps have different values"):
        Posterior.load("0", "2")


def test_a_loss_that_shows_no_likelihood_is_still_judged(package, capsys):
    class Robust(styles.Squares):
        def training_step(self, batch, batch_idx):
            return (2.5 * torch.log1p((self(batch[0]) - batch[1]).square() / 4)).mean()

    posterior, val = sampled(Robust, package, verbose=True)
    assert summary()["diagnostics"]["r_hat"] > 0 and not summary()["metrics"] and "R-hat" in said(posterior)
    assert "shows no likelihood" in " ".join(capsys.readouterr().out.split())
    with pytest.raises(SettingError, match=r"shows no likelihood.*likelihood="):
        posterior.predict(module_of(Robust, package), val)
    assert posterior.predict(module_of(Robust, package), val, lambda mean: D.StudentT(4, mean)).sd.shape == (23, 2)


def test_a_step_that_always_augments_is_not_used_to_predict(package):
    class Noisy(styles.Prepares):
        training_step = styles.Augments.training_step

    posterior, val = sampled(Noisy, package)
    losses = posterior.runs[0].held_out()[0]  # Under the same noise, nearby samples have nearly the same loss.
    assert losses.diff(dim=0).abs().mean() < 0.2 * losses.std(1).mean()
    with pytest.raises(SettingError, match="random numbers"):
        posterior.predict(module_of(Noisy, package), val)


@pytest.mark.parametrize("where", ["whole", "network"])
def test_compiled_and_plain_modules_predict_alike(where, package):
    def compiled():
        module = module_of(styles.Prepares, package)
        if where == "network":
            module.net = torch.compile(module.net, backend="eager")
        return torch.compile(module, backend="eager") if where == "whole" else module

    posterior, val = sampled(styles.Prepares, package, compiled())
    plain = posterior.predict(module_of(styles.Prepares, package), val).probabilities
    torch.testing.assert_close(posterior.predict(compiled(), val).probabilities, plain)
    assert posterior.draws("net.0.bias").shape == (1, 8, 6) and posterior.predict(compiled(), val).epistemic.min() > 0
    x = next(iter(val))[0]
    torch.testing.assert_close(posterior.as_module(compiled())(x / 4 + 1).exp(), plain[:10].float())


def test_a_lazy_layer_gets_its_shape_from_the_run(package):
    posterior, val = sampled(styles.Squares, package)
    lazy = module_of(styles.Squares, package)
    lazy.net[0] = nn.LazyLinear(6)
    assert posterior.score(lazy, val) == posterior.score(module_of(styles.Squares, package), val)


def test_a_bayesian_module_takes_several_inputs(package):
    class Network(nn.Linear):
        def forward(self, a, b):
            return {"logits": super().forward(a * b), "product": a * b}

    rows = [({"a": torch.randn(4), "b": torch.randn(4)}, index % 3) for index in range(20)]
    model, loader = BayesianModule(Network(4, 3), Categorical()), DataLoader(rows, 10, shuffle=True)
    posterior = fit(model, loader, SGHMC(0.01), steps=20, val=DataLoader(rows, 7), package=package)
    inputs, labels = next(iter(DataLoader(rows, 20)))
    found = posterior.predict(model, (inputs["a"], inputs["b"])).probabilities
    assert summary()["metrics"]["val/nll"] == pytest.approx(-found[range(20), labels].log().mean().item())
    torch.testing.assert_close(posterior.predict(model, inputs).probabilities, found)


@pytest.mark.parametrize("style", [styles.Squares, styles.Hooked, styles.UNet, styles.TwoInputs])
def test_a_served_posterior_is_differentiable_and_exports(style, package):
    posterior, val = sampled(style, package)
    module, batch = module_of(style, package), next(iter(val))
    inputs = [batch["image"]] if style is styles.UNet else batch[:-1]
    served, last = posterior.as_module(module), lambda result: result[-1] if style is styles.TwoInputs else result
    assert not last(served(*inputs)).requires_grad
    exported = torch.export.export(served, tuple(inputs)).module()
    others = [torch.randn_like(tensor) for tensor in inputs]
    torch.testing.assert_close(last(exported(*others)), last(served(*others)))
    served.double()
    assert torch.autograd.gradcheck(
        lambda *each: last(served(*each)), [tensor[:2].double().requires_grad_() for tensor in inputs], fast_mode=True
    )


def test_a_served_posterior_is_safe_from_threads():
    posterior, _ = sampled(styles.Squares, pytorch_lightning)
    served, inputs = posterior.as_module(module_of(styles.Squares, pytorch_lightning)), torch.randn(40, 5, 4)
    with ThreadPoolExecutor(4) as pool:
        found = torch.stack(list(pool.map(served, inputs)))
    module = module_of(styles.Squares, pytorch_lightning)
    torch.testing.assert_close(found, torch.stack(under_each(posterior, module, lambda module: module(inputs))).mean(0))


def test_a_served_posterior_keeps_the_modules_own_steps(package):
    class Tested(styles.Hooked):
        def __init__(self):
            super().__init__()
            self.accuracy, self.batches = torchmetrics.Accuracy("multiclass", num_classes=3), []

        def test_step(self, batch, batch_idx):
            logits = self.head(self.body(batch[0]))
            self.accuracy(logits, batch[1])
            self.batches.append(batch_idx)
            self.log_dict({"own loss": F.cross_entropy(logits, batch[1]), "own accuracy": self.accuracy})

        def on_test_epoch_end(self):
            self.log("batches", float(len(self.batches)))

        def predict_step(self, batch, batch_idx):
            return self.head(self.body(batch[0])).softmax(1)

    posterior, val = sampled(Tested, package)
    served, trainer = posterior.as_module(module_of(Tested, package)), package.Trainer(**QUIET)
    nll, expected = by_hand(posterior, module_of(Tested, package), val)
    (tested,) = trainer.test(served, val, verbose=False)
    assert tested["own loss"] == pytest.approx(nll) == tested["test/nll"] and tested["batches"] == 3
    assert tested["own accuracy"] == pytest.approx(tested["test/accuracy"])
    torch.testing.assert_close(torch.cat(trainer.predict(served, val)), expected)


def test_early_stopping_and_checkpoints_watch_the_average(package):
    stopper = package.callbacks.EarlyStopping("val/nll", min_delta=10, patience=3)
    saver = package.callbacks.ModelCheckpoint("best", monitor="val/nll")
    trainer = {"callbacks": [stopper, saver], "enable_checkpointing": True}
    with pytest.warns(UserWarning, match="unfinished"):
        posterior, val = sampled(styles.Augments, package, steps=400, samples=8, burn_in=0.5, trainer=trainer)
    assert posterior.num_draws == 4 and "no more gain in the posterior average" in summary()["warnings"][0]
    module = module_of(styles.Augments, package)
    assert summary()["metrics"]["val/nll"] == pytest.approx(posterior.score(module, val)["nll"])
    assert int(Path(saver.best_model_path).stem.rpartition("=")[2]) > 200 and "on_validation_end" not in vars(stopper)


def test_an_optimiser_can_be_stopped_on_its_scores(package):
    stopper, loader = package.callbacks.EarlyStopping("val/nll", min_delta=10), loader_of(styles.Squares, 40)
    options = {"steps": 400, "val": loader, "package": package, "trainer": {"callbacks": [stopper]}}
    with pytest.warns(UserWarning, match="unfinished"):
        fit(module_of(styles.Squares, package), loader, SGD(0.01), **options)
    assert summary()["steps"] == 80


def test_a_run_that_is_stopped_on_one_sample_says_so(package):
    trainer = {"callbacks": [package.callbacks.EarlyStopping("val_loss", min_delta=10)]}
    with warnings.catch_warnings(action="ignore"):
        sampled(styles.Augments, package, steps=400, trainer=trainer)
    assert "val_loss, which is of one noisy sample" in summary()["warnings"][0]


def test_a_datamodules_hooks_prepare_the_batches(package):
    class Data(package.LightningDataModule):
        def train_dataloader(self):
            return loader_of(styles.Squares, 40, shuffle=True)

        def val_dataloader(self):
            return val

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return 3 * batch[0], batch[1]

    module, val = module_of(styles.Squares, package), loader_of(styles.Squares, 23)
    posterior, prepared = fit(module, Data(), SGHMC(0.002), steps=24, package=package), [(3 * x, y) for x, y in val]
    nll = by_hand(posterior, module, prepared)[0]
    assert summary()["metrics"]["val/nll"] == pytest.approx(nll) == posterior.score(module, val)["nll"]
    with pytest.warns(UserWarning, match="no datamodule"):
        assert posterior.score(module_of(styles.Squares, package), prepared)["nll"] == pytest.approx(nll)


def test_a_half_precision_backbone_is_run_as_it_was_sampled(package):
    module = module_of(styles.Prepares, package)
    module.net[0].bfloat16().requires_grad_(False)
    posterior, val = sampled(styles.Prepares, package, module, trainer={"precision": "bf16-mixed"})
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        nll = by_hand(posterior, module, val)[0]
    assert summary()["metrics"]["val/nll"] == pytest.approx(nll, rel=0.01) == posterior.score(module, val)["nll"]


def test_batches_that_are_made_beforehand(package):
    batches, val = list(loader_of(styles.Squares, 40)), loader_of(styles.Squares, 23)
    module = module_of(styles.Squares, package)
    posterior = fit(module, DataLoader(batches, None), SGHMC(0.002), steps=24, val=val, num_data=40, package=package)
    assert summary()["metrics"]["val/nll"] == pytest.approx(by_hand(posterior, module, val)[0], rel=1e-4)
    assert posterior.predict(module, batches[0][0]).aleatoric.mean().item() == pytest.approx(0.3)


def test_a_step_that_hands_over_its_state_by_an_attribute(package):
    class Stateful(styles.Squares):
        def on_train_start(self):
            self.losses = []

        def forward(self, x):
            return self.net(x) + self.offset

        def training_step(self, batch, batch_idx):
            self.offset = batch[0].mean()
            self.losses.append(batch_idx)
            return super().training_step(batch, batch_idx)

    posterior, val = sampled(Stateful, package)
    module = module_of(Stateful, package)
    each = under_each(posterior, module, lambda m: torch.cat([m.net(x) + x.mean() for x, _ in val]))
    torch.testing.assert_close(centre(posterior.predict(module, val)), torch.stack(each).mean(0))


def test_memory_holds_a_block_of_the_data_and_progress_is_shown(monkeypatch, capsys):
    posterior, _ = sampled(styles.Keywords, pytorch_lightning)
    monkeypatch.setattr(predictor, "BLOCK", 400)
    monkeypatch.setattr(predictor, "QUIET_SECONDS", 0)
    alive, counts, forward = weakref.WeakValueDictionary(), [], styles.Keywords.forward

    def counted(module, features, **others):
        output = forward(module, features, **others)
        alive[id(features)], alive[id(output["scores"])] = features, output["scores"]
        counts.append(len(alive))
        return output

    monkeypatch.setattr(styles.Keywords, "forward", counted)
    posterior.score(module_of(styles.Keywords, pytorch_lightning), loader_of(styles.Keywords, 600))
    assert len(counts) > 120 and max(counts) < 25 and "Predicting:" in capsys.readouterr().err


@pytest.mark.parametrize("style", [styles.UNet, styles.PackedTagger, styles.GraphNetwork])
def test_one_callback_gives_four_chains_a_verdict_predictions_and_a_report(style, package):
    module, val, sampler = module_of(style, package), loader_of(style, 23), Sampler(chains=4, samples=10, verbose=False)
    package.Trainer(max_steps=60, callbacks=[sampler], **QUIET).fit(module, loader_of(style, 40, shuffle=True), val)
    posterior, nll = sampler.posterior, sampler.summary["metrics"]["val/nll"]
    assert (
        posterior.num_chains == 4 and "R-hat" in said(posterior) and len(centre(posterior.predict(module, val))) == 23
    )
    assert nll == pytest.approx(by_hand(posterior, module, val)[0], rel=1e-4)
    report([str(sampler.directory), "--out", "report.html"])
    page = Path("report.html").read_text(encoding="utf-8")
    assert f"its NLL is {nll:.2g}"[:-1] in page and "Chains should be level" in page and "chain 4" in page
