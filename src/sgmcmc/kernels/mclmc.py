"""Microcanonical Langevin dynamics, with or without an accept step."""

import math

from torch import Tensor
from torch.nn.functional import normalize

from sgmcmc.errors import check_number
from sgmcmc.kernels.adjusted import AdjustedLangevin
from sgmcmc.kernels.base import State

EXACT_ERROR = 5e-4  # The usual energy error for a run that is to be nearly unbiased.
FORGETTING = 0.02


class MCLMC(AdjustedLangevin):
    """Microcanonical Langevin Monte Carlo (Robnik et al. 2023, https://arxiv.org/abs/2212.08549), on all the data.

    The chain moves at a fixed speed, so a steep wall cannot throw it. The gradient only turns its direction u:

        dθ = u·dt,    du = −(I − u·uᵀ)·∇U / (T·(D − 1))·dt + noise

    It targets exp(−U / T): exactly with an accept step, and otherwise with a bias that grows with the energy error.
    The warm-up finds the step size and the mass. One parameter has no direction to turn, and gets Langevin dynamics.

    Args:
        energy_error: The variance of a step's energy error for each parameter, at which the warm-up aims. There is
            then no accept step, and above 0.0005 the run is called approximate. By default a small model gets an
            accept step, and a network a large error that explores far more.
    """

    given_momentum = None

    def __init__(self, energy_error: float | None = None) -> None:
        if energy_error is not None:
            check_number("energy_error", energy_error, above=0)
        self.energy_error = energy_error

    @property
    def correction(self) -> bool:  # type: ignore[override]
        return self.energy_error is None

    @property
    def divergent_error(self) -> float:  # type: ignore[override]
        return AdjustedLangevin.divergent_error if self.correction else math.inf

    def init(self, position: Tensor) -> State:
        state, column = super().init(position), position.new_zeros(len(position), 1)
        state.extra["first_rise"] = column.clone()
        if not self.correction:
            state.extra |= {"width": column + 1, "trust": column.clone()}
            state.extra |= {"adapting": position.new_ones(()), "searching": position.new_ones(())}
        return state

    def begin_step(self, state: State, temperature: Tensor) -> Tensor:
        if state.position.shape[1] == 1:
            return super().begin_step(state, temperature)
        momentum, rise = _turned(state.extra["first_momentum"], state.extra["gradient"], state, temperature)
        state.extra["first_momentum"].copy_(_at_speed(state.extra["first_momentum"], temperature))
        state.extra["first_rise"].copy_(rise)
        return momentum

    def finish_step(self, state: State, gradient: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        if state.position.shape[1] == 1:
            return super().finish_step(state, gradient, temperature)
        momentum, rise = _turned(state.momentum, gradient, state, temperature)
        return momentum, rise + state.extra["first_rise"]

    def judge(self, state: State, error: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Without an accept step, only a proposal of zero density is undone.

        While `adapting`, the step follows the error's variance, which grows as its sixth power. While `searching`,
        one that is far too small grows faster. That is done here so that the warm-up's steps can be compiled too.
        """
        if self.energy_error is None:
            return super().judge(state, error, temperature)
        extra, accepted = state.extra, error < math.inf
        ratio = (error.square() / (state.position.shape[1] * self.energy_error)).clamp(1e-8, 1e8)
        trust = (-(ratio.log() / 9).square() / 2).exp() * (extra["step"] > 0) * extra["adapting"]
        total = extra["trust"].mul_(1 - FORGETTING).add_(trust)
        extra["scale"].mul_((1 + trust / (total + 1e-9) * (ratio - 1)).clamp_min(0.01) ** (-1 / 6))
        extra["scale"].mul_((100 * ratio).clamp_max(1) ** (-extra["searching"] * (extra["step"] > 0) / 32))
        extra["momentum"].copy_((-(extra["scale"] / extra["width"]).mean() * temperature.sqrt()).exp())
        return accepted, accepted.to(error)


def _at_speed(momentum: Tensor, temperature: Tensor) -> Tensor:
    """That of a Gaussian momentum, so that a step size means the same for both."""
    return normalize(momentum, dim=1) * (momentum.shape[1] * temperature).sqrt()


def _turned(momentum: Tensor, gradient: Tensor, state: State, temperature: Tensor) -> tuple[Tensor, Tensor]:
    """The exact turn in half a step under a constant gradient, and the kinetic energy that it stands for."""
    size, slope = momentum.shape[1], gradient.norm(dim=1, keepdim=True)
    direction, downhill = normalize(momentum, dim=1), -gradient / slope.clamp_min(1e-30)
    cosine = (direction * downhill).sum(1, keepdim=True).clamp(-1, 1)
    angle = state.extra["step"] / 2 * slope * (size / temperature).sqrt() / (size - 1)
    decay, rest = (-angle).exp(), -(-angle).expm1()
    turned = rest * (1 + decay + cosine * rest) * downhill + 2 * decay * direction
    rise = angle + ((1 - cosine) / 2 * (-2 * angle).expm1()).log1p()
    return _at_speed(turned, temperature), (size - 1) * temperature * rise
