"""Sample a model: `python train.py sampler=csgld model=cifar_cnn`. See `--help`."""

from sgmcmc.cli.train import train

if __name__ == "__main__":
    train()
