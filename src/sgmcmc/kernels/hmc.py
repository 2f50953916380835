"""Hamiltonian Monte Carlo, with exact or with minibatch gradients."""

import math

import torch
from torch import Tensor

from sgmcmc.errors import check_choice
from sgmcmc.kernels.corrected import CorrectedKernel, Target, normal_like
from sgmcmc.limits import check_limits


class HMC(CorrectedKernel):
    """Hamiltonian Monte Carlo on all the data (Duane et al. 1987, https://doi.org/10.1016/0370-2693(87)91197-X).

        r ~ N(0, T), then leapfrog steps    r ← r − ε∇U/2,    θ ← θ + εr,    r ← r − ε∇U/2

    With the Metropolis correction on H = U + r²/2, it targets exp(−U / T) exactly.

    Args:
        lr: The step size, as N·ε². With neither it nor `epsilon`, the warm-up adapts the step.
        epsilon: The step size ε.
        leapfrog_steps: The gradients in one trajectory, which counts as one step of the run.
        correction: Whether a trajectory is accepted or rejected by its energy error.
    """

    best_acceptance = 0.8
    exact_gradients = True
    divergent_error = 1000.0  # As in Stan. Smaller errors occur near the largest stable step on any target.

    def __init__(
        self,
        lr: float | None = None,
        *,
        epsilon: float | None = None,
        leapfrog_steps: int = 10,
        correction: bool = True,
    ) -> None:
        self._set_step(lr, epsilon, required=False)
        check_limits(leapfrog_steps=leapfrog_steps)
        check_choice("correction", correction, [True, False])
        self.leapfrog_steps, self.correction = leapfrog_steps, correction

    def propose(
        self, position: Tensor, target: Target, step: Tensor, temperature: Tensor, random: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        if self.adapts:
            # A fixed length can match a period of the dynamics, and end each trajectory where it began.
            step = step * torch.empty_like(step).uniform_(0.5, 1.5, generator=random)
        start = normal_like(position, random) * temperature.sqrt()
        momentum = start - step / 2 * target.gradient(position, self.exact_gradients)
        for remaining in reversed(range(self.leapfrog_steps)):
            position = position.addcmul(step, momentum)
            momentum.addcmul_(step, target.gradient(position, self.exact_gradients), value=-1 if remaining else -0.5)
        return position, (momentum.double().square() - start.double().square()).sum(1) / 2


class NaiveSGHMC(HMC):
    """`HMC` with minibatch gradients and no friction (Chen, Fox and Guestrin 2014, https://arxiv.org/abs/1402.4102).

    The correction uses U on all the data, and then it targets exp(−U / T). Without it, gradient noise heats the chain.

    Args:
        lr: The step size, as N·ε². With neither it nor `epsilon`, the warm-up adapts the step.
        epsilon: The step size ε.
        leapfrog_steps: The gradients in one trajectory, which counts as one step of the run.
        correction: Whether a trajectory is accepted or rejected by its energy error.
    """

    best_acceptance = 0.65
    exact_gradients = False
    divergent_error = math.inf

    @property
    def caveat(self) -> str | None:
        if self.correction:
            return None
        return "Naive SGHMC without the correction is a wrong method: gradient noise heats it. Use sghmc."
