"""Which prior a module has, and which part of it covers each tensor."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from sgmcmc.errors import SettingError
from sgmcmc.functional import Tensors
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.distribution_priors import PriorLike, by_pattern
from sgmcmc.model.priors import Flat, Prior


@dataclass
class Group:
    """Tensors under one prior. `gaussian` holds each one's mean and precision, if the prior has that form."""

    prior: Prior
    names: list[str]
    gaussian: dict[str, Any] | None


def matches(name: str, pattern: str) -> bool:
    """A tensor also answers to its name in a BayesianModule's network, and to its name before torch.compile."""
    plain = name.replace("_orig_mod.", "")
    return any(fnmatchcase(each, pattern) for own in (name, plain) for each in (own, own.removeprefix("network.")))


def own_terms(module: nn.Module) -> list[Any]:
    if not isinstance(module, BayesianModule):
        return log_prior_methods(module)
    return [*log_prior_methods(module), module.likelihood.log_prior]


def log_prior_methods(module: nn.Module) -> list[Any]:
    """The module's, or else its network's."""
    owners = [module, module.network] if isinstance(module, BayesianModule) else [module]
    methods = [method for owner in owners if callable(method := getattr(owner, "log_prior", None))]
    if methods[1:] and not _calls(methods[0], methods[1]):
        raise SettingError("There are two priors, the module's log_prior() and its network's: remove one.")
    return methods[:1]


def _calls(outer: Any, inner: Any) -> bool:
    return inner.__name__ in getattr(getattr(outer, "__code__", None), "co_names", ())


def choose_prior(module: nn.Module, given: PriorLike | None, default: Prior) -> tuple[dict[str, Prior], str]:
    """The priors by pattern, and the plan's words for them."""
    own, methods = getattr(module, "prior", None), log_prior_methods(module)
    meant = isinstance(module, BayesianModule) or isinstance(own, Prior)  # Elsewhere it may be a latent variable's.
    of_network = getattr(module.network, "prior", None) if isinstance(module, BayesianModule) else None
    sources = {
        "Sampler(prior=)": given,
        "the module's prior": own if meant else None,
        "the network's prior": of_network if isinstance(of_network, Prior) else None,
        "the module's log_prior()": Flat() if methods else None,
    }
    found: dict[str, Any] = {source: prior for source, prior in sources.items() if prior is not None}
    if len(found) > 1:
        raise SettingError(f"There are two priors, {' and '.join(found)}: remove one.")
    if methods:
        with torch.enable_grad():
            if not getattr(methods[0](), "requires_grad", False):
                raise SettingError("log_prior() must return a tensor computed from the parameters, with its gradient.")
        return by_pattern(Flat()), "the module's log_prior()"
    if not found:
        _refuse_unused_priors(module)
    chosen = next(iter(found.values()), default)
    patterns = by_pattern(chosen)
    text = "; ".join(f"{pattern}: {prior}" for pattern, prior in patterns.items())
    return patterns, text.removeprefix("*: ") if len(patterns) == 1 else text


def _refuse_unused_priors(module: nn.Module) -> None:
    """The default must not stand in for something that looks like the user's prior."""
    cure = "If it is something else, name the prior, as in Sampler(prior=Gaussian(1.0))."
    for name, part in module.named_modules():
        own = getattr(part, "prior", None)
        if isinstance(own, Prior | Distribution | Mapping) or (callable(own) and not isinstance(own, nn.Module)):
            owner = name or "The module"
            raise SettingError(f"{owner} has a `prior`. If it is the parameters', pass it as Sampler(prior=). {cure}")
        if callable(getattr(part, "log_prior", None)) and part is not getattr(module, "likelihood", None):
            raise SettingError(f"{name} has a log_prior(). To use it, call it from the module's log_prior(). {cure}")


def _claims(module: nn.Module, patterns: dict[str, Prior]) -> list[tuple[Prior, set[str]]]:
    """Each prior with the tensors that it could cover. A tied tensor goes by its first name, and matches by any."""
    first_names = {id(parameter): name for name, parameter in module.named_parameters()}
    named = [(name, first_names[id(p)]) for name, p in module.named_parameters(remove_duplicate=False)]
    claims: list[tuple[Prior, set[str]]] = []
    if isinstance(module, BayesianModule) and module.likelihood.log_prior() is not None:
        own = {first_names[id(parameter)] for parameter in module.likelihood.parameters()}
        named = [(name, first) for name, first in named if first not in own]
        claims.append((Flat(), own))
    for pattern, prior in patterns.items():
        matched = {first for name, first in named if matches(name, pattern)}
        if pattern != "*" and not matched:
            known = ", ".join(name.removeprefix("network.") for name, _ in named[:12])
            raise SettingError(
                f"The prior's pattern {pattern!r} matches no parameter; they begin with {known}. "
                "A named likelihood takes the prior of its own parameter itself, as in Normal(sigma=HalfCauchy(1))."
            )
        if pattern != "*" and matched <= set().union(*(names for _, names in claims)):
            raise SettingError(
                f"The prior's pattern {pattern!r} comes after others that take all its tensors: put it first."
            )
        claims.append((prior, matched))
    return claims


def grouped(module: nn.Module, patterns: dict[str, Prior], values: Tensors) -> list[Group]:
    """The first pattern that matches any of a tensor's names wins."""
    left, groups = list(values), []
    for prior, claimed in _claims(module, patterns):
        if names := [name for name in left if name in claimed]:
            left = [name for name in left if name not in claimed]
            prior = _on_device(prior, values[names[0]].device)
            covered = [name for name, _ in module.named_parameters() if name in claimed]
            groups.append(Group(prior, names, prior.gaussian_forms({name: values[name] for name in names}, covered)))
    if left:
        missing = ", ".join(name.removeprefix("network.") for name in left[:12])
        raise SettingError(f"No pattern of the prior matches {missing}. Add one, or '*' for all the rest.")
    return groups


def _on_device(value: Any, device: torch.device) -> Any:
    """A copy of a prior or a distribution whose tensors are on the device."""
    if isinstance(value, Tensor):
        return value.to(device)
    if device.type != "cpu" and isinstance(value, Prior | Distribution):
        value = copy.copy(value)
        vars(value).update({name: _on_device(part, device) for name, part in vars(value).items()})
    return value
