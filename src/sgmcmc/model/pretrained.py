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
    """Centred on the present weights, from which a matrix may differ by the sd of torch's initialisation.

    That is taken along its longer side, so that a low-rank factor is no wider than the matrix it adapts. A head that
    is untrained, or is sampled alone, gets a std of 1: it must fit features of unknown scale.
    """
    if isinstance(module, BayesianModule) and module.likelihood.log_prior() is not None:
        module = module.network
    named = dict(module.named_parameters())
    layers = [[named[name] for name in layer] for layer in layers_of(n for n, p in named.items() if p.requires_grad)]
    last = [parameter for parameter in named.values() if parameter.ndim > 1][-1]
    is_alone = all(layer[0] is last or not layer[0].ndim for layer in layers)
    stds = [1.0 if layer[0] is last and (is_alone or _is_untrained(*layer)) else _std(layer[0]) for layer in layers]
    return Gaussian(stds if len(set(stds)) > 1 else max(stds, default=1.0), mean="initial")


def _is_untrained(weight: Tensor, bias: Tensor | None = None) -> bool:
    """torch draws weights within ±1 / sqrt(fan-in), and most other initialisations zero the bias."""
    bound = 1.01 * math.prod(weight.shape[1:]) ** -0.5
    return bool(weight.abs().max() <= bound) or (bias is not None and not bias.any())


def _std(weight: Tensor) -> float:
    if weight.ndim < 2:
        return VECTOR_STD if weight.ndim else 1.0
    return float(f"{(3 * max(len(weight), math.prod(weight.shape[1:]))) ** -0.5:.2g}")
