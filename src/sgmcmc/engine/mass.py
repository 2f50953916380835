"""A mass matrix as a change of variables, which gives it to every kernel.

The kernel moves u, with unit mass. The weights are θ = centre + L·u, where L·Lᵀ is the inverse mass.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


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
