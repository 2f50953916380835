"""Random-walk Metropolis."""

import torch
from torch import Tensor

from sgmcmc.kernels.corrected import CorrectedKernel, Target, normal_like
from sgmcmc.limits import check_limits


class Metropolis(CorrectedKernel):
    """Random-walk Metropolis on all the data (Metropolis et al. 1953, https://doi.org/10.1063/1.1699114).

        θ′ = θ + scale·z,    accepted with probability min(1, exp(−(U(θ′) − U(θ)) / T))

    It targets exp(−U / T) exactly, and takes at most 1,000 parameters.

    Args:
        scale: The sd of a proposal. By default the warm-up adapts it.
    """

    best_acceptance = 0.3

    def __init__(self, scale: float | None = None) -> None:
        if scale is not None:
            check_limits(scale=scale)
        self.epsilon = scale

    def propose(
        self, position: Tensor, target: Target, step: Tensor, temperature: Tensor, random: torch.Generator
    ) -> tuple[Tensor, float]:
        return position + step * normal_like(position, random), 0.0

    def __repr__(self) -> str:
        return f"Metropolis(scale={self.epsilon or 'adapted'})"
