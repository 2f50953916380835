"""Where the tensors of one training step come from: the batch, and which of its elements."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sgmcmc.lightning.loss.graph import Node

FIRST_ID = 2**32  # Above any value that padding fills in.
_MOVES = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze", "permute"),
    *("transpose", "t", "movedim", "expand", "expand_as", "broadcast_to", "broadcast_tensors", "repeat", "tile"),
    *("repeat_interleave", "cat", "concat", "concatenate", "stack", "hstack", "vstack", "pad", "roll", "flip"),
    *("__getitem__", "index_select", "masked_select", "gather", "narrow", "select", "chunk", "split", "unbind"),
}
_FACTORIES = {"arange", "eye", "zeros", "ones", "full", "empty", "rand", "randn", "randint", "randperm"}
_LIKELIHOODS = {
    *("cross_entropy", "nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"),
    *("gaussian_nll_loss", "poisson_nll_loss"),
}
_ERRORS = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif hasattr(value, "__dict__") and not callable(value) and not isinstance(value, list | tuple):
        value = [field for field in vars(value).values() if isinstance(field, Tensor | Mapping)]
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


def _stored(tensor: Tensor) -> int:
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


class Origins(TorchFunctionMode):
    """Gives each element of the batch an id, and moves the ids as the step moves the elements.

    So two terms with one id have the same target, however it was copied.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.data: list[Tensor] = []
        self.from_batch: set[Node] = set()
        self.likelihoods: set[Node] = set()  # Computed by a function that is known to give a log-likelihood.
        self.made_up: set[Node] = set()  # Computed by a loss function whose targets are no data.
        self.targets: dict[Node, Tensor] = {}
        self.sizes_asked: set[int] = set()
        self.totals: list[float] = []  # Of masks.
        self._ids, self._dependent, self._invented, self._totals = (WeakIdKeyDictionary() for _ in range(4))
        self._next = FIRST_ID

    def mark(self, data: Any) -> None:
        with torch._C.DisableTorchFunction():
            self.data = [tensor for tensor in tensors_in(data) if tensor.layout == torch.strided]
            for tensor in tensors_in(data):
                self._dependent[tensor] = True
                if tensor not in self._ids and tensor.layout == torch.strided:
                    self._ids[tensor] = self._fresh(tensor)

    def depends_on_batch(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value in self._dependent

    def total_in(self, value: Any) -> float | None:
        """The sum of a mask, if this number was computed from one."""
        return self._totals.get(value) if isinstance(value, Tensor) else None

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        if name in ("numel", "nelement"):
            self.sizes_asked.add(result)
        outputs = tensors_in(args[0] if name == "__setitem__" else result)
        if not outputs or getattr(func, "__self__", None) is Tensor.grad:
            return result
        operands = tensors_in([args, kwargs])
        invented = name.removeprefix("new_").removesuffix("_like") in _FACTORIES
        invented |= bool(operands) and all(operand in self._invented for operand in operands)
        # Data may also arrive as Python values, such as text that the step tokenises.
        arriving = name in ("tensor", "as_tensor") and not operands and outputs[0].ndim > 0
        dependent = not invented and (arriving or any(operand in self._dependent for operand in operands))
        moved = self._moved(func, args, kwargs) if name in _MOVES and dependent else None
        for index, output in enumerate(outputs):
            if invented:
                self._invented[output] = True
            elif dependent and output.layout == torch.strided and not output.is_nested:
                self._dependent[output] = True
                self._invented.pop(output, None)
                ids = moved[index] if moved else self._inherited(name, operands, output)
                if ids is not None:
                    self._ids[output] = ids
            if output.grad_fn:
                self._note(name, output, operands)
            elif dependent and not output.ndim:
                self._note_total(name, output, operands)
        return result

    def _note_total(self, name: str, output: Tensor, operands: list[Tensor]) -> None:
        if name in ("sum", "count_nonzero"):
            self.totals.append(output.item())
            self._totals[output] = self.totals[-1]
        elif known := [self._totals[operand] for operand in operands if operand in self._totals]:
            self._totals[output] = known[0]

    def _note(self, name: str, output: Tensor, operands: list[Tensor]) -> None:
        node, ids = output.grad_fn, self._ids.get(output)
        if name in _LIKELIHOODS or sys._getframe(2).f_code.co_name == "log_prob":
            self.likelihoods.add(node)
        if name in _LIKELIHOODS or name in _ERRORS:
            ids = self._ids.get(operands[1])
            if operands[1] in self._invented:
                self.made_up.add(node)
        if output in self._dependent:
            self.from_batch.add(node)
        if ids is not None:
            self.targets[node] = ids

    def _moved(self, func: Callable, args: tuple, kwargs: dict) -> list[Tensor] | None:
        """The same call, on the ids."""

        def ids_of(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [ids_of(item) for item in value]
            return self._ids[value] if value in self._ids else torch.zeros_like(value, dtype=torch.long)

        subjects = len(args) if func.__name__ == "broadcast_tensors" else 1
        if not any(tensor in self._ids for tensor in tensors_in(args[:subjects])):
            return None
        try:
            keywords = {key: value for key, value in kwargs.items() if key != "out"}
            return tensors_in(func(*ids_of(args[:subjects]), *args[subjects:], **keywords))
        except (RuntimeError, TypeError):  # Not every mode of padding takes integers.
            return None

    def _inherited(self, name: str, operands: list[Tensor], output: Tensor) -> Tensor | None:
        """An elementwise result has the ids of its target: the operand that is least broadcast, or has no gradient."""
        scaling = "mul" in name or "div" in name or "masked" in name
        weights = [operand for operand in operands if operand.requires_grad and operand not in self._dependent]
        if any(isinstance(weight, nn.Parameter) and weight.ndim > 1 for weight in weights):
            return None  # A layer: what comes out is a prediction.
        if weights and scaling:
            operands = [operand for operand in operands if operand.requires_grad]
        known = [(operand, self._ids[operand]) for operand in operands if operand in self._ids]
        for _, ids in sorted(known, key=lambda pair: (-_stored(pair[1]), pair[0].requires_grad != scaling)):
            if ids.numel() == output.numel():
                return ids.reshape(output.shape).to(output.device)
            fits = all(own in (1, full) for own, full in zip(ids.shape[::-1], output.shape[::-1], strict=False))
            if output.requires_grad and len(operands) > 1 and ids.ndim <= output.ndim and fits:
                return ids.expand(output.shape)
        return None if output.requires_grad else self._fresh(output)

    def _fresh(self, tensor: Tensor) -> Tensor:
        start, self._next = self._next, self._next + tensor.numel()
        return torch.arange(start, self._next, device=tensor.device).view(tensor.shape)
