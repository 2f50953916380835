"""What a module's layers say about it: which are sampled, which are random, and whether its weights have meaning."""

import math
from collections.abc import Collection, Sequence
from itertools import permutations

from torch import nn
from torch.nn.parameter import is_lazy

from sgmcmc.errors import SettingError
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.prior_choice import matches

MOST_JUDGED = 5000  # Up to this many parameters with no hidden units, each is reported by name and judged.
_TABLES = (nn.Embedding, nn.EmbeddingBag)


def freeze_others(module: nn.Module, patterns: Sequence[str] | None) -> list[nn.Parameter]:
    """Freeze the parameters that match no pattern, and return them. Any name of a tied one counts."""
    if patterns is None:
        return []
    named = list(module.named_parameters(remove_duplicate=False))
    chosen = {id(parameter) for name, parameter in named if any(matches(name, p) for p in patterns)}
    if isinstance(module, BayesianModule):  # Frozen, a noise level would stay at an arbitrary 1.
        chosen |= set(map(id, module.likelihood.parameters()))
    others = [p for p in module.parameters() if p.requires_grad and id(p) not in chosen and not is_lazy(p)]
    for parameter in others:
        parameter.requires_grad_(False)
    return others


def check_selection(module: nn.Module, patterns: Sequence[str] | None) -> None:
    names = [name for name, p in module.named_parameters(remove_duplicate=False) if p.requires_grad]
    for pattern in patterns or ["*"]:
        if not any(matches(name, pattern) for name in names):
            known = [name for name, _ in module.named_parameters()]
            raise SettingError(
                f"parameters={pattern!r} matches no parameter that requires a gradient. "
                f"The module's last ones are: {', '.join(known[-6:]) or 'none'}."
            )


def frozen_norms(module: nn.Module, inside_frozen: bool = False) -> list[nn.Module]:
    """Layers with running statistics whose parameters are frozen; or, having none, their container's."""
    trainable = [parameter.requires_grad for parameter in module.parameters()]
    frozen = not any(trainable) if trainable else inside_frozen
    own = [module] if frozen and getattr(module, "track_running_stats", False) else []
    return own + [norm for child in module.children() for norm in frozen_norms(child, frozen)]


def random_layers(module: nn.Module) -> list[str]:
    """The kinds of layer that make a datum's training loss random, or make it depend on its batch."""
    frozen = frozen_norms(module)
    kinds = set()
    for layer in module.modules():
        if layer.training and isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0:
            kinds.add("dropout")
        elif layer.training and isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer not in frozen:
            kinds.add("BatchNorm")
    return sorted(kinds)


def has_hidden_units(module: nn.Module, excepted: Collection[str] = ()) -> bool:
    """Whether one sampled matrix may feed several numbers to another. Such weights mean nothing one by one."""
    skipped = {id(parameter) for name, parameter in module.named_parameters() if name in excepted}
    sides = {
        id(parameter): _sides(layer, parameter)
        for layer in module.modules()
        for parameter in layer.parameters(recurse=False)
        if parameter.requires_grad and parameter.ndim > 1 and id(parameter) not in skipped
    }
    pairs = permutations(sides.values(), 2)
    return any(width > 1 and width in takes for (gives, _), (_, takes) in pairs for width in gives)


def _sides(layer: nn.Module, parameter: nn.Parameter) -> tuple[Collection[int], Collection[int]]:
    """The widths that a matrix may give, and those that it may take."""
    if isinstance(layer, _TABLES):
        return parameter.shape[1:], parameter.shape[1:]
    if not any(kind.__module__.startswith("torch.nn") for kind in type(layer).__mro__[:-2]):
        return parameter.shape, parameter.shape  # A bare parameter may lie either way.
    return parameter.shape[:1], range(math.prod(parameter.shape[1:]) + 1)  # Its input may be several, joined.


def is_deep(module: nn.Module) -> bool:
    """Whether weight matrices feed one another, unlike those of a regression or tables of latent factors."""
    layers = [layer for layer in module.modules() if not isinstance(layer, _TABLES)]
    return sum(any(p.ndim > 1 and p.requires_grad for p in layer.parameters(False)) for layer in layers) > 1
