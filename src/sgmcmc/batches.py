"""Batches and results in any container: tuples, dicts, packed sequences, dataclasses and objects of one's own."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
INTEGER_PADDING = -100  # What torch's losses ignore.


def mapped(function: Callable[[Any], Any], tree: Any, kind: Any = Tensor, _inside: bool = False) -> Any:
    """New containers of the same types, with `function` applied to each value of that kind.

    An object's attributes are searched, but not those of the objects `_inside` it.
    """
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, PackedSequence):  # Its sizes stay as they are, on the CPU.
        return PackedSequence(mapped(function, tree.data, kind), tree.batch_sizes, *mapped(function, tree[2:], kind))
    if isinstance(tree, list | tuple):
        items = [mapped(function, item, kind, _inside) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        new = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, value in tree.items():
            new[key] = mapped(function, value, kind, _inside)
        return new
    if _inside or not _has_fields(tree):
        return tree
    new = copy.copy(tree)
    vars(new).update(mapped(function, vars(new), kind, True))
    return new


def tensors_in(tree: Any, _inside: bool = False) -> list[Tensor]:
    """In the order in which `mapped` meets them."""
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, PackedSequence):
        tree = [tree.data, *tree[2:]]
    elif not isinstance(tree, list | tuple | Mapping):
        return tensors_in(vars(tree), True) if not _inside and _has_fields(tree) else []
    items = tree.values() if isinstance(tree, Mapping) else tree
    return [tensor for item in items for tensor in tensors_in(item, _inside)]


def _has_fields(value: Any) -> bool:
    return hasattr(value, "__dict__") and not (callable(value) or isinstance(value, Enum | Tensor))


def arrays_in(tree: Any) -> list[Tensor]:
    """Without scalars, such as a loss."""
    return [tensor for tensor in tensors_in(tree) if tensor.ndim]


def refilled(tree: Any, tensors: Sequence[Any]) -> Any:
    """With these in the places of `tensors_in(tree)`."""
    remaining = iter(tensors)
    return mapped(lambda _: next(remaining), tree)


def is_tuple(value: Any) -> bool:
    """Or a list, as a DataLoader makes of a tuple."""
    return isinstance(value, list | tuple) and not isinstance(value, PackedSequence)


def rows_in(batch: Any) -> int:
    return next((max(len(tensor), 1) for tensor in tensors_in(batch) if tensor.ndim), 1)


def joined(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Along an axis. Ragged parts are padded at the ends of the others, with NaN or for integers with −100."""
    if len(parts) == 1 or parts[0].ndim <= axis:
        return parts[0]
    shapes = {part.shape[axis + 1 :] for part in parts}
    if len(shapes) > 1:
        sizes = [max(same) for same in zip(*shapes, strict=True)][::-1]
        fill = math.nan if parts[0].is_floating_point() else INTEGER_PADDING * parts[0].dtype.is_signed
        gaps = (
            [n for size, own in zip(sizes, part.shape[::-1], strict=False) for n in (0, size - own)] for part in parts
        )
        parts = [functional.pad(part, gap, value=fill) for part, gap in zip(parts, gaps, strict=True)]
    return torch.cat(list(parts), axis)


def needed_arguments(module: nn.Module) -> int:
    return len(_needed(_parameters(module)))


def arguments_for(module: nn.Module, inputs: Any) -> tuple[tuple, dict[str, Any]]:
    """A tuple is spread over a `forward(a, b)`, and a dict over the parameters that it names; if either fits."""
    if is_tuple(inputs) and 1 < needed_arguments(module) <= len(inputs):
        return tuple(inputs), {}
    if isinstance(inputs, Mapping):
        parameters = _parameters(module)
        needed = _needed(parameters)
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
        named = {key: value for key, value in inputs.items() if takes_any or key in parameters}
        fits = needed <= named.keys() and inputs.keys() - set(TARGET_KEYS) <= named.keys()
        if named and (fits or len(needed) != 1):  # Otherwise its one argument is the dict itself.
            return (), named
    return (inputs,), {}


def called(module: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Tensor):
        return module(inputs)
    positional, named = arguments_for(module, inputs)
    return module(*positional, **named)


def _parameters(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(module, "_orig_mod", module).forward).parameters


def _needed(parameters: Mapping[str, inspect.Parameter]) -> set[str]:
    return {name for name, p in parameters.items() if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD}
