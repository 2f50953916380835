"""Langevin dynamics with an accept step, at one exact gradient a step."""

import math

import torch
from torch import Tensor

from sgmcmc.kernels.base import Kernel, Outcome, State


class AdjustedLangevin(Kernel):
    """One leapfrog step, which is accepted or else reverses the momentum p; then p ← μ·p + sqrt((1 − μ²)T)·z.

    It targets exp(−U / T) exactly (Horowitz 1991), given exact gradients. The threshold for acceptance drifts instead
    of being redrawn, so rejections come together and undo less progress (Neal 2020). `Auto` takes it where it can,
    and sets `extra["momentum"]`, which is μ, and each chain's `extra["scale"]` on the step ε = sqrt(η).

    The position is the proposal, so that the chain computes its gradient and energy as for any other kernel.
    """

    proposes = needs_noise = True

    def __init__(self, lr: float | None = None) -> None:
        self.lr = lr

    def init(self, position: Tensor) -> State:
        column = position.new_zeros(len(position), 1)
        extra = {name: torch.zeros_like(position) for name in ("point", "gradient", "first_momentum")}
        extra |= {"momentum": position.new_tensor(0.7), "scale": column + 1, "step": column}
        extra |= {
            "energy": column.double() + 0,
            "threshold": torch.linspace(-0.9, 0.9, len(column)).to(column)[:, None],
        }
        state = State(position, torch.zeros_like(position), extra, position.new_zeros(len(position)).double() + 0)
        self.restart(state)
        return state

    def restart(self, state: State) -> None:
        state.extra["point"].copy_(state.position)
        state.momentum.copy_(state.extra["first_momentum"])
        state.extra["step"].zero_()  # A step of 0 is accepted without a comparison.

    def point(self, state: State) -> Tensor:
        return state.extra["point"]

    def update(self, state: State, gradient: Tensor, step_size: Tensor, temperature: Tensor, noise: Tensor) -> Outcome:
        assert state.energy is not None
        extra, energy, before = state.extra, state.energy.unsqueeze(1), state.extra["first_momentum"]
        after, kinetic_rise = self.finish_step(state, gradient, temperature)
        error = ((energy - extra["energy"]).to(gradient) + kinetic_rise) / temperature
        error = torch.where(extra["step"] == 0, 0, error.nan_to_num(math.inf, math.inf, math.inf))
        accepted, chance = self.judge(state, error, temperature)
        for name, proposed in [("point", state.position), ("gradient", gradient), ("energy", energy)]:
            extra[name].copy_(torch.where(accepted, proposed, extra[name]))
        kept, retention = torch.where(accepted, after, -before), extra["momentum"]
        before.copy_(retention * kept + ((1 - retention**2) * temperature).sqrt() * noise)
        step = extra["step"].copy_(step_size.sqrt() * extra["scale"])
        state.momentum.copy_(self.begin_step(state, temperature))
        state.position.copy_(extra["point"] + step * state.momentum)
        return Outcome(chance[:, 0], error[:, 0])

    def begin_step(self, state: State, temperature: Tensor) -> Tensor:
        """The momentum after the first half kick."""
        return state.extra["first_momentum"] - state.extra["step"] / 2 * state.extra["gradient"]

    def finish_step(self, state: State, gradient: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """The momentum after the second half kick, and the rise in kinetic energy over the whole step."""
        before, after = state.extra["first_momentum"], state.momentum - state.extra["step"] / 2 * gradient
        return after, ((after - before) * (after + before)).sum(1, keepdim=True) / 2

    def judge(self, state: State, error: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Which proposals are accepted, and what their chance was."""
        threshold = (state.extra["threshold"] + 1.02 + (1 - state.extra["momentum"]) / 2) % 2 - 1
        accepted = threshold.abs().log() < -error
        state.extra["threshold"].copy_(torch.where(accepted, threshold * error.exp(), threshold))
        return accepted, (-error).clamp_max(0).exp()
