"""Tuning for any model, from the training gradients alone.

A batch's ∇U has a second moment of about (N / batch size) × the Fisher information, which is near the
Hessian of U. So the same squares give the mass, the gradient noise and a bound on the largest curvature.
"""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sgmcmc.adapt.choices import Style
from sgmcmc.adapt.descent import descend
from sgmcmc.adapt.mass import inverse_root, learned_mass, second_moment
from sgmcmc.adapt.tuner import BACK_OFF, Geometry, Tuner, TunerState, next_multiple
from sgmcmc.engine.listeners import Changes, Setup, Step
from sgmcmc.kernels import Auto

EXCESS_LOSS = 0.3  # Nats for each datum that the heat may cost, which binds where weights outnumber data.
UPDATES, LOOKS = 30, 1000
GROWTH = 8  # Of the step size, from one update to the next.
DESCENT = 6  # The first sixth of the warm-up looks for a start.


@dataclass
class OnlineState(TunerState):
    """Running means. `trace` is that of the gradient's second moment under the mass, and `overlap` the product of
    two gradients as a share of it. For independent gradients with covariance C, that product has a variance of tr(C²).
    """

    squares: Tensor | None = None
    previous: Tensor | None = None
    trace: float | None = None
    overlap: float = 0.0
    squared_overlap: float = 0.0
    descent: dict[str, Tensor] = field(default_factory=dict)


class OnlineTuner(Tuner):
    """`mass` is the kind to learn, or None if the user gave the mass itself. `batches` is N / batch size."""

    state: OnlineState

    def __init__(self, kernel: Auto, mass: str | None, batches: float, style: Style) -> None:
        super().__init__(kernel)
        self.mass, self.batches, self.style, self.state = mass, batches, style, OnlineState()

    def start(self, setup: Setup) -> Changes:
        return Changes(quiet_until=_descent_steps(setup))

    def resume(self, setup: Setup) -> Changes:
        return replace(super().resume(setup) or Changes(), quiet_until=_descent_steps(setup))

    def next_look(self, setup: Setup, step: int) -> int:
        """Every step of the descent, and enough of the others."""
        since = step + 1 - _descent_steps(setup)
        if since <= 0:
            return step
        return min(super().next_look(setup, step), step - since + next_multiple(since, _stride(setup)))

    def observe(self, setup: Setup, step: Step) -> Changes | None:
        if not math.isfinite(step.gradient.norm().item()):
            return self.recover(setup, step.step_size)
        if back := super().observe(setup, step):
            return back
        state, warm_up, descent_steps, changes = self.state, setup.plan.warm_up, _descent_steps(setup), Changes()
        stride = 1 if step.number < descent_steps else _stride(setup)
        self._measure(setup, step, rate=max(min(stride * UPDATES / 2 / warm_up, 0.2), 1 / (step.number + 1)))
        if step.number < descent_steps:
            rate = min(1, 2 * (1 - step.number / descent_steps)) * BACK_OFF**state.retries
            changes = Changes(position=descend(state.descent, step.position, step.gradient, rate))
        since, every = step.number + 1 - descent_steps, stride * max(1, warm_up // UPDATES // stride)
        if since >= 0 and since % every == 0 and since <= 0.95 * (warm_up - descent_steps):
            # Near a mode the gradients are small whatever the curvature, so the step starts low and grows by stages.
            length, state.descent = state.descent["length"].median().item() if state.descent else 1e-3, {}
            limit = GROWTH * (step.step_size or (length / 30) ** 2 / setup.temperature)
            changes = replace(self._update(setup, step, limit), position=changes.position)
        if step.number == warm_up - 1:
            state.squares = state.previous = None
        return changes

    def recover(self, setup: Setup, step_size: float) -> Changes | None:
        if back := super().recover(setup, step_size):
            self.state.descent = {}
        return back

    def _measure(self, setup: Setup, step: Step, rate: float) -> None:
        state, squares = self.state, second_moment(self.mass or "diagonal", step.gradient)
        state.squares = squares if state.squares is None else state.squares.lerp_(squares, rate)
        white = step.coordinates.pull_back(step.gradient.clone()) if step.coordinates else step.gradient.clone()
        trace = torch.linalg.vector_norm(white, dim=1).double().square().mean().item()
        state.trace = trace if state.trace is None else (1 - rate) * state.trace + rate * trace
        # Batches of one epoch share no datum and those of two epochs may, which would read as variance.
        straddles = self.style.reshuffled and step.number % math.ceil(self.batches) < _stride(setup) < self.batches / 2
        if state.previous is not None and not straddles:
            overlap = (white * state.previous).sum(1).double() / max(state.trace, 1e-300)
            state.overlap += rate * (overlap.mean().item() - state.overlap)
            state.squared_overlap += rate * (overlap.square().mean().item() - state.squared_overlap)
        state.previous = white

    def _update(self, setup: Setup, step: Step, limit: float) -> Changes:
        state, size, prior = self.state, setup.weights.size, setup.potential.prior_curvature(step.position)
        assert state.squares is not None and state.trace is not None
        rank = min(max(1 / max(state.squared_overlap - state.overlap**2, 1e-300), 1.0), size)
        if self.mass:
            root, dense = self._root(setup, state.squares / self.batches, prior), self.mass == "dense"
            whitened = (root.T @ state.squares @ root).trace() if dense else (state.squares * root.square()).sum(1)
            state.trace = whitened.mean().item()
        else:
            assert step.coordinates
            root, dense = step.coordinates.root, step.coordinates.dense
        of_prior = prior * (root.square().sum(1) if dense else root.square())
        curvature = state.trace / size / self.batches + of_prior.mean().item()
        # The Frobenius norm bounds the largest curvature, loosely where many directions share it.
        stiffest = state.trace / self.batches / rank**0.75 + of_prior.max().item()
        heat = min(self.style.heat, 2 * EXCESS_LOSS * setup.potential.num_data / size)
        noise = state.trace / size * (1 - 1 / self.batches)
        geometry = Geometry(curvature, min(0.5 / max(stiffest, 1e-30), limit), noise, heat)
        if self.style.reshuffled:
            geometry = geometry.reshuffled(self.batches, setup.temperature, self.kernel.given_momentum)
        return replace(self.settings(setup, geometry), root=root if self.mass else None, dense=dense)

    def _root(self, setup: Setup, fisher: Tensor, prior: Tensor) -> Tensor:
        """Scaled so that lr keeps about its meaning."""
        assert self.mass
        mass = learned_mass(self.mass, fisher, setup.weights, prior, floor=0.05)
        if self.mass == "dense":
            return inverse_root(mass / mass.diagonal().mean())
        mass = mass**self.style.mass_power
        return (mass.mean(1, keepdim=True) / mass).sqrt()


def _descent_steps(setup: Setup) -> int:
    return setup.plan.warm_up // DESCENT


def _stride(setup: Setup) -> int:
    return max(1, setup.plan.warm_up // LOOKS)
