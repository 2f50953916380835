"""What kernels and adapters may ask of the data: losses and gradients at positions of their choosing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from sgmcmc.data.tensors import BatchOrder, Split
from sgmcmc.engine.gradients import Gradients
from sgmcmc.engine.mass import Basis, Coordinates
from sgmcmc.engine.potential import Potential
from sgmcmc.engine.state import BatchState
from sgmcmc.engine.weights import Weights
from sgmcmc.functional import eval_mode, evaluating
from sgmcmc.model.bayesian import BayesianModule

Anchor = tuple[Tensor, Tensor]


class Target:
    """Gradients at any position, on a batch or on all the data. A subclass defines `minibatch` and `full`.

    Losses are means over data, less the non-Gaussian log priors / N. Gradients count in minibatches' worth.
    """

    def __init__(self, weights: Weights, order: BatchOrder, full_batch: bool) -> None:
        self.weights, self.order, self.full_batch = weights, order, full_batch
        self.state = BatchState()

    def minibatch(self, position: Tensor, anchor: Anchor | None = None) -> tuple[Tensor, ...]:
        """Each chain's loss and gradient on its next batch, with the control variate if there is an anchor."""
        raise NotImplementedError

    def full(self, position: Tensor, differentiate: bool = True) -> tuple[Tensor, ...]:
        """The loss, in float64, and its gradient on all the data. `position` may have any number of rows."""
        raise NotImplementedError

    def forward(self, number: int, chain: int) -> None:
        """Run the module as it is on one of a chain's batches, for its BatchNorm statistics."""
        raise NotImplementedError

    def count_batches(self, count: int, anchored: bool = False) -> None:
        self.state.batches += count
        self.state.gradients += count * len(self.weights.position) * (2 if anchored or self.state.anchor else 1)

    def anchor_at(self, point: Tensor) -> Anchor | None:
        """For control variates around a point: one row for all chains, or one for each."""
        return None if self.full_batch else (point.expand(len(self.weights.position), -1).clone(), self.full(point)[1])

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """For gradients that check the samples, and are no part of drawing them."""
        spent = self.state.gradients
        yield
        self.state.gradients = spent

    def gradient_variance(self, position: Tensor, basis: Basis | None = None, batches: int = 200) -> Tensor:
        """Of each coordinate over minibatches: the centred empirical Fisher's diagonal / batch size."""
        first = self.minibatch(position)[1]
        total, squares = torch.zeros_like(first), torch.zeros_like(first)
        for _ in range(batches - 1):
            difference = self.minibatch(position)[1] - first
            difference = basis.inward(difference) if basis else difference
            total += difference
            squares += difference.square()
        return (squares - total.square() / batches) / (batches - 1)


class Rereadable(Protocol):
    """Data that are not resident, but of which a target can be made."""

    @property
    def is_quick(self) -> bool:
        """Whether further batches cost no more than the loader's own."""

    @property
    def work(self) -> float:
        """Rows × the numbers that each meets: about what a gradient on all the data costs."""

    @property
    def randomness(self) -> list[str]:
        """Why the loss on all the data is not one exact function of the weights, if it is not."""

    def target(self, weights: Weights, seed: int, independent: bool, whole: bool, exact: bool) -> Target:
        """With `whole`, each of its batches is all the data. `exact` says that there is no `randomness`."""


class ResidentTarget(Target):
    """A BayesianModule's, on data that are resident on its device."""

    def __init__(self, module: BayesianModule, weights: Weights, data: Split, order: BatchOrder) -> None:
        super().__init__(weights, order, order.batch_size == len(data) and not data.augment)
        self.module, self.data, self.chunks = module, data, data.chunks()
        self._gradients = Gradients(weights, module.loss, len(data))

    def minibatch(self, position: Tensor, anchor: Anchor | None = None) -> tuple[Tensor, ...]:
        batch = self.gather(None if self.full_batch else self.order[self.state.batches])
        self.count_batches(1, bool(anchor))
        return self.on_batch(position, *batch, anchor=anchor)

    def forward(self, number: int, chain: int) -> None:
        self.module(self.data.training_batch(self.order[number][chain])[0])

    def gather(self, rows: Tensor | None) -> tuple[Tensor, ...]:
        """Inputs and targets whose first axes are those of `rows`; or all the data."""
        if rows is None:
            return self.data.inputs, self.data.targets
        return tuple(part.unflatten(0, rows.shape) for part in self.data.training_batch(rows.flatten()))

    def on_batch(
        self,
        position: Tensor,
        inputs: Tensor,
        targets: Tensor,
        *,
        traceable: bool = False,
        anchor: Anchor | None = None,
    ) -> tuple[Tensor, ...]:
        """With the control variate, if there is an anchor."""
        gradients = self._gradients.batched if traceable else self._gradients
        if not (anchor := anchor or self.state.anchor):
            return gradients(position, inputs, targets, self.full_batch, True)
        point, exact = anchor
        both = [torch.cat(pair) for pair in [(position, point), (inputs, inputs), (targets, targets)]]
        losses, gradient = gradients(both[0], both[1], both[2], False, True)
        here, there = gradient.chunk(2)
        return losses[: len(here)], (here - there).add_(exact)

    def full(self, position: Tensor, differentiate: bool = True) -> tuple[Tensor, ...]:
        self.state.gradients += differentiate * len(position) * self.order.per_pass
        totals: list[Tensor] = []
        with eval_mode(self.module):
            for inputs, targets in self.chunks:
                loss, *gradient = self._gradients(position, inputs, targets, True, differentiate)
                parts = [part * (len(targets) / len(self.data)) for part in (loss.double(), *gradient)]
                totals = [total + part for total, part in zip(totals, parts, strict=True)] if totals else parts
        return tuple(totals)

    def redraw_likelihood(self, temperature: float, random: np.random.Generator) -> None:
        with evaluating(self.module):
            for chain in range(len(self.weights.position)):
                self.weights.bind(chain)
                self.module.likelihood.redraw(((self.module(x), y) for x, y in self.chunks), temperature, random)


class KernelView:
    """U and its gradient, in a kernel's coordinates. `loss` is the last one computed."""

    loss: Tensor

    def __init__(self, target: Target, potential: Potential, coordinates: Coordinates | None = None) -> None:
        self.target, self.potential, self.coordinates = target, potential, coordinates

    def energy(self, position: Tensor) -> Tensor:
        weights = self.coordinates.weights(position) if self.coordinates else position
        (self.loss,) = self.target.full(weights, differentiate=False)
        return self.potential.energy(weights, self.loss)

    def gradient(self, position: Tensor, exact: bool) -> Tensor:
        weights = self.coordinates.weights(position) if self.coordinates else position
        self.loss, loss_gradient = self.target.full(weights) if exact else self.target.minibatch(weights)
        gradient = self.potential.gradient(weights, loss_gradient)
        return self.coordinates.pull_back(gradient) if self.coordinates else gradient


def exact(target: Target, potential: Potential, position: Tensor) -> tuple[Tensor, Tensor]:
    """U and ∇U on all the data, for any number of rows."""
    parts = [(rows, *target.full(rows)) for rows in position.split(max(64, 2**18 // target.order.rows))]
    energies = [potential.energy(rows, loss) for rows, loss, _ in parts]
    return torch.cat(energies), torch.cat([potential.gradient(rows, gradient) for rows, _, gradient in parts])
