"""A head is one call by which a loss compares predictions with targets. It implies a predictive distribution."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution
from torch.nn import functional as F

from sgmcmc.model.named_likelihoods import Categorical
from sgmcmc.posterior.step.intercepting import LOG_PROB, Intercepted, Interceptor, Site, StopStep
from sgmcmc.posterior.step.shortcuts import Shortcuts

CLASSES = {F.cross_entropy, F.nll_loss}
LOG_SOFTMAX = {F.log_softmax, torch.log_softmax, Tensor.log_softmax}
ELEMENTWISE: dict[Any, Callable[..., Distribution]] = {
    F.binary_cross_entropy_with_logits: lambda z, call: distributions.Bernoulli(logits=z),
    F.binary_cross_entropy: lambda p, call: distributions.Bernoulli(probs=p),
    F.poisson_nll_loss: lambda z, call: distributions.Poisson(z.exp() if call.keywords["log_input"] else z),
    F.gaussian_nll_loss: lambda mean, call: distributions.Normal(mean, _variance(call).reshape(mean.shape).sqrt()),
}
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
    found: Distribution | None = None  # Under the weights with which it was read.
    varies: bool = False  # Whether σ depends on the weights, so that each sample needs a reading of its own.
    families: Collection[type] = ()  # The distributions whose log_prob the step calls.
    shortcut: Callable[[], Tensor] | None = None  # Gives what `prediction` would, with no need of the step.

    @property
    def is_of_classes(self) -> bool:
        return self.site[0] in CLASSES or self.site[0] in LOG_SOFTMAX

    def prediction(self, call: Intercepted) -> Any:
        """In the terms' shape, with any classes last."""
        prediction = call.arguments[self.side]
        if self.site[0] == LOG_PROB:
            return prediction if prediction.batch_shape == self.shape else prediction.expand(self.shape)
        return _shaped(prediction, self.shape, class_axis(call) if self.is_of_classes else None)

    def distribution(self, prediction: Any, call: Intercepted | None = None) -> Distribution:
        if self.site[0] == LOG_PROB:
            return prediction
        if self.is_of_classes:
            return OVER_CLASSES.distribution(prediction)
        prediction = prediction.to(torch.promote_types(prediction.dtype, torch.float32))
        if self.sigma is None:
            return ELEMENTWISE[self.site[0]](prediction, call)
        return distributions.Normal(prediction, self.sigma)

    def find_shortcut(self, call: Intercepted, shortcuts: Shortcuts) -> None:
        if self.varies or self.site[0] in (LOG_PROB, F.poisson_nll_loss, F.gaussian_nll_loss):
            return
        self.shortcut = shortcuts.to(self.prediction(call))
        if not self.shortcut and (given := shortcuts.to(call.arguments[self.side])):
            axis = class_axis(call) if self.is_of_classes else None
            self.shortcut = partial(lambda shape: _shaped(given(), shape, axis), self.shape)


def _shaped(prediction: Tensor, shape: torch.Size, axis: int | None) -> Tensor:
    if axis is None:
        return prediction.reshape(shape)
    return prediction.movedim(axis, -1).reshape(*shape, prediction.shape[axis])


def distributions_of(step: Callable[[], Any], heads: list[Head]) -> list[Distribution]:
    """Under the present weights. The step is ended at its last head."""
    if not heads[1:] and heads[0].shortcut:
        return [heads[0].distribution(heads[0].shortcut())]
    wanted: dict[Site, Intercepted | None] = dict.fromkeys(head.site for head in heads)

    def handle(call: Intercepted) -> Any:
        if call.site in wanted:
            wanted[call.site] = call
            if all(wanted.values()):
                raise StopStep
        return call.result()

    interceptor, families = Interceptor({name for name, _ in wanted}, handle), heads[0].families
    with suppress(StopStep), interceptor.with_distributions(families) if families else interceptor:
        step()
    if not all(wanted.values()):
        raise RuntimeError("The step computes its loss in another way under other weights.")
    calls: Any = wanted
    return [head.distribution(head.prediction(calls[head.site]), calls[head.site]) for head in heads]


def class_axis(call: Intercepted) -> int:
    if call.function in CLASSES:
        return min(1, call.arguments[0].ndim - 1)
    axis = call.arguments[1] if call.arguments[1:] else call.keywords.get("dim")
    return -1 if axis is None else axis


def _variance(call: Intercepted) -> Tensor:
    mean = call.arguments[0]
    variance = torch.as_tensor(call.arguments[2], device=mean.device).clamp_min(call.keywords["eps"])
    return (variance.unsqueeze(-1) if variance.ndim == mean.ndim - 1 else variance).expand(mean.shape)
