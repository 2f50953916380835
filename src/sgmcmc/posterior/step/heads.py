"""The predictive distributions that a loss shows.

A head is one call that compares predictions with targets. To read it, the step runs once with the graph cut at each
such call. The loss's gradient there tells which calls count, which of their terms are masked, and a squared error's σ.
"""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from threading import Event
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution
from torch.nn import functional as F

from sgmcmc.model.named_likelihoods import Categorical
from sgmcmc.posterior.step.intercepting import LOG_PROB, Intercepted, Interceptor, Site, StopStep
from sgmcmc.posterior.step.shortcuts import Shortcuts

_CLASSES = {F.cross_entropy, F.nll_loss}
_LOG_SOFTMAX = {F.log_softmax, torch.log_softmax, Tensor.log_softmax}
_DIFFERENCES = {F.mse_loss, torch.sub, Tensor.sub, Tensor.__sub__}
_ELEMENTWISE: dict[Any, Callable[..., Distribution]] = {
    F.binary_cross_entropy_with_logits: lambda z, heard: distributions.Bernoulli(logits=z),
    F.binary_cross_entropy: lambda p, heard: distributions.Bernoulli(probs=p),
    F.poisson_nll_loss: lambda z, heard: distributions.Poisson(z.exp() if heard.keywords["log_input"] else z),
    F.gaussian_nll_loss: lambda mean, heard: distributions.Normal(mean, _variance(heard).reshape(mean.shape).sqrt()),
}
_WATCHED = {*_CLASSES, *_LOG_SOFTMAX, *_DIFFERENCES, *_ELEMENTWISE}
OVER_CLASSES = Categorical(dim=-1)

Divisor = int | str | None  # A squared error's mean is over its first so many axes, or over its counted "terms".


@dataclass
class Head:
    """Of one batch. `shape` is that of its terms, as the network had them before any flattening for the loss."""

    site: Site
    shape: torch.Size
    targets: Tensor
    counted: Tensor | None = None  # Which terms are not masked; None for all.
    side: int = 0  # Which argument is the prediction.
    sigma: Tensor | None = None
    found: Distribution | None = None  # Under the weights of the reading.
    varies: bool = False  # Whether σ depends on the weights, so that each sample needs a reading of its own.
    families: Collection[type] = ()  # The distributions whose log_prob the step calls.
    shortcut: Callable[[], Tensor] | None = None  # Gives what `prediction` would, with no need of the step.

    @property
    def is_of_classes(self) -> bool:
        return self.site[0] in _CLASSES or self.site[0] in _LOG_SOFTMAX

    def prediction(self, heard: Intercepted) -> Any:
        """In the terms' shape, with any classes last."""
        prediction = heard.arguments[self.side]
        if self.site[0] == LOG_PROB:
            return prediction if prediction.batch_shape == self.shape else prediction.expand(self.shape)
        return _shaped(prediction, self.shape, _class_axis(heard) if self.is_of_classes else None)

    def distribution(self, prediction: Any, heard: Intercepted | None = None) -> Distribution:
        if self.site[0] == LOG_PROB:
            return prediction
        if self.is_of_classes:
            return OVER_CLASSES.distribution(prediction)
        prediction = prediction.to(torch.promote_types(prediction.dtype, torch.float32))
        if self.sigma is None:
            return _ELEMENTWISE[self.site[0]](prediction, heard)
        return distributions.Normal(prediction, self.sigma)

    def find_shortcut(self, heard: Intercepted, shortcuts: Shortcuts) -> None:
        if self.varies or self.site[0] in (LOG_PROB, F.poisson_nll_loss, F.gaussian_nll_loss):
            return
        self.shortcut = shortcuts.to(self.prediction(heard))
        if not self.shortcut and (given := shortcuts.to(heard.arguments[self.side])):
            axis = _class_axis(heard) if self.is_of_classes else None
            self.shortcut = partial(lambda shape: _shaped(given(), shape, axis), self.shape)


def _shaped(prediction: Tensor, shape: torch.Size, class_axis: int | None) -> Tensor:
    if class_axis is None:
        return prediction.reshape(shape)
    return prediction.movedim(class_axis, -1).reshape(*shape, prediction.shape[class_axis])


def distributions_of(step: Callable[[], Any], heads: list[Head]) -> list[Distribution]:
    """Under the present weights. The step is ended at its last head."""
    if not heads[1:] and heads[0].shortcut:
        return [heads[0].distribution(heads[0].shortcut())]
    wanted: dict[Site, Intercepted | None] = dict.fromkeys(head.site for head in heads)

    def hear(heard: Intercepted) -> Any:
        if heard.site in wanted:
            wanted[heard.site] = heard
            if all(wanted.values()):
                raise StopStep
        return heard.result()

    interceptor, families = Interceptor({name for name, _ in wanted}, hear), heads[0].families
    with suppress(StopStep), interceptor.with_distributions(families) if families else interceptor:
        step()
    if not all(wanted.values()):
        raise RuntimeError("The step computes its loss in another way under other weights.")
    calls: Any = wanted
    return [head.distribution(head.prediction(calls[head.site]), calls[head.site]) for head in heads]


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
    is_cut = Event()  # The graph holds on to its hooks, so they must not hold the graph: nothing would free it.

    def hear(heard: Intercepted) -> Any:
        if not _compares_with_data(heard):
            return heard.result()
        calls.append(heard)
        is_cut.set()
        if heard.function is F.mse_loss:
            cuts.append((heard.arguments[0] - heard.arguments[1]).detach().requires_grad_())
            return F.mse_loss(cuts[-1], torch.zeros_like(cuts[-1]), **heard.keywords)
        cuts.append(heard.result().detach().requires_grad_())
        return cuts[-1].clone()

    # Nothing is differentiated below the first cut, so the network's activations are not kept.
    unsaved = torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach() if is_cut.is_set() else None, lambda t: t)
    interceptor = Interceptor(_WATCHED, hear)
    try:
        with unsaved, shortcuts.watching(), interceptor.with_distributions(families):
            loss = step()
    except Exception:
        # What follows the loss may need a Trainer, or real targets. A loss that torch reduces has shown all it has.
        named = [heard for heard in calls if heard.function not in _DIFFERENCES | _LOG_SOFTMAX]
        if not named or (labelled and any(heard.keywords.get("reduction", "none") == "none" for heard in named)):
            raise
        heads = [(heard, _named_head(heard, None, labelled)) for heard in named]
    else:
        if not cuts or loss is None or not loss.requires_grad:
            return []
        slopes = torch.autograd.grad(loss.sum(), cuts, allow_unused=True, create_graph=True)
        used = [(heard, cut, slope) for heard, cut, slope in zip(calls, cuts, slopes, strict=True) if slope is not None]
        heads = [(heard, _head(heard, cut, slope, divisor, labelled)) for heard, cut, slope in used]
        own = [cut for (_, cut, _), (_, head) in zip(used, heads, strict=True) if head]
        varies = any(head and head.sigma is not None for _, head in heads) and _depends_on_others(loss, own)
        heads = [(heard, head and replace(head, varies=varies)) for heard, head in heads]
    with torch.no_grad():
        for heard, head in heads:
            if head:
                head.found, head.families = head.distribution(head.prediction(heard), heard), interceptor.families
                head.find_shortcut(heard, shortcuts)
    return [head for _, head in heads if head]


def _compares_with_data(heard: Intercepted) -> bool:
    first, second, *_ = *heard.arguments, None
    if heard.function in _LOG_SOFTMAX:
        return first.requires_grad
    if not isinstance(second, Tensor):
        return False
    if heard.function in _DIFFERENCES:
        alike = isinstance(first, Tensor) and first.ndim > 0 and first.shape == second.shape
        return alike and first.requires_grad != second.requires_grad and "alpha" not in heard.keywords
    return not second.requires_grad and (heard.site[0] == LOG_PROB or first.requires_grad)


def _head(heard: Intercepted, cut: Tensor, slope: Tensor, divisor: Divisor, labelled: bool) -> Head | None:
    """`slope` is the loss's gradient at the `cut`."""
    if heard.function in _DIFFERENCES:
        return _squared_error(heard, cut, slope, divisor)
    if heard.function in _LOG_SOFTMAX or heard.site[0] == LOG_PROB:
        if slope.requires_grad or (slope > 0).any():
            return None  # It is no term of the loss, but a part of one: of a mixture, say.
        if heard.function in _LOG_SOFTMAX:
            picked = slope.nan_to_num().movedim(_class_axis(heard), -1) != 0
            shape = _unflattened(heard.arguments[0], picked.shape[:-1], picked.shape[-1:])
            head = Head(heard.site, shape, picked.byte().argmax(-1).reshape(shape), picked.any(-1).reshape(shape))
            return None if (picked.sum(-1) > 1).any() else head
    elif (slope < 0).any():
        return None  # The loss is an adversary's.
    return _named_head(heard, slope.detach().nan_to_num() != 0 if slope.ndim else None, labelled)


def _named_head(heard: Intercepted, counted: Tensor | None, labelled: bool) -> Head | None:
    prediction, targets, *_ = heard.arguments
    if heard.site[0] == LOG_PROB:
        event = prediction.event_shape
        shape = prediction.batch_shape
        with suppress(RuntimeError):  # Targets that are made up may have another shape.
            shape = torch.broadcast_shapes(shape, targets.shape[: targets.ndim - len(event)])
        if labelled and targets.numel() != (shape + event).numel():
            return None  # Each target is scored several times.
        return Head(heard.site, shape, targets.reshape(shape + event) if labelled else targets, counted)
    shape, classes = prediction.shape, torch.Size()
    if heard.function in _CLASSES:
        *sizes, count = prediction.movedim(axis := _class_axis(heard), -1).shape
        shape, classes = torch.Size(sizes), torch.Size([count])
        if labelled and targets.shape == prediction.shape:
            if (targets.count_nonzero(axis) != 1).any():
                return None  # Soft labels have no accuracy.
            targets = targets.argmax(axis)
        elif labelled:
            kept = targets != heard.keywords["ignore_index"]
            targets, counted = targets * kept, kept if counted is None else kept & counted
    shape = _unflattened(prediction, shape, classes)
    if not labelled:
        return Head(heard.site, shape, targets)
    return Head(heard.site, shape, targets.reshape(shape), None if counted is None else counted.reshape(shape))


def _squared_error(heard: Intercepted, error: Tensor, slope: Tensor, divisor: Divisor) -> Head | None:
    """However the square is written, the gradient is error / (σ² · count)."""
    if divisor is None or not slope.requires_grad:
        return None
    (curvature,) = torch.autograd.grad(slope.sum(), error, materialize_grads=True, retain_graph=True)
    slope, curvature = slope.detach().nan_to_num(), curvature.nan_to_num()
    if (curvature < 0).any() or (slope - curvature * error).abs().sum() > 1e-2 * slope.abs().sum():
        return None
    counted, side = curvature != 0, int(heard.arguments[1].requires_grad)
    count = error.shape[:divisor].numel() if isinstance(divisor, int) else counted.sum()
    sigma = (curvature.to(torch.promote_types(error.dtype, torch.float32)) * count).rsqrt()
    known = sigma[counted]
    sigma[~counted] = known[0] if len(known) and known.max() < 1.001 * known.min() else math.nan
    shape = _unflattened(heard.arguments[side], error.shape)
    targets = heard.arguments[1 - side].reshape(shape)
    return Head(heard.site, shape, targets, counted.reshape(shape), side, sigma.reshape(shape))


def _depends_on_others(loss: Tensor, cuts: list[Tensor]) -> bool:
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [child for child, _ in node.next_functions]
    return any(all(node.variable is not cut for cut in cuts) for node in seen if hasattr(node, "variable"))


def _class_axis(heard: Intercepted) -> int:
    if heard.function in _CLASSES:
        return min(1, heard.arguments[0].ndim - 1)
    axis = heard.arguments[1] if heard.arguments[1:] else heard.keywords.get("dim")
    return -1 if axis is None else axis


def _unflattened(prediction: Tensor, shape: torch.Size, classes: tuple[int, ...] = ()) -> torch.Size:
    """The [batch, time] behind `logits.view(-1, classes)`."""
    before = torch.Size(getattr(prediction.grad_fn, "_saved_self_sym_sizes", ()))
    terms = before[: len(before) - len(classes)]
    is_view = type(prediction.grad_fn).__name__.startswith(("View", "UnsafeView", "ReshapeAlias"))
    flattened = is_view and len(shape) == 1 and terms + classes == before and terms.numel() == shape.numel()
    return terms if flattened and (classes or terms[1:] != (1,)) else shape


def _variance(heard: Intercepted) -> Tensor:
    mean = heard.arguments[0]
    variance = torch.as_tensor(heard.arguments[2], device=mean.device).clamp_min(heard.keywords["eps"])
    return (variance.unsqueeze(-1) if variance.ndim == mean.ndim - 1 else variance).expand(mean.shape)
