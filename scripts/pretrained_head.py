"""Sample the head of a pretrained ResNet-18 on part of CIFAR-10, with an unmodified LightningModule.

pip install timm && python scripts/pretrained_head.py
"""

import os
import tempfile
from pathlib import Path

import pytorch_lightning as pl
import timm
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from sgmcmc import SGHMC, Categorical, Gaussian, Sampler
from sgmcmc.data.images import CIFAR10


class Finetuned(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.resnet(functional.interpolate((images / 255 - 0.45) / 0.225, 64, mode="bilinear"))

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        return functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main() -> None:
    pl.seed_everything(0)
    splits = CIFAR10(os.environ.get("SGMCMC_DATA", "data")).load()
    train, val = (
        TensorDataset(splits[name].inputs[:size], splits[name].targets[:size])
        for name, size in [("train", 1500), ("val", 500)]
    )
    module = Finetuned()
    backbone = {name: tensor.clone() for name, tensor in module.state_dict().items() if ".fc." not in name}
    with tempfile.TemporaryDirectory() as run:
        sampler = Sampler(
            SGHMC(lr=0.03),
            prior=Gaussian(std=0.1),
            likelihood=Categorical(),
            parameters="resnet.fc.*",
            samples=10,
            burn_in=0.4,
            directory=run,
        )
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = pl.Trainer(max_epochs=10, check_val_every_n_epoch=10, callbacks=[sampler], **options)
        trainer.fit(module, DataLoader(train, 50, shuffle=True), DataLoader(val, 250))
        shards = sum(path.stat().st_size for path in Path(run).glob("samples/draws-*"))
        fixed = Path(run, "samples/fixed.safetensors").stat().st_size
    unchanged = all(torch.equal(module.state_dict()[name], tensor) for name, tensor in backbone.items())
    print(
        f"Backbone unchanged: {unchanged}. It takes {fixed / 1e6:.1f} MB once; all samples take {shards / 1e6:.2f} MB."
    )


if __name__ == "__main__":
    main()
