"""Where the tensors of one training step come from: the batch, and which of its elements."""

import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from sgmcmc.batches import tensors_in
from sgmcmc.lightning.loss.graph import Node
from sgmcmc.lightning.loss.identities import FIRST_ID, broadcasts, derived_ids, is_id, places_beyond

_MOVES = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze", "permute"),
    *("transpose", "t", "movedim", "expand", "expand_as", "broadcast_to", "broadcast_tensors", "repeat", "tile"),
    *("repeat_interleave", "cat", "concat", "concatenate", "stack", "hstack", "vstack", "pad", "roll", "flip"),
    *("__getitem__", "index_select", "masked_select", "gather", "narrow", "select", "chunk", "split", "unbind"),
}
_CASTS = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool", "cpu", "cuda"),
    *("clone", "detach", "contiguous", "pin_memory", "tensor", "as_tensor", "__get__"),
}
_FILLS = {"zeros", "ones", "full", "empty"}
_NOISE = {"rand", "randn", "randint"}
_FACTORIES = _FILLS | _NOISE | {"arange", "eye", "randperm"}
_LIKELIHOODS = {
    *("cross_entropy", "nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"),
    *("gaussian_nll_loss", "poisson_nll_loss"),
}
_ERRORS = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _unbroadcast_size(tensor: Tensor) -> int:
    """The number of elements, without those that broadcasting repeats."""
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


def _distinct(ids: Tensor) -> int:
    return len(ids[tuple(slice(None if stride else 1) for stride in ids.stride())].unique())


def _no_ids(tensor: Tensor) -> Tensor:
    return torch.zeros((), dtype=torch.long, device=tensor.device).expand(tensor.shape)


class Origins(TorchFunctionMode):
    """Gives each element of the batch an id, and moves the ids as the step moves the elements.

    So two terms with one id have the same target, however it was copied. What is computed from an element, such
    as y // 2 or y % 2, is another target.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.data: list[Tensor] = []
        self.from_batch: set[Node] = set()
        self.likelihoods: set[Node] = set()  # Computed by a function that is known to give a log-likelihood.
        self.made_up: set[Node] = set()  # Computed by a loss function whose targets are no data.
        self.targets: dict[Node, Tensor] = {}  # The id of the target behind each element of a result.
        self.sizes_asked: set[int] = set()  # What `numel` has returned.
        self.totals: list[float] = []  # The sums of masks.
        # What is known of each tensor.
        self._ids = WeakIdKeyDictionary()
        self._dependent = WeakIdKeyDictionary()  # Computed from the batch.
        self._invented = WeakIdKeyDictionary()  # Computed only by these factories, such as "zeros" or "randn".
        self._totals = WeakIdKeyDictionary()  # Computed from this sum of a mask.
        self._scores = WeakIdKeyDictionary()  # Functions of a prediction and data, beyond their sum or difference.
        self._features = WeakIdKeyDictionary()  # Of frozen layers: too many to hash.
        self._next = FIRST_ID
        self._rows: int | None = None
        self._python_data = False  # Whether some data are outside tensors, and may be made into one later.

    def mark(self, data: Any, rows: int | None = None) -> None:
        """Say that these tensors are data. `rows` is their number, once they are collated."""
        self._rows = rows
        self._python_data = not all(isinstance(leaf, Tensor) for leaf in tree_leaves(data))
        with torch._C.DisableTorchFunction():
            self.data = [tensor for tensor in tensors_in(data) if tensor.layout == torch.strided]
            for tensor in tensors_in(data):
                self._dependent[tensor] = True
                if tensor not in self._ids and tensor.layout == torch.strided:
                    self._ids[tensor] = self._fresh(tensor)

    def mark_copies(self, tensors: list[Tensor]) -> None:
        """Each of these holds one datum, repeated along its first axis. Call this before `mark`."""
        for tensor in tensors:
            self._ids[tensor] = self._fresh(tensor[:1]).expand(tensor.shape)

    def depends_on_batch(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value in self._dependent

    def is_given(self, value: Tensor) -> bool:
        """Whether the batch held these numbers as they are."""
        return any(value.numel() == given.numel() and torch.isin(value, given.to(value)).all() for given in self.data)

    def total_in(self, value: Any) -> float | None:
        """The sum of a mask, if this number was computed from one."""
        return self._totals.get(value) if isinstance(value, Tensor) else None

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        if name in ("numel", "nelement"):
            self.sizes_asked.add(result)
        elif name in ("tolist", "item", "numpy", "__array__", "__int__", "__index__", "__float__"):
            self._python_data |= self.depends_on_batch(args[0])
        outputs = tensors_in(args[0] if name == "__setitem__" else result)
        if not outputs or getattr(func, "__self__", None) is Tensor.grad:
            return result
        operands = tensors_in([args, kwargs])
        factories = _FACTORIES & {name.removeprefix("new_").removesuffix("_like")}
        if not factories and all(operand in self._invented for operand in operands):
            factories = {factory for operand in operands for factory in self._invented[operand]}
        # Data may also arrive as Python values, such as text that the step tokenises.
        from_python = self._python_data and name in ("tensor", "as_tensor") and not operands and outputs[0].ndim > 0
        dependent = not factories and (from_python or any(operand in self._dependent for operand in operands))
        moved = self._moved(func, args, kwargs) if name in _MOVES and dependent else None
        for index, output in enumerate(outputs):
            if factories:
                self._invented[output] = factories
            elif dependent and _is_dense(output):
                self._invented.pop(output, None)
                if moved:
                    self._ids[output] = moved[index]
                    if operands[0] in self._scores:
                        self._scores[output] = True
                elif from_python:  # With no axis of rows it may be a constant, and copies of that mean nothing.
                    per_row = self._rows is None or self._rows in output.shape
                    self._ids[output] = self._fresh(output) if per_row else _no_ids(output)
                elif not output.requires_grad:
                    self._ids[output] = self._derived(name, [index, args, kwargs], output)
                elif (ids := self._inherited(name, operands, output)) is not None:
                    self._ids[output] = ids
                self._dependent[output] = True
            if output.grad_fn:
                self._note_node(name, output, operands)
            elif dependent and not output.ndim:
                self._note_total(name, output, operands)
        return result

    def _note_total(self, name: str, output: Tensor, operands: list[Tensor]) -> None:
        if name in ("sum", "count_nonzero"):
            self.totals.append(output.item())
            self._totals[output] = self.totals[-1]
        elif known := [self._totals[operand] for operand in operands if operand in self._totals]:
            self._totals[output] = known[0]

    def _note_node(self, name: str, output: Tensor, operands: list[Tensor]) -> None:
        """Record what is known of a result under its node, by which the loss's graph is read."""
        node, ids = output.grad_fn, self._ids.get(output)
        caller = sys._getframe(2)
        if caller.f_code.co_name == "log_prob":
            self.likelihoods.add(node)
            if (observed := self._observed(caller)) is not None and broadcasts(observed, output):
                ids = observed.expand(output.shape)
        elif name in _LIKELIHOODS:
            self.likelihoods.add(node)
        if name in _LIKELIHOODS or name in _ERRORS:
            ids = self._ids.get(operands[1])
            # A constant label is data: it says which of the row's inputs won, or which are positives.
            if self._invented.get(operands[1], set()) - (_FILLS if name in _LIKELIHOODS else set()):
                self.made_up.add(node)
        if output in self._dependent:
            self.from_batch.add(node)
        if ids is not None:
            self.targets[node] = ids

    def _observed(self, log_prob: FrameType) -> Tensor | None:
        """One id for each event that a distribution was given."""
        arguments = [log_prob.f_locals.get(name) for name in log_prob.f_code.co_varnames[:2]]
        match arguments:
            case [Distribution() as distribution, Tensor() as value] if value in self._ids and not value.requires_grad:
                return self._ids[value][(..., *[0] * len(distribution.event_shape))]
        return None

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

    def _derived(self, name: str, call: list, output: Tensor) -> Tensor:
        """The ids of a result that has no gradient, and so may become a target."""
        operands = list(filter(_is_dense, tensors_in(call)))
        sources = [self._ids[operand] for operand in operands if operand in self._ids]
        others = [operand for operand in operands if operand not in self._ids]
        if any(isinstance(operand, nn.Parameter) or operand in self._features for operand in operands):
            self._features[output] = True
        if not sources or output in self._features or any(other in self._dependent for other in others):
            return self._fresh(output)
        cast = name in _CASTS and operands[0] in self._ids and operands[0].shape == output.shape
        if cast and (output.is_floating_point() or torch.equal(output.to(operands[0]), operands[0])):
            return sources[0].to(output.device)
        if sources[0].shape == output.shape and any(_NOISE & self._invented.get(other, set()) for other in others):
            return sources[0].to(output.device)  # Noise makes no new data.
        if name in _MOVES or name == "one_hot":  # A look-up: the table's axes come after those of the data.
            sources = [ids[(..., *[None] * (output.ndim - ids.ndim))] for ids in sources]
            others = [table.reshape(-1, *[1] * output.ndim) for table in others]
        if name not in ("add", "mul"):
            others.append(places_beyond(sources, output))
        settings = [leaf for leaf in tree_leaves(call) if not isinstance(leaf, Tensor)]
        return derived_ids(f"{name}{settings}", sources, others, output)

    def _inherited(self, name: str, operands: list[Tensor], output: Tensor) -> Tensor | None:
        """An elementwise result has the ids of its target: the operand that is least broadcast, or has no gradient."""
        scaling = "mul" in name or "div" in name or "masked" in name
        weights = [operand for operand in operands if operand.requires_grad and operand not in self._dependent]
        if any(isinstance(weight, nn.Parameter) and weight.ndim > 1 for weight in weights):
            return None  # A layer: what comes out is a prediction.
        if weights and scaling:
            operands = [operand for operand in operands if operand.requires_grad]
        known = [(operand, self._ids[operand]) for operand in operands if self._has_ids(operand)]
        known.sort(key=lambda pair: (-_unbroadcast_size(pair[1]), pair[0].requires_grad != scaling))
        scores = [operand for operand in operands if operand in self._scores]
        scores += [operand for operand in operands if "sub" in name and self._is_unseen_data(operand, output)]
        if scores and not all(operand.requires_grad for operand, _ in known):
            # The target is in already, so a repeated operand is a covariate or a normaliser.
            most = max(_distinct(self._ids[score]) if self._has_ids(score) else output.numel() for score in scores)
            known = [(operand, ids) for operand, ids in known if operand.requires_grad or _distinct(ids) >= most]
        if scores or (known and not ("add" in name or "sub" in name)):
            self._scores[output] = True
        for _, ids in known:
            if ids.numel() == output.numel():
                return ids.reshape(output.shape).to(output.device)
            if len(operands) > 1 and broadcasts(ids, output):
                return ids.expand(output.shape)
        return None

    def _has_ids(self, tensor: Tensor) -> bool:
        return tensor in self._ids and bool(is_id(self._ids[tensor]).any())

    def _is_unseen_data(self, operand: Tensor, output: Tensor) -> bool:
        """Such as targets that came through NumPy."""
        seen = operand.requires_grad or operand in self._dependent or operand in self._invented
        return not seen and _is_dense(operand) and _unbroadcast_size(operand) == output.numel() > 1

    def _fresh(self, tensor: Tensor) -> Tensor:
        start, self._next = self._next, self._next + tensor.numel()
        return torch.arange(start, self._next, device=tensor.device).view(tensor.shape)
