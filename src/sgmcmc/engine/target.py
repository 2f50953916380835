"""Losses and gradients of a BayesianModule on data that are resident on its device."""

import numpy as np
import torch
from torch import Tensor

from sgmcmc.data.tensors import BatchOrder, Split
from sgmcmc.engine.gradients import Gradients
from sgmcmc.engine.potential import own_log_prior
from sgmcmc.engine.weights import Weights
from sgmcmc.functional import eval_mode, evaluating
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.likelihoods import Normal
from sgmcmc.model.priors import GaussianGamma


class ResidentTarget:
    """Losses are means over data, less the module's own log prior / N. `gradients` counts minibatches' worth."""

    def __init__(self, module: BayesianModule, weights: Weights, data: Split, order: BatchOrder) -> None:
        self.module, self.weights, self.data, self.order = module, weights, data, order
        log_prior, num_data = own_log_prior(module), len(data)

        def loss(inputs: Tensor, targets: Tensor) -> Tensor:
            value, prior = module.loss(inputs, targets), log_prior()
            return value if prior is None else value - prior / num_data

        self._gradients = Gradients(weights, loss)
        self.full_batch = order.batch_size == len(data) and not data.augment
        self._chunks = data.chunks()
        self.batches = self.gradients = 0
        self.anchor: tuple[Tensor, Tensor] | None = None

    def minibatch(self, position: Tensor) -> tuple[Tensor, ...]:
        """Each chain's loss and gradient on its next batch."""
        batch = self.gather(None if self.full_batch else self.order[self.batches])
        self.count_batches(1)
        return self.on_batch(position, *batch)

    def gather(self, rows: Tensor | None) -> tuple[Tensor, ...]:
        """Inputs and targets whose first axes are those of `rows`; or all the data."""
        if rows is None:
            return self.data.inputs, self.data.targets
        return tuple(part.unflatten(0, rows.shape) for part in self.data.training_batch(rows.flatten()))

    def count_batches(self, count: int) -> None:
        self.batches += count
        self.gradients += count * len(self.weights.position) * (2 if self.anchor else 1)

    def on_batch(
        self, position: Tensor, inputs: Tensor, targets: Tensor, *, traceable: bool = False
    ) -> tuple[Tensor, ...]:
        """With the control variate, if there is an anchor."""
        gradients = self._gradients.batched if traceable else self._gradients
        if not self.anchor:
            return gradients(position, inputs, targets, self.full_batch, True)
        anchor, exact = self.anchor
        both = [torch.cat(pair) for pair in [(position, anchor), (inputs, inputs), (targets, targets)]]
        losses, gradient = gradients(both[0], both[1], both[2], False, True)
        here, there = gradient.chunk(2)
        return losses[: len(here)], (here - there).add_(exact)

    def full(self, position: Tensor, differentiate: bool = True) -> tuple[Tensor, ...]:
        """The loss, in float64, and its gradient on all the data. `position` may have any number of rows."""
        self.gradients += differentiate * len(position) * self.order.per_pass
        totals: list[Tensor] = []
        with eval_mode(self.module):
            for inputs, targets in self._chunks:
                loss, *gradient = self._gradients(position, inputs, targets, True, differentiate)
                parts = [part * (len(targets) / len(self.data)) for part in (loss.double(), *gradient)]
                totals = [total + part for total, part in zip(totals, parts, strict=True)] if totals else parts
        return tuple(totals)

    def set_anchor(self, anchor: Tensor, chains: int) -> None:
        """Use control variates around this point: one row for all chains, or one for each."""
        if not self.full_batch:
            self.anchor = anchor.expand(chains, -1).clone(), self.full(anchor)[1]

    def gradient_variance(self, position: Tensor, batches: int = 200) -> Tensor:
        """Of each coordinate over minibatches: the centred empirical Fisher's diagonal / batch size."""
        first = self.minibatch(position)[1]
        total, squares = torch.zeros_like(first), torch.zeros_like(first)
        for _ in range(batches - 1):
            difference = self.minibatch(position)[1] - first
            total += difference
            squares += difference.square()
        return (squares - total.square() / batches) / (batches - 1)

    def redraw_noise_level(self, temperature: float, random: np.random.Generator) -> None:
        """The Gibbs step of a Normal likelihood's precision."""
        likelihood = self.module.likelihood
        assert isinstance(likelihood, Normal) and isinstance(likelihood.sigma, GaussianGamma)
        with evaluating(self.module):
            for chain in range(len(self.weights.position)):
                self.weights.bind(chain)
                squares = sum(likelihood.residuals(self.module(x), y).square().sum().item() for x, y in self._chunks)
                precision = likelihood.sigma.redraw(self.data.targets.numel(), np.array(squares), temperature, random)
                likelihood.log_sigma.fill_(-np.log(precision) / 2)
