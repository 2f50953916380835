"""From measurements to a step size and a momentum; and backing off when the chain diverges all the same."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sgmcmc.engine.chain import Chain, WarmUp
from sgmcmc.kernels import Auto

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
        """A pass's errors sum to zero, so a slow oscillation of ω a step feels only (ω·batches)² / 12 of them."""
        geometry, step = self, self.step(temperature, momentum)
        for _ in range(10):
            felt = step * self.curvature * batches**2 / 12
            geometry = replace(self, noise=self.noise * felt / (1 + felt))
            step = math.sqrt(step * geometry.step(temperature, momentum))
        return geometry


class Tuner(WarmUp):
    def __init__(self, kernel: Auto) -> None:
        self.kernel = kernel

    def apply(self, chain: Chain, geometry: Geometry) -> None:
        kernel, momentum = self.kernel, self.kernel.given_momentum
        chosen = min(geometry.step(chain.temperature, momentum), chain.tuning.get("ceiling", math.inf))
        chain.step_size = chain.tuning["step_size"] = kernel.step_size(chain.potential.num_data) or chosen
        chain.state.extra["momentum"].fill_(1 - geometry.friction(chain.step_size) if momentum is None else momentum)

    def resume(self, chain: Chain) -> None:
        chain.step_size = chain.step_size or chain.tuning.get("step_size", 0.0)
        if self.kernel.given_momentum is not None:
            chain.state.extra["momentum"].fill_(self.kernel.given_momentum)

    def next_look(self, chain: Chain) -> int:
        return min(next_multiple(chain.step, _snapshot_every(chain)), chain.plan.warm_up - 1)

    def observe(self, chain: Chain, gradient: Tensor) -> None:
        """Keep the last two healthy states: the newer may already be on its way out."""
        kept = chain.tuning.setdefault("snapshots", [])
        if not kept or chain.step % _snapshot_every(chain) == 0:
            if kept and chain.fault(settled=True):
                chain.check(settled=True)
                gradient.zero_()
            kept[:] = [*kept[-1:], [tensor.clone() for tensor in (chain.position, *chain.weights.own_buffers())]]
        if chain.step == chain.plan.warm_up - 1:
            del chain.tuning["snapshots"]

    def recover(self, chain: Chain) -> bool:
        """Go back and take smaller steps, unless the step is the user's or the warm-up is over."""
        retries = chain.tuning.get("retries", 0)
        if self.kernel.lr or "snapshots" not in chain.tuning or retries >= RETRIES:
            return False
        chain.tuning["retries"], chain.tuning["snapshots"] = retries + 1, chain.tuning["snapshots"][:1]
        torch._foreach_copy_([chain.position, *chain.weights.own_buffers()], chain.tuning["snapshots"][0])
        if chain.step_size:
            chain.step_size = chain.tuning["step_size"] = chain.tuning["ceiling"] = chain.step_size * BACK_OFF
        chain.state.momentum.zero_()
        chain.readings.take()
        if chain.coordinates:
            chain.set_mass(chain.coordinates.root, chain.coordinates.dense)
        return True


def next_multiple(step: int, every: int) -> int:
    return step + -step % every


def _snapshot_every(chain: Chain) -> int:
    return max(1, chain.plan.warm_up // SNAPSHOTS)
