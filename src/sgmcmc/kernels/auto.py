"""BAOAB whose settings the warm-up chooses."""

import torch
from torch import Tensor

from sgmcmc.kernels.baoab import BAOAB
from sgmcmc.kernels.base import State
from sgmcmc.limits import check_given

TRACKING = 0.01  # The rate at which the estimate of the gradient noise forgets.


class Auto(BAOAB):
    """The default: the warm-up chooses the kernel, its step size, momentum and mass, and the schedule.

    On minibatches the kernel is `BAOAB`. On all the data it is Langevin dynamics with an accept step for a small
    model, and `MCLMC` for a network. The target is exp(−U / T).

    Args:
        lr: The step size, as in `torch.optim.SGD`, if it is not to be chosen.
        momentum: The share of the velocity that a step keeps, if it is not to be chosen.
    """

    def __init__(self, lr: float | None = None, momentum: float | None = None) -> None:
        check_given(lr=lr, momentum=momentum)
        self.lr, self.given_momentum = lr, momentum

    def init(self, position: Tensor) -> State:
        return State(position, torch.zeros_like(position), {"momentum": position.new_zeros(())})

    def restart(self, state: State) -> None:
        if "tracking" in state.extra:
            state.extra["tracking"].zero_()

    def update(self, state: State, gradient: Tensor, step_size: Tensor, temperature: Tensor, noise: Tensor) -> None:
        """The gradient noise changes as the chain moves, so a tuner may ask for its variance to be followed."""
        if "tracking" in (extra := state.extra):
            extra["gradient_variance"].lerp_((gradient - extra["last_gradient"]).square_().div_(2), extra["tracking"])
            extra["last_gradient"].copy_(gradient)
            extra["tracking"].fill_(TRACKING)
        super().update(state, gradient, step_size, temperature, noise)

    def retention(self, state: State, step_size: Tensor, temperature: Tensor) -> Tensor:
        """Where followed gradient noise exceeds all the thermal noise, the friction rises to match it."""
        if "tracking" not in state.extra:
            return state.extra["momentum"]
        heat = state.extra["gradient_variance"] * torch.where(temperature > 0, step_size / (4 * temperature), 0)
        return ((1 - heat) / (1 + heat)).minimum(state.extra["momentum"])

    def __repr__(self) -> str:
        given = {"lr": self.lr, "momentum": self.given_momentum}
        return f"Auto({', '.join(f'{name}={value}' for name, value in given.items() if value is not None)})"
