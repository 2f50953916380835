"""How a network's output becomes a distribution over targets."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from sgmcmc.errors import check_number
from sgmcmc.model.priors import GaussianGamma


class Likelihood(nn.Module):
    def nll(self, output: Tensor, target: Tensor) -> Tensor:
        """−log p(datum), one number for each datum of the batch."""
        raise NotImplementedError

    def moments(self, output: Tensor) -> Tensor:
        """Numbers, along the last axis, whose average over samples describes the samples' mixture."""
        raise NotImplementedError

    def log_prior(self) -> Tensor | None:
        """The log prior of the likelihood's own parameters, Jacobian included."""
        return None


class Categorical(Likelihood):
    """Outputs are logits [batch, classes]. A single logit is class 1 against class 0."""

    def nll(self, output: Tensor, target: Tensor) -> Tensor:
        logits = output.unsqueeze(1) if output.ndim == 1 else output
        labels = target.long().reshape(logits.shape[:1] + logits.shape[2:])
        if logits.shape[1] > 1:
            return _per_datum(functional.cross_entropy(logits, labels, reduction="none"))
        # Looked up, so that a label other than 0 and 1 is an error.
        signs = torch.arange(1, -2, -2, dtype=logits.dtype, device=logits.device).index_select(0, labels.flatten())
        return _per_datum(functional.softplus(logits.squeeze(1) * signs.view_as(labels)))

    def moments(self, output: Tensor) -> Tensor:
        logits = output.unsqueeze(1) if output.ndim == 1 else output
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        return logits.softmax(1).movedim(1, -1)


class Normal(Likelihood):
    """target = offset + unit · (output + σ·z), with z standard normal.

    `sigma` is a known σ; or None, for a σ that is sampled (as its logarithm) under a flat prior on σ > 0;
    or a `GaussianGamma`, for a precision 1/σ² that is redrawn by Gibbs steps.
    """

    def __init__(self, sigma: float | GaussianGamma | None = None, offset: float = 0.0, unit: float = 1.0):
        super().__init__()
        check_number("unit", unit, above=0)
        self.sigma, self.offset, self.unit = sigma, offset, unit
        self.log_sigma: Tensor
        if sigma is None:
            self.log_sigma = nn.Parameter(torch.zeros(()))
        elif isinstance(sigma, GaussianGamma):
            self.register_buffer("log_sigma", torch.tensor(-math.log(sigma.precision) / 2))
        else:
            check_number("sigma", sigma, above=0)
            self.register_buffer("log_sigma", torch.tensor(math.log(sigma)), persistent=False)

    def extra_repr(self) -> str:
        units = "" if (self.offset, self.unit) == (0, 1) else f", offset={self.offset:.6g}, unit={self.unit:.6g}"
        return f"sigma={self.sigma or 'sampled'}{units}"

    def residuals(self, output: Tensor, target: Tensor) -> Tensor:
        if (self.offset, self.unit) != (0, 1):
            target = (target - self.offset) / self.unit
        # Reshaping keeps [batch, 1] and [batch] from broadcasting to a square.
        return output - target.reshape(output.shape).to(self.log_sigma.dtype)

    def nll(self, output: Tensor, target: Tensor) -> Tensor:
        squares = self.residuals(output, target).square() * ((-2 * self.log_sigma).exp() / 2)
        return _per_datum(squares + (self.log_sigma + math.log(self.unit * math.sqrt(2 * math.pi))))

    def moments(self, output: Tensor) -> Tensor:
        """The mean, its square and the noise variance, before `offset` and `unit`."""
        mean = output.double()
        return torch.stack([mean, mean.square(), (2 * self.log_sigma.double()).exp().expand_as(mean)], -1)

    def log_prior(self) -> Tensor | None:
        return self.log_sigma if self.sigma is None else None


def _per_datum(values: Tensor) -> Tensor:
    return values.flatten(1).sum(1) if values.ndim > 1 else values
