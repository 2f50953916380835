"""Several chains, and every kernel, on modules that have only their own training_step."""

import copy
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from helpers import (
    QUIET,
    ROOT,
    Classifier,
    Conjugate,
    assert_same_draws,
    class_loader,
    fit,
    regression_class,
    sampled,
    summary,
)
from pytorch_lightning.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F
from torch.utils import data

from sgmcmc import (
    BAOAB,
    HMC,
    MCLMC,
    SGD,
    SGHMC,
    SGLD,
    BayesianModule,
    Categorical,
    Gaussian,
    Metropolis,
    NaiveSGHMC,
    Normal,
    Posterior,
    Sampler,
)
from sgmcmc.cli.train import train
from sgmcmc.engine.chain import Chain
from sgmcmc.errors import SettingError

both_packages = pytest.mark.parametrize("package", [pl, lightning.pytorch], ids=lambda package: package.__name__)
KERNEL = SGHMC(4e-4)


def theirs(problem, package=pl, **methods):
    return type("Theirs", (regression_class(package),), methods)(problem)


def on_dicts(self, batch, index):
    return {"loss": (self(batch["x"]) - batch.pop("y")).square().mean() / (2 * self.sigma**2)}


def dicts(problem):
    return [{"x": x, "y": y} for x, y in zip(problem.x, problem.y, strict=True)]


class Stream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[row] for row in torch.randperm(len(self.rows)))


class Ragged:
    """Batches of 10 to 40 rows."""

    def __len__(self):
        return 4

    def __iter__(self):
        return (part.tolist() for part in torch.randperm(100).split([10, 20, 30, 40]))


METHODS = {
    "chains": {"kernel": BAOAB(0.003, 0.7), "steps": 300},
    "diagonal mass": {"kernel": BAOAB(0.003, 0.7), "steps": 400, "mass": "diagonal"},
    "kronecker mass": {"kernel": BAOAB(0.003, 0.7), "steps": 400, "mass": "kronecker"},
    "control variates": {"kernel": BAOAB(0.02, 0.6), "steps": 150, "control_variates": True},
    "fisher": {"kernel": SGHMC(0.004, 0.7, noise_estimate="fisher"), "steps": 200},
    "hmc": {"kernel": HMC(leapfrog_steps=4), "steps": 80},
    "mclmc": {"kernel": MCLMC(), "steps": 300},
    "auto": {"kernel": None, "steps": 200},
}


@both_packages
@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_every_method_gives_the_conjugate_posterior(method, package):
    problem = Conjugate(outputs=60)
    module, options = theirs(problem, package), {"prior": problem.prior, "package": package, "burn_in": 0.4}
    posterior = fit(module, problem.loader(), chains=3, **method | options)
    assert posterior.num_chains == 3 and len(summary()["checks"]["starts"]) == 3
    assert problem.matches(posterior), problem.found
    assert not problem.matches(posterior, temperature=1.3)


@pytest.mark.parametrize("kernel", [Metropolis(), NaiveSGHMC(leapfrog_steps=3)], ids=repr)
def test_kernels_that_need_only_the_exact_energy(kernel):
    problem = Conjugate(outputs=2)
    posterior = fit(theirs(problem), problem.loader(), kernel, steps=250, chains=8, prior=problem.prior, burn_in=0.4)
    assert problem.matches(posterior, bias=0.1) and not problem.matches(posterior, temperature=2), problem.found


LOADERS = {
    "stream": lambda rows: {"loader": data.DataLoader(Stream(rows), 40), "num_data": 6000},
    "ragged": lambda rows: {"loader": data.DataLoader(rows, batch_sampler=Ragged())},
    "subset": lambda rows: {
        "loader": data.DataLoader(rows + rows[:9], 32, sampler=data.SubsetRandomSampler(range(100)))
    },
    "accumulated": lambda rows: {"loader": data.DataLoader(rows, 12, True), "trainer": {"accumulate_grad_batches": 4}},
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize(
    ("kernel", "steps"), [(BAOAB(0.2, 0.7), 250), (HMC(epsilon=0.015, leapfrog_steps=4), 40)], ids=["baoab", "hmc"]
)
def test_any_loader_that_can_be_read_again(make, kernel, steps):
    problem = Conjugate(outputs=60)
    options = make(dicts(problem)) | {"steps": steps, "chains": 3, "prior": problem.prior, "burn_in": 0.4}
    posterior = fit(theirs(problem, training_step=on_dicts), kernel=kernel, **options)
    assert problem.matches(posterior, bias=0.06) and not problem.matches(posterior, temperature=1.3), problem.found


@pytest.mark.parametrize("trainer", [{}, {"accumulate_grad_batches": 2}, {"precision": "bf16-mixed"}], ids=str)
def test_on_shared_batches_every_chain_gets_the_gradient_of_the_first(trainer):
    problem = Conjugate(outputs=3)
    module, loader = theirs(problem, training_step=on_dicts), data.DataLoader(dicts(problem), batch_sampler=Ragged())
    draws = fit(module, loader, SGD(0.01), steps=6, chains=3, same_start=True, trainer=trainer).draws("linear.weight")
    assert draws.abs().min() > 0
    torch.testing.assert_close(
        draws[1:], draws[:1].expand(2, -1, -1, -1), rtol=0.02 * ("precision" in trainer), atol=1e-6
    )


def test_float16_overflows_in_any_chain_keep_the_posterior():
    problem, scaler = Conjugate(outputs=60), torch.amp.GradScaler("cpu", 2.0**22)
    options = {"chains": 3, "prior": problem.prior, "trainer": {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}}
    posterior = fit(theirs(problem), problem.loader(50), BAOAB(0.003, 0.7), steps=300, burn_in=0.4, **options)
    assert problem.matches(posterior) and not problem.matches(posterior, temperature=1.3), problem.found


def test_hmc_reads_several_loaders_again():
    problem = Conjugate(outputs=60)
    halves = [data.DataLoader(dicts(problem)[start::2], 25, True) for start in (0, 1)]
    module = theirs(
        problem, training_step=lambda self, pair, index: sum(on_dicts(self, b, 0)["loss"] for b in pair) / 2
    )
    options = {"steps": 40, "chains": 3, "prior": problem.prior, "num_data": 6000, "burn_in": 0.4}
    posterior = fit(module, halves, HMC(epsilon=0.015, leapfrog_steps=4), **options)
    assert problem.matches(posterior, bias=0.06) and not problem.matches(posterior, temperature=1.3), problem.found


def test_the_command_lines_ensemble_takes_an_own_module(monkeypatch):
    Path("ensembled.py").write_text(
        "import pytorch_lightning as pl\nfrom helpers import class_loader\n"
        "class Data(pl.LightningDataModule):\n    def train_dataloader(self):\n        return class_loader()\n"
    )
    for group, target in [("model", "helpers.Classifier"), ("data", "ensembled.Data")]:
        Path("conf", group).mkdir(parents=True)
        Path("conf", group, "mine.yaml").write_text(f"_target_: {target}\n")
    monkeypatch.syspath_prepend(Path.cwd())
    job = "model=mine data=mine sampler=ensemble sampler.kernel.lr=0.1 trainer.max_epochs=3 hydra.run.dir=run"
    train(["--config-dir", "conf", *job.split()])
    assert len(Posterior.load("run").draws("net.head.bias").unique(dim=0)) == 4


def test_the_energy_of_heads_of_different_sizes_counts_every_term_once():
    def two_heads(self, batch, index):
        squares = (self(batch[0]) - batch[1]).square() / (2 * self.sigma**2)
        return squares[:, :10].mean() + squares[:, 10:].mean()

    problem = Conjugate(outputs=60)
    options = {"steps": 80, "chains": 2, "prior": problem.prior, "burn_in": 0.4}
    posterior = fit(theirs(problem, training_step=two_heads), problem.loader(), HMC(epsilon=0.008), **options)
    assert problem.matches(posterior) and summary()["diagnostics"]["acceptance"] > 0.9


@pytest.mark.parametrize("kernel", [BAOAB(0.003, 0.7), None], ids=repr)
def test_a_hook_that_edits_the_batch_does_so_for_every_chain(kernel):
    def negating(self, batch, index):
        batch[1].neg_()

    problem = Conjugate(outputs=60)
    module = theirs(problem, on_train_batch_start=negating)
    posterior = fit(module, problem.loader(), kernel, steps=300, chains=3, prior=problem.prior, burn_in=0.4)
    assert not problem.matches(posterior)
    problem.mean = -problem.mean
    assert problem.matches(posterior), problem.found


class Negating(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.seen.append(index)
        batch[1] = -batch[1]


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("batches", ["own", "shared", "all the rows"])
def test_a_callback_that_edits_the_batch_does_so_once_for_every_chain(batches, place, monkeypatch):
    if batches == "shared":
        monkeypatch.setattr("sgmcmc.lightning.step_target.LoaderData.is_quick", False)
        monkeypatch.setattr("sgmcmc.sampling.rereading.CHECK_WORK", 0)
    problem, kernel = Conjugate(outputs=60), None if batches == "all the rows" else BAOAB(0.003, 0.7)
    callbacks = [sampler := Sampler(kernel, chains=3, prior=problem.prior, burn_in=0.4, seed=0, verbose=False)]
    callbacks.insert(place, negating := Negating())
    pl.Trainer(max_steps=200, callbacks=callbacks, **QUIET).fit(theirs(problem), problem.loader())
    assert not problem.matches(sampler.posterior) and len(negating.seen) == 200
    problem.mean = -problem.mean
    assert problem.matches(sampler.posterior), problem.found


def negating_later(module, batch, index):
    if module.global_step >= 20:
        batch[1].neg_()


@pytest.mark.parametrize("owner", ["callback", "module"])
def test_an_edit_that_starts_late_reaches_every_chain_or_is_refused(owner):
    def run(kernel):
        callback = pl.callbacks.LambdaCallback(on_train_batch_start=lambda trainer, *rest: negating_later(*rest))
        module = theirs(problem, **{"on_train_batch_start": negating_later} if owner == "module" else {})
        options = {"trainer": {"callbacks": [callback] * (owner == "callback")}, "prior": problem.prior}
        posterior = fit(
            module, problem.loader(), kernel, steps=250, chains=3, burn_in=0.5, directory=str(kernel), **options
        )
        assert "on_train_batch_start" not in vars(module)
        return posterior

    problem = Conjugate(outputs=60)
    posterior = run(BAOAB(0.003, 0.7))
    problem.mean = -problem.mean
    assert problem.matches(posterior), problem.found
    with pytest.raises(SettingError, match="edits only some batches"):
        run(None)


def test_a_bayesian_modules_hook_edits_the_batch_for_every_chain_too():
    class Negating(BayesianModule):
        def on_train_batch_start(self, batch, index):
            batch[1].neg_()

    problem = Conjugate(outputs=3)
    module = Negating(problem.network(), Normal(problem.sigma), problem.prior)
    first, second = fit(module, problem.loader(100), SGD(0.05, 0.5), steps=30, chains=2).draws("weight")[:, -1]
    torch.testing.assert_close((first, second), (-problem.mean, -problem.mean), rtol=0, atol=1e-3)


def test_auto_takes_all_the_rows_of_a_small_model_and_runs_until_it_has_enough():
    problem = Conjugate(outputs=2)
    posterior = sampled(theirs(problem), problem.loader(8), prior=problem.prior)
    assert posterior.verdict == "no problem found" and posterior.num_chains == 16
    assert posterior.summary["diagnostics"]["acceptance"] > 0.8 and problem.matches(posterior, bias=0.05)


@pytest.mark.parametrize(
    ("batch_size", "layer", "chosen"),
    [
        (16, nn.Identity(), "mass=kronecker"),
        (16, nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.1)), "mass=kronecker"),
        (60, nn.Identity(), "sampler=mclmc"),
        (60, nn.Dropout(0.1), "mass=diagonal"),
    ],
)
def test_auto_treats_a_network_as_it_does_on_the_fast_path(batch_size, layer, chosen, monkeypatch):
    monkeypatch.setattr("sgmcmc.adapt.choices.KRONECKER_STEPS", 400)
    own = Classifier()
    own.net = nn.Sequential(nn.Linear(4, 8), layer, nn.Tanh(), nn.Linear(8, 3))
    bundled, loader = BayesianModule(copy.deepcopy(own.net), Categorical()), class_loader(batch_size=batch_size)
    options = {"steps": 400, "prior": Gaussian(), "chains": 2}
    runs = [fit(module, loader, None, directory=name, **options) for name, module in [("a", own), ("b", bundled)]]
    assert all(chosen in run.summary["chosen"] for run in runs)
    assert runs[0].summary["gradients"] == runs[1].summary["gradients"]
    own_nll, bundled_nll = (run.score(module, loader)["nll"] for run, module in zip(runs, [own, bundled], strict=True))
    assert own_nll == pytest.approx(bundled_nll, rel=0.15) and own_nll < 0.5


def test_auto_keeps_to_lightnings_batches_if_the_step_skips_some():
    def skipping(self, batch, index):
        return None if (batch[0] == problem.x[7]).any() else regression_class().training_step(self, batch, index)

    problem = Conjugate(outputs=2)
    assert fit(theirs(problem, training_step=skipping), problem.loader(8), None, steps=60).num_chains == 1


def test_a_step_that_carries_a_state_between_batches_gets_one_chain():
    def recurrent(self, batch, index):
        inputs, self.state = batch[0] + self.state, batch[0].mean(0)
        return regression_class().training_step(self, (inputs, batch[1]), index)

    problem = Conjugate(outputs=3)
    module = theirs(problem, training_step=recurrent, state=0)
    nn.init.ones_(module.linear.weight)
    with pytest.raises(SettingError, match="from one batch to the next"):
        fit(module, problem.loader(), KERNEL, steps=5, chains=2)
    assert fit(module, problem.loader(), None, steps=50).num_chains == 1


def test_what_has_no_exact_energy_is_refused_by_its_cause():
    def noisy(self, batch, index):
        return regression_class().training_step(self, (F.dropout(batch[0], 0.1), batch[1]), index)

    class Once(data.IterableDataset):
        rows = iter(dicts(Conjugate(outputs=3)))

        def __iter__(self):
            return self.rows

    problem = Conjugate(outputs=3)
    with pytest.raises(SettingError, match=r"HMC needs an exact U.*randomness in training_step"):
        fit(theirs(problem, training_step=noisy), problem.loader(), HMC(), steps=50)
    with pytest.raises(SettingError, match="BatchNorm and dropout"):
        fit(Classifier(), class_loader(), KERNEL, steps=50, control_variates=True)
    with pytest.raises(SettingError, match="cannot be read again"):
        fit(theirs(problem, training_step=on_dicts), data.DataLoader(Once(), 10), HMC(), steps=50, num_data=300)
    assert (
        not fit(theirs(problem, training_step=noisy), problem.loader(), None, steps=50).summary["chosen"].count("=16")
    )


@both_packages
@pytest.mark.parametrize("kernel", [KERNEL, None], ids=repr)
def test_the_modules_logs_lists_and_metrics_hear_only_of_lightnings_steps(kernel, package):
    class Keeping(regression_class(package)):
        def on_train_start(self):
            self.seen, self.count = [], 0

        def training_step(self, batch, index):
            self.seen.append(index)
            self.count += 1
            self.rows.update(len(batch[0]))
            self.log("count", float(self.count))
            return super().training_step(batch, index)

    problem = Conjugate(outputs=3)
    module = Keeping(problem)
    module.rows = torchmetrics.SumMetric()
    assert fit(module, problem.loader(50), kernel, epochs=20, chains=3, package=package).finished
    assert (
        module.seen == [0, 1] * 20 and module.rows.compute() == 2000 and module.trainer.callback_metrics["count"] == 40
    )


@both_packages
def test_an_ensemble_has_its_own_starts_batches_and_batchnorm_statistics(package):
    kind = type("Theirs", (package.LightningModule,), {"training_step": Classifier.training_step})
    kind.forward, kind.configure_optimizers, module = Classifier.forward, Classifier.configure_optimizers, kind()
    module.net = Classifier().net
    posterior = fit(module, class_loader(), SGD(0.3, 0.9), epochs=15, chains=3, package=package)
    state, (x, y) = next(posterior.runs[0].states()), class_loader().dataset.tensors
    assert len(state["net.body.1.running_mean"].unique(dim=0)) == 3 and summary()["gradients"] == 180
    assert state["net.body.1.num_batches_tracked"].tolist() == [60] * 3
    assert ((posterior.outputs(module, x).argmax(-1) == y).float().mean(-1) > 0.8).all()


@both_packages
def test_each_chain_takes_the_start_that_it_is_given(package):
    problem = Conjugate(outputs=3)
    trained = [theirs(problem, package) for _ in range(3)]
    for value, module in enumerate(trained):
        nn.init.constant_(module.linear.weight, value)
    starts = [trained[0], trained[1].state_dict(), {"state_dict": trained[2].state_dict()}]
    posterior = fit(theirs(problem, package), problem.loader(), SGLD(1e-9), steps=2, starts=starts, package=package)
    assert posterior.draws("linear.weight").mean((1, 2, 3)).tolist() == pytest.approx([0, 1, 2], abs=1e-3)


def test_starts_that_do_not_fit_are_refused():
    module = Classifier()
    other_body, state = copy.deepcopy(module), module.state_dict()
    nn.init.ones_(other_body.net.body[0].bias)
    cases = [
        ({"starts": [state, {}]}, r"starts\[1\] has no tensor net.body"),
        ({"starts": [state | {"extra": torch.ones(1)}]}, "unknown tensor extra"),
        ({"starts": [state | {"net.head.bias": torch.ones(9)}]}, r"\[9\] in starts"),
        ({"starts": ["trained.ckpt"]}, "torch.load"),
        ({"starts": [state], "chains": 2}, "leave out chains"),
        ({"starts": [module, other_body], "parameters": "net.head.*"}, "frozen"),
    ]
    for options, message in cases:
        with pytest.raises(SettingError, match=message):
            fit(module, class_loader(), KERNEL, steps=2, **options)


@pytest.mark.filterwarnings("ignore:.*unfinished")
@pytest.mark.parametrize(("method", "step"), [*((name, 16) for name in METHODS), ("hmc", 7), ("auto", 7)])
def test_several_chains_resume_bit_for_bit(method, step, monkeypatch):
    def run(directory, **options):
        pl.seed_everything(5 if options else 1, verbose=False)
        problem = Conjugate(outputs=2)
        options |= METHODS[method] | {"steps": 48, "burn_in": 0.5, "chains": 2, "directory": directory}
        return fit(theirs(problem), problem.loader(), **options)

    unbroken, end_step = run("unbroken"), Chain.end_step

    def interrupted(chain, count=1):
        if chain.step + 1 == step:
            os.kill(os.getpid(), signal.SIGTERM)
        end_step(chain, count)

    monkeypatch.setattr(Chain, "end_step", interrupted)
    with pytest.raises(SystemExit):
        run("run")
    assert_same_draws(run("run", ckpt_path="run/resume.ckpt"), unbroken)
    assert summary()["gradients"] == summary("unbroken")["gradients"]


def lazy_module(package):
    class Lazy(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(3))

        forward, training_step = Classifier.forward, Classifier.training_step
        configure_optimizers = Classifier.configure_optimizers

    return Lazy()


@both_packages
def test_lazy_layers_are_sampled_selected_and_resumed(package):
    options = {"chains": 2, "package": package}
    assert fit(lazy_module(package), class_loader(), KERNEL, steps=4, **options).draws("net.0.weight").shape[2:] == (
        8,
        4,
    )
    assert fit(lazy_module(package), class_loader(), KERNEL, steps=8, ckpt_path="run/resume.ckpt", **options).finished
    head = fit(lazy_module(package), class_loader(), KERNEL, steps=4, parameters="net.3.*", directory="head", **options)
    assert head.names == ["net.3.weight", "net.3.bias"]


@both_packages
@pytest.mark.parametrize("kernel", [KERNEL, HMC(epsilon=0.01, leapfrog_steps=2)], ids=["sghmc", "hmc"])
def test_a_compiled_module_gives_the_chains_of_the_plain_one(kernel, package):
    def run(directory, wrap):
        torch.manual_seed(0)
        problem = Conjugate(outputs=3)
        options = {"steps": 5, "chains": 2, "package": package, "directory": directory, "parameters": "linear.weight"}
        options["same_start"] = True
        return fit(wrap(theirs(problem, package)), problem.loader(50), kernel, **options)

    def layer(module):
        module.linear = torch.compile(module.linear, backend="aot_eager")
        return module

    plain = run("plain", lambda module: module).draws("linear.weight")
    for directory, wrap in [("whole", lambda module: torch.compile(module, backend="aot_eager")), ("layer", layer)]:
        posterior = run(directory, wrap)
        torch.testing.assert_close(posterior.draws(posterior.names[0]), plain)


@both_packages
def test_a_step_that_logs_its_scheduler_sees_the_chains_lr(package):
    def training_step(self, batch, index):
        self.log("lr", self.lr_schedulers().get_last_lr()[0])
        return regression_class(package).training_step(self, batch, index)

    problem = Conjugate(outputs=3)
    module = theirs(problem, package, training_step=training_step)
    assert fit(module, problem.loader(), KERNEL, epochs=3, chains=2, package=package).finished
    assert module.trainer.callback_metrics["lr"] == pytest.approx(KERNEL.lr)


@both_packages
@pytest.mark.parametrize("kernel", [None, KERNEL, HMC()], ids=repr)
@pytest.mark.parametrize("own", [True, False])
def test_fast_dev_run_gives_a_posterior_and_leaves_the_folder_free(own, kernel, package):
    problem = Conjugate(outputs=3)
    module = theirs(problem, package) if own else problem.bayesian()
    options = {"prior": Gaussian()} if own else {}
    sampler = Sampler(kernel, chains=2, samples=50, mass="diagonal", directory="run", verbose=False, **options)
    package.Trainer(fast_dev_run=True, callbacks=[sampler], **QUIET).fit(module, problem.loader(), problem.loader())
    assert sampler.posterior.outputs(module, problem.x).shape == (2, 1, 100, 3) and not Path("run").exists()


@pytest.mark.processes
def test_two_ranks_run_the_chains_of_one_process(monkeypatch):
    code = """
import sys
from helpers import Conjugate, Regression, fit
from sgmcmc import SGHMC

problem, devices = Conjugate(size=99, outputs=3), int(sys.argv[1])
trainer = {"strategy": "ddp", "devices": 2} if devices == 2 else {"reload_dataloaders_every_n_epochs": 1}
loader = problem.loader(100 // devices, shuffle=False)
starts = [{"linear.weight": problem.truth.T * factor} for factor in (1, -1, 3)]
fit(Regression(problem), loader, SGHMC(4e-4), steps=20, starts=starts, trainer=trainer, directory=sys.argv[1])
"""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    Path("theirs.py").write_text(code)
    for devices in "12":
        subprocess.run([sys.executable, "theirs.py", devices], check=True, timeout=240)
    assert_same_draws(Posterior.load("1"), Posterior.load("2"), rtol=1e-4, atol=1e-6)


def test_the_manuals_programs_run():
    names = {"__name__": "__main__"}
    pages = [(ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("own-module.md", "chains.md")]
    first, programs = (re.findall(r"```python\n(.*?)```", page, re.S) for page in pages)
    exec("\n".join([first[0], *programs]), names)
    chains = [names[sampler].posterior.num_chains for sampler in ("sampler", "ensemble", "exact", "warm")]
    assert chains == [4, 4, 1, 3]
