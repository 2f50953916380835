"""A posterior as an ordinary module."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical

from sgmcmc.flavours import LightningModule
from sgmcmc.functional import Tensors, call_with, evaluating, moved_to, over_samples
from sgmcmc.model.distributions import drawn, elementwise, unvalidated
from sgmcmc.model.likelihoods import FromFunction, Likelihood
from sgmcmc.posterior.metrics import Mixture, class_probabilities, score_samples, scores
from sgmcmc.posterior.predictions import DRAWS


class PosteriorModule(LightningModule):
    """Holds its samples in memory. It returns the predictive mean, or for classes log probabilities, which serve as
    logits. Calls from several threads take turns. `verdict` is the posterior's.
    """

    def __init__(self, module: nn.Module, likelihood: Likelihood, samples: Tensors, fixed: Tensors, verdict: str):
        super().__init__()
        # A function may name the module's own parameters, and in a copy it would go on naming the original's.
        shared = isinstance(likelihood, FromFunction)
        self.module, self.likelihood = (module, likelihood) if shared else copy.deepcopy((module, likelihood))
        self.verdict, self._names = verdict, {"samples": list(samples), "fixed": list(fixed)}
        for kind, tensors in [("samples", samples), ("fixed", fixed)]:
            for index, tensor in enumerate(tensors.values()):
                self.register_buffer(f"{kind}_{index}", tensor)
        self._tested: list[tuple[Mixture, Tensor]] = []

    def forward(self, inputs: Tensor) -> Tensor:
        count = len(self.get_buffer("samples_0"))

        def summary() -> Tensors:
            output = self.module(inputs)
            with unvalidated():
                distribution = self.likelihood.distribution(output)
                if not isinstance(elementwise(distribution), Categorical | Bernoulli):
                    with suppress(NotImplementedError):
                        return {"mean": distribution.mean}
                    return {"mean": drawn(distribution, (-(-DRAWS // count),)).mean(0)}
                kind = "labels" if isinstance(elementwise(distribution), Bernoulli) else "classes"
                return {kind: class_probabilities(distribution)}  # type: ignore[dict-item]

        with evaluating(self.module):
            torch.default_generator.manual_seed(0)  # For a mean that comes from draws.
            inputs = moved_to(self.module, inputs)
            each = over_samples(self.module, self._held("samples"), self._held("fixed"), summary, len(inputs))
        ((kind, mean),) = ((kind, values.mean(0)) for kind, values in each.items())
        if kind == "classes":
            return mean.log().movedim(-1, getattr(self.likelihood, "dim", -1) or 1)
        return mean if kind == "mean" else mean[..., 1].log() - mean[..., 0].log()

    def test_step(self, batch: Sequence[Any], batch_idx: int) -> None:
        mixture, score = Mixture(), partial(score_samples, self.module, self.likelihood, self._held("samples"), *batch)
        with evaluating(self.module):
            mixture.add(call_with(self.module, self._held("fixed"), score))
        self._tested.append((mixture, batch[1].cpu()))

    def on_test_epoch_end(self) -> None:
        values, self._tested = scores(*map(list, zip(*self._tested, strict=True))), []
        self.log_dict({f"test/{name}": value for name, value in values.items()}, sync_dist=True)

    def _held(self, kind: str) -> Tensors:
        return {name: self.get_buffer(f"{kind}_{index}") for index, name in enumerate(self._names[kind])}
