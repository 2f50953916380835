"""Giving each part of a loss a factor of its own: in the gradient alone, or in the value too."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sgmcmc.errors import SettingError
from sgmcmc.lightning.loss.graph import Node, Part


def apply_factors(parts: list[Part], factors: list[float]) -> float:
    """Hook the graph so that each part gets its factor, given that the whole loss gets the one returned."""
    common = max(factors)
    for (node, index), factor in _forks(parts, factors).items():
        if common and not is_one(factor / common):
            node.register_hook(partial(_scale_input, index, factor / common))
    for part in parts:
        if not part.count:  # Its mean is 0 / 0.
            part.node.register_prehook(lambda gradients: tuple(map(torch.zeros_like, gradients)))
    return 1.0 if is_one(common) else common


def with_factors(loss: Tensor, parts: list[Part], factors: list[float], results: "Results") -> Tensor:
    """The loss with the factors in its value, as an accept step needs. `results` watched it being computed."""
    common = max(factors)
    if not common:
        return loss.nan_to_num() * 0
    total = loss * common
    for (node, index), factor in _forks(parts, factors).items():
        if not is_one(factor / common):
            edge = node.next_functions[index]
            value = results.by_edge.get(edge, getattr(edge[0], "variable", None))
            if value is None:
                raise SettingError(
                    "The loss's heads need different factors, and their values cannot be told apart. Return the "
                    "sum of all the terms over the number of rows."
                )
            (slope,) = torch.autograd.grad(loss, value, retain_graph=True)
            total = total + (factor - common) * (slope * value).sum()
    return total


class Results(TorchFunctionMode):
    """Each tensor that is computed, by its place in the graph."""

    def __init__(self) -> None:
        super().__init__()
        self.by_edge: dict[tuple[Node, int], Tensor] = {}

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.grad_fn:
            self.by_edge[result.grad_fn, result.output_nr] = result
        return result


def is_one(factor: float) -> bool:
    return math.isclose(factor, 1, rel_tol=1e-6)


def _forks(parts: list[Part], factors: list[float]) -> dict[tuple[Node, int], float]:
    return {part.branch: factor for part, factor in zip(parts, factors, strict=False) if part.branch}


def _scale_input(index: int, factor: float, gradients: tuple, _: tuple) -> tuple:
    return tuple(g * factor if place == index and g is not None else g for place, g in enumerate(gradients))
