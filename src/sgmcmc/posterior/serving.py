"""A posterior as an ordinary module."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sgmcmc.flavours import LightningModule
from sgmcmc.functional import Tensors, evaluating, moved_to, over_samples
from sgmcmc.model.likelihoods import Categorical, Likelihood, Normal
from sgmcmc.posterior.metrics import Mixture, score_samples, scores


class PosteriorModule(LightningModule):
    """Holds its samples in memory. It returns log probabilities, which serve as logits, or the predictive mean."""

    def __init__(self, module: nn.Module, likelihood: Likelihood, samples: Tensors) -> None:
        super().__init__()
        self.module, self.likelihood = copy.deepcopy((module, likelihood))
        self.module.requires_grad_(False)
        self._names = list(samples)
        for index, tensor in enumerate(samples.values()):
            self.register_buffer(f"samples_{index}", tensor)
        self._tested: list[tuple[Mixture, Tensor]] = []

    @property
    def samples(self) -> Tensors:
        return {name: self.get_buffer(f"samples_{index}") for index, name in enumerate(self._names)}

    def forward(self, inputs: Tensor) -> Tensor:
        likelihood, inputs = self.likelihood, moved_to(self.module, inputs)
        with evaluating(self.module):
            each = over_samples(
                self.module, self.samples, {}, lambda: likelihood.moments(self.module(inputs)), len(inputs)
            )
        if isinstance(likelihood, Normal):
            return likelihood.offset + likelihood.unit * each[..., 0].mean(0)
        assert isinstance(likelihood, Categorical)
        return each.mean(0).log().movedim(-1, 1)

    def test_step(self, batch: Sequence[Any], batch_idx: int) -> None:
        mixture = Mixture()
        with evaluating(self.module):
            mixture.add(*score_samples(self.module, self.likelihood, self.samples, *batch))
        self._tested.append((mixture, batch[1].cpu()))

    def on_test_epoch_end(self) -> None:
        mixtures, targets = zip(*self._tested, strict=True)
        self._tested = []
        values = scores(self.likelihood, list(mixtures), torch.cat(targets))
        self.log_dict({f"test/{name}": value for name, value in values.items()}, sync_dist=True)
