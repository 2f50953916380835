"""BAOAB whose step size and momentum the warm-up chooses, as far as they are not given."""

import torch
from torch import Tensor

from sgmcmc.kernels.baoab import BAOAB
from sgmcmc.kernels.base import State
from sgmcmc.limits import check_given


class Auto(BAOAB):
    def __init__(self, lr: float | None = None, momentum: float | None = None) -> None:
        check_given(lr=lr, momentum=momentum)
        self.lr, self.given_momentum = lr, momentum

    def init(self, position: Tensor) -> State:
        return State(position, torch.zeros_like(position), {"momentum": position.new_zeros(())})

    def retention(self, state: State) -> Tensor:
        return state.extra["momentum"]

    def __repr__(self) -> str:
        given = {"lr": self.lr, "momentum": self.given_momentum}
        return f"Auto({', '.join(f'{name}={value}' for name, value in given.items() if value is not None)})"
