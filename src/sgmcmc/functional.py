"""Running a module with other tensors than its own, which stay untouched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from sgmcmc.seeds import preserved_randomness

Tensors = dict[str, Tensor]

# Up to this many numbers a sample, Python's overhead outweighs the arithmetic and batching pays.
BATCHED_SIZE = 20_000
PIECE = 2**19  # Input numbers; a GPU takes eight times as many.


class _Caller(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def call_with(module: nn.Module, tensors: Tensors, function: Callable[[], Any]) -> Any:
    """`function()`, while `tensors` stand in for the module's parameters and buffers of those names."""
    renamed = {f"module.{name}": tensor for name, tensor in tensors.items()}
    return torch.func.functional_call(_Caller(module), renamed, (function,))


def over_samples(module: nn.Module, samples: Tensors, shared: Tensors, function: Callable[[], Any], rows: int) -> Any:
    """`function()`, which works on so many rows of data, for each sample along the first axis; stacked."""

    def call(sample: Tensors) -> Any:
        return call_with(module, shared | sample, function)

    count = len(next(iter(samples.values())))
    if count > 1 and sum(tensor[0].numel() for tensor in samples.values()) <= BATCHED_SIZE:
        try:
            return torch.vmap(call, chunk_size=max(1, 2**17 // rows))(samples)
        except RuntimeError:
            pass  # Not every module can be batched; a real fault shows again below.
    results = [call({name: tensor[index] for name, tensor in samples.items()}) for index in range(count)]
    return tree_map(lambda *parts: torch.stack(parts), *results)


@contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation that leaves no trace on a running chain."""
    with eval_mode(module), torch.no_grad(), preserved_randomness():
        yield


def in_pieces(inputs: Tensor) -> list[Tensor]:
    """Batches small enough that a network's activations stay near the cache."""
    return list(inputs.split(max(1, PIECE * (8 if inputs.is_cuda else 1) // max(inputs[0].numel(), 32))))


def moved_to(module: nn.Module, tensors: Any) -> Any:
    """Tensors, in any containers, on the module's device and with floats in its type."""
    weight = next(module.parameters())
    return tree_map_only(Tensor, lambda t: t.to(weight if t.is_floating_point() else weight.device), tensors)
