"""Running a module with other tensors than its own, which stay untouched."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from sgmcmc.errors import SettingError
from sgmcmc.seeds import preserved_randomness

Tensors = dict[str, Tensor]

# Up to this many numbers a sample, Python's overhead outweighs the arithmetic and batching pays.
BATCHED_SIZE = 20_000
PIECE = 2**19  # Input numbers; a GPU takes eight times as many.
_EVALUATION = threading.RLock()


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
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")  # It is still faster than a loop.
                return torch.vmap(call, randomness="different", chunk_size=max(1, 2**17 // rows))(samples)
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
    """Evaluation that leaves no trace on a running chain. Threads take turns, since samples stand in for weights."""
    with _EVALUATION, eval_mode(module), torch.no_grad(), preserved_randomness():
        yield


def in_pieces(inputs: Tensor) -> list[Tensor]:
    """Batches small enough that a network's activations stay near the cache."""
    return list(inputs.split(max(1, PIECE * (8 if inputs.is_cuda else 1) // max(inputs[0].numel(), 32))))


def moved_to(module: nn.Module, inputs: Any) -> Any:
    """Tensors, in any containers, on the module's device. Floats of a type that it lacks take its first one's."""
    weight, types = next(module.parameters()), {parameter.dtype for parameter in module.parameters()}

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(weight if tensor.is_floating_point() and tensor.dtype not in types else weight.device)

    return tree_map_only(Tensor, move, tree_map_only(np.ndarray, torch.tensor, inputs))


def like_own(module: nn.Module, tensors: Tensors) -> Tensors:
    """Each on the device, and in the type, of the module's tensor of that name. Those that it lacks are left out."""
    own = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    return {name: tensor.to(own[name]) for name, tensor in tensors.items() if name in own}


def refuse_stray_parameters(result: Any, known: Iterable[Tensor], module: nn.Module, what: str, cure: str) -> None:
    """A result may depend on no trainable tensor but the known ones: any other would keep its first value."""
    allowed, names = set(map(id, known)), {id(parameter): name for name, parameter in module.named_parameters()}
    nodes, seen = [getattr(result, "grad_fn", None)], set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        nodes += [child for child, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if leaf is not None and id(leaf) not in allowed and (id(leaf) in names or isinstance(leaf, nn.Parameter)):
            if id(leaf) in names:
                raise SettingError(f"The {what} holds on to {names[id(leaf)]}, and would miss its changes: {cure}.")
            raise SettingError(
                f"The {what} uses a parameter of shape {list(leaf.shape)} that is no part of the module, so it would "
                "not be sampled. Make it an attribute of the network."
            )
