"""The program behind the stored run `own-module`."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from sgmcmc import SGHMC, Categorical, Gaussian, Sampler

INPUTS = torch.linspace(-2, 2, 96).view(32, 3).mul(7).sin()


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(directory, ckpt_path=None):
    pl.seed_everything(0, verbose=False)
    data = TensorDataset(INPUTS, (INPUTS[:, 0] > 0).long())
    sampler = Sampler(
        SGHMC(0.01), prior=Gaussian(1.0), likelihood=Categorical(), samples=8, directory=directory, verbose=False
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(max_epochs=10, accelerator="cpu", callbacks=[sampler], enable_model_summary=False, **quiet)
    trainer.fit(Classifier(), DataLoader(data, 8, shuffle=True), DataLoader(data, 32), ckpt_path=ckpt_path)
