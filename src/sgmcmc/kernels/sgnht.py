"""The stochastic-gradient Nosé–Hoover thermostat."""

import torch
from torch import Tensor

from sgmcmc.kernels.base import Kernel, State
from sgmcmc.limits import check_limits


class SGNHT(Kernel):
    """A thermostat for gradient noise (Ding et al. 2014, https://dl.acm.org/doi/10.5555/2969033.2969184).

        v ← (1 − α)·v − η·∇U + sqrt(2η(1 − μ)T)·z,    θ ← θ + v,    α ← α + rate·(kinetic temperature / T − 1)

    The friction α starts at 1 − μ and rises until it absorbs the gradient noise, as far as that is the same in every
    coordinate. It targets exp(−U / T) as η → 0.

    Args:
        lr: The step size, as in `torch.optim.SGD` on the mean loss: η = lr / N.
        momentum: μ, the share of the velocity that a step keeps at first.
    """

    def __init__(self, lr: float, momentum: float = 0.9) -> None:
        super().__init__(lr)
        check_limits(momentum=momentum)
        self.momentum = momentum

    def init(self, position: Tensor) -> State:
        friction = position.new_full((len(position), 1), 1 - self.momentum)
        return State(position, torch.zeros_like(position), {"friction": friction})

    def update(self, state: State, gradient: Tensor, step_size: Tensor, temperature: Tensor, noise: Tensor) -> None:
        friction, injected = state.extra["friction"], 1 - self.momentum
        sd = (2 * injected * step_size * temperature).sqrt()
        state.momentum.mul_(1 - friction).addcmul_(gradient, step_size, value=-1).addcmul_(noise, sd)
        state.position.add_(state.momentum)
        kinetic = self.kinetic_energy(state, state.momentum, step_size).mean(1, keepdim=True)
        # The cap keeps the fall from a far start from winding the friction up; the rate is free of units.
        excess = torch.where(temperature > 0, (kinetic / temperature - 1).clamp_max(20), 0)
        friction.add_(excess, alpha=injected**2 / 20).clamp_(max=1)

    def kinetic_energy(self, state: State, move: Tensor, step_size: Tensor) -> Tensor:
        return (2 - state.extra["friction"]) * state.momentum.square() / (2 * step_size)
