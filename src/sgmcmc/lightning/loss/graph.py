"""A loss as a weighted sum of terms, read from the top of its autograd graph.

The walk follows operations that are linear in what they are given (sums, means, constant factors, masks) and stops
at the first that is not. That one's elements are the terms. No layer is visited, so every step can afford it.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

Node = Any
RESHAPES = {
    *("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Permute", "Transpose", "T"),
    *("Clone", "Alias", "ToCopy"),
}
_SELECTIONS = {"Slice", "Select", "MaskedFill", "MaskedSelect", "Where", "Nansum"}
_LINEAR = RESHAPES | _SELECTIONS | {"Sum", "Mean", "Neg", "Add", "Sub", "Rsub", "Mul", "Div", "Stack", "Cat"}
NEGATIVE_LOGS = {"NllLoss", "NllLoss2D", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits", "CtcLoss"}
SIZES = {"Pow", "Abs", "LinalgVectorNorm"}
LOGS = {"Log", "Log1P", "LogSigmoid", "Softplus"}
LEVEL = -1  # In place of a depth, for a factor that is the one non-zero value in a tensor of weights.
MEAN, SUM = 1, 2  # torch's codes for a loss's reduction.


class Factor(NamedTuple):
    """A constant that multiplies terms. `source` is what the operation at that `depth` of the path was given."""

    depth: int
    value: float
    source: Any = None


@dataclass
class Part:
    """Terms that are computed together and reach the loss by one route."""

    path: tuple[Node, ...]  # From the loss down to the operation that computes the terms.
    shape: torch.Size
    branch: tuple[Node, int] | None = None  # The last fork on the path, and the input taken there.
    factors: tuple[Factor, ...] = ()
    averaged: float = 1  # How many numbers the means on the path divide by.
    reduction: str | None = None  # The one that leaves a single number: "Sum" or "Mean".
    sign: int = 1
    learned_scale: bool = False  # It is multiplied or divided by something that has a gradient.
    weights: Tensor | None = None  # Masks and other constant tensors. None stands for ones.
    mask_sizes: tuple[int, ...] = ()  # The non-zero elements of each of those.
    count: int = 0  # Terms whose weight is not zero.
    uneven: bool = False  # The weights that are not zero differ.
    soft_labels: Tensor | None = None
    multiplier: Tensor | None = None  # The constant tensor that is nearest to the terms.
    counts: Tensor | None = None  # Labels that stand for several trials each, with the classes last.
    classes: int = 1

    @property
    def node(self) -> Node:
        return self.path[-1]

    @property
    def weight(self) -> float:
        """The loss's derivative with respect to one term."""
        return math.prod(factor.value for factor in self.factors) / self.averaged if self.count else 0.0

    @property
    def coefficient(self) -> float:
        """The same, without the level of a tensor of weights."""
        return math.prod(factor.value for factor in self.factors if factor.depth != LEVEL) / self.averaged


def kind(node: Node) -> str:
    """The operation's name, such as "Mean" for MeanBackward0."""
    name = type(node).__name__.partition("Backward")[0]
    return "LogSoftmax" if name == "Log" and _softmax_below(node) else name


def _softmax_below(node: Node) -> Node | None:
    """Of log(softmax(z)), also where a small number is added or clamped to first."""
    below = node.next_functions[0][0]
    if below is not None and kind(below) in ("Add", "Clamp", "ClampMin") and len(inputs(below)) == 1:
        return _softmax_below(below)
    return below if kind(below) == "Softmax" else None


def inputs(node: Node) -> list[Node]:
    """The operations that feed this one, looking through those that change no value."""
    nodes = [child for child, _ in node.next_functions if child is not None]
    return [leaf for child in nodes for leaf in (inputs(child) if kind(child) in RESHAPES else [child])]


def leads_to(node: Node, kinds: set[str], depth: int = 8) -> bool:
    """Whether linear operations alone lie between this one and one of those kinds."""
    if kind(node) in kinds:
        return True
    return depth > 0 and kind(node) in _LINEAR and any(leads_to(child, kinds, depth - 1) for child in inputs(node))


def is_log_probability(node: Node) -> bool:
    return leads_to(node, NEGATIVE_LOGS | {"LogSoftmax"})


def is_whole(values: Tensor) -> bool:
    return bool(((values - values.round()).abs() < 1e-3).all())


@torch.no_grad()
def parts_of(
    root: Node, device: torch.device, reduction: str | None = None, down_to: set[Node] | None = None
) -> list[Part]:
    """`reduction` is given where `root` is not the loss, but terms that go on to be reduced.

    With `down_to`, the walk goes on into a density that is written out, and stops at those operations too.
    """
    parts, waiting = [], [Part((root,), _shape(root, 0), reduction=reduction)]
    while waiting:
        part = waiting.pop()
        if part.node not in (down_to or ()) and (below := _step_down(part, device, into_densities=down_to is not None)):
            waiting += reversed(below)
        else:
            parts.append(_with_terms(part, device))
    return parts


def _shape(node: Node, output: int) -> torch.Size:
    return torch.Size(node._input_metadata[output].shape)


def _signed(saved: int) -> int:
    """Autograd hands back a saved negative integer as an unsigned one."""
    return saved - 2**64 if saved >= 2**63 else saved


def _step_down(part: Part, device: torch.device, into_densities: bool) -> list[Part]:
    """The parts one operation further down; none if this operation computes the terms."""
    node, name = part.node, kind(part.node)
    if name == "Index" and all(index is None or index.dtype == torch.bool for index in node._saved_indices):
        name = "MaskedSelect"
    if name not in _LINEAR:
        return []
    live = {index: edge for index, edge in enumerate(node.next_functions) if edge[0] is not None}
    below = {i: replace(part, path=(*part.path, edge[0]), shape=_shape(*edge)) for i, edge in live.items()}
    elementwise = bool(part.reduction and part.shape)
    if name in ("Mul", "Div"):
        return _product(part, below, elementwise)
    if name in ("Add", "Sub", "Rsub") and elementwise and not (into_densities or is_log_probability(node)):
        single = [child.node for child in below.values() if child.shape.numel() == 1 < part.shape.numel()]
        if not any(leads_to(child, SIZES) for child in single):
            return []  # A density that is written out, such as exp(z) − y·z, with no penalty added to it.
    if name == "Where" and (len(below) > 1 or any(child.shape != part.shape for child in below.values())):
        return []
    weights = part.weights
    if weights is None and name in _SELECTIONS:
        weights = torch.ones(part.shape, device=device)
    for index, child in below.items():
        size, child_size = part.shape.numel(), child.shape.numel()
        if len(below) > 1:
            child.branch = node, index
        if name == "Neg" or (name, index) in (("Sub", 1), ("Rsub", 0)):
            child.sign = -part.sign
        if name in ("Add", "Sub", "Rsub", "Neg"):
            if child.shape != part.shape and weights is not None:
                child.weights = weights.sum_to_size(child.shape)
            elif size != child_size:
                child.factors += (Factor(len(part.path) - 1, size / child_size),)
            if index and node._saved_alpha != 1:
                child.factors += (Factor(len(part.path) - 1, abs(node._saved_alpha)),)
            continue
        if weights is not None:
            pulled = node(weights)
            child.weights = pulled[index] if isinstance(pulled, tuple) else pulled
        if name == "Mean":
            child.averaged *= child_size / max(size, 1)
            child.weights = None if child.weights is None else child.weights * (child_size / max(size, 1))
        if name in ("Sum", "Nansum", "Mean") and not elementwise:
            child.reduction = "Mean" if name == "Mean" else "Sum"
    return list(below.values())


def _product(part: Part, below: dict[int, Part], elementwise: bool) -> list[Part]:
    node, dividing = part.node, kind(part.node) == "Div"
    if len(below) > 1:  # Such as mse / (2σ²), where σ is a parameter.
        reducing = {"Sum", "Mean", "MseLoss", "SmoothL1Loss", "HuberLoss", *NEGATIVE_LOGS}
        sums = [index for index, child in below.items() if leads_to(child.node, reducing)]
        if elementwise or len(sums) != 1 or (dividing and sums != [0]):
            return []
        return [replace(below[sums[0]], learned_scale=True)]
    ((index, child),) = below.items()
    if elementwise and kind(child.node) in LOGS:
        child.shape = part.shape  # One probability may serve many labels.
    if (dividing and index) or child.shape.numel() != part.shape.numel():
        return []
    constant = node._saved_self if index else node._saved_other
    if not torch.is_tensor(constant) or not constant.ndim or not elementwise:
        value = float(constant)
        child.sign *= -1 if value < 0 else 1
        child.factors += (
            Factor(len(part.path) - 1, abs((1 / value if value else math.inf) if dividing else value), constant),
        )
    elif dividing and not (is_log_probability(child.node) or leads_to(child.node, {"Sum", "Mean"})):
        return []  # A known variance for each datum.
    else:
        weights = constant.float().reciprocal() if dividing else constant.float()
        weights = weights.expand(part.shape) if part.weights is None else weights * part.weights
        child.weights = weights.reshape(child.shape)
        child.multiplier = constant if not dividing and constant.shape == child.shape else None
        child.mask_sizes += (int(constant.count_nonzero()),)
    return [child]


def _with_terms(part: Part, device: torch.device) -> Part:
    """With the reduction, mask and weights that are inside one of torch's loss functions."""
    node, name, weights = part.node, kind(part.node), part.weights
    if hasattr(node, "_saved_reduction"):
        target, own = node._saved_target, getattr(node, "_saved_weight", None)
        part.shape, size = target.shape, target.numel()
        if name.startswith("NllLoss"):
            part.classes = node._saved_self.numel() // max(size, 1)
            kept = target != _signed(node._saved_ignore_index)
            part.uneven = own is not None and bool(own[own != 0].diff().any())
            own = kept if own is None else own[target * kept] * kept
            size, total = int(kept.sum()), own.sum().item()
            if node._saved_reduction == MEAN and total not in (0, size):  # It divides by the total weight.
                part.factors += (Factor(len(part.path) - 1, size / total),)
        elif name == "BinaryCrossEntropyWithLogits" and node._saved_pos_weight is not None:
            part.uneven = bool((node._saved_pos_weight != 1).any())
        if name.startswith("Binary"):
            part.soft_labels = target
        if own is not None and name.startswith(("NllLoss", "Binary")):
            weights = own if weights is None else own * weights
        weights = None if weights is None else weights.expand(part.shape)
        if node._saved_reduction in (MEAN, SUM):
            part.reduction = "Mean" if node._saved_reduction == MEAN else "Sum"
            part.averaged *= size if node._saved_reduction == MEAN else 1
    elif name == "LogSoftmax":  # The classes at one position make one term.
        axis = _signed((node if hasattr(node, "_saved_dim") else _softmax_below(node) or node)._saved_dim)
        shares = torch.ones((), device=device).expand(part.shape) if weights is None else weights.abs()
        weights = shares.sum(axis)
        if part.multiplier is not None and part.multiplier.shape == shares.shape:
            trials = part.multiplier.float().sum(axis)
            if (trials > 1.5).any() and is_whole(trials):  # A multinomial: the total belongs to the term.
                weights, part.counts = weights / trials.clamp(min=1), part.multiplier.movedim(axis, -1)
        part.shape, part.soft_labels = weights.shape, shares.movedim(axis, -1)
    part.weights, part.count = weights, part.shape.numel() if weights is None else int(weights.count_nonzero())
    if weights is not None and part.count and weights.dtype != torch.bool:
        sizes = weights.abs().nan_to_num(0)
        level = sizes.max().item()
        part.uneven |= bool(((sizes > 0) & (sizes < 0.99 * level)).any())
        if not part.uneven and abs(level - 1) > 0.01:
            part.factors += (Factor(LEVEL, level),)
    return part
