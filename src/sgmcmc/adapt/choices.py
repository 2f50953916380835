"""What Auto decides from the model's kind and size, before it has seen a gradient."""

from typing import NamedTuple

from torch import nn

from sgmcmc.functional import BATCHED_SIZE
from sgmcmc.model.layers import is_deep

LAPLACE_LIMIT = 500  # Parameters, up to which the Hessian is worth its cost.
KRONECKER_LIMIT = 2**20  # Numbers of all chains together. At half of this, that mass about repays its slower steps.
NETWORK_ERROR = 0.01  # MCLMC's energy error for each parameter, where the user gives none.
KRONECKER_STEPS = 1000  # A shorter run's warm-up may not settle that mass.


class Style(NamedTuple):
    """`heat` is the share of T that gradient noise may add; with `cycles`, draws get about a quarter of it."""

    heat: float
    cycles: bool = True
    mass_power: float = 1.0
    reshuffled: bool = False  # Every pass over the data is known to be a fresh shuffle.


def style_of(module: nn.Module, small: bool, resident: bool, gibbs: bool) -> Style:
    if not small and is_deep(module):
        # The whole Fisher makes the first layers so heavy that they learn no features.
        # Gibbs steps take heat for a wider prior, which widens the weights again.
        return Style(0.05 if gibbs else 0.3, mass_power=0.5)
    return Style(0.04, cycles=False, reshuffled=True) if resident and not small else Style(0.1)


def suits_kronecker(module: nn.Module, numbers: int, steps: int) -> bool:
    return is_deep(module) and numbers <= KRONECKER_LIMIT and steps >= KRONECKER_STEPS


def usual_chains(size: int, batch_size: int, identifiable: bool) -> int:
    """On resident data: several where a step's cost is mostly overhead, or where their agreement can earn a pass."""
    if size > BATCHED_SIZE or size * batch_size > 2**20:
        return 4 if identifiable else 1
    return 4 if size * batch_size > 2**15 and not identifiable else 16


def microcanonical_chains(size: int, rows: int) -> int:
    """A network's chains find different modes, which is worth more than the same steps in one chain."""
    return 8 if size * rows <= 2**21 else 4 if size <= BATCHED_SIZE else 1


def usual_batch_size(rows: int, size: int, network: bool = False) -> int:
    """Exact gradients allow steps so much larger that they repay a good deal of work."""
    most, otherwise = (2**21, 128) if network else (2**23, 1024)
    return rows if rows * (size + 20) <= most else otherwise
