"""Seconds and peak memory of every feature, on a job and on one ten times its size.

A case takes the size, 1 or 10, prepares what it needs, and returns the job to be timed.
"""

import time
from pathlib import Path

import arviz_stats.base  # noqa: F401  Imported before the clock starts, as are three below.
import numpy as np
import pytorch_lightning as pl
import torch
import torch._dynamo
from features.measuring import forget_peak, in_a_fork, peak_mib, scratch_folder, silence
from features.own_modules import OwnModule
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sgmcmc.cli.running
import sgmcmc.report.page  # noqa: F401
from sgmcmc import SGHMC, BayesianModule, Categorical, Posterior, Sampler, sample
from sgmcmc.cli.predict import predict
from sgmcmc.cli.report import report
from sgmcmc.cli.train import CONFIGS, train

FULL_DATA = {"metropolis", "hmc", "naive_sghmc", "mclmc"}


def table(rows=2000, columns=10):
    """Overrides for a new table, which has a text column too."""
    random = np.random.default_rng(0)
    x, groups = random.normal(size=(rows, columns)), random.integers(4, size=rows)
    y = x @ random.normal(size=columns) + groups + random.normal(size=rows)
    header = ",".join([*(f"x{k}" for k in range(columns)), "y", "group"])
    np.savetxt("table.csv", np.c_[x, y, groups], "%.5g," * (columns + 1) + "group %d", header=header, comments="")
    return ["data=csv", "data.path=table.csv", "data.target=y"]


def training(*overrides, steps=300, run="run"):
    return lambda: train([*overrides, f"trainer.max_steps={steps}", f"hydra.run.dir={run}"])


def after(first, then):
    first()
    return then


def with_samples(samples):
    """For each of 16 chains."""
    return training(*table(), "sampler=sghmc", f"sampler.samples={samples}", steps=300 + 2 * samples)


def stored(samples, then):
    return after(with_samples(samples), then)


def network(size, *overrides, steps=60):
    width = round(200 * size**0.5)
    return training(*table(), "model=mlp", f"model.hidden=[{width},{width}]", *overrides, steps=steps)


def predicting(source="table.csv"):
    return lambda: predict(["run", source, "--out", "out.csv"])


def images(count):
    training("model=mnist_bnn", "sampler=sghmc", "sampler.samples=10", steps=50)()
    Path("images").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(count, 64, 48, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(f"images/{number}.png")
    return predicting("images")


def reporting(runs):
    for seed in range(runs):
        training(*table(), "sampler=sghmc", f"sampler.kernel.lr={0.001 * (1 + seed)}", run=f"runs/{seed}")()
    return lambda: report(["runs", "--out", "report.html"])


def attached(kernel, steps):
    loader = DataLoader(TensorDataset(torch.randn(1000, 100), torch.randint(10, (1000,))), 32, shuffle=True)
    trainer = pl.Trainer(max_steps=steps, devices=1, callbacks=[Sampler(kernel, directory="run")])
    return lambda: trainer.fit(OwnModule(), loader)


def sampled(rows, **options):
    """A small classifier, and the call that samples it."""
    x, model = torch.randn(rows, 20), BayesianModule(nn.Linear(20, 3), Categorical())
    y = torch.distributions.Categorical(logits=x[:, :3]).sample()
    return model, lambda: sample(model, x, y, directory="run", **options)


def serving(samples):
    model, run = sampled(500, kernel=SGHMC(0.01), chains=16, samples=samples, steps=100 + samples, burn_in=0)
    posterior = run()
    return lambda: posterior.as_module(model)(torch.randn(2000, 20))


def with_sampler(name):
    steps = 40 if name in FULL_DATA else 100
    return lambda k: training(*table(), "model=mlp", f"sampler={name}", steps=steps * k)


CASES = {f"steps, {path.stem}": with_sampler(path.stem) for path in sorted(CONFIGS.glob("sampler/*.yaml"))} | {
    "steps, own module": lambda k: attached(SGHMC(0.01), 200 * k),
    "steps, own module with auto": lambda k: attached(None, 40 * k),
    "rows, auto": lambda k: training(*table(10_000 * k, 20)),
    "rows, validation": lambda k: training(*table(10_000 * k), "sampler=sghmc", "data.holdout=0.5"),
    "rows, mclmc": lambda k: training(*table(500 * k), "model=mlp", "sampler=mclmc", steps=100),
    "rows, sgmcmc.sample": lambda k: sampled(1000 * k, steps=200)[1],
    "effective draws, until_ess": lambda k: training(*table(), f"sampler.until_ess={400 * k}", steps=10_000),
    "columns, auto": lambda k: training(*table(5000, 20 * k)),
    "chains": lambda k: training(*table(), "sampler=sghmc", f"sampler.chains={16 * k}", steps=1000),
    "parameters": lambda k: network(k, "sampler=sghmc"),
    "parameters, auto": lambda k: network(k),
    "parameters, std=auto": lambda k: network(k, "sampler=sghmc", "model.prior.std=auto", "sampler.burn_in=0.7"),
    "parameters, kronecker": lambda k: network(k, "sampler=sghmc", "sampler.mass=kronecker", "sampler.chains=1"),
    "parameters, Gibbs steps": lambda k: network(
        k, "sampler=sghmc", "model.prior=gaussian_gamma", "model.prior.every=1"
    ),
    "parameters, checkpoints": lambda k: network(k, "sampler=sghmc", "sampler.checkpoint_seconds=0"),
    "parameters, resume": lambda k: after(network(k, "sampler=sghmc"), lambda: train(["resume=run"])),
    "samples, with diagnostics": lambda k: with_samples(200 * k),
    "samples, load": lambda k: stored(200 * k, lambda: Posterior.load("run").to_arviz()),
    "samples, predict": lambda k: stored(40 * k, predicting()),
    "samples, as_module": lambda k: serving(20 * k),
    "samples, report": lambda k: stored(200 * k, lambda: report(["run", "--out", "report.html"])),
    "rows, predict": lambda k: after(stored(20, lambda: table(5000 * k)), predicting()),
    "images, predict": lambda k: images(300 * k),
    "runs, report": reporting,
}


def measure(case, size):
    with scratch_folder(), silence():
        job = CASES[case](size)
        forget_peak()
        start = time.perf_counter()
        job()
        return time.perf_counter() - start, peak_mib()


def ten_times(cases):
    print(f"{'ten times the':30}{'seconds':>16}{'peak MiB':>16}")
    for case in cases:
        try:
            (small, small_peak), (large, large_peak) = (in_a_fork(measure, case, size) for size in (1, 10))
            print(f"{case:30}{small:8.2f}{large:8.2f}{small_peak:8.0f}{large_peak:8.0f}", flush=True)
        except (Exception, SystemExit) as error:  # The other cases are still worth having.
            print(f"{case:30}failed: {error}", flush=True)
