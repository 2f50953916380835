"""Seconds and peak memory of every feature, on a job and on one ten times its size. Linux only.

python scripts/benchmark_features.py [PART OF A CASE'S NAME ...]

Each case runs in a fork of this process, so the imports are not in its time. The tables are made up.
"""

import contextlib
import io
import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import arviz_stats.base  # noqa: F401
import numpy as np
import pytorch_lightning as pl
import torch
import torch._dynamo
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sgmcmc.cli.running
import sgmcmc.report.page  # noqa: F401
from sgmcmc import SGHMC, Posterior, Sampler
from sgmcmc.cli.predict import predict
from sgmcmc.cli.report import report
from sgmcmc.cli.train import CONFIGS, train

FULL_DATA = {"metropolis", "hmc", "naive_sghmc"}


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


def stored(samples, then, steps=5000):
    return after(training(*table(), "sampler=sghmc", f"sampler.samples={samples}", steps=steps), then)


def network(size, *overrides, steps=300):
    width = round(300 * size**0.5)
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


class OwnModule(pl.LightningModule):
    def __init__(self, layer=None):
        super().__init__()
        self.layer = layer or nn.Linear(100, 10)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def attached(kernel, steps):
    loader = DataLoader(TensorDataset(torch.randn(5000, 100), torch.randint(10, (5000,))), 32, shuffle=True)
    trainer = pl.Trainer(max_steps=steps, devices=1, callbacks=[Sampler(kernel, directory="run")])
    return lambda: trainer.fit(OwnModule(), loader)


def with_sampler(name):
    steps = 50 if name in FULL_DATA else 200
    return lambda k: training(*table(), "model=mlp", f"sampler={name}", steps=steps * k)


CASES = {f"steps, {path.stem}": with_sampler(path.stem) for path in sorted(CONFIGS.glob("sampler/*.yaml"))} | {
    "steps, own module": lambda k: attached(SGHMC(0.01), 300 * k),
    "steps, own module with auto": lambda k: attached(None, 300 * k),
    "rows, auto": lambda k: training(*table(30_000 * k, 20)),
    "rows, validation": lambda k: training(*table(30_000 * k), "sampler=sghmc", "data.holdout=0.5"),
    "columns, auto": lambda k: training(*table(5000, 40 * k)),
    "chains": lambda k: training(*table(), "sampler=sghmc", f"sampler.chains={16 * k}", steps=1000),
    "parameters": lambda k: network(k, "sampler=sghmc"),
    "parameters, auto": lambda k: network(k),
    "parameters, Gibbs steps": lambda k: network(
        k, "sampler=sghmc", "model.prior=gaussian_gamma", "model.prior.every=1"
    ),
    "parameters, checkpoints": lambda k: network(k, "sampler=sghmc", "sampler.checkpoint_seconds=0"),
    "parameters, resume": lambda k: after(network(k, "sampler=sghmc"), lambda: train(["resume=run"])),
    "samples, with diagnostics": lambda k: training(
        *table(), "sampler=sghmc", f"sampler.samples={400 * k}", steps=5000
    ),
    "samples, load": lambda k: stored(400 * k, lambda: Posterior.load("run").to_arviz()),
    "samples, predict": lambda k: stored(40 * k, predicting()),
    "samples, report": lambda k: stored(400 * k, lambda: report(["run", "--out", "report.html"])),
    "rows, predict": lambda k: after(stored(20, lambda: table(10_000 * k), steps=300), predicting()),
    "images, predict": lambda k: images(300 * k),
    "runs, report": reporting,
}


def measure(case, size, sender):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), quiet():
        job = CASES[case](size)
        Path("/proc/self/clear_refs").write_text("5")  # Forget the preparation's peak.
        start = time.perf_counter()
        job()
        sender.send((time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))


def in_a_fork(case, size):
    receiver, sender = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=measure, args=(case, size, sender))
    process.start()
    process.join()
    return receiver.recv() if receiver.poll() else (float("nan"), float("nan"))


@contextlib.contextmanager
def quiet():
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


class Clock(pl.Callback):
    """CPU seconds for each step, after the first tenth of them."""

    def on_train_batch_end(self, trainer, *arguments):
        if trainer.global_step == trainer.max_steps // 10:
            self.started = time.process_time()
        elif trainer.global_step == trainer.max_steps - 1:  # The last one writes a checkpoint.
            self.step = (time.process_time() - self.started) / (trainer.global_step - trainer.max_steps // 10)


def against_adam(rounds=5):
    """A step of an own module under Sampler(SGHMC) and under Adam, and four chains against one; in turns."""

    def convolutions():
        layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 36, 10))

    models = {
        "linear": (lambda: nn.Linear(100, 10), [100], 32, 800),
        "784-100-10": (lambda: nn.Sequential(nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 10)), [784], 128, 400),
        "convolutions": (convolutions, [3, 32, 32], 16, 300),
    }

    def milliseconds(make, shape, batch, steps, chains):
        loader = DataLoader(TensorDataset(torch.randn(4096, *shape), torch.randint(10, (4096,))), batch, shuffle=True)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), quiet():
            samplers = [Sampler(SGHMC(1e-3), chains=chains, samples=4, directory="run")] if chains else []
            off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
            trainer = pl.Trainer(max_steps=steps, accelerator="cpu", callbacks=[*samplers, clock := Clock()], **off)
            trainer.fit(OwnModule(make()), loader)
        return 1000 * clock.step

    for name, model in models.items():
        times = np.array([[milliseconds(*model, chains) for chains in (0, 1, 4)] for _ in range(rounds)])
        (adam, one, four), (to_adam, to_one) = np.median(times, 0), np.median(times[:, 1:] / times[:, :-1], 0)
        print(f"{name}: Adam {adam:.2f} ms, SGHMC {one:.2f} ({to_adam:.2f}×), four chains {four:.2f} ({to_one:.2f}×)")


def main():
    os.environ["SGMCMC_DATA"] = str(Path(os.environ.get("SGMCMC_DATA", "data")).absolute())
    logging.disable(logging.INFO)
    wanted = sys.argv[1:] or [""]
    print(f"{'ten times the':30}{'seconds':>16}{'peak MiB':>16}")
    for case in CASES:
        if any(part in case for part in wanted):
            (small, small_peak), (large, large_peak) = (in_a_fork(case, size) for size in (1, 10))
            print(f"{case:30}{small:8.2f}{large:8.2f}{small_peak:8.0f}{large_peak:8.0f}", flush=True)
    if any(part in "against Adam" for part in wanted):
        against_adam()


if __name__ == "__main__":
    main()
