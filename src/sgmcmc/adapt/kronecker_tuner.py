"""`Auto` with a Kronecker mass: a descent in the eigenbasis, and then a step for each of its directions.

A direction with curvature H and gradient noise of variance V gets η = 1 / (V / (2·heat·T·(1 − μ)) + H / REACH).
Where the data inform it, gradient noise then supplies the share `heat` of the thermal noise, and only the rest is
injected. The many directions that only the prior holds take far larger steps.
"""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sgmcmc.adapt.descent import descend
from sgmcmc.adapt.kronecker import Moments, basis_of, unit_mass
from sgmcmc.adapt.mass import learned_mass
from sgmcmc.adapt.tuner import BACK_OFF, Tuner, TunerState, next_multiple
from sgmcmc.engine.listeners import Changes, Setup, Step
from sgmcmc.engine.mass import Basis
from sgmcmc.kernels import MCLMC, Auto

MOMENTUM = 0.99
REACH = 1e-3  # The largest η·H, for the curvature that the prior and the gradient noise imply.
MEASURED_REACH = 0.02  # For that of nearly exact gradients.
# Only the noise's diagonal is discounted, and the rest warms the directions that the data inform most. A run longer
# than so many epochs can afford smaller steps, which shrink that error.
HEAT, HEAT_EPOCHS = 0.7, 40
# A loader's batches may cancel each other's noise over an epoch, and that of control variates grows away from their
# anchor. Such noise gets a small share, of which half is discounted.
UNSURE_HEAT, UNSURE_DISCOUNT = 0.1, 0.5
BASES, UPDATES, PAIRS = 9, 100, 1000  # In a warm-up.


@dataclass
class KroneckerState(TunerState):
    """`noise` is V, from the differences of successive gradients. It and the `previous` gradient are in the basis."""

    moments: Moments = field(default_factory=Moments)
    noise: Tensor | None = None
    previous: Tensor | None = None
    descent: dict[str, Tensor] = field(default_factory=dict)
    next_basis: int = 10
    next_update: int = 0


class KroneckerTuner(Tuner):
    """`batches` is N / batch size. Resident batches must be drawn independently."""

    state: KroneckerState

    def __init__(self, kernel: Auto | MCLMC, batches: float, control_variates: bool = False) -> None:
        super().__init__(kernel)
        self.batches, self.control_variates, self.state = batches, control_variates, KroneckerState()

    def start(self, setup: Setup) -> Changes:
        names = ["gradient_variance", *["last_gradient"] * self._is_white(setup)]
        extra: dict[str, Tensor | float] = {name: torch.zeros_like(setup.weights.position) for name in names}
        extra |= {"tracking": 0.0} if self._is_white(setup) else {}
        return replace(unit_mass(setup.weights), extra=extra, quiet_until=self._descent_steps(setup))

    def next_look(self, setup: Setup, step: int) -> int:
        """Every step of the descent, and enough pairs of the others."""
        if step < self._descent_steps(setup) or self.state.previous is not None:
            return step
        return min(super().next_look(setup, step), next_multiple(step, self._stride(setup)))

    def observe(self, setup: Setup, step: Step) -> Changes | None:
        if not math.isfinite(step.gradient.norm().item()):
            return self.recover(setup, step.step_size)
        if back := super().observe(setup, step):
            return back
        state, warm_up, changes = self.state, setup.plan.warm_up, Changes()
        gradient = self._measure(setup, step)
        if step.number < self._descent_steps(setup):
            changes = Changes(position=self._descend(setup, step, gradient))
        if state.next_basis <= step.number < 0.8 * warm_up:
            state.next_basis = step.number + min(step.number, max(warm_up // BASES, 10))
            changes = replace(changes, basis=self._rotate(basis_of(step)))
        is_due = changes.basis or step.number >= state.next_update
        if is_due and step.number + 1 >= self._descent_steps(setup) and state.moments.count > 1:
            state.next_update, state.descent = min(step.number + warm_up // UPDATES, warm_up - 1), {}
            steps = self._steps(setup, step, changes.basis or basis_of(step))
            changes = replace(steps, position=changes.position, basis=changes.basis)
        if step.number == warm_up - 1:
            self._forget()
        return changes

    def recover(self, setup: Setup, step_size: float) -> Changes | None:
        if back := super().recover(setup, step_size):
            self._forget()
        return back

    def _forget(self) -> None:
        state = self.state
        state.moments, state.noise, state.previous, state.descent = Moments(), None, None, {}

    def _measure(self, setup: Setup, step: Step) -> Tensor:
        """Returns the gradient in the basis. The means forget fast at first, and more slowly in the second half."""
        state, warm_up = self.state, setup.plan.warm_up
        stride = 1 if step.number < self._descent_steps(setup) else self._stride(setup)
        rate = min(3 * stride / max(step.number - warm_up / 2, warm_up / 10), 0.2)
        gradient = state.moments.add(basis_of(step), step.gradient, rate)
        if state.previous is not None:
            noise = (gradient - state.previous).square_().div_(2)
            state.noise = noise if state.noise is None else state.noise.lerp_(noise, max(rate, 1 / state.moments.count))
        state.previous = gradient if step.number % stride == 0 else None
        return gradient

    def _descend(self, setup: Setup, step: Step, gradient: Tensor) -> Tensor:
        rate = min(1, 2 * (1 - step.number / self._descent_steps(setup))) * BACK_OFF**self.state.retries
        basis = basis_of(step)
        return basis.outward(descend(self.state.descent, basis.inward(step.position), gradient, rate))

    def _rotate(self, old: Basis) -> Basis:
        """A new basis, to which all that was measured in the old one is carried."""
        state = self.state
        basis, change = state.moments.new_basis(old)
        vectors = [state.previous, *map(state.descent.get, ["mean", "sum", "start"])]
        for carry, tensors in [(change, vectors), (change.squared(), [state.noise, state.descent.get("squares")])]:
            for tensor in tensors:
                if tensor is not None:
                    tensor.copy_(carry.inward(tensor, joined=True))
        return basis

    def _steps(self, setup: Setup, step: Step, basis: Basis) -> Changes:
        """Each direction's η, as their geometric mean and a mass."""
        state, temperature, noise = self.state, setup.temperature, self.state.noise
        assert noise is not None and state.moments.squares is not None
        momentum = MOMENTUM if self.kernel.given_momentum is None else self.kernel.given_momentum
        share = HEAT * min(1, HEAT_EPOCHS * self.batches / setup.plan.horizon) ** 0.5
        heat, discount = (max(share, UNSURE_HEAT), 1.0) if self._is_white(setup) else (UNSURE_HEAT, UNSURE_DISCOUNT)
        prior = basis.squared().inward(setup.potential.prior_curvature(step.position))
        curvature = learned_mass("diagonal", noise / self.batches, setup.weights, prior, floor=1e-4)
        # The exact gradient's variance is T·H, which shows only where it stands well clear of the noise.
        measured = (state.moments.squares - 2 * noise) / temperature
        mass = noise / (2 * heat * temperature * max(1 - momentum, 1e-3))
        mass += torch.maximum(curvature / REACH, measured / MEASURED_REACH)
        typical = mass.log().mean().exp().item()
        size = self.kernel.step_size(setup.potential.num_data) or min(1 / typical, state.ceiling)
        inverse_mass = typical / mass
        extra: dict[str, Tensor | float] = {"momentum": momentum, "gradient_variance": discount * noise * inverse_mass}
        return Changes(size, inverse_mass.sqrt(), extra=extra)

    def _is_white(self, setup: Setup) -> bool:
        target = setup.target
        return bool(target and target.order.independent and not (target.full_batch or self.control_variates))

    def _descent_steps(self, setup: Setup) -> int:
        """Optimising reaches good features sooner than sampling does. But learned scales would shrink under it, and
        small steps need the time to bring the chain up to its temperature.
        """
        return setup.plan.warm_up * (2 if self._is_white(setup) and not setup.potential.learned else 1) // 3

    def _stride(self, setup: Setup) -> int:
        return max(1, setup.plan.warm_up // PAIRS)
