"""BAOAB whose step size and momentum the warm-up chooses, as far as they are not given."""

import torch
from torch import Tensor

from sgmcmc.errors import check_number
from sgmcmc.kernels.baoab import BAOAB
from sgmcmc.kernels.base import State


class Auto(BAOAB):
    def __init__(self, lr: float | None = None, momentum: float | None = None) -> None:
        if lr is not None:
            check_number("lr", lr, above=0)
        if momentum is not None:
            check_number("momentum", momentum, least=0, below=1)
        self.lr, self.given_momentum = lr, momentum

    def init(self, position: Tensor) -> State:
        return State(position, torch.zeros_like(position), {"momentum": position.new_zeros(())})

    def retention(self, state: State) -> Tensor:
        return state.extra["momentum"]

    def __repr__(self) -> str:
        given = {"lr": self.lr, "momentum": self.given_momentum}
        return f"Auto({', '.join(f'{name}={value}' for name, value in given.items() if value is not None)})"
