"""What a chain measures about itself, kept on its device until someone asks."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sgmcmc.kernels import Outcome


@dataclass
class Readings:
    """`recent` runs from the last `take`, and `overall` from the warm-up's end. Both hold (sum, count).

    `outcomes` sums, since the warm-up's end, the proposals, their chances of acceptance and the divergent ones.
    """

    loss_sum: Tensor
    outcomes: Tensor
    first_loss: Tensor
    last_loss: Tensor
    last_outcome: list[Tensor]
    losses: int = 0
    centre: Tensor | None = None  # Any fixed centre leaves the configurational temperature unbiased, and less noisy.
    recent: dict[str, tuple[Tensor, int]] = field(default_factory=dict)
    overall: dict[str, tuple[Tensor, int]] = field(default_factory=dict)

    @classmethod
    def new(cls, position: Tensor, proposes: bool) -> "Readings":
        empty, outcomes = (
            position.new_zeros(0),
            position.new_zeros(3 * proposes, dtype=torch.float64 if proposes else None),
        )
        last = [position.new_ones(len(position)), position.new_zeros(len(position))] if proposes else []
        return cls(position.new_zeros(len(position)), outcomes, empty, empty, last)

    def add_loss(self, loss: Tensor, steps: int = 1) -> None:
        if not len(self.first_loss):
            self.first_loss = loss
        self.last_loss = loss
        self.loss_sum.add_(loss, alpha=steps)
        self.losses += steps

    def add_outcome(self, outcome: Outcome, divergent_error: float) -> None:
        for last, value in zip(self.last_outcome, outcome, strict=True):
            last.copy_(value)
        # An infinite error is a step over the support's edge, whose rejection hides nothing.
        divergent = (outcome.energy_error > divergent_error) & (outcome.energy_error < math.inf)
        self.outcomes += torch.stack([torch.ones_like(outcome.acceptance), outcome.acceptance, divergent]).sum(1)

    def add(self, name: str, value: Tensor, counts: bool) -> None:
        for sums in [self.recent, self.overall][: 1 + counts]:
            total, count = sums.get(name, (0.0, 0))
            sums[name] = value + total, count + 1

    def loss_ran_away(self, thermal_loss: float) -> bool:
        """One bad batch is not enough: the recent mean must be as high."""
        if not self.losses:
            return False
        limit = 100 * (1 + abs(self.first_loss.max().item()) + thermal_loss)
        return self.last_loss.max().item() > limit and self.loss_sum.max().item() > limit * self.losses

    def rates(self) -> dict[str, float]:
        """Of proposals, if there are any: the share that is accepted, and the share that is divergent."""
        count, accepted, divergent = self.outcomes.tolist() or (0, 0, 0)
        return {"acceptance": accepted / count, "divergent": divergent / count} if count else {}

    def take(self) -> dict[str, float]:
        """Means since the last call."""
        values = means(self.recent) | {name: rate for name, rate in self.rates().items() if name == "acceptance"}
        if self.losses and math.isfinite(loss := self.loss_sum.mean().item()):
            values["loss"] = loss / self.losses
        self.recent, self.losses = {}, 0
        self.loss_sum.zero_()
        return values


def means(sums: dict[str, tuple[Tensor, int]]) -> dict[str, float]:
    return {name: total.item() / count for name, (total, count) in sums.items()}
