"""Milliseconds for an SGHMC step: train.py, against the same network in a plain Lightning loop.

python scripts/benchmark.py [--rounds 3] [MODEL ...]

Runs alternate, and the speed-up is the median of the rounds' ratios. train.py's time includes logging,
checkpoints, Gibbs steps and storing samples. Neither side's includes start-up or validation.
"""

import argparse
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from sgmcmc import Gaussian
from sgmcmc.data.images import CIFAR10, MNIST
from sgmcmc.models.images import cifar_cnn, mnist_bnn

TRAIN = [sys.executable, str(Path(__file__).parents[1] / "train.py")]
WORKLOADS = {"mnist_bnn": (mnist_bnn, MNIST, 500, 1500), "cifar_cnn": (cifar_cnn, CIFAR10, 32, 2500)}
LR, MOMENTUM = 0.01, 0.9


class PerTensorSGHMC(torch.optim.Optimizer):
    def __init__(self, parameters, num_data):
        super().__init__(parameters, {"num_data": num_data})

    def step(self, closure):
        loss, num_data = closure(), self.defaults["num_data"]
        with torch.no_grad():
            for parameter in self.param_groups[0]["params"]:
                if not self.state[parameter]:
                    self.state[parameter]["velocity"] = torch.zeros_like(parameter)
                velocity = self.state[parameter]["velocity"].mul_(MOMENTUM)
                velocity.add_(parameter.grad, alpha=-LR).add_(parameter, alpha=-LR / num_data)
                velocity.add_(torch.randn_like(parameter), alpha=(2 * LR * (1 - MOMENTUM) / num_data) ** 0.5)
                parameter.add_(velocity)
        return loss


class Plain(pl.LightningModule):
    def __init__(self, network, num_data):
        super().__init__()
        self.network, self.num_data = network, num_data

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return PerTensorSGHMC(self.parameters(), self.num_data)

    def on_train_start(self):
        self.started = time.perf_counter()

    def on_train_end(self):
        self.seconds = time.perf_counter() - self.started


def plain_seconds(name):
    model, data, batch_size, steps = WORKLOADS[name]
    train = data(os.environ.get("SGMCMC_DATA", "data")).load()["train"]
    module = Plain(model(Gaussian()).network, len(train))
    quiet = {f"enable_{part}": False for part in ("checkpointing", "progress_bar", "model_summary")}
    loader = DataLoader(TensorDataset(train.inputs, train.targets), batch_size, shuffle=True)
    pl.Trainer(max_steps=steps, devices=1, logger=False, **quiet).fit(module, loader)
    return module.seconds


def our_seconds(name):
    *_, batch_size, steps = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as run:
        overrides = [f"model={name}", f"data.batch_size={batch_size}", f"trainer.max_steps={steps}", "sampler=sghmc"]
        overrides += [f"sampler.kernel.lr={LR}", f"sampler.kernel.momentum={MOMENTUM}", "sampler.samples=4"]
        subprocess.run([*TRAIN, *overrides, f"hydra.run.dir={run}"], check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(run, "summary.json").read_text())["seconds"]["sampling"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("models", nargs="*", default=list(WORKLOADS))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    for name in options.models:
        rounds = [(our_seconds(name), plain_seconds(name)) for _ in range(options.rounds)]
        ours, plain = (1000 * statistics.median(side) / WORKLOADS[name][-1] for side in zip(*rounds, strict=True))
        ratio = statistics.median(theirs / mine for mine, theirs in rounds)
        print(f"{name}: train.py {ours:.2f} ms, plain Lightning {plain:.2f} ms, {ratio:.2f}× as fast")


if __name__ == "__main__":
    main()
