"""Modules in three unlike styles go from an ordinary script to chains, a verdict, predictions and a report."""

from dataclasses import dataclass
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from helpers import QUIET
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.utils.data import DataLoader

from sgmcmc import Sampler
from sgmcmc.cli.report import report


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        self.low = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, padding=1), nn.ReLU(), nn.ConvTranspose2d(4, 4, 2, 2)
        )
        self.out = nn.Conv2d(8, 2, 1)

    def forward(self, image):
        skip = self.down(image)
        return self.out(torch.cat([skip, self.low(skip)], 1))


def segmentation(count):
    images = torch.randn(count, 1, 6, 6)
    masks = (F.avg_pool2d(images, 3, 1, 1)[:, 0] > 0).long()
    masks[:, 0] = 255
    return [{"image": image, "mask": mask} for image, mask in zip(images, masks, strict=True)]


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(1, 6), nn.Linear(6, 2)

    def forward(self, packed):
        return self.out(self.lstm(packed)[1][0][0])


def sequences(count):
    return [torch.randn(int(torch.randint(2, 6, ())), 1) for _ in range(count)]


def packed(rows):
    return rnn.pack_sequence(rows, enforce_sorted=False), torch.stack([row.sum() > 0 for row in rows]).long()


@dataclass
class Graphs:
    nodes: torch.Tensor
    edges: torch.Tensor
    owner: torch.Tensor
    y: torch.Tensor


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.out = nn.Linear(1, 6), nn.Linear(6, 2)

    def forward(self, graphs):
        hidden = self.message(graphs.nodes).tanh()
        hidden = hidden.index_add(0, graphs.edges[1], hidden[graphs.edges[0]])
        return self.out(hidden.new_zeros(len(graphs.y), 6).index_add(0, graphs.owner, hidden))


def rings(rows):
    sizes = torch.tensor([len(row) for row in rows])
    edges = torch.cat(
        [torch.stack([ring, ring.roll(1)]) for ring in torch.arange(sizes.sum()).split(sizes.tolist())], 1
    )
    return Graphs(torch.cat(rows), edges, torch.repeat_interleave(sizes), packed(rows)[1])


STYLES = {
    "U-Net": (UNet, segmentation, None, lambda batch: (batch["image"], batch["mask"])),
    "packed LSTM": (Lstm, sequences, packed, lambda batch: batch),
    "ragged graphs": (GraphNetwork, sequences, rings, lambda batch: (batch, batch.y)),
}


@pytest.mark.parametrize("package", [pl, lightning.pytorch], ids=lambda package: package.__name__)
@pytest.mark.parametrize(("network", "make", "collate", "parts"), STYLES.values(), ids=STYLES)
def test_one_added_callback_is_enough(network, make, collate, parts, package):
    class Theirs(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, inputs):
            return self.net(inputs)

        def training_step(self, batch, batch_idx):
            inputs, targets = parts(batch)
            return F.cross_entropy(self(inputs), targets, ignore_index=255)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.training_step(batch, batch_idx), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    module, sampler = Theirs(), Sampler(chains=4, directory="run", verbose=False)
    train, held_out = DataLoader(make(160), 16, True, collate_fn=collate), DataLoader(make(48), 16, collate_fn=collate)
    package.Trainer(max_epochs=24, callbacks=[sampler], **QUIET).fit(module, train, held_out)
    posterior = sampler.posterior
    assert posterior.num_chains == len(posterior.summary["checks"]["starts"]) == 4
    assert posterior.summary["diagnostics"]["r_hat"] > 0.9 and posterior.summary["metrics"]["val/accuracy"] > 0.8
    probabilities = posterior.predict(module, held_out).probabilities
    targets = torch.cat([parts(batch)[1] for batch in held_out])
    classes = probabilities.argmax(-1 if probabilities.shape[-1] == 2 else 1)
    assert (classes == targets)[targets != 255].float().mean() > 0.8
    report(["run", "--out", "report.html"])
    assert posterior.verdict in Path("report.html").read_text()
