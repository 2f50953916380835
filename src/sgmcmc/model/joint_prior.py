"""A module's whole prior, and the map from the free numbers that a chain moves to the module's own values."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.distributions import Transform

from sgmcmc.errors import SettingError
from sgmcmc.functional import Tensors, refuse_stray_parameters
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.distribution_priors import PriorLike
from sgmcmc.model.distributions import unvalidated
from sgmcmc.model.prior_choice import Group, choose_prior, grouped, own_terms
from sgmcmc.model.priors import Gaussian, Prior

EDGE = 15  # In a simplex or a matrix, a free number beyond this stands for a value on the boundary.


class JointPrior:
    """`start` holds the free numbers of the module's present values.

    Free numbers are unconstrained. `is_identity` says that they are the values themselves, `is_gaussian` that all the
    priors have a Gaussian form, and `is_plain` that both hold and the module computes no prior of its own.
    An embedding's padding row is no parameter, so with `hold_padding` it has no free numbers.
    """

    def __init__(
        self, module: nn.Module, given: PriorLike | None, hold_padding: bool = True, default: Prior | None = None
    ) -> None:
        self.module, self._own_terms = module, own_terms(module)
        patterns, self.text = choose_prior(module, given, default or Gaussian())
        self._prefix = "network." if isinstance(module, BayesianModule) else ""
        values = {name: p.detach() for name, p in module.named_parameters() if p.requires_grad}
        self._frozen = {name: p.detach() for name, p in module.named_parameters() if name not in values}
        self.padding = _padding_rows(module) if hold_padding else {}
        values = {name: self._unpadded(name, value) for name, value in values.items()}
        self.groups = grouped(module, patterns, values)
        self._group_of = {name: group for group in self.groups for name in group.names}
        self.constrained: set[str] = set()
        self.start = self.present()
        self.is_gaussian = all(group.gaussian for group in self.groups)
        self.is_identity = not (self.constrained or self.padding)
        self.is_plain = self.is_gaussian and self.is_identity and not torch.is_tensor(self.own_log_prior())
        trial = {name: free.clone().requires_grad_() for name, free in self.start.items()}
        with torch.enable_grad():
            cure = "write it as a function of the parameters, such as lambda p: Normal(p['mu'], 1)"
            refuse_stray_parameters(self.values(trial)[1], trial.values(), module, "prior", cure)

    def values(self, free: Tensors, temperature: float = 1.0, density: bool = True) -> tuple[Tensors, Tensor | float]:
        """The module's values, and the log density of the priors that have no Gaussian form.

        The Jacobian is multiplied by T, so that exp(−U / T) is the law of the values themselves.
        """
        if self.is_gaussian and self.is_identity:
            return free, 0.0
        lazy = _LazyValues(self, free)
        with unvalidated():
            values = {name: lazy[name] for name in free}
            total = temperature * lazy.log_jacobian
            for group in self.groups if density else []:
                if not group.gaussian:
                    covered = {name.removeprefix(self._prefix): values[name] for name in group.names}
                    total = total + lazy.prior_of(group).log_prob(covered).sum()
        return {name: self._padded(name, value) for name, value in values.items()}, total

    def present(self) -> Tensors:
        """The free numbers of the module's present values. One outside its support, or on its edge, is drawn afresh."""
        values = {name: p.detach() for name, p in self.module.named_parameters() if name in self._group_of}
        return self.inverse(values, redraw_invalid=True)

    def inverse(self, values: Tensors, redraw_invalid: bool = False) -> Tensors:
        lazy = _Inversion(self, {name: self._unpadded(name, value) for name, value in values.items()}, redraw_invalid)
        with unvalidated():
            for name in values:
                lazy[name]  # Asking for a value finds its free numbers.
        return {name: lazy.free[name] for name in values}

    def own_log_prior(self) -> Tensor | float:
        """The part that the module and its likelihood compute themselves, from their present tensors."""
        terms = [value.sum() for term in self._own_terms if torch.is_tensor(value := term())]
        return sum(terms[1:], terms[0]) if terms else 0.0

    def _unpadded(self, name: str, value: Tensor) -> Tensor:
        if name not in self.padding:
            return value
        row = self.padding[name][0]
        return torch.cat([value[:row], value[row + 1 :]])

    def _padded(self, name: str, value: Tensor) -> Tensor:
        if name not in self.padding:
            return value
        row, held = self.padding[name]
        return torch.cat([value[:row], held, value[row:]])


class _LazyValues(Mapping[str, Tensor]):
    """The parameters as a prior's function sees them. Each is computed when asked for, so any order will do."""

    def __init__(self, joint: JointPrior, given: Tensors) -> None:
        self.joint, self.given = joint, given
        self.log_jacobian: Tensor | float = 0.0
        self._values = dict(joint._frozen)
        self._begun: set[str] = set()  # A name that is asked for again before it has a value depends on itself.
        self._priors: dict[int, Prior] = {}

    def __getitem__(self, name: str) -> Tensor:
        full = name if name in self.joint._group_of or name in self._values else self.joint._prefix + name
        if full not in self._values:
            if full not in self.given:
                raise SettingError(f"A prior asks for {name!r}, which is no parameter. There are: {', '.join(self)}.")
            if full in self._begun:
                raise SettingError(f"The prior of {name} depends on {name} itself. Give it a prior of its own.")
            self._begun.add(full)
            bijection = self.prior_of(self.joint._group_of[full]).bijection()
            self._values[full] = self.value(full, bijection)
        return self._values[full]

    def __iter__(self) -> Iterator[str]:
        return (name.removeprefix(self.joint._prefix) for name in [*self.given, *self.joint._frozen])

    def __len__(self) -> int:
        return len(self.given) + len(self.joint._frozen)

    def prior_of(self, group: Group) -> Prior:
        if id(group) not in self._priors:
            self._priors[id(group)] = group.prior.given(self)
        return self._priors[id(group)]

    def value(self, name: str, bijection: Transform | None) -> Tensor:
        free = self.given[name]
        if bijection is None:
            return free
        value = bijection(free)
        self.log_jacobian = self.log_jacobian + bijection.log_abs_det_jacobian(free, value).sum()
        return value.to(free.dtype)


class _Inversion(_LazyValues):
    """Is given the module's values, and collects their free numbers."""

    def __init__(self, joint: JointPrior, given: Tensors, redraw_invalid: bool) -> None:
        super().__init__(joint, given)
        self.redraw_invalid, self.free = redraw_invalid, dict(given)

    def value(self, name: str, bijection: Transform | None) -> Tensor:
        value = self.given[name]
        if bijection is None:
            return value
        self.joint.constrained.add(name)
        try:
            free = bijection.inv(value).to(value.dtype)
        except (RuntimeError, ValueError, IndexError) as error:
            prior = self.prior_of(self.joint._group_of[name])
            raise SettingError(f"The prior {prior} does not fit {name}, of shape {list(value.shape)}.") from error
        if self.redraw_invalid:
            free = _redrawn(free, value, bijection, seed=list(self.given).index(name))
            value = bijection(free).to(value)
        self.free[name] = free
        return value


def _redrawn(free: Tensor, value: Tensor, bijection: Transform, seed: int) -> Tensor:
    """With fresh numbers for each value, or vector, that lies outside the support or on its edge."""
    again, nudged = bijection(free).to(value), bijection(free + 0.1).to(value)
    if again.shape != value.shape:
        raise SettingError(f"A prior's values have shape {list(again.shape)}, and its parameter {list(value.shape)}.")
    # Inside the support, a value survives the round trip. On its edge, a nudge no longer moves it.
    tiny = torch.finfo(value.dtype).tiny * 1e3
    fine = again.isclose(value, rtol=1e-4, atol=1e-6 * (bijection.codomain.event_dim > 0))
    moves = (nudged - again).abs() > tiny
    for _ in range(bijection.codomain.event_dim):
        fine, moves = fine.all(-1), moves.any(-1)
    kept = (fine & moves).view(fine.shape + (1,) * (free.ndim - fine.ndim))
    kept = kept & ((free.abs() < EDGE).all(-1, keepdim=True) if free.ndim > fine.ndim else free.isfinite())
    fresh = 2 * torch.rand(free.shape, generator=torch.Generator().manual_seed(seed)) - 1
    return torch.where(kept, free, fresh.to(free))


def _padding_rows(module: nn.Module) -> dict[str, tuple[int, Tensor]]:
    """Each padding row's place and value, unless another layer shares the table and so trains that row."""
    rows: dict[int, set[int | None]] = {}
    for layer in module.modules():
        for parameter in layer.parameters(recurse=False):
            embeds = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
            rows.setdefault(id(parameter), set()).add(layer.padding_idx if embeds else None)  # type: ignore[arg-type]
    return {
        name: (row, parameter.detach()[row : row + 1].clone())
        for name, parameter in module.named_parameters()
        for row in rows[id(parameter)]
        if parameter.requires_grad and row is not None and len(rows[id(parameter)]) == 1
    }
