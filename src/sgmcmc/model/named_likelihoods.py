"""The likelihoods that have a name: for classes, for measurements and for counts."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions, nn
from torch.distributions import Distribution
from torch.nn import functional

from sgmcmc.batches import tensors_in
from sgmcmc.errors import SettingError, check_choice, check_number
from sgmcmc.model.distribution_priors import describe
from sgmcmc.model.distributions import log_density
from sgmcmc.model.likelihoods import Likelihood, aligned
from sgmcmc.model.priors import GaussianGamma

IGNORED = -100  # As in torch's cross_entropy.


class _Named(Likelihood):
    def taken_from(self, output: Any) -> Tensor:
        if isinstance(output, Tensor):
            return output
        if isinstance(output, Mapping) and "logits" in output:
            return output["logits"]
        if len(found := [tensor for tensor in tensors_in(output) if tensor.ndim and tensor.is_floating_point()]) != 1:
            raise SettingError(
                f"{self} takes one tensor, and the network returns a {type(output).__name__} of {len(found)}. Give "
                "a function that picks it, as in likelihood=lambda output: D.Categorical(logits=output[0])."
            )
        return found[0]

    def log_prob(self, distribution: Distribution, target: Tensor) -> Tensor:
        return distribution.log_prob(target)  # Its arguments are in range by construction.


class Categorical(_Named):
    """Classes, from logits [batch, classes]. A single logit is class 1 against class 0. A target of −100 is left out.

    Args:
        dim: The axis of the classes, where a datum has several labels: −1 for [batch, time, classes], and 1 for
            [batch, classes, time]. Logits with three axes need it; with more, it is 1 by default.
    """

    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        check_choice("dim", dim, [None, 1, -1, 2, 3, 4])
        self.dim = dim

    def extra_repr(self) -> str:
        return "" if self.dim is None else f"dim={self.dim}"

    def distribution(self, output: Tensor) -> Distribution:
        if output.ndim == 3 and self.dim is None:
            raise SettingError(
                f"Logits of shape {list(output.shape)} may have their classes on either axis: pass "
                "Categorical(dim=-1) for [batch, time, classes], or Categorical(dim=1) for [batch, classes, time]."
            )
        logits = output.unsqueeze(1) if output.ndim == 1 else output.movedim(self.dim or 1, -1)
        logits = logits if logits.dtype == torch.float64 else logits.float()
        return _OneLogit(logits.squeeze(-1)) if logits.shape[-1] == 1 else _Classes(logits)

    def check(self, output: Tensor, target: Tensor) -> None:
        distribution: Any = self.distribution(output)
        if target.numel() != math.prod(distribution.batch_shape) and target.shape == output.shape:
            raise SettingError("Categorical takes class numbers, not one-hot or soft labels: pass labels.argmax(1).")
        labels, classes = aligned(distribution, target), distribution.param_shape[-1]
        wrong = (labels != IGNORED) & ((labels % 1 != 0) | (labels < 0) | (labels >= classes))
        if wrong.any():
            raise SettingError(
                f"The label {labels[wrong][0].item():g} is no class: with {classes} classes, labels are whole numbers "
                f"from 0 to {classes - 1}."
            )


class _Classes(distributions.Categorical):
    """The same distribution, by the fused operations that cross_entropy uses."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = self._param = logits.log_softmax(-1)
        self._num_events = logits.shape[-1]
        Distribution.__init__(self, logits.shape[:-1], validate_args=False)

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()

    def log_prob(self, value: Tensor) -> Tensor:
        rows = self.logits.reshape(-1, self._num_events)
        return -functional.nll_loss(rows, value.long().flatten(), reduction="none").view(value.shape)


class _OneLogit(distributions.Categorical):
    """Class 1 against class 0. An axis of two classes would be slow to sum over, so the density does without it."""

    def __init__(self, logit: Tensor) -> None:
        self._logit, self._num_events = logit, 2
        Distribution.__init__(self, logit.shape, validate_args=False)

    @property
    def logits(self) -> Tensor:
        return functional.logsigmoid(torch.stack([-self._logit, self._logit], -1))

    @property
    def _param(self) -> Tensor:  # type: ignore[override]
        return self.logits

    def log_prob(self, value: Tensor) -> Tensor:
        sign, counted = 1 - 2 * value.to(self._logit.dtype), (value != IGNORED).to(self._logit.dtype)
        return functional.softplus(self._logit * sign) * -counted


class Bernoulli(_Named):
    """Several labels for each datum, each 0 or 1, from logits [batch, labels]."""

    def distribution(self, output: Tensor) -> Distribution:
        return distributions.Bernoulli(logits=output)

    def log_prob(self, distribution: Distribution, target: Tensor) -> Tensor:
        return distribution.log_prob(target.to(distribution.logits.dtype))  # type: ignore[attr-defined]


class _InUnits(_Named):
    """The network works on a standard scale, and the targets are offset + unit · that."""

    def __init__(self, offset: float = 0.0, unit: float = 1.0) -> None:
        super().__init__()
        check_number("offset", offset)
        check_number("unit", unit, above=0)
        self.offset, self.unit = offset, unit

    def _units(self) -> list[str]:
        return [] if (self.offset, self.unit) == (0, 1) else [f"offset={self.offset:.6g}", f"unit={self.unit:.6g}"]

    def _in_units(self, mean: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
        if mean.dtype != torch.float64:  # float32 would round a large offset, and overflow on a large unit.
            wide = abs(self.offset) > 16 * self.unit or not 1e-9 < self.unit < 1e9
            mean, sd = (part.to(torch.float64 if wide else torch.float32) for part in (mean, sd))
        return (mean, sd) if (self.offset, self.unit) == (0, 1) else (self.offset + self.unit * mean, self.unit * sd)


class _OneScale(_InUnits):
    def __init__(self, sigma: float | Distribution | GaussianGamma | None, offset: float, unit: float) -> None:
        super().__init__(offset, unit)
        self.sigma = sigma
        self.log_sigma: Tensor
        if sigma is None or isinstance(sigma, Distribution):
            self.log_sigma = nn.Parameter(torch.zeros(()))
        elif isinstance(sigma, GaussianGamma):
            self.register_buffer("log_sigma", torch.tensor(-math.log(sigma.precision) / 2))
        else:
            check_number("sigma", sigma, above=0)
            self.register_buffer("log_sigma", torch.tensor(math.log(sigma)), persistent=False)

    def extra_repr(self) -> str:
        sigma = describe(self.sigma) if isinstance(self.sigma, Distribution) else self.sigma or "sampled"
        return ", ".join([f"sigma={sigma}", *self._units()])

    def log_prior(self) -> Tensor | None:
        if isinstance(self.sigma, Distribution):
            return self.log_sigma + log_density(self.sigma, self.log_sigma.exp())
        return self.log_sigma if self.sigma is None else None

    def quantities(self, draws: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"sigma": draws["log_sigma"].exp() * self.unit} if "log_sigma" in draws else {}


class _Normal(distributions.Normal):
    """The same distribution, which takes the logarithm of one σ once and not for each datum."""

    def __init__(self, mean: Tensor, sd: Tensor) -> None:
        self._sd = sd
        super().__init__(mean, sd, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        standard = (self.loc - value.to(self.loc.dtype)) / self._sd
        return standard.square() * -0.5 - (self._sd.log() + math.log(2 * math.pi) / 2)


class Normal(_OneScale):
    """target = offset + unit · (output + σ·z), with z standard normal.

    Args:
        sigma: A known σ; or None, for a σ that is sampled (as its logarithm) under a flat prior on σ > 0; or a torch
            distribution, as its prior; or a `GaussianGamma`, for a precision 1/σ² that Gibbs steps redraw.
        offset: With `unit`, lets the network work on a standard scale: the targets' mean, say.
        unit: The targets' scale, such as their sd.
    """

    def __init__(
        self, sigma: float | Distribution | GaussianGamma | None = None, offset: float = 0.0, unit: float = 1.0
    ) -> None:
        super().__init__(sigma, offset, unit)

    def distribution(self, output: Tensor) -> Distribution:
        return _Normal(*self._in_units(output, self.log_sigma.exp()))

    @property
    def gibbs(self) -> GaussianGamma | None:
        return self.sigma if isinstance(self.sigma, GaussianGamma) else None

    def redraw(self, batches: Iterable[tuple[Any, Tensor]], temperature: float, random: np.random.Generator) -> None:
        assert self.gibbs
        count, squares = 0, 0.0
        for output, target in batches:
            count += target.numel()
            squares += (output - ((target - self.offset) / self.unit).view_as(output)).square().sum().item()
        self.log_sigma.fill_(-np.log(self.gibbs.redraw(count, np.array(squares), temperature, random)) / 2)


class StudentT(_OneScale):
    """target = offset + unit · (output + σ·z), with z from Student's t, so that outliers pull the fit less.

    Args:
        df: The degrees of freedom. The fewer, the heavier the tails.
        sigma: A known σ; or a torch distribution, as its prior; or None, for a flat prior on σ > 0.
        offset: With `unit`, lets the network work on a standard scale: the targets' mean, say.
        unit: The targets' scale, such as their sd.
    """

    def __init__(
        self, df: float = 4.0, sigma: float | Distribution | None = None, offset: float = 0.0, unit: float = 1.0
    ) -> None:
        check_number("df", df, above=0)
        if isinstance(sigma, GaussianGamma):
            raise SettingError("StudentT's sigma has no Gibbs step. Give a torch distribution as its prior.")
        super().__init__(sigma, offset, unit)
        self.df = float(df)

    def extra_repr(self) -> str:
        return f"df={self.df:g}, {super().extra_repr()}"

    def distribution(self, output: Tensor) -> Distribution:
        return distributions.StudentT(self.df, *self._in_units(output, self.log_sigma.exp()))


class Heteroscedastic(_InUnits):
    """A normal distribution whose sd varies: the output's last axis holds the means, then as many softplus⁻¹(sd).

    Args:
        offset: With `unit`, lets the network work on a standard scale: the targets' mean, say.
        unit: The targets' scale, such as their sd.
    """

    def extra_repr(self) -> str:
        return ", ".join(self._units())

    def distribution(self, output: Tensor) -> Distribution:
        if output.ndim < 2 or output.shape[-1] % 2:
            raise SettingError(f"Heteroscedastic needs two outputs for each target, not shape {list(output.shape)}.")
        mean, raw = output.chunk(2, -1)
        return _Normal(*self._in_units(mean, functional.softplus(raw) + 1e-6))


class Poisson(_Named):
    """Counts, whose mean and variance are `unit` · exp(output).

    Args:
        unit: A typical count, so that the network's output can stay near 0.
    """

    def __init__(self, unit: float = 1.0) -> None:
        super().__init__()
        check_number("unit", unit, above=0)
        self.unit = unit

    def extra_repr(self) -> str:
        return f"unit={self.unit:.6g}" * (self.unit != 1)

    def distribution(self, output: Tensor) -> Distribution:
        return distributions.Poisson(self.unit * output.exp())


class NegativeBinomial(Poisson):
    """Counts with a mean m = `unit` · exp(output) and a variance m + dispersion · m².

    The dispersion is sampled, with an Exponential(1) prior on its square root.

    Args:
        unit: A typical count, so that the network's output can stay near 0.
    """

    def __init__(self, unit: float = 1.0) -> None:
        super().__init__(unit)
        self.log_dispersion = nn.Parameter(torch.zeros(()))

    def distribution(self, output: Tensor) -> Distribution:
        # In float32, differences of log-gamma values are noise once the counts are near Poisson.
        log_dispersion = self.log_dispersion.double()
        logits = output + (log_dispersion + math.log(self.unit)).expand(output.shape)
        return distributions.NegativeBinomial((-log_dispersion).exp(), logits=logits)

    def log_prior(self) -> Tensor:
        return self.log_dispersion / 2 - (self.log_dispersion / 2).exp()

    def quantities(self, draws: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"dispersion": draws["log_dispersion"].exp()}
