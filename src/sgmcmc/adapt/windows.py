"""Sums over the first three quarters of a warm-up, each of which forgets the one before."""

from dataclasses import dataclass

from torch import Tensor

from sgmcmc.engine.listeners import Setup


def window_ends(setup: Setup) -> list[int]:
    """The last quarter lets the chain settle under what was learned."""
    return [setup.plan.warm_up * quarter // 4 for quarter in (1, 2, 3)]


@dataclass
class Window:
    total: Tensor | None = None
    count: int = 0

    def add(self, setup: Setup, step: int, value: Tensor) -> Tensor | None:
        """Returns the window's mean when it ends."""
        if step > window_ends(setup)[-1]:
            return None
        self.total, self.count = value.clone() if self.total is None else self.total.add_(value), self.count + 1
        if step not in window_ends(setup):
            return None
        mean, self.total, self.count = self.total / self.count, None, 0
        return mean
