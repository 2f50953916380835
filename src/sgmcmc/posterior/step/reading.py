"""Reading a batch's heads from its loss.

The step runs once, with the graph cut at each call that compares predictions with data. The loss's gradient at the cuts
tells which calls count, which of their terms are masked, and a squared error's σ.
"""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from threading import Event
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from sgmcmc.functional import leaves_of
from sgmcmc.posterior.step.heads import CLASSES, ELEMENTWISE, LOG_SOFTMAX, Divisor, Head, class_axis
from sgmcmc.posterior.step.intercepting import LOG_PROB, Intercepted, Interceptor
from sgmcmc.posterior.step.shortcuts import Shortcuts

_DIFFERENCES = {F.mse_loss, torch.sub, Tensor.sub, Tensor.__sub__}
_WATCHED = {*CLASSES, *LOG_SOFTMAX, *_DIFFERENCES, *ELEMENTWISE}


def read_heads(
    step: Callable[[], Tensor | None],
    shortcuts: Shortcuts,
    divisor: Divisor,
    labelled: bool,
    families: Collection[type] | None,
) -> list[Head]:
    """`step` returns the loss, with a gradient for the sampled weights. Without `labelled`, its targets are made up."""
    calls: list[Intercepted] = []
    cuts: list[Tensor] = []
    # The graph holds on to the hook that reads this, so it cannot be `bool(cuts)`: that cycle would never be freed.
    is_cut = Event()

    def handle(call: Intercepted) -> Any:
        if not _compares_with_data(call):
            return call.result()
        calls.append(call)
        is_cut.set()
        if call.function is F.mse_loss:
            cuts.append((call.arguments[0] - call.arguments[1]).detach().requires_grad_())
            return F.mse_loss(cuts[-1], torch.zeros_like(cuts[-1]), **call.keywords)
        cuts.append(call.result().detach().requires_grad_())
        return cuts[-1].clone()

    # Nothing is differentiated below the first cut, so the network's activations are not kept.
    unsaved = torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach() if is_cut.is_set() else None, lambda t: t)
    interceptor = Interceptor(_WATCHED, handle)
    try:
        with unsaved, shortcuts.watching(), interceptor.with_distributions(families):
            loss = step()
    except Exception:
        # What follows the loss may need a Trainer, or real targets. A loss that torch reduces needs no gradient.
        likelihoods = [call for call in calls if call.function not in _DIFFERENCES | LOG_SOFTMAX]
        if not likelihoods or (
            labelled and any(call.keywords.get("reduction", "none") == "none" for call in likelihoods)
        ):
            raise
        heads = [(call, _likelihood_head(call, None, labelled)) for call in likelihoods]
    else:
        if not cuts or loss is None or not loss.requires_grad:
            return []
        slopes = torch.autograd.grad(loss.sum(), cuts, allow_unused=True, create_graph=True)
        used = [(call, cut, slope) for call, cut, slope in zip(calls, cuts, slopes, strict=True) if slope is not None]
        heads = [(call, _head(call, cut, slope, divisor, labelled)) for call, cut, slope in used]
        own = [cut for (_, cut, _), (_, head) in zip(used, heads, strict=True) if head]
        varies = any(head and head.sigma is not None for _, head in heads) and not set(leaves_of(loss)) <= set(own)
        heads = [(call, head and replace(head, varies=varies)) for call, head in heads]
    with torch.no_grad():
        for call, head in heads:
            if head:
                head.found, head.families = head.distribution(head.prediction(call), call), interceptor.families
                head.find_shortcut(call, shortcuts)
    return [head for _, head in heads if head]


def _compares_with_data(call: Intercepted) -> bool:
    first, second, *_ = *call.arguments, None
    if call.function in LOG_SOFTMAX:
        return first.requires_grad
    if not isinstance(second, Tensor):
        return False
    if call.function in _DIFFERENCES:
        alike = isinstance(first, Tensor) and first.ndim > 0 and first.shape == second.shape
        return alike and first.requires_grad != second.requires_grad and "alpha" not in call.keywords
    return not second.requires_grad and (call.site[0] == LOG_PROB or first.requires_grad)


def _head(call: Intercepted, cut: Tensor, slope: Tensor, divisor: Divisor, labelled: bool) -> Head | None:
    """`slope` is the loss's gradient at the `cut`."""
    if call.function in _DIFFERENCES:
        return _squared_error(call, cut, slope, divisor)
    if call.function in LOG_SOFTMAX or call.site[0] == LOG_PROB:
        if slope.requires_grad or (slope > 0).any():
            return None  # It is no term of the loss, but a part of one: of a mixture, say.
        if call.function in LOG_SOFTMAX:
            picked = slope.nan_to_num().movedim(class_axis(call), -1) != 0
            shape = _unflattened(call.arguments[0], picked.shape[:-1], picked.shape[-1:])
            head = Head(call.site, shape, picked.byte().argmax(-1).reshape(shape), picked.any(-1).reshape(shape))
            return None if (picked.sum(-1) > 1).any() else head
    elif (slope < 0).any():
        return None  # The loss rewards this error, as an adversary's does.
    return _likelihood_head(call, slope.detach().nan_to_num() != 0 if slope.ndim else None, labelled)


def _likelihood_head(call: Intercepted, counted: Tensor | None, labelled: bool) -> Head | None:
    """Of one of torch's losses or a `log_prob`, whose arguments are the prediction and the targets."""
    prediction, targets, *_ = call.arguments
    if call.site[0] == LOG_PROB:
        event = prediction.event_shape
        shape = prediction.batch_shape
        with suppress(RuntimeError):  # Targets that are made up may have another shape.
            shape = torch.broadcast_shapes(shape, targets.shape[: targets.ndim - len(event)])
        if labelled and targets.numel() != (shape + event).numel():
            return None  # Each target is scored several times.
        return Head(call.site, shape, targets.reshape(shape + event) if labelled else targets, counted)
    shape, classes = prediction.shape, torch.Size()
    if call.function in CLASSES:
        *sizes, count = prediction.movedim(axis := class_axis(call), -1).shape
        shape, classes = torch.Size(sizes), torch.Size([count])
        if labelled and targets.shape == prediction.shape:
            if (targets.count_nonzero(axis) != 1).any():
                return None  # Soft labels have no accuracy.
            targets = targets.argmax(axis)
        elif labelled:
            kept = targets != call.keywords["ignore_index"]
            targets, counted = targets * kept, kept if counted is None else kept & counted
    shape = _unflattened(prediction, shape, classes)
    if not labelled:
        return Head(call.site, shape, targets)
    return Head(call.site, shape, targets.reshape(shape), None if counted is None else counted.reshape(shape))


def _squared_error(call: Intercepted, error: Tensor, slope: Tensor, divisor: Divisor) -> Head | None:
    """However the square is written, the gradient is error / (σ² · count)."""
    if divisor is None or not slope.requires_grad:
        return None
    (curvature,) = torch.autograd.grad(slope.sum(), error, materialize_grads=True, retain_graph=True)
    slope, curvature = slope.detach().nan_to_num(), curvature.nan_to_num()
    if (curvature < 0).any() or (slope - curvature * error).abs().sum() > 1e-2 * slope.abs().sum():
        return None
    counted, side = curvature != 0, int(call.arguments[1].requires_grad)
    count = error.shape[:divisor].numel() if isinstance(divisor, int) else counted.sum()
    sigma = (curvature.to(torch.promote_types(error.dtype, torch.float32)) * count).rsqrt()
    known = sigma[counted]
    sigma[~counted] = known[0] if len(known) and known.max() < 1.001 * known.min() else math.nan
    shape = _unflattened(call.arguments[side], error.shape)
    targets = call.arguments[1 - side].reshape(shape)
    return Head(call.site, shape, targets, counted.reshape(shape), side, sigma.reshape(shape))


def _unflattened(prediction: Tensor, shape: torch.Size, classes: tuple[int, ...] = ()) -> torch.Size:
    """The [batch, time] behind `logits.view(-1, classes)`."""
    before = torch.Size(getattr(prediction.grad_fn, "_saved_self_sym_sizes", ()))
    terms = before[: len(before) - len(classes)]
    is_view = type(prediction.grad_fn).__name__.startswith(("View", "UnsafeView", "ReshapeAlias"))
    flattened = is_view and len(shape) == 1 and terms + classes == before and terms.numel() == shape.numel()
    return terms if flattened and (classes or terms[1:] != (1,)) else shape
