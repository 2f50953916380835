"""Running a module with other tensors than its own, which stay untouched."""

import copy
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from sgmcmc.batches import mapped
from sgmcmc.errors import SettingError
from sgmcmc.seeds import preserved_randomness

Tensors = dict[str, Tensor]

# Up to this many numbers a sample, Python's overhead outweighs the arithmetic and batching pays.
BATCHED_SIZE = 20_000
PIECE = 2**19  # The most input numbers in one forward pass; a GPU takes eight times as many.
MODULE_LOCK = threading.RLock()  # Threads take turns, since samples stand in for a module's weights.


class _Caller(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def call_with(module: nn.Module, tensors: Tensors, function: Callable[[], Any]) -> Any:
    """`function()`, while `tensors` stand in for the module's parameters and buffers of those names."""
    renamed = {f"module.{name}": tensor for name, tensor in tensors.items()}
    return torch.func.functional_call(_Caller(module), renamed, (function,)) if renamed else function()


def over_samples(module: nn.Module, samples: Tensors, shared: Tensors, function: Callable[[], Any], rows: int) -> Any:
    """`function()`, which works on so many rows of data, for each sample along the first axis; stacked."""

    def call(sample: Tensors) -> Any:
        return call_with(module, shared | sample, function)

    count = len(next(iter(samples.values())))
    small = sum(tensor[0].numel() for tensor in samples.values()) <= BATCHED_SIZE
    if count > 1 and small and not torch.compiler.is_exporting():
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")  # It is still faster than a loop.
                return torch.vmap(call, randomness="different", chunk_size=max(1, 2**17 // rows))(samples)
        except RuntimeError:
            pass  # Not every module can be batched; a real fault shows again below.
    results = [call({name: tensor[index] for name, tensor in samples.items()}) for index in range(count)]
    return tree_map(lambda *parts: torch.stack(parts), *results)


def in_groups(samples: Tensors, most: int) -> Iterator[Tensors]:
    """At most so many samples at a time."""
    for parts in zip(*(tensor.split(most) for tensor in samples.values()), strict=True):
        yield dict(zip(samples, parts, strict=True))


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
    with MODULE_LOCK, eval_mode(module), torch.no_grad(), preserved_randomness():
        yield


def uncompiled() -> AbstractContextManager:
    """Compiled code can be neither watched nor batched, and would be compiled again for other tensors."""
    compiles = "torch._dynamo" in sys.modules and not torch.compiler.is_exporting()
    return torch.compiler.set_stance("force_eager") if compiles else nullcontext()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For work that must neither depend on the global random numbers nor change them."""
    with preserved_randomness():
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
        yield


@contextmanager
def patched(owner: object, **attributes: Any) -> Iterator[None]:
    """The object has these attributes for the while."""
    state = vars(owner)
    before = {name: state[name] for name in attributes if name in state}
    state.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            del state[name]
        state.update(before)


@torch.inference_mode(False)
def working_copy(module: Any, share_weights: bool = True) -> Any:
    """A copy whose buffers, metrics and lists are its own. With `share_weights`, it has the module's parameters."""
    values = [value for layer in module.modules() for name, value in vars(layer).items() if name != "_modules"]
    kept = [value for value in values if isinstance(value, torch.utils.data.Dataset)]
    kept += [*module.parameters(), *(layer._parameters for layer in module.modules())] * share_weights
    shared = {id(value): value for value in [*kept, vars(module).get("_trainer")]}
    try:
        new = copy.deepcopy(module, dict(shared))
    except Exception:  # It holds a lock, a file or a tensor with a history: those are shared too.
        for value in values:
            try:
                copy.deepcopy(value, shared | {id(layer): layer for layer in module.modules()})
            except Exception:
                shared[id(value)] = value
        new = copy.deepcopy(module, shared)
    vars(new).update({name: value for name, value in vars(module).items() if name == "_trainer"})
    if getattr(new, "_compiler_ctx", None):  # The methods that Lightning compiled go on calling the original.
        for name in ("forward", "training_step", "validation_step", "test_step", "predict_step"):
            vars(new).pop(name, None)
    return new


def in_pieces(inputs: Tensor) -> list[Tensor]:
    """Batches small enough that a network's activations stay near the cache."""
    return list(inputs.split(max(1, PIECE * (8 if inputs.is_cuda else 1) // max(inputs[0].numel(), 32))))


def moved_to(module: nn.Module, inputs: Any, type_only: bool = False) -> Any:
    """Tensors, in any containers, on the module's device. Floats of a type that it lacks take its first one's."""
    device = None if type_only else next(module.parameters()).device
    types = list(
        dict.fromkeys(p.dtype.to_real() for p in module.parameters() if p.is_floating_point() or p.is_complex())
    )

    def move(value: Tensor | np.ndarray) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind not in "biufc":
            return value
        tensor = value if isinstance(value, Tensor) else torch.tensor(value)
        return tensor.to(
            device=device, dtype=types[0] if tensor.is_floating_point() and tensor.dtype not in types else None
        )

    return mapped(move, inputs, Tensor | np.ndarray)


def like_own(module: nn.Module, tensors: Tensors) -> Tensors:
    """Each on the device, and in the type, of the module's tensor of that name. Those that it lacks are left out."""
    own = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    return {name: tensor.to(own[name]) for name, tensor in tensors.items() if name in own}


def leaves_of(result: Any) -> Iterator[Tensor]:
    """The tensors that a backward pass from this result would give a gradient."""
    nodes, seen = [getattr(result, "grad_fn", None)], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [child for child, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def refuse_stray_parameters(result: Any, known: Iterable[Tensor], module: nn.Module, what: str, cure: str) -> None:
    """A result may depend on no trainable tensor but the known ones: any other would keep its first value."""
    allowed, names = set(map(id, known)), {id(parameter): name for name, parameter in module.named_parameters()}
    for leaf in leaves_of(result):
        if id(leaf) in allowed:
            continue
        if id(leaf) in names:
            raise SettingError(f"The {what} holds on to {names[id(leaf)]}, and would miss its changes: {cure}.")
        if isinstance(leaf, nn.Parameter):
            raise SettingError(
                f"The {what} uses a parameter of shape {list(leaf.shape)} that is no part of the module, so it would "
                "not be sampled. Make it an attribute of the network."
            )
