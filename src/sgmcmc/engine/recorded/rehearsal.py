"""Trying a function that is about to be recorded, without changing the run."""

import inspect
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sgmcmc.seeds import preserved_randomness


@contextmanager
def rehearsal(module: nn.Module, changing: Sequence[Tensor]) -> Iterator[None]:
    """Puts back the tensors, attributes and generators. Raises if a recording would freeze something that changes."""
    device = next(module.parameters()).device
    start, randomness = [tensor.clone() for tensor in changing], _unrecorded_randomness(device)
    attributes, before = [(layer, dict(vars(layer))) for layer in module.modules()], _python_state(module)
    try:
        with preserved_randomness():
            yield
            if _unrecorded_randomness(device) != randomness:
                raise RuntimeError("the model draws random numbers outside torch, or on another device")
        after = _python_state(module)
        for place, leaves in before.items():
            if list(map(_identity, after.get(place, []))) != list(map(_identity, leaves)):
                raise RuntimeError(f"{place[-1]} changes as the model runs")
    finally:
        for tensor, value in zip(changing, start, strict=True):
            tensor.copy_(value)
        for layer, values in attributes:
            vars(layer).update(values)


def _python_state(module: nn.Module) -> dict[tuple[int, str], list[Any]]:
    """Each layer's attributes, and the outer variables that its methods and function attributes name."""
    owners = {id(layer): vars(layer) for layer in module.modules()}
    for layer in module.modules():
        members = [type(layer).forward, *vars(type(layer)).values(), *vars(layer).values()]
        for function in filter(inspect.isfunction, members):
            outer = inspect.getclosurevars(function)
            owners[id(function)] = {**outer.globals, **outer.nonlocals}
    return {(owner, name): tree_leaves(value) for owner, values in owners.items() for name, value in values.items()}


def _identity(value: Any) -> Any:
    return value if isinstance(value, int | float | str) else id(value)


def _unrecorded_randomness(device: torch.device) -> list[Any]:
    _, keys, *place = np.random.get_state()
    on_host = None if device.type == "cpu" else torch.get_rng_state().tolist()
    return [random.getstate(), np.asarray(keys).tolist(), place, on_host]
