"""A mass matrix as a change of variables, which gives it to every kernel.

The kernel moves u, with unit mass. The weights are θ = centre + L·u, where L·Lᵀ is the inverse mass.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sgmcmc.engine.weights import Weights
from sgmcmc.errors import SettingError

DENSE_LIMIT = 1000


@dataclass
class Coordinates:
    """`root` is L: a matrix if `dense`, else its diagonal for one chain or for each."""

    centre: Tensor
    root: Tensor
    dense: bool

    def weights(self, u: Tensor) -> Tensor:
        if self.dense:
            return torch.addmm(self.centre, u, self.root.T)
        return torch.addcmul(self.centre, u, self.root)

    def pull_back(self, gradient: Tensor) -> Tensor:
        return gradient @ self.root if self.dense else gradient.mul_(self.root)


def inverse_root(mass: Tensor) -> Tensor:
    """L for a symmetric positive definite mass."""
    values, vectors = torch.linalg.eigh(mass.double())
    return (vectors * values.rsqrt()).to(mass)


def given_root(mass: Any, weights: Weights) -> tuple[Tensor, bool]:
    """L from a mass for each tensor by name, for each coordinate, or as a matrix; and whether it is dense."""
    position = weights.position
    if isinstance(mass, dict):
        if mass.keys() != weights.parameters.keys():
            raise SettingError(f"A mass by name must name exactly: {', '.join(weights.parameters)}.")
        mass = torch.cat([torch.full([p.numel()], float(mass[name])) for name, p in weights.parameters.items()])
    mass = torch.as_tensor(mass).to(position)
    if mass.shape not in [(weights.size,), (weights.size, weights.size)]:
        raise SettingError(f"mass must hold {weights.size} numbers, or their square matrix, not {list(mass.shape)}.")
    dense = mass.ndim == 2
    root = inverse_root(mass) if dense else mass.rsqrt()
    if not root.isfinite().all() or (dense and not torch.allclose(mass, mass.T)):
        raise SettingError("mass must be positive, and as a matrix symmetric and positive definite.")
    return root, dense


def learned_root(kind: str, squares: Tensor, weights: Weights) -> Tensor:
    """L from sums of the gradient's squares (outer products, if dense).

    It is scaled to leave the sum of the curvatures as it was, so that `lr` keeps about its meaning.
    """
    if kind == "dense":
        mass = squares / squares.diagonal().mean()
        return inverse_root(mass + 1e-4 * torch.diag(mass.diagonal() + 1e-4))
    if kind == "tensor":
        squares = weights.tensor_means(squares)
    size = squares.sqrt()
    typical = squares.sum(1, keepdim=True) / size.sum(1, keepdim=True)
    return (size / typical).nan_to_num(1).clamp_min(0.01).rsqrt()
