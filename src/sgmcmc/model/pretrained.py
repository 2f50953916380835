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
    """Centred on the present weights, from which a matrix may differ by the scale of a fresh initialisation.

    That is taken along its longer side, so that a low-rank factor is no wider than the matrix it adapts. A head that
    is sampled alone keeps a std of 1, since it must fit features of unknown scale.
    """
    has_own_prior = isinstance(module, BayesianModule) and module.likelihood.log_prior() is not None
    named = dict(
        (module.network if isinstance(module, BayesianModule) and has_own_prior else module).named_parameters()
    )
    firsts = [named[layer[0]] for layer in layers_of(name for name, p in named.items() if p.requires_grad)]
    last = [parameter for parameter in named.values() if parameter.ndim > 1][-1]
    is_head = all(first is last or not first.ndim for first in firsts)
    stds = [1.0 if is_head else _std(first) for first in firsts]
    return Gaussian(stds if len(set(stds)) > 1 else max(stds, default=1.0), mean="initial")


def _std(weight: Tensor) -> float:
    if weight.ndim < 2:
        return VECTOR_STD if weight.ndim else 1.0
    return float(f"{max(len(weight), math.prod(weight.shape[1:])) ** -0.5:.2g}")
