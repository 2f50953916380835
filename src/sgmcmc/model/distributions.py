"""Using any torch distribution inside a step: its support as a bijection, and its density with no branch on a value."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, Transform, biject_to, constraints, transforms
from torch.distributions.utils import lazy_property
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sgmcmc.errors import SettingError

_VALIDATION = threading.RLock()


@contextmanager
def unvalidated() -> Iterator[None]:
    """torch's validation branches on values, which cannot be batched or recorded. `log_density` stands in for it."""
    with _VALIDATION:
        before = Distribution._validate_args
        Distribution.set_default_validate_args(False)
        try:
            yield
        finally:
            Distribution.set_default_validate_args(before)


class CholeskyOrNan(TorchFunctionMode):
    """A covariance that is not positive definite gives NaN, so that a wild proposal is rejected and ends no run."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is not torch.linalg.cholesky:
            return function(*arguments, **keywords or {})
        root, failed = torch.linalg.cholesky_ex(*arguments, **keywords or {})
        return torch.where(failed[..., None, None] > 0, math.nan, root)


def log_density(distribution: Distribution, value: Tensor) -> Tensor:
    """`log_prob`, and −∞ wherever the value or an argument is out of range: torch's may be finite there."""
    core = elementwise(distribution)
    given = arguments(core)  # Before `log_prob` computes the lazy ones.
    with unvalidated():
        density = distribution.log_prob(value)
    checks: list[tuple[Any, Tensor]] = [(core.support, value)] if _defines(core, "support") else []
    checks += [(core.arg_constraints[name], tensor) for name, tensor in given.items()]
    for constraint, tensor in checks:
        # Checks of whole matrices branch; a matrix that cannot be factored gives NaN.
        if constraint is not constraints.real and not constraints.is_dependent(constraint) and constraint.event_dim < 2:
            valid = constraint.check(tensor)
            valid = valid.flatten(density.ndim).all(-1) if valid.ndim > density.ndim else valid
            density = torch.where(valid, density, -math.inf)
    return density


def arguments(distribution: Distribution) -> dict[str, Tensor]:
    """Those that it was given: of probabilities and logits, the other one is computed when first asked for."""
    names = distribution.arg_constraints if _defines(distribution, "arg_constraints") else {}
    lazy = {"probs", "logits"} | {n for n in names if isinstance(getattr(type(distribution), n, None), lazy_property)}
    found = {
        name: getattr(distribution, name, None) for name in names if name in vars(distribution) or name not in lazy
    }
    return {name: value for name, value in found.items() if torch.is_tensor(value)}


def drawn(distribution: Distribution, shape: tuple[int, ...] = ()) -> Tensor:
    try:
        return distribution.sample(shape)
    except NotImplementedError:
        name = type(distribution).__name__
        raise SettingError(f"Predictions need draws from the likelihood: give {name} a sample() method.") from None


def elementwise(distribution: Distribution) -> Distribution:
    """What is inside any `Independent`."""
    return elementwise(distribution.base_dist) if isinstance(distribution, distributions.Independent) else distribution


def bijection_onto(distribution: Distribution) -> Transform | None:
    """From all real numbers onto the distribution's support, or None if that is all of them."""
    core = elementwise(distribution)
    if type(core).support is distributions.TransformedDistribution.support:
        # Its stated support is all that its last transform can reach, which may be far more than it does.
        assert isinstance(core, distributions.TransformedDistribution)
        inner = bijection_onto(core.base_dist)
        if inner or _innermost(core.support) is not constraints.real:
            return transforms.ComposeTransform([*filter(None, [inner]), *core.transforms])
    if isinstance(core, distributions.VonMises):  # Its density repeats along the whole line.
        return biject_to(constraints.interval(core.loc - math.pi, core.loc + math.pi))
    support = _innermost(core.support) if _defines(core, "support") else constraints.real
    if isinstance(core, distributions.MixtureSameFamily):
        support = _covering(support, core)
    if support is constraints.positive_definite:
        return _PositiveDefinite()
    try:
        return None if support is constraints.real else biject_to(support)
    except NotImplementedError:
        raise SettingError(
            f"{type(core).__name__} cannot be a prior: gradients cannot move a parameter within {support}. "
            "Sum a discrete parameter out of the model."
        ) from None


def _covering(support: Any, mixture: distributions.MixtureSameFamily) -> Any:
    """The components' support. Bounds that differ from one to the next would leave gaps or jumps in the density."""
    bounds = {name: torch.as_tensor(bound) for name, bound in vars(support).items() if name.endswith("_bound")}
    if any(bound.ndim and (bound != bound.flatten()[0]).any() for bound in bounds.values()):
        raise SettingError(f"{type(mixture).__name__} can be a prior only if its components have one support.")
    if not any(bound.ndim for bound in bounds.values()):
        return support
    return type(support)(**{name: bound.flatten()[0] for name, bound in bounds.items()})


def _innermost(support: Any) -> Any:
    return _innermost(support.base_constraint) if hasattr(support, "base_constraint") else support


def _defines(distribution: Distribution, name: str) -> bool:
    try:
        return getattr(distribution, name) is not None
    except NotImplementedError:
        return False


class _PositiveDefinite(Transform):
    """n(n + 1)/2 numbers to L·Lᵀ: the logarithms of L's diagonal, then what lies below it."""

    domain, codomain, bijective = constraints.real_vector, constraints.positive_definite, True

    def _call(self, free: Tensor) -> Tensor:
        size = math.isqrt(2 * free.shape[-1])
        places = torch.zeros(size, size, dtype=torch.long)
        places[tuple(torch.tril_indices(size, size, -1))] = torch.arange(1, free.shape[-1] - size + 1)
        below = functional.pad(free[..., size:], (1, 0))[..., places.to(free.device)]
        root = below + free[..., :size].exp().diag_embed()
        return root @ root.mT

    def _inverse(self, matrix: Tensor) -> Tensor:
        size = matrix.shape[-1]
        root, (rows, columns) = torch.linalg.cholesky_ex(matrix).L, torch.tril_indices(size, size, -1)
        return torch.cat([root.diagonal(dim1=-2, dim2=-1).log(), root[..., rows, columns]], -1)

    def log_abs_det_jacobian(self, free: Tensor, matrix: Tensor) -> Tensor:
        size = matrix.shape[-1]
        return size * math.log(2) + (free[..., :size] * torch.arange(size + 1, 1, -1, device=free.device)).sum(-1)
