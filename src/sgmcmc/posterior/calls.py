"""One batch, ready to be run under any sample: by a likelihood of the network's output, or by the loss's own heads."""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from sgmcmc.batches import arrays_in, called, rows_in, tensors_in
from sgmcmc.compat import is_a, overrides
from sgmcmc.functional import Tensors, seeded
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.distributions import drawn
from sgmcmc.model.likelihoods import Likelihood
from sgmcmc.posterior.metrics import point_scores, score_output
from sgmcmc.posterior.step.heads import OVER_CLASSES, Head, distributions_of
from sgmcmc.posterior.step.intercepting import LOG_PROB
from sgmcmc.posterior.step.runner import Step


class Call:
    """Its methods use the weights that the module has at the time. Lists have an entry for each head."""

    inputs: Any

    @property
    def targets(self) -> list[Tensor]:
        raise NotImplementedError

    def distributions(self) -> list[Distribution]:
        raise NotImplementedError

    @property
    def joinable(self) -> Likelihood | None:
        """A likelihood that makes `distributions` from `taken` row by row, and so can serve many calls at once."""
        return None

    def taken(self) -> Any:
        """The part of the network's output that the likelihood takes."""
        raise NotImplementedError

    def scored(self, samples: int) -> list[Tensors]:
        """What `Mixture.add` takes of one sample, which is one of so many."""
        raise NotImplementedError

    def new_targets(self) -> list[Tensor]:
        """Drawn, in the shape of `targets`."""
        return [drawn(self.distributions()[0]).reshape(self.targets[0].shape)]

    def check(self) -> None:
        """Refuse impossible targets."""

    def pieces(self, count: int) -> list["Call"]:
        """About so many, if the rows can be split."""
        return [self]

    def on(self, inputs: Any) -> "Call":
        """The same call with other inputs."""
        other = copy(self)
        other.inputs = inputs
        return other

    def numbers(self) -> int:
        return sum(tensor.numel() for tensor in tensors_in(self.inputs))


@dataclass
class OutputCall(Call):
    """`network` gives the output for the inputs, by default through `forward`. `place` picks one of its tensors."""

    module: nn.Module
    likelihood: Any
    inputs: Any
    given: Any = None  # The targets.
    network: Callable[[Any], Any] | None = None
    place: int | None = None
    rows_first: bool = False  # Whether the inputs are a tensor that may be cut along its first axis.

    @property
    def targets(self) -> list[Tensor]:
        return [self.given]

    @property
    def joinable(self) -> Likelihood | None:
        overridden = isinstance(self.module, BayesianModule) and overrides(self.module, "predictive", "BayesianModule")
        return self.likelihood if is_a(self.likelihood, "_Named") and not overridden else None

    def output(self) -> Any:
        if self.network:
            return self.network(self.inputs)
        return self.module(self.inputs) if isinstance(self.module, BayesianModule) else called(self.module, self.inputs)

    def taken(self) -> Any:
        output = self.output()
        if torch.is_tensor(output) or type(self.likelihood).taken_from is Likelihood.taken_from:
            return output
        return self.likelihood.taken_from(output) if self.place is None else arrays_in(output)[self.place]

    def distributions(self) -> list[Distribution]:
        """With the rows as the first axis, also where they all have one distribution."""
        own = isinstance(self.module, BayesianModule) and not self.network
        found = self.module.predictive(self.inputs) if own else self.likelihood.distribution(self.taken())  # type: ignore[operator]
        shared = found.batch_shape in [(), (1,)] and not self.network and found.batch_shape != (rows_in(self.inputs),)
        return [found.expand((rows_in(self.inputs),)) if shared else found]

    def scored(self, samples: int) -> list[Tensors]:
        return [score_output(self.likelihood, self.taken(), self.given, samples)]

    def check(self) -> None:
        self.likelihood.check(self.taken(), self.given)

    def pieces(self, count: int) -> list[Call]:
        if not self.rows_first:
            return [self]
        rows = math.ceil(len(self.inputs) / count)
        parts = self.inputs.split(rows)
        targets = [None] * len(parts) if self.given is None else self.given.split(rows)
        return [replace(self, inputs=inputs, given=given) for inputs, given in zip(parts, targets, strict=True)]


@dataclass
class HeadsCall(Call):
    """Runs the module's own step as far as the calls that were read as its `heads`."""

    step: Step
    inputs: Any
    heads: list[Head]
    labelled: bool = True

    @property
    def targets(self) -> list[Tensor]:
        return [_counted(head, head.targets) for head in self.heads]

    @property
    def joinable(self) -> Likelihood | None:
        return OVER_CLASSES if not self.heads[1:] and self.heads[0].shortcut and self.heads[0].is_of_classes else None

    def taken(self) -> Any:
        return self.heads[0].shortcut()  # type: ignore[misc]

    def on(self, inputs: Any) -> Call:
        """Without the shortcuts, which hold on to the old inputs."""
        return replace(self, inputs=inputs, heads=[replace(head, shortcut=None) for head in self.heads])

    def distributions(self) -> list[Distribution]:
        if self.heads[0].varies:
            return [head.found for head in self.step.heads(self.inputs, self.labelled)]  # type: ignore[misc]
        return distributions_of(partial(self.step.run, self.inputs), self.heads)

    def new_targets(self) -> list[Tensor]:
        return [_counted(head, drawn(each)) for head, each in zip(self.heads, self.distributions(), strict=True)]

    def scored(self, samples: int) -> list[Tensors]:
        """Each term is a datum."""
        found = []
        for head, distribution in zip(self.heads, self.distributions(), strict=True):
            targets = head.targets if head.site[0] == LOG_PROB else head.targets.to(_type_for(distribution))
            values = {"nll": -distribution.log_prob(targets)} | point_scores(distribution, targets, samples)
            found.append({name: _counted(head, value) for name, value in values.items()})
        return found


@dataclass
class LossCall(Call):
    """For a loss that shows no likelihood. It has no scores, but its values on a few rows can judge convergence."""

    step: Step
    inputs: Any

    @property
    def targets(self) -> list[Tensor]:
        return []

    def scored(self, samples: int) -> list[Tensors]:
        with seeded(0):  # Fresh noise under each sample would make them look independent.
            loss = self.step.run(self.inputs)
        return [] if loss is None else [{"nll": loss.detach().reshape(1)}]


def _counted(head: Head, values: Tensor) -> Tensor:
    flat = values.reshape(head.shape.numel(), *values.shape[len(head.shape) :])
    return flat if head.counted is None else flat[head.counted.flatten()]


def _type_for(distribution: Distribution) -> torch.dtype:
    return torch.long if isinstance(distribution, torch.distributions.Categorical) else distribution.mean.dtype
