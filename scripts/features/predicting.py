"""Predicting against the bare forward passes, and its memory.

The bare passes load each sample from memory with `load_state_dict`, and call the network on batches that are collated
already. `predict` gets the same batches, and also reads the samples from disk and averages their predictions.
"""

import statistics
import time

import pytorch_lightning as pl
import torch
from features.measuring import forget_peak, in_a_fork, peak_mib, scratch_folder
from shared import quiet_trainer
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset

from sgmcmc import SGHMC, BayesianModule, Categorical, Gaussian, Normal, Posterior, Sampler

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
    quiet_trainer(samples, sampler).fit(module, DataLoader([batch() for _ in range(4)], None))
    return module


def seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def timed(case, directory="run"):
    """The median seconds of `predict` and of the bare passes, and their median ratio."""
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
    return [statistics.median(column) for column in [*zip(*rounds, strict=True), [a / b for a, b in rounds]]]


def against_bare_passes(cases):
    print(f"{'CPU seconds':32}{'predict':>10}{'bare':>10}{'ratio':>10}")
    for case in cases:
        with scratch_folder():
            ours, bare, ratio = timed(case)
        print(f"{case:32}{ours:10.2f}{bare:10.2f}{ratio:9.2f}×", flush=True)


def store(case, samples, directory):
    """`sampled`, for a fork, which cannot hand the module back."""
    sampled(case, samples, directory)


def growth(case, directory, count):
    """Of the memory while `score` reads a stream, so that neither the data nor the result count."""
    make, batch, *_ = CASES[case]
    module, posterior = make(), Posterior.load(directory)
    forget_peak()
    before = peak_mib()
    posterior.score(module, (batch() for _ in range(count)), progress=False)
    return peak_mib() - before


def memory_of_scoring(cases):
    print(f"{'peak MiB':32}{'as timed':>14}{'10× rows':>14}{'10× samples':>14}")
    for case in cases:
        *_, count, samples = CASES[case]
        with scratch_folder():
            in_a_fork(store, case, samples, "few")
            in_a_fork(store, case, 10 * samples, "many")
            found = [in_a_fork(growth, case, *job) for job in [("few", count), ("few", 10 * count), ("many", count)]]
        print(f"{case:32}" + "".join(f"{value:14.0f}" for value in found), flush=True)


def peaks(samples, steps, width):
    """The number of parameters, the peak while sampling, and that after predicting too."""
    module, x = BayesianModule(mlp(width, width), Categorical(), Gaussian(0.1)), torch.randn(64, width)
    loader = DataLoader(TensorDataset(x, torch.randint(10, [64])), batch_size=8)
    sampler = Sampler(SGHMC(1e-5), samples=samples, burn_in=0, directory="run", verbose=False)
    quiet_trainer(steps, sampler).fit(module, loader, loader)
    sampling = peak_mib()
    Posterior.load("run").outputs(module, x, progress=False)
    return sum(parameter.numel() for parameter in module.parameters()), sampling, peak_mib()


def memory_of_a_large_model(counts, width):
    for samples in counts:
        with scratch_folder():
            size, sampling, in_all = in_a_fork(peaks, samples, max(counts), width)
        print(f"{size:,} parameters, {samples} samples: {sampling:.0f} MiB sampling, {in_all:.0f} MiB with prediction")
