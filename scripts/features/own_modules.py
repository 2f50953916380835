"""A step of an own module under Sampler(SGHMC) and under Adam, and four chains against one."""

import time

import numpy as np
import pytorch_lightning as pl
import torch
from features.measuring import scratch_folder, silence
from shared import quiet_trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sgmcmc import SGHMC, Sampler


class OwnModule(pl.LightningModule):
    def __init__(self, layer=None):
        super().__init__()
        self.layer = layer or nn.Linear(100, 10)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Clock(pl.Callback):
    """CPU seconds for each step, after the first tenth of them."""

    def on_train_batch_end(self, trainer, *arguments):
        if trainer.global_step == trainer.max_steps // 10:
            self.started = time.process_time()
        elif trainer.global_step == trainer.max_steps - 1:  # The last one writes a checkpoint.
            self.step = (time.process_time() - self.started) / (trainer.global_step - trainer.max_steps // 10)


def convolutions():
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 36, 10))


# The network, an input's shape, the batch size and the steps.
CASES = {
    "linear": (lambda: nn.Linear(100, 10), [100], 32, 800),
    "784-100-10": (lambda: nn.Sequential(nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 10)), [784], 128, 400),
    "convolutions": (convolutions, [3, 32, 32], 16, 300),
}


def milliseconds(case, chains):
    """Of a step. With no chains, of Adam's."""
    make, shape, batch, steps = CASES[case]
    loader = DataLoader(TensorDataset(torch.randn(4096, *shape), torch.randint(10, (4096,))), batch, shuffle=True)
    with scratch_folder(), silence():
        samplers = [Sampler(SGHMC(1e-3), chains=chains, samples=4, directory="run")] if chains else []
        quiet_trainer(steps, *samplers, clock := Clock()).fit(OwnModule(make()), loader)
    return 1000 * clock.step


def against_adam(cases, rounds=5):
    for case in cases:
        times = np.array([[milliseconds(case, chains) for chains in (0, 1, 4)] for _ in range(rounds)])
        (adam, one, four), (to_adam, to_one) = np.median(times, 0), np.median(times[:, 1:] / times[:, :-1], 0)
        print(f"{case}: Adam {adam:.2f} ms, SGHMC {one:.2f} ({to_adam:.2f}×), four chains {four:.2f} ({to_one:.2f}×)")
