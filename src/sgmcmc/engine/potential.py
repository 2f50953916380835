"""U(θ) = N · mean loss − log prior: the one place where N and the prior are applied."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from sgmcmc.engine.weights import Weights
from sgmcmc.errors import SettingError
from sgmcmc.functional import Tensors
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.priors import Flat, Gaussian, GaussianGamma, Prior


def choose_prior(module: nn.Module, given: Prior | None) -> tuple[Prior, str]:
    """The prior that the sampler applies, and the plan's words for the prior in force."""
    own = getattr(module, "prior", None)
    priors = {
        "Sampler(prior=)": given,
        "the module's prior": own if isinstance(own, Prior) else None,
        "the module's log_prior()": Flat() if callable(getattr(module, "log_prior", None)) else None,
    }
    found = {source: prior for source, prior in priors.items() if prior is not None}
    if len(found) > 1:
        raise SettingError(f"There are two priors, {' and '.join(found)}: remove one.")
    if not found:
        return Gaussian(), repr(Gaussian())
    source, prior = found.popitem()
    if source.endswith("()"):
        with torch.enable_grad():
            if not getattr(cast(Any, module).log_prior(), "requires_grad", False):
                raise SettingError("log_prior() must return a tensor computed from the parameters, with its gradient.")
    return prior, source if source.endswith("()") else repr(prior)


def own_log_prior(module: nn.Module) -> Callable[[], Tensor | None]:
    """The part of the log prior that the module computes itself; gradient sources add it to their loss."""
    terms: list[Any] = [getattr(module, "log_prior", None)]
    if isinstance(module, BayesianModule):
        terms.append(module.likelihood.log_prior)

    def total() -> Tensor | None:
        values = [value.sum() for term in terms if callable(term) and torch.is_tensor(value := term())]
        return sum(values[1:], values[0]) if values else None

    return total


class Potential:
    def __init__(self, weights: Weights, prior: Prior, num_data: int) -> None:
        self.prior, self.num_data = prior, num_data
        # A likelihood's parameters come last in the buffer, and have a prior of their own.
        own = "likelihood." if isinstance(weights.module, BayesianModule) else "\0"
        sizes = {name: p.numel() for name, p in weights.parameters.items() if not name.startswith(own)}
        self._names, self._sizes = list(sizes), list(sizes.values())
        self._covered = slice(0, sum(self._sizes))
        if self._names != list(weights.parameters)[: len(sizes)]:
            raise SettingError("Give a BayesianModule's sampled layers to its network, not to the module.")
        position = weights.position
        self.mean: Tensor | None = None
        self.precisions = position.new_zeros(len(position), len(sizes))
        self.precision = position.new_zeros(())  # One number, or one for each weight of each chain.
        if isinstance(prior, GaussianGamma):
            self.precisions += prior.precision
            self.precision = position.new_empty(len(position), sum(self._sizes))
        elif isinstance(prior, Gaussian):
            self.precision += prior.std**-2
            if prior.mean == "initial":
                self.mean = position[0, self._covered].clone()
            elif prior.mean:
                self.mean = position.new_tensor(prior.mean)
        self._spread_precisions()

    def gradient(self, position: Tensor, loss_gradient: Tensor) -> Tensor:
        """∇U, written over the gradient of the mean loss."""
        loss_gradient.mul_(self.num_data)
        if not isinstance(self.prior, Flat):
            loss_gradient[:, self._covered].addcmul_(self._offsets(position), self.precision)
        return loss_gradient

    def energy(self, position: Tensor, loss: Tensor) -> Tensor:
        if isinstance(self.prior, Flat):
            return self.num_data * loss
        return self.num_data * loss + (self._offsets(position).double().square() * self.precision).sum(1) / 2

    def precision_of_all(self, position: Tensor) -> Tensor:
        """The prior's curvature at every coordinate."""
        precision = torch.zeros_like(position)
        precision[:, self._covered] = self.precision
        return precision

    def gibbs(self, position: Tensor, temperature: float, random: np.random.Generator) -> None:
        assert isinstance(self.prior, GaussianGamma)
        parts = position[:, self._covered].split(self._sizes, 1)
        squares = torch.stack([part.square().sum(1) for part in parts], 1).cpu().numpy()
        redrawn = self.prior.redraw(np.array(self._sizes), squares, temperature, random)
        self.precisions.copy_(torch.from_numpy(redrawn))
        self._spread_precisions()

    def quantities(self) -> Tensors:
        if not isinstance(self.prior, GaussianGamma):
            return {}
        return {f"precision/{name}": value for name, value in zip(self._names, self.precisions.T, strict=True)}

    def state_dict(self) -> dict[str, Any]:
        return {"precisions": self.precisions, "mean": self.mean}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if isinstance(self.prior, GaussianGamma):
            self.precisions.copy_(state["precisions"])
            self._spread_precisions()
        elif getattr(self.prior, "mean", 0) == "initial" and state["mean"] is not None:
            self.mean = state["mean"].to(self.precisions)

    def _offsets(self, position: Tensor) -> Tensor:
        covered = position[:, self._covered]
        return covered if self.mean is None else covered - self.mean

    def _spread_precisions(self) -> None:
        if isinstance(self.prior, GaussianGamma):
            for part, value in zip(self.precision.split(self._sizes, 1), self.precisions.T, strict=True):
                part.copy_(value.unsqueeze(1))
