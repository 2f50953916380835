"""Kernels that propose a move and accept it with probability min(1, exp(−ΔH / T))."""

import math
from typing import Protocol

import torch
from torch import Tensor

from sgmcmc.kernels.base import Kernel, State


class Target(Protocol):
    def energy(self, position: Tensor) -> Tensor:
        """U on all the data: [chains], in float64."""

    def gradient(self, position: Tensor, exact: bool) -> Tensor:
        """∇U on all the data, or on a fresh minibatch."""


class CorrectedKernel(Kernel):
    """Takes the target itself. A step size that is not given is adapted in burn-in, then frozen."""

    correction = True
    best_acceptance: float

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
        extra = {name: position.new_zeros(len(position)) for name in ("log_scale", "acceptance")}
        return State(position, position.new_zeros(0), extra)

    def transition(
        self,
        state: State,
        target: Target,
        step_size: Tensor,
        temperature: Tensor,
        random: torch.Generator,
        burn_in_left: float,
    ) -> None:
        """`burn_in_left` falls from 1 to 0, where it stays."""
        position, log_scale = state.position, state.extra["log_scale"]
        step = step_size.sqrt() * log_scale.exp().unsqueeze(1)
        proposal, kinetic_rise = self.propose(position, target, step, temperature, random)
        adapting = self.adapts and burn_in_left > 0
        acceptance = torch.ones_like(log_scale)
        if self.correction or adapting:
            rise = target.energy(proposal) - target.energy(position) + kinetic_rise
            acceptance = (-rise / temperature).nan_to_num(-math.inf).clamp_max(0).exp().to(position)
            uniform = torch.rand(len(position), generator=random, device=position.device)
            proposal = torch.where((uniform < acceptance).unsqueeze(1), proposal, position)
        position.copy_(proposal)
        state.extra["acceptance"].copy_(acceptance)
        if adapting:
            # Without the correction only a small energy error keeps the bias small.
            goal = self.best_acceptance if self.correction else 0.97
            log_scale.add_(acceptance - goal, alpha=0.02 + burn_in_left**3)


def normal_like(position: Tensor, random: torch.Generator) -> Tensor:
    return torch.empty_like(position).normal_(generator=random)
