"""Trying a function without changing the run, and recording it only if a recording would freeze nothing."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from sgmcmc.engine.recorded.python_state import python_state
from sgmcmc.seeds import preserved_randomness


@contextmanager
def undone(module: nn.Module, changing: Sequence[Tensor]) -> Iterator[None]:
    """Puts back these tensors, the layers' attributes and the generators."""
    start = [tensor.clone() for tensor in changing]
    attributes = [(held, dict(held)) for layer in module.modules() for held in (vars(layer), layer._buffers)]
    try:
        with preserved_randomness():
            yield
    finally:
        with torch.no_grad():
            for tensor, value in zip(changing, start, strict=True):
                tensor.copy_(value)
        for held, values in attributes:
            held.update(values)


@contextmanager
def rehearsal(module: nn.Module, changing: Sequence[Tensor]) -> Iterator[None]:
    """As `undone`, and raises if something changed that a recording would not repeat."""
    device = next(module.parameters()).device
    randomness, before = _unrecorded_randomness(device), python_state(module)
    with undone(module, changing):
        yield
        if _unrecorded_randomness(device) != randomness:
            raise RuntimeError("the model draws random numbers outside torch, or on another device")
        for old, new in zip(before, [*python_state(module), None], strict=False):
            if old != new:
                raise RuntimeError(f"{old[0]} changes as the model runs")


def record(function: Callable[..., Any], inputs: Sequence[Tensor], rewrites: Any = None) -> torch.fx.GraphModule:
    """The tensor operations of one call. Raises if they would not do for other values."""

    def watched(*inputs: Tensor) -> Any:
        with _StayingInTorch():
            return function(*inputs)

    traced = make_fx(watched, rewrites)(*inputs)
    for node in traced.graph.nodes:
        if torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ()):
            masks = [getattr(given.meta.get("val"), "dtype", None) == torch.bool for given in node.all_input_nodes[1:]]
            if node.target is not torch.ops.aten.index.Tensor or any(masks):
                raise RuntimeError(f"the size of a tensor depends on the batch's values ({node.name})")
    return traced


def agree(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = 1e-5) -> bool:
    """Each as a whole, since rounding may tip one ReLU or one maximum. What is not finite must be so in both."""
    pairs = [
        (a.double().nan_to_num(0, 0, 0), b.double().nan_to_num(0, 0, 0)) for a, b in zip(found, expected, strict=True)
    ]
    return all((a - b).norm() <= tolerance * b.norm() + 1e-7 * b.numel() ** 0.5 for a, b in pairs)


class _StayingInTorch(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in ("numpy", "tolist", "__array__", "__dlpack__"):
            raise RuntimeError(f"the model takes values out of torch, with {name}()")
        return function(*arguments, **keywords or {})


def _unrecorded_randomness(device: torch.device) -> list[Any]:
    _, keys, *place = np.random.get_state()
    on_host = None if device.type == "cpu" else torch.get_rng_state().tolist()
    return [random.getstate(), np.asarray(keys).tobytes(), place, on_host]
