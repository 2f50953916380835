"""Unmodified LightningModules, under the Trainer options that people already use."""

import copy
import pickle
import signal

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from helpers import (
    QUIET,
    Classifier,
    Conjugate,
    Regression,
    assert_same_draws,
    bayesian_classifier,
    class_data,
    class_loader,
    errors_from,
    fit,
    regression_class,
    summary,
)
from pytorch_lightning.plugins import MixedPrecision
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F
from torch.utils import data

from sgmcmc import BAOAB, HMC, SGD, SGHMC, SGLD, BayesianModule, Categorical, Gaussian, Normal, Posterior, Sampler
from sgmcmc.errors import DivergenceError, SettingError

KERNEL = SGHMC(4e-4)


def with_methods(base, **methods):
    return type("Theirs", (base,), methods)


@pytest.mark.parametrize(
    ("loader", "trainer"),
    [
        ({"batch_size": 12}, {"accumulate_grad_batches": 4}),  # Windows of 48, 48 and 4.
        ({"batch_size": 48, "shuffle": False}, {}),
        ({"batch_size": 50}, {"precision": "bf16-mixed"}),
        (
            {"batch_size": 50},
            {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**22))]},
        ),
        ({"batch_size": 50}, {"precision": "64-true"}),
    ],
    ids=["accumulation", "unshuffled", "bf16", "fp16 with overflows", "float64"],
)
def test_trainer_options_keep_the_conjugate_posterior(loader, trainer):
    problem = Conjugate()
    options = {"steps": 700, "prior": problem.prior, "trainer": trainer, "samples": 30}
    posterior = fit(Regression(problem), problem.loader(**loader), KERNEL, **options)
    problem.mean, problem.precision = (
        t.to(posterior.draws("linear.weight")) for t in (problem.mean, problem.precision)
    )
    assert problem.matches(posterior), problem.found
    assert posterior.num_draws == 30 and "no usable gradient" not in str(summary()["warnings"])


def test_accumulated_windows_equal_large_batches():
    problem = Conjugate(outputs=3)

    def run(directory, batch_size, windows):
        trainer = {"accumulate_grad_batches": windows}
        loader = problem.loader(batch_size, shuffle=False)
        return fit(Regression(problem), loader, KERNEL, epochs=4, trainer=trainer, directory=directory)

    assert_same_draws(run("small", 14, 3), run("large", 42, 1), rtol=1e-4, atol=1e-6)


def test_both_lightning_packages_give_the_same_chain():
    problem = Conjugate(outputs=3)
    runs = []
    for package in (pl, lightning.pytorch):
        loader, options = problem.loader(shuffle=False), {"steps": 20, "package": package}
        runs.append(fit(regression_class(package)(problem), loader, KERNEL, directory=package.__name__, **options))
        assert fit(problem.bayesian(), loader, KERNEL, chains=2, directory=f"{len(runs)}", **options).finished
    assert_same_draws(*runs)


def test_dict_batches_from_a_stream_with_a_log_prior():
    problem = Conjugate()

    class Stream(data.IterableDataset):
        def __iter__(self):
            return ({"x": problem.x[row], "y": problem.y[row]} for row in torch.randperm(100))

    theirs = with_methods(
        Regression,
        training_step=lambda self, batch, index: {"loss": Regression.training_step(self, (batch["x"], batch["y"]), 0)},
        log_prior=lambda self: -(self.linear.weight**2).sum() / (2 * 0.1**2),
    )
    loader = data.DataLoader(Stream(), 50)
    with pytest.raises(SettingError, match="num_data"):
        fit(theirs(problem), loader, KERNEL, epochs=1)
    with pytest.raises(SettingError, match="two priors"):
        fit(theirs(problem), loader, KERNEL, epochs=1, num_data=100, prior=Gaussian())
    assert problem.matches(fit(theirs(problem), loader, KERNEL, epochs=300, num_data=100)), problem.found


@pytest.mark.parametrize(
    "loader",
    [
        lambda whole: data.DataLoader(data.Subset(whole, range(40)), 16),
        lambda whole: data.DataLoader(whole, 16, sampler=data.SubsetRandomSampler(range(40))),
        lambda whole: data.DataLoader(whole, batch_sampler=data.BatchSampler(range(40), 16, False)),
    ],
)
def test_n_counts_the_data_that_are_trained_on(loader):
    assert fit(Classifier(), loader(class_data()), KERNEL, epochs=1).target["num_data"] == 40


def test_frozen_tied_unused_and_sparse_parameters():
    class Odd(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.embedding, self.first, self.second = (
                nn.Embedding(3000, 4, sparse=True),
                nn.Linear(4, 4),
                nn.Linear(4, 4),
            )
            self.second.weight = self.first.weight
            self.first.bias.requires_grad_(False)
            self.unused = nn.Parameter(torch.zeros(10_000))

        def forward(self, x):
            return self.second(self.first(self.embedding(x)).tanh())

        def training_step(self, batch):
            return F.cross_entropy(self(batch[0]), batch[0] % 4)

        def configure_optimizers(self):
            raise AssertionError("their optimiser is never built")

    module, tokens = Odd(), torch.arange(8)
    frozen = module.first.bias.clone()
    loader = data.DataLoader(data.TensorDataset(tokens), 8)
    posterior = fit(module, loader, BAOAB(0.1, 0.8), steps=300, samples=1, prior=Gaussian(0.5))
    assert set(posterior.names) == {"unused", "embedding.weight", "first.weight", "second.bias"}
    assert torch.equal(module.first.bias, frozen) and module.second.weight is module.first.weight
    assert errors_from(posterior.draws("unused").square(), 0.25) < 4
    assert errors_from(posterior.draws("embedding.weight")[..., 8:, :].square(), 0.25) < 4
    assert torch.equal(posterior.outputs(Odd(), tokens)[0, 0], module(tokens))


@pytest.mark.parametrize("make", [Classifier, lambda: bayesian_classifier(Gaussian(0.01, "initial"))])
def test_a_head_is_sampled_around_its_trained_weights_on_a_frozen_backbone(make):
    module = make()
    before = copy.deepcopy(module.state_dict())
    prior = Gaussian(0.01, "initial") if make is Classifier else None
    posterior = fit(module, class_loader(), SGHMC(2e-4), steps=100, parameters=["*head.*"], prior=prior)
    for name, tensor in module.state_dict().items():
        assert torch.equal(tensor, before[name]) == ("body" in name)
    name = posterior.names[0]
    assert 0.007 < (posterior.draws(name) - before[name]).std() < 0.014
    assert not any("body" in key for path, _ in posterior.runs[0].shards for key in load_file(path))
    assert all(p.requires_grad for p in module.parameters()) and all(part.training for part in module.modules())


@pytest.mark.parametrize("make", [Classifier, bayesian_classifier])
def test_a_reloaded_sample_gives_the_outputs_it_gave_and_evaluating_changes_nothing(make, capsys):
    def run(directory, val):
        torch.manual_seed(1)
        module, options = make(), {"likelihood": Categorical(), "verbose": True, "directory": directory}
        return module, fit(module, class_loader(), SGHMC(0.01), epochs=6, val=val, samples=3, **options)

    (module, watched), (_, alone) = run("watched", class_loader()), run("alone", None)
    assert_same_draws(watched, alone)
    x, y = class_data().tensors
    outputs = watched.outputs(make(), x)
    torch.testing.assert_close(outputs[0, -1], module.eval()(x))
    assert torch.equal(outputs, watched.outputs(module.train(), x))
    nll = F.nll_loss(outputs[0].softmax(-1).mean(0).log(), y).item()
    assert summary("watched")["metrics"]["val/nll"] == pytest.approx(nll, rel=1e-5)
    assert "Active BatchNorm and dropout changes the target" in capsys.readouterr().out


def test_each_chain_has_its_own_batchnorm_statistics():
    module = bayesian_classifier()
    states = next(fit(module, class_loader(), SGHMC(0.01), steps=9, chains=3, samples=1).runs[0].states())
    assert len(states["network.body.1.running_mean"].unique(dim=0)) == 3
    assert states["network.body.1.num_batches_tracked"].tolist() == [9, 9, 9]
    assert torch.equal(states["network.body.1.running_mean"][0], module.network.body[1].running_mean)


@pytest.mark.parametrize("make", [Classifier, bayesian_classifier])
def test_afterwards_the_module_is_ordinary(make):
    module, handler = make(), signal.getsignal(signal.SIGTERM)
    attributes = set(vars(module))
    fit(module, class_loader(), KERNEL, steps=5)
    assert not {"training_step", "configure_optimizers"} & set(vars(module)) - attributes
    assert signal.getsignal(signal.SIGTERM) == handler
    save_file(module.state_dict(), "weights.safetensors")  # It refuses shared memory.
    twin = pickle.loads(pickle.dumps(copy.deepcopy(module)))
    trainer = pl.Trainer(max_steps=2, **QUIET)
    trainer.fit(module, class_loader())
    assert type(trainer.optimizers[0]).__module__.startswith("torch.optim")
    assert not any(map(torch.equal, [next(module.parameters())], twin.parameters()))


def test_the_plan_states_the_datum_and_the_prior(capsys):
    fit(Regression(Conjugate()), Conjugate().loader(), KERNEL, steps=2, verbose=True)
    plan = capsys.readouterr().out
    assert all(text in plan for text in ["Gaussian(std=1.0", "200 terms for each row", "weight decay"])


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda out, y: F.mse_loss(out, y, reduction="sum") * 2, "summed"),
        (lambda out, y: -torch.distributions.Normal(out, 0.5).log_prob(y).sum(), "summed"),
        (lambda out, y: F.cross_entropy(out, y.argmax(1), reduction="sum") + 0.01 * torch.rand(()), "summed"),
        (F.mse_loss, "bare"),
        (F.l1_loss, "bare"),
        (lambda out, y: ((y - out) ** 2).mean(), "bare"),
        (lambda out, y: (out - y).abs().flatten().mean() + 1e-3 * out.square().mean(), "bare"),
        (lambda out, y: F.mse_loss(out, y) / (2 * 0.5**2), None),
        (lambda out, y: F.mse_loss(out, y, reduction="sum") * 2 / len(y), None),
        (lambda out, y: F.gaussian_nll_loss(out, y, 0.25) + 0.3 * torch.randn(()), None),
    ],
)
def test_losses_that_are_no_mean_nll_are_refused_before_the_first_step(loss, message):
    problem = Conjugate(outputs=3)
    module = with_methods(Regression, training_step=lambda self, batch: loss(self(batch[0]), batch[1]))(problem)
    if message is None:
        assert fit(module, problem.loader(), KERNEL, steps=2).finished
        return
    with pytest.raises(SettingError, match=message):
        fit(module, problem.loader(), KERNEL, steps=2)
    assert not module.linear.weight.any()
    assert fit(Regression(problem), problem.loader(), KERNEL, steps=2).finished  # The folder is still free.


def clip(self, *arguments, **options):
    nn.utils.clip_grad_norm_(self.parameters(), 1.0)


@pytest.mark.parametrize(
    ("methods", "options", "message"),
    [
        ({}, {"trainer": {"gradient_clip_val": 1.0}}, "gradient_clip_val"),
        ({}, {"trainer": {"precision": "bf16-true"}}, "bf16-true"),
        ({}, {"trainer": {"overfit_batches": 1}}, "overfit_batches"),
        ({}, {"trainer": {"limit_train_batches": 2}}, "limit_train_batches"),
        (
            {},
            {"trainer": {"callbacks": [pl.callbacks.GradientAccumulationScheduler({1: 2})]}},
            "Accumulation",
        ),
        ({"automatic_optimization": False}, {}, "Manual optimisation"),
        ({"configure_gradient_clipping": clip}, {}, "configure_gradient_clipping"),
        ({"on_after_backward": clip}, {}, "edits the gradients"),
        ({"on_before_optimizer_step": clip}, {}, "edits the gradients"),
        ({}, {"kernel": HMC(), "trainer": {"reload_dataloaders_every_n_epochs": 1}}, "HMC needs.*reload_dataloaders"),
        ({}, {"parameters": "haed.*"}, "matches no parameter"),
    ],
)
def test_what_would_change_the_target_is_refused_by_name(methods, options, message):
    problem = Conjugate(outputs=3)
    module = with_methods(Regression, **methods)(problem)
    with pytest.raises(SettingError, match=message):
        fit(module, problem.loader(shuffle=False), **{"kernel": KERNEL, "steps": 5} | options)
    assert not module.linear.weight.any() and "configure_optimizers" not in vars(module)
    assert module.linear.weight.requires_grad


def test_sharding_half_weights_and_reweighted_data_are_refused():
    class FSDPStrategy(pl.strategies.SingleDeviceStrategy):
        """The real one needs GPUs."""

    with pytest.raises(SettingError, match="shards"):
        fit(Classifier(), class_loader(), KERNEL, steps=1, trainer={"strategy": FSDPStrategy(), "accelerator": "cpu"})
    with pytest.raises(SettingError, match="half precision"):
        fit(Classifier().bfloat16(), class_loader(), KERNEL, steps=1)
    reweighted = class_loader(shuffle=False, sampler=data.WeightedRandomSampler(torch.rand(60), 60))
    with pytest.raises(SettingError, match="WeightedRandomSampler"):
        fit(Classifier(), reweighted, KERNEL, steps=1)
    with pytest.raises(SettingError, match="BatchNorm and dropout"):
        fit(bayesian_classifier(), class_loader(), HMC(), steps=100)


def test_their_optimizer_step_cannot_change_lr_and_a_skipped_batch_moves_nothing():
    problem = Conjugate(outputs=3)

    def optimizer_step(self, epoch, index, optimizer, closure):
        optimizer.param_groups[0]["lr"] = 100.0
        optimizer.step(closure=closure)

    def run(directory, **methods):
        module, loader = with_methods(Regression, **methods)(problem), problem.loader(50, shuffle=False)
        return fit(module, loader, SGLD(0.01), steps=10, burn_in=0, directory=directory)

    assert_same_draws(run("plain"), run("warm-up", optimizer_step=optimizer_step))
    skipping = run(
        "skips", training_step=lambda self, batch, i: None if i else Regression.training_step(self, batch, i)
    )
    draws = skipping.draws("linear.weight")[0]
    assert torch.equal(draws[0::2], draws[1::2]) and "returned None" in summary("skips")["warnings"][-1]


@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("lr", [0.6, 1e4])
def test_far_too_large_a_step_names_the_cure_and_stores_no_bad_sample(resident, lr):
    problem = Conjugate(outputs=3)
    saving = pl.callbacks.ModelCheckpoint("run", save_last=True, save_on_exception=True)
    module, trainer = (
        (problem.bayesian(), {})
        if resident
        else (Regression(problem), {"callbacks": [saving], "enable_checkpointing": True})
    )
    with pytest.raises(DivergenceError, match=r"by step \d+.*lower lr"):
        fit(module, problem.loader(), SGLD(lr), steps=400, burn_in=0, samples=200, trainer=trainer)
    assert summary()["status"] == "diverged"
    assert all(t.isfinite().all() for t in torch.load("run/resume.ckpt")["state_dict"].values())
    with pytest.warns(UserWarning, match="unfinished"):
        assert all(
            t.abs().max() < 1e3 for state in Posterior.load("run").runs[0].states(range(200)) for t in state.values()
        )


def test_resident_runs_count_transitions_and_honour_the_trainers_options():
    logged = []

    class Log(pl.loggers.CSVLogger):
        def log_metrics(self, metrics, step=None):
            logged.extend([step] * ("val/last/nll" in metrics))

    sampler = Sampler(SGD(0.01), verbose=False)
    options = QUIET | {"logger": Log("logs"), "enable_checkpointing": True, "enable_progress_bar": True}
    trainer = pl.Trainer(max_epochs=9, min_epochs=9, check_val_every_n_epoch=3, callbacks=[sampler], **options)
    module = bayesian_classifier()
    trainer.fit(module, class_loader(), class_loader())
    assert (trainer.global_step, trainer.current_epoch, logged[:3]) == (36, 9, [12, 24, 36])
    assert sampler.directory.name == "version_0" and sampler.summary["steps"] == 36
    assert trainer.validate(module, class_loader(), verbose=False)[0]["val_loss"] > 0


def test_a_step_based_checkpoint_sends_the_run_through_lightnings_loop(capsys, tmp_path):
    saving = pl.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=3, save_top_k=-1)
    trainer = {"callbacks": [saving], "enable_checkpointing": True}
    fit(bayesian_classifier(), class_loader(), KERNEL, steps=7, trainer=trainer, verbose=True)
    assert sorted(path.stem for path in (tmp_path / "saved").iterdir()) == ["step=3", "step=6"]
    assert "ModelCheckpoint" in capsys.readouterr().out


def test_a_batch_whose_first_axis_is_time_is_weighed_by_its_data():
    problem = Conjugate(outputs=3)

    def time_first(rows):
        return [part.T for part in data.default_collate(rows)]

    theirs = with_methods(
        Regression, training_step=lambda self, batch: Regression.training_step(self, [t.T for t in batch], 0)
    )
    plain = fit(Regression(problem), problem.loader(shuffle=False), KERNEL, steps=9, directory="plain")
    turned = fit(theirs(problem), problem.loader(shuffle=False, collate_fn=time_first), KERNEL, steps=9)
    assert all(torch.equal(plain.draws(name), turned.draws(name)) for name in plain.names)


def test_a_log_prior_without_a_gradient_is_no_prior():
    theirs = with_methods(Regression, log_prior=lambda self: -self.linear.weight.data.square().sum())
    with pytest.raises(SettingError, match="log_prior"):
        fit(theirs(Conjugate()), Conjugate().loader(), KERNEL, steps=1)


def test_tuning_a_head_samples_sigma_and_leaves_frozen_statistics_alone():
    network = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    posterior = fit(BayesianModule(network, Normal()), Conjugate(outputs=1).loader(), None, steps=50, parameters="1.*")
    assert "likelihood.log_sigma" in posterior.names and not network[0].running_mean.any()
