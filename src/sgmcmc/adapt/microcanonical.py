"""The warm-up of `MCLMC` without an accept step. The kernel follows its own energy error until it is told to stop."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sgmcmc.adapt.gaussian import Laplace
from sgmcmc.adapt.kronecker import basis_of, unit_mass
from sgmcmc.adapt.kronecker_tuner import KroneckerTuner
from sgmcmc.adapt.tuner import next_multiple
from sgmcmc.engine.listeners import Adapter, Changes, Setup, Step
from sgmcmc.engine.mass import Basis

LOOKS, WINDOW = 100, 20
FIRST_STEP = 0.01


@dataclass
class EnergyState:
    """Of this window: the positions' count, sum and sum of squares."""

    sums: list[Tensor] = field(default_factory=list)


class EnergyTuner(Adapter):
    """Freezes the step. If it is to find the `width`, the momentum lasts as long as it takes to cross the draws."""

    def __init__(self, laplace: Laplace | None, width: bool) -> None:
        self.laplace, self.width, self.state = laplace, width, EnergyState()

    def start(self, setup: Setup) -> Changes:
        changes = Changes(1.0, extra={"scale": FIRST_STEP})
        if self.laplace:
            return replace(changes, root=self.laplace.root, dense=True, position=self.laplace.starts(setup))
        return changes

    def next_look(self, setup: Setup, step: int) -> int:
        last = setup.plan.warm_up - 1
        return min(next_multiple(step, max(1, last // (LOOKS if self.width else 2))), last)

    def observe(self, setup: Setup, step: Step) -> Changes | None:
        last = setup.plan.warm_up - 1
        extra = {"adapting": float(step.number < last), "searching": float(step.number < last // 2)}
        width = self._width(step) if self.width and step.number < last else None
        return Changes(extra={**extra, **({} if width is None else {"width": width})})

    def _width(self, step: Step) -> Tensor | None:
        """Twice the window's sd in the kernel's coordinates, since a chain that has not mixed understates it."""
        position, sums = step.position.double(), self.state.sums
        terms = [position.new_ones(()), position.clone(), position.square()]
        count, total, squares = self.state.sums = list(map(torch.add, sums, terms)) if sums else terms
        if count < WINDOW:
            return None
        self.state.sums, variance = [], (squares / count - (total / count).square()).sum(1, keepdim=True)
        root = step.coordinates.root if step.coordinates else torch.ones_like(position)
        unit = (
            root.square().sum() if step.coordinates and step.coordinates.dense else root.square().sum(-1, keepdim=True)
        )
        return (2 * (variance / unit).sqrt()).nan_to_num(1).clamp_min(1e-12).to(root)


class MicrocanonicalMass(KroneckerTuner):
    """A network's start, and a mass between the prior's curvature and the posterior's: their geometric mean.

    The posterior's own changes too much along a chain. It is scaled to give the prior an average width of 1.
    """

    def start(self, setup: Setup) -> Changes:
        return unit_mass(setup.weights)

    def _measure(self, setup: Setup, step: Step) -> Tensor:
        """A spike counts as twice the usual size at most."""
        moments, gradient = self.state.moments, step.gradient
        if moments.squares is not None and step.number >= self._descent_steps(setup):
            usual = moments.squares.sum(1, keepdim=True).sqrt()
            gradient = gradient * (2 * usual / gradient.norm(dim=1, keepdim=True)).nan_to_num(1).clamp_max(1)
        return moments.add(basis_of(step), gradient, rate=0.02)

    def _stride(self, setup: Setup) -> int:
        return max(1, setup.plan.warm_up // 500)

    def _descent_steps(self, setup: Setup) -> int:
        return setup.plan.warm_up // 4

    def _steps(self, setup: Setup, step: Step, basis: Basis) -> Changes:
        assert self.state.moments.squares is not None
        if step.number > 0.9 * setup.plan.warm_up:  # The step must settle under the last mass.
            return Changes()
        prior = basis.squared().inward(setup.potential.prior_curvature(step.position)) / setup.temperature
        prior = torch.where(prior > 0, prior, 1)
        root = (prior * (prior + self.state.moments.squares / setup.temperature**2)) ** -0.25
        return Changes(root=root * (root.square() * prior).mean(1, keepdim=True).rsqrt())

    def recover(self, setup: Setup, step_size: float) -> Changes | None:
        back = super().recover(setup, step_size)
        return back and replace(back, step_size=None, extra={"scale": FIRST_STEP})
