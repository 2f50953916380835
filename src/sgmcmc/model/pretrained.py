"""The default prior of parameters that are sampled on a frozen, pretrained backbone."""

import math

from torch import Tensor, nn

from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.priors import Gaussian, layers_of

VECTOR_STD = 0.1  # Of a bias or a norm's gain inside the backbone.


def has_backbone(module: nn.Module) -> bool:
    """Whether frozen weight matrices hold more numbers than are sampled."""
    frozen = sum(p.numel() for p in module.parameters() if not p.requires_grad and p.ndim > 1)
    return frozen > sum(p.numel() for p in module.parameters() if p.requires_grad)


def pretrained_prior(module: nn.Module) -> Gaussian:
    """Centred on the present weights. An inner layer may change by as much as a fresh initialisation's scale, along
    its longer side so that a low-rank factor is no wider than the matrix it adapts. The output layer keeps a std of 1,
    since the scale of its features and targets is not known.
    """
    named = dict(module.named_parameters())
    if isinstance(module, BayesianModule) and module.likelihood.log_prior() is not None:
        named = dict(module.network.named_parameters())
    matrices = [parameter for parameter in named.values() if parameter.ndim > 1]
    layers = [named[layer[0]] for layer in layers_of(name for name, p in named.items() if p.requires_grad)]
    stds = [1.0 if first is matrices[-1] or not first.ndim else _inner_std(first) for first in layers]
    return Gaussian(stds if len(set(stds)) > 1 else stds[0], mean="initial")


def _inner_std(weight: Tensor) -> float:
    longer_side = max(len(weight), math.prod(weight.shape[1:]))
    return float(f"{longer_side**-0.5:.2g}") if weight.ndim > 1 else VECTOR_STD
