"""Dropout masks as samples."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from sgmcmc.baselines.base import Baseline, Collector
from sgmcmc.engine.listeners import Setup
from sgmcmc.engine.weights import Weights
from sgmcmc.errors import SettingError
from sgmcmc.kernels import SGD


class MCDropout(SGD, Baseline):
    """Each draw is the trained network under one dropout mask (Gal and Ghahramani 2016).

    A baseline to compare samplers with. Each `nn.Dropout` must come directly before a sampled `nn.Linear`, in an
    `nn.Sequential`.

    Args:
        lr: Of the training, as in `torch.optim.SGD`.
        momentum: Of the training, as in `torch.optim.SGD`.
    """

    approximation = "dropout masks, of a different model"

    def collector(self, setup: Setup, burn_in: float | None) -> Collector:
        return DropoutCollector(setup)


class DropoutCollector(Collector):
    """A mask on a Linear layer's inputs is a mask on its weight's columns, so a draw is ordinary weights."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, refreshing=False)
        self._rates = _dropout_rates(setup.weights)
        if constrained := sorted(self._rates.keys() & setup.weights.prior.constrained):
            raise SettingError(f"Dropout cannot zero {constrained[0]}, which its prior constrains.")

    def position(self, setup: Setup, random: np.random.Generator) -> Tensor:
        position = setup.weights.position.clone()
        views = setup.weights.views(position)
        for name, rate in self._rates.items():
            kept = random.random((len(position), 1, views[name].shape[-1])) >= rate
            views[name].mul_(torch.from_numpy(kept / (1 - rate)).to(position))
        return position


def _dropout_rates(weights: Weights) -> dict[str, float]:
    names = {id(parameter): name for name, parameter in weights.parameters.items()}
    modules = list(weights.module.modules())
    pairs = [pair for module in modules if isinstance(module, nn.Sequential) for pair in pairwise(module)]
    rates = {
        names[id(after.weight)]: layer.p
        for layer, after in pairs
        if type(layer) is nn.Dropout and layer.p and isinstance(after, nn.Linear) and id(after.weight) in names
    }
    if not rates or len(rates) != sum(isinstance(m, nn.modules.dropout._DropoutNd) and m.p > 0 for m in modules):
        raise SettingError(
            "sampler=dropout needs a network with dropout, and each nn.Dropout directly before a sampled "
            "nn.Linear in an nn.Sequential."
        )
    return rates
