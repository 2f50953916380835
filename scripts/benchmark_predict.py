"""Predicting against the bare forward passes, and its peak memory at ten times the rows and samples. Linux only.

python scripts/benchmark_predict.py [--memory] [PART OF A CASE'S NAME ...]

The bare passes load each sample from memory with `load_state_dict`, and call the network on batches that are collated
already. `predict` gets the same batches, and also reads the samples from disk and averages their predictions.
"""

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from sgmcmc import SGHMC, BayesianModule, Categorical, Normal, Posterior, Sampler
from sgmcmc.compat import quiet_lightning

ROUNDS = 5


class Own(pl.LightningModule):
    """An ordinary module, whose batches are dicts."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.network(batch["x"]), batch["y"])
        self.log("loss", loss, batch_size=len(batch["y"]))
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = block(3, 16), block(16, 32), block(48, 16)
        self.head = nn.Conv2d(16, 4, 1)

    def forward(self, x):
        skip = self.first(x)
        deep = F.interpolate(self.middle(F.max_pool2d(skip, 2)), scale_factor=2)
        return self.head(self.last(torch.cat([skip, deep], 1)))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(32, 128), nn.Linear(128, 5)

    def forward(self, packed):
        return self.head(self.lstm(packed)[1][0][-1])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
        self.words, self.layers, self.head = nn.Embedding(2000, 128), nn.TransformerEncoder(layer, 2), nn.Linear(128, 9)

    def forward(self, words):
        return self.head(self.layers(self.words(words))).mT


def block(inputs, outputs):
    layers = [[nn.Conv2d(n, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()] for n in (inputs, outputs)]
    return nn.Sequential(*layers[0], *layers[1])


def mlp(inputs, width, outputs=10):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


def rows(inputs):
    return lambda: {"x": torch.randn(128, inputs), "y": torch.randint(10, [128])}


def images():
    return {"x": torch.randn(8, 3, 32, 32), "y": torch.randint(4, [8, 32, 32])}


def sequences():
    packed = pack_sequence([torch.randn(length, 32) for length in torch.randint(5, 40, [32])], enforce_sorted=False)
    return {"x": packed, "y": torch.randint(5, [32])}


def sentences():
    shape = [16, int(torch.randint(16, 48, ()))]
    return {"x": torch.randint(2000, shape), "y": torch.randint(9, shape)}


# The module, a batch, and the numbers of batches and samples.
CASES = {
    "BayesianModule, 784-100-10": (
        lambda: BayesianModule(mlp(784, 100), Categorical()),
        lambda: tuple(rows(784)().values()),
        *(80, 50),
    ),
    "regression, 784-100-1": (
        lambda: BayesianModule(mlp(784, 100, 1), Normal(1.0)),
        lambda: (torch.randn(128, 784), torch.randn(128)),
        *(80, 50),
    ),
    "own, 20-50-10": (lambda: Own(mlp(20, 50)), rows(20), 80, 200),
    "own, 784-100-10": (lambda: Own(mlp(784, 100)), rows(784), 80, 50),
    "own, 784-1000-10": (lambda: Own(mlp(784, 1000)), rows(784), 20, 30),
    "own, U-Net": (lambda: Own(UNet()), images, 10, 30),
    "own, LSTM on packed sequences": (lambda: Own(Reader()), sequences, 12, 30),
    "own, transformer tagger": (lambda: Own(Encoder()), sentences, 6, 30),
}


def sampled(case, samples, directory):
    make, batch, *_ = CASES[case]
    torch.manual_seed(0)
    options = {"samples": samples, "burn_in": 0, "num_data": 10**6, "directory": directory, "verbose": False}
    module, sampler = make(), Sampler(SGHMC(1e-4), **options)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    with quiet_lightning():
        trainer = pl.Trainer(max_steps=samples, callbacks=[sampler], enable_model_summary=False, **quiet)
        trainer.fit(module, DataLoader([batch() for _ in range(4)], None))
    return module


def seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def against_bare_passes(case, directory):
    _, batch, count, samples = CASES[case]
    module, batches = sampled(case, samples, directory), [batch() for _ in range(count)]
    posterior, inputs = Posterior.load(directory), [each["x" if isinstance(each, dict) else 0] for each in batches]
    groups = posterior.runs[0].states(range(samples))
    states = [dict(zip(group, state, strict=True)) for group in groups for state in zip(*group.values(), strict=True)]

    @torch.no_grad()
    def bare():
        for state in states:
            module.eval().load_state_dict(state, strict=False)
            for x in inputs:
                module.network(x)

    def ours():
        posterior.predict(module, iter(batches), progress=False)

    rounds = [(seconds(ours), seconds(bare)) for _ in range(ROUNDS)]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print(f"{case:32}{times[0]:10.2f}{times[1]:10.2f}{statistics.median(a / b for a, b in rounds):9.2f}×", flush=True)


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def growth(case, directory, count):
    """Of the memory while `score` reads a stream, so that neither the data nor the result count."""
    make, batch, *_ = CASES[case]
    module, posterior, before = make(), Posterior.load(directory), megabytes("VmRSS")
    posterior.score(module, (batch() for _ in range(count)), progress=False)
    return megabytes("VmHWM") - before


def peak_memory(case, directory):
    *_, count, samples = CASES[case]
    found = []
    for size in (1, 10):
        sampled(case, samples * size, f"{directory}/{size}")
    for size, batches in [(1, count), (1, 10 * count), (10, count)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found.append(pool.submit(growth, case, f"{directory}/{size}", batches).result())
    print(f"{case:32}" + "".join(f"{value:14.0f}" for value in found), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("parts", nargs="*", default=[""])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.memory:
        print(f"{'peak MB':32}{'as timed':>14}{'10× rows':>14}{'10× samples':>14}")
    else:
        print(f"{'CPU seconds':32}{'predict':>10}{'bare':>10}{'ratio':>10}")
    for case in CASES:
        if any(part in case for part in options.parts):
            with tempfile.TemporaryDirectory() as directory:
                (peak_memory if options.memory else against_bare_passes)(case, directory)


if __name__ == "__main__":
    main()
