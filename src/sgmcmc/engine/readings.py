"""What a chain measures about itself, kept on its device until someone asks."""

from typing import Any

from torch import Tensor


class Readings:
    """`recent` runs from the last `take`; `overall` covers every step after warm-up. Both hold (sum, count)."""

    def __init__(self, position: Tensor) -> None:
        self.every = 50
        self.first_loss = self.last_loss = position.new_zeros(0)
        self._loss_sum, self._losses = position.new_zeros(len(position)), 0
        self.recent: dict[str, tuple[Tensor, int]] = {}
        self.overall: dict[str, tuple[Tensor, int]] = {}

    def is_due(self, steps: int) -> bool:
        return steps % self.every == 0

    def add_loss(self, loss: Tensor, steps: int = 1) -> None:
        if not len(self.first_loss):
            self.first_loss = loss
        self.last_loss = loss
        self._loss_sum.add_(loss, alpha=steps)
        self._losses += steps

    def add(self, name: str, value: Tensor, counts: bool) -> None:
        for sums in [self.recent, self.overall][: 1 + counts]:
            total, count = sums.get(name, (0.0, 0))
            sums[name] = value + total, count + 1

    def loss_ran_away(self, thermal_loss: float) -> bool:
        """One bad batch is not enough: the recent mean must be as high."""
        if not self._losses:
            return False
        limit = 100 * (1 + abs(self.first_loss.max().item()) + thermal_loss)
        return self.last_loss.max().item() > limit and self._loss_sum.max().item() > limit * self._losses

    def take(self) -> dict[str, float]:
        """Means since the last call."""
        values = means(self.recent) | ({"loss": self._loss_sum.mean().item() / self._losses} if self._losses else {})
        self.recent, self._losses = {}, 0
        self._loss_sum.zero_()
        return values

    def state_dict(self) -> dict[str, Any]:
        return {"first_loss": self.first_loss, "overall": self.overall}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first_loss, self.overall = state["first_loss"], state["overall"]


def means(sums: dict[str, tuple[Tensor, int]]) -> dict[str, float]:
    return {name: total.item() / count for name, (total, count) in sums.items()}
