"""Image classifiers. Inputs are [batch, channel, height, width]: bytes, or floats from 0 to 1."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.named_likelihoods import Categorical
from sgmcmc.model.priors import Prior


class Pixels(nn.Module):
    """(byte − mean) / scale, in the type of the network's weights."""

    def __init__(self, mean: float, scale: float) -> None:
        super().__init__()
        self.mean, self.scale = mean, scale
        self.like: Tensor
        self.register_buffer("like", torch.zeros(()), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        values = images * 255 if images.is_floating_point() else images.to(self.like.dtype)
        return (values.sub_(self.mean) if self.mean else values).mul_(1 / self.scale)


class _Corner(nn.Module):
    """The top left of an image, so many pixels a side."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, images: Tensor) -> Tensor:
        return images[..., : self.side, : self.side]


class _SmallStart(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.01)
        nn.init.zeros_(self.bias)


def mnist_bnn(prior: Prior, dropout: float = 0.0) -> BayesianModule:
    """Chen et al.'s 784–100–10 sigmoid network."""
    layers = OrderedDict(
        pixels=Pixels(0, 256),
        flatten=nn.Flatten(),
        hidden=_SmallStart(784, 100),
        sigmoid=nn.Sigmoid(),
        dropout=nn.Dropout(dropout),
        head=_SmallStart(100, 10),
    )
    return BayesianModule(nn.Sequential(layers), Categorical(), prior)


def cifar_cnn(prior: Prior, dropout: float = 0.0) -> BayesianModule:
    """Two convolutions and two linear layers.

    Cropping, and pooling before the ReLU, give the same function for less work: the second pooling drops its
    input's last row and column, and nothing else depends on the image's last two.
    """
    layers = OrderedDict(
        crop=_Corner(30),
        pixels=Pixels(120, 64),
        conv1=nn.Conv2d(3, 16, 3),
        pool1=nn.MaxPool2d(2),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(16, 32, 3),
        pool2=nn.MaxPool2d(2),
        relu2=nn.ReLU(),
        flatten=nn.Flatten(),
        dropout1=nn.Dropout(dropout),
        hidden=nn.Linear(1152, 128),
        relu3=nn.ReLU(),
        dropout2=nn.Dropout(dropout),
        head=nn.Linear(128, 10),
    )
    return BayesianModule(nn.Sequential(layers), Categorical(), prior)


def cifar_resnet18(prior: Prior) -> BayesianModule:
    """ResNet-18 with the usual stem for 32 × 32 images: one 3 × 3 convolution and no pooling."""
    from torchvision.models import resnet18

    resnet = resnet18(num_classes=10)
    resnet.conv1, resnet.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    network = nn.Sequential(OrderedDict(pixels=Pixels(120, 64), resnet=resnet))
    return BayesianModule(network, Categorical(), prior)
