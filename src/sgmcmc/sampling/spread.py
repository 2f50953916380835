"""The draws' spread against the target's, from gradients.

With Σ = Cov(θ) and M = Cov(θ, ∇U), right draws have M = T·I on any target. On a Gaussian, M = Σ·∇²U whatever the
draws are, so T·M⁻¹Σ is the target's covariance. That shows one hot direction among many, as a mean temperature cannot.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from sgmcmc.engine.listeners import Observer, Step
from sgmcmc.engine.plan import Plan

BLOCKS = 8  # Leaving each out in turn gives the standard errors.
MOST_DENSE = 100  # Parameters, up to which a running chain keeps whole matrices and not only their diagonals.
BATCH = 128  # Steps that are summed together.


class Spread(NamedTuple):
    """For each quantity, the logarithm of its sd over the target's, and that's standard error; and trace(M) / D."""

    log_ratio: Tensor
    error: Tensor
    temperature: float


@dataclass
class Moments:
    """For each block: the count, and the sums of θ, ∇U, θθᵀ and θ∇Uᵀ or of their diagonals. θ is less `centre`."""

    dense: bool
    centre: Tensor | None = None
    blocks: dict[int, list[Tensor]] = field(default_factory=dict)

    def add(self, block: int, positions: Tensor, gradients: Tensor) -> None:
        theta, gradient = positions.double(), gradients.double()
        self.centre = theta.mean(0) if self.centre is None else self.centre
        theta = theta - self.centre
        products = [theta.T @ other if self.dense else (theta * other).sum(0) for other in (theta, gradient)]
        sums = [theta.new_tensor(len(theta)), theta.sum(0), gradient.sum(0), *products]
        self.blocks[block] = list(map(torch.add, sums, self.blocks[block])) if block in self.blocks else sums

    def spread(self, temperature: float, slopes: Tensor | None) -> Spread | None:
        """Of the quantities with these slopes [D, quantity] on the coordinates, or of the coordinates themselves."""
        blocks = list(self.blocks.values())
        if len(blocks) < 4 or sum(block[0] for block in blocks) < max(40, 10 * len(blocks[0][1]) * self.dense):
            return None
        whole = [torch.stack(parts).sum(0) for parts in zip(*blocks, strict=True)]
        ratio, heat = self._log_ratio(whole, temperature, slopes)
        rests = ([total - part for total, part in zip(whole, block, strict=True)] for block in blocks)
        others = torch.stack([self._log_ratio(rest, temperature, slopes)[0] for rest in rests])
        return Spread(ratio.cpu(), others.std(0).cpu() * (len(blocks) - 1) / len(blocks) ** 0.5, heat)

    def _log_ratio(self, sums: list[Tensor], temperature: float, slopes: Tensor | None) -> tuple[Tensor, float]:
        theta, gradient, squares, products = (total / sums[0] for total in sums[1:])
        if not self.dense:
            virial = products - theta * gradient
            return (virial / temperature).log() / 2, virial.mean().item()
        covariance, virial = squares - theta.outer(theta), products - theta.outer(gradient)
        true, failed = torch.linalg.solve_ex(virial, temperature * covariance)
        slopes = (torch.eye(len(theta)) if slopes is None else slopes).to(theta)
        found, expected = ((slopes * (matrix @ slopes)).sum(0) for matrix in (covariance, true))
        return (found / expected).log() / 2 + (math.nan if failed else 0), virial.trace().item() / len(theta)


class RunningMoments(Observer):
    """Where there is no exact gradient at the draws, those of the steps around them serve."""

    def __init__(self, plan: Plan, size: int) -> None:
        self.plan, self._moments = plan, Moments(size <= MOST_DENSE)
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._block = 0

    @property
    def state(self) -> Moments:
        if self._waiting:
            self._moments.add(self._block, *map(torch.cat, zip(*self._waiting, strict=True)))
            self._waiting = []
        return self._moments

    def on_step(self, step: Step) -> None:
        if self.plan.is_sampling(step.number):
            block = step.number * 2 * BLOCKS // self.plan.horizon % BLOCKS
            if block != self._block or len(self._waiting) >= BATCH:
                self._moments, self._block = self.state, block
            self._waiting.append((step.position[:16].clone(), step.gradient[:16].clone()))
