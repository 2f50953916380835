"""Kernels that propose a move and accept it with probability min(1, exp(−ΔH / T))."""

import math
from typing import Protocol

import torch
from torch import Tensor

from sgmcmc.kernels.base import Kernel, Outcome, State


class Target(Protocol):
    def energy(self, position: Tensor) -> Tensor:
        """U on all the data: [chains], in float64."""

    def gradient(self, position: Tensor, exact: bool) -> Tensor:
        """∇U on all the data, or on a fresh minibatch."""


class CorrectedKernel(Kernel):
    """Takes the target itself. A step size that is not given is adapted in burn-in, then frozen."""

    proposes = needs_noise = True
    best_acceptance: float
    divergent_error = math.inf  # A blind or a noisy proposal may be far off on any target.

    def propose(
        self, position: Tensor, target: Target, step: Tensor, temperature: Tensor, random: torch.Generator
    ) -> tuple[Tensor, Tensor | float]:
        """The proposed position and the rise in kinetic energy, for a step ε = sqrt(η)."""
        raise NotImplementedError

    @property
    def adapts(self) -> bool:
        return self.lr is None and self.epsilon is None

    def step_size(self, num_data: int) -> float:
        return 0.01 / num_data if self.adapts else super().step_size(num_data)

    def init(self, position: Tensor) -> State:
        return State(position, position.new_zeros(0), {"log_scale": position.new_zeros(len(position))})

    def transition(
        self,
        state: State,
        target: Target,
        step_size: Tensor,
        temperature: Tensor,
        random: torch.Generator,
        burn_in_left: float,
    ) -> Outcome:
        """`burn_in_left` falls from 1 to 0, where it stays."""
        position, log_scale = state.position, state.extra["log_scale"]
        step = step_size.sqrt() * log_scale.exp().unsqueeze(1)
        proposal, kinetic_rise = self.propose(position, target, step, temperature, random)
        adapting = self.adapts and burn_in_left > 0
        acceptance, error = torch.ones_like(log_scale), torch.zeros_like(log_scale)
        if self.correction or adapting:
            rise = target.energy(proposal) - target.energy(position) + kinetic_rise
            error = (rise / temperature).nan_to_num(math.inf, math.inf, math.inf).to(position)
            acceptance = (-error).clamp_max(0).exp()
            uniform = torch.rand(len(position), generator=random, device=position.device)
            proposal = torch.where((uniform < acceptance).unsqueeze(1), proposal, position)
        position.copy_(proposal)
        if adapting:
            # Without the correction only a small energy error keeps the bias small.
            goal = self.best_acceptance if self.correction else 0.97
            log_scale.add_(acceptance - goal, alpha=0.02 + burn_in_left**3)
        return Outcome(acceptance, error)


def normal_like(position: Tensor, random: torch.Generator) -> Tensor:
    return torch.empty_like(position).normal_(generator=random)
