"""Whether a module's training loss can be read as a mean negative log-likelihood."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from sgmcmc.errors import SettingError
from sgmcmc.seeds import preserved_randomness

_ERROR_LOSSES = ("MseLoss", "SmoothL1Loss", "HuberLoss", "L1Loss")
_TRANSPARENT = ("ToCopy", "View", "Squeeze", "Unsqueeze", "Clone", "Alias")


def check_loss(trainer: Any, module: Any, batch: Any, size: int) -> str | None:
    """Refuse a summed loss or a bare error. Returns a note for the plan if the check could not be made.

    A mean is the same on a batch as on that batch twice over. The trial runs on a copy of the module that
    shares only its parameters, so that its buffers, metrics and lists see nothing.
    """
    rows = torch.arange(max(min(size, 2), size // 2))
    try:
        trial = copy.deepcopy(module, {id(shared): shared for shared in (trainer, *module.parameters())})
        trial.trainer, trial.log, trial.log_dict = trainer, _ignore, _ignore
        trial.eval()
        with preserved_randomness(), trainer.precision_plugin.train_step_context():
            once = _loss(trial, _take(batch, rows, size))
            bare = any(map(_is_bare_error, _terms(once.grad_fn)))
            with torch.no_grad():
                again, twice = (_loss(trial, _take(batch, r, size)).item() for r in (rows, rows.repeat(2)))
        first = once.item()
    except Exception as error:  # The module may need what a trial cannot give it; its own faults come next.
        return f"The loss could not be checked ({type(error).__name__}): make sure that it is a mean NLL."
    if bare:
        raise SettingError(
            "The training loss is a bare mean squared or absolute error, which implies a noise level that nobody "
            "chose. Return the negative log-likelihood: mse / (2 * sigma**2) for a known noise sd sigma. "
            "Or use BayesianModule(network, Normal()), which samples sigma too."
        )
    random_part = 10 * abs(again - first)
    if abs(twice - first) > 0.02 * abs(first) + 1e-5 + random_part and (
        not random_part or abs(twice / first - 2) < 0.2
    ):
        raise SettingError(
            f"The training loss is summed over the batch: it goes from {first:.4g} to {twice:.4g} when the batch is "
            "repeated. The chain would be too cold. Return the mean over the batch (reduction='mean')."
        )
    return None


def _ignore(*arguments: Any, **keywords: Any) -> None:
    pass


def _loss(module: Any, batch: Any) -> Tensor:
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    output = module.training_step(batch, 0) if takes_index else module.training_step(batch)
    return output if isinstance(output, Tensor) else output["loss"]


def _take(batch: Any, rows: Tensor, size: int) -> Any:
    taken = []

    def take(value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim and len(value) == size:
            taken.append(value)
            return value[rows]
        return value

    part = tree_map(take, dict(batch) if hasattr(batch, "keys") and not isinstance(batch, dict) else batch)
    if not taken:
        raise TypeError("no tensor has the batch as its first axis")
    return part


def _kind(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def _inputs(node: Any) -> list[Any]:
    """The operations that feed this one, looking through those that change no value."""
    nodes = [child for child, _ in node.next_functions if child is not None]
    return [leaf for child in nodes for leaf in (_inputs(child) if _kind(child) in _TRANSPARENT else [child])]


def _terms(node: Any) -> Iterator[Any]:
    if _kind(node) in ("Add", *_TRANSPARENT):
        for child in _inputs(node):
            yield from _terms(child)
    else:
        yield node


def _is_bare_error(node: Any) -> bool:
    """A mean of squares or absolute values of a difference, with no factor anywhere."""
    if _kind(node) in _ERROR_LOSSES:
        return True
    return _kind(node) == "Mean" and any(
        _kind(child) in _ERROR_LOSSES
        or (_kind(child) in ("Pow", "Abs") and any(_kind(inner) in ("Sub", "Rsub") for inner in _inputs(child)))
        for child in _inputs(node)
    )
