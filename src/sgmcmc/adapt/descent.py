"""Adam with a step length that grows to the distance from the start (Prodigy; Mishchenko and Defazio 2024)."""

import torch
from torch import Tensor

DECAY = 0.995


def descend(state: dict[str, Tensor], position: Tensor, gradient: Tensor, rate: float) -> Tensor:
    """The next position. `state` starts empty, and its `length` is each chain's step length."""
    if not state:
        state |= {name: torch.zeros_like(position) for name in ("mean", "squares", "sum")}
        state |= {"start": position.clone(), "progress": position.new_zeros(len(position), 1)}
        state["length"] = state["progress"] + 1e-5
    length = state["length"]
    scaled = gradient * length
    state["mean"].lerp_(scaled, 0.1)
    state["squares"].mul_(DECAY**2).addcmul_(scaled, scaled, value=1 - DECAY**2)
    state["progress"].mul_(DECAY).add_((scaled * (state["start"] - position)).sum(1, keepdim=True) * length)
    state["sum"].mul_(DECAY).addcmul_(scaled, length)
    state["length"] = torch.fmax(length, state["progress"] / state["sum"].abs().sum(1, keepdim=True))
    return position.addcdiv(state["mean"] * length, state["squares"].sqrt().add_(1e-20), value=-rate)
