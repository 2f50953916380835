"""What Auto decides from the model's kind and size, before it has seen a gradient."""

from typing import NamedTuple

from torch import nn

from sgmcmc.functional import BATCHED_SIZE


class Style(NamedTuple):
    """`heat` is the share of T that gradient noise may add; with `cycles`, draws get about a quarter of it."""

    heat: float
    cycles: bool = True
    mass_power: float = 1.0
    reshuffled: bool = False  # Every pass over the data is known to be a fresh shuffle.


def style_of(module: nn.Module, small: bool, resident: bool, gibbs: bool) -> Style:
    if not small and _is_deep(module):
        # The whole Fisher makes the first layers so heavy that they learn no features.
        # Gibbs steps take heat for a wider prior, which widens the weights again.
        return Style(0.05 if gibbs else 0.3, mass_power=0.5)
    return Style(0.04, cycles=False, reshuffled=True) if resident and not small else Style(0.1)


def usual_chains(module: nn.Module, batch_size: int) -> int:
    """On resident data: several, where a step's cost is mostly overhead."""
    size = sum(parameter.numel() for parameter in module.parameters())
    return 1 if size > BATCHED_SIZE or size * batch_size > 2**20 else 4 if size * batch_size > 2**15 else 16


def _is_deep(module: nn.Module) -> bool:
    """Whether weight matrices feed one another, unlike those of a regression or tables of latent factors."""
    layers = [layer for layer in module.modules() if not isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    return sum(any(p.ndim > 1 and p.requires_grad for p in layer.parameters(False)) for layer in layers) > 1
