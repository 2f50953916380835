"""From measurements to a step size and a momentum; and backing off when the chain diverges all the same."""

import math
from dataclasses import dataclass, field, replace

from torch import Tensor

from sgmcmc.engine.listeners import Adapter, Changes, Setup, Step
from sgmcmc.kernels import MCLMC, Auto

DAMPING = 1.5  # Friction over frequency, a little under critical.
LEAST_FRICTION = 0.02  # With a longer memory, networks train badly.
BACK_OFF, RETRIES = 0.25, 10
SNAPSHOTS = 40  # Evenly over the warm-up.


@dataclass
class Geometry:
    """In the kernel's coordinates: the typical curvature of U, the largest η that its stiffest direction allows,
    the variance of the gradient noise, and the share of T that this noise may add.
    """

    curvature: float
    largest_step: float
    noise: float
    heat: float

    def friction(self, step: float) -> float:
        return max(1 - math.exp(-DAMPING * math.sqrt(step * self.curvature)), LEAST_FRICTION)

    def step(self, temperature: float, momentum: float | None = None) -> float:
        """The noise adds η·V / (2·friction) to the temperature."""
        per_friction = 2 * self.heat * temperature / max(self.noise, 1e-30)
        if momentum is not None:
            return min(per_friction * (1 - momentum), self.largest_step)
        damped = (per_friction * DAMPING) ** 2 * self.curvature
        return min(max(damped, per_friction * LEAST_FRICTION), self.largest_step)

    def reshuffled(self, batches: float, temperature: float, momentum: float | None) -> "Geometry":
        """The minibatch errors of one epoch sum to zero, since together the batches are all the data.

        So an oscillation that takes many epochs, at ω a step, feels only (ω·batches)² / 12 of the gradient noise.
        """
        geometry, step = self, self.step(temperature, momentum)
        for _ in range(10):
            felt = step * self.curvature * batches**2 / 12
            geometry = replace(self, noise=self.noise * felt / (1 + felt))
            step = math.sqrt(step * geometry.step(temperature, momentum))
        return geometry


@dataclass
class TunerState:
    """`snapshots` are the last two healthy positions, each with its buffers: the newer may be on its way out."""

    snapshots: list[list[Tensor]] = field(default_factory=list)
    retries: int = 0
    ceiling: float = math.inf  # On the step size, after a divergence.
    noise_limited: bool = False  # Whether the gradient noise, and not the curvature, set the step.


class Tuner(Adapter):
    """What `Auto`'s tuners for minibatches share: a geometry as settings, and the way back from a divergence."""

    state: TunerState

    def __init__(self, kernel: Auto | MCLMC) -> None:
        self.kernel, self.state = kernel, TunerState()

    def settings(self, setup: Setup, geometry: Geometry) -> Changes:
        momentum = self.kernel.given_momentum
        chosen = min(geometry.step(setup.temperature, momentum), self.state.ceiling)
        self.state.noise_limited = chosen < min(geometry.largest_step, self.state.ceiling)
        size = self.kernel.step_size(setup.potential.num_data) or chosen
        return Changes(size, extra={"momentum": 1 - geometry.friction(size) if momentum is None else momentum})

    def resume(self, setup: Setup) -> Changes | None:
        momentum = self.kernel.given_momentum
        return None if momentum is None else Changes(extra={"momentum": momentum})

    def next_look(self, setup: Setup, step: int) -> int:
        return min(next_multiple(step, _snapshot_every(setup)), setup.plan.warm_up - 1)

    def observe(self, setup: Setup, step: Step) -> Changes | None:
        kept, changes = self.state.snapshots, None
        if not kept or step.number % _snapshot_every(setup) == 0:
            if kept and step.has_diverged():
                changes = self.recover(setup, step.step_size)
            else:
                kept[:] = [*kept[-1:], [tensor.clone() for tensor in (step.position, *setup.weights.own_buffers())]]
        if step.number == setup.plan.warm_up - 1:
            self.state.snapshots = []
        return changes

    def recover(self, setup: Setup, step_size: float) -> Changes | None:
        """Go back and take smaller steps, unless the step is the user's or the warm-up is over."""
        state = self.state
        if self.kernel.lr or not state.snapshots or state.retries >= RETRIES:
            return None
        state.retries, state.snapshots = state.retries + 1, state.snapshots[:1]
        state.ceiling = step_size * BACK_OFF or state.ceiling
        position, *buffers = state.snapshots[0]
        return Changes(step_size * BACK_OFF, position=position, buffers=buffers)


def next_multiple(step: int, every: int) -> int:
    return step + -step % every


def _snapshot_every(setup: Setup) -> int:
    return max(1, setup.plan.warm_up // SNAPSHOTS)
