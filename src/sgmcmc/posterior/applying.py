"""Running a module under each stored sample."""

import re
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from sgmcmc.errors import SettingError
from sgmcmc.functional import Tensors, evaluating, in_pieces, like_own, moved_to, over_samples
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.distributions import unvalidated
from sgmcmc.model.likelihoods import Likelihood, LikelihoodLike, likelihood_of
from sgmcmc.runs.store import Reader
from sgmcmc.seeds import Seeds


def under_samples(
    runs: list[Reader],
    draws: range,
    module: nn.Module,
    batches: list[Any],
    function: Callable[[Any], Any],
    seed: int = 0,
) -> Iterator[tuple[Reader, list[Any]]]:
    """`function(batch)` for every batch, stacked over a group of samples at a time. Reads each sample once."""
    rename, rows = renaming(runs[0], module), sum(map(_rows, batches))
    seeds, groups = Seeds(seed, "predictive draws"), count()
    for run in runs:
        fixed = rename(run.fixed())
        for group in run.states(draws):
            with evaluating(module):
                torch.manual_seed(seeds[next(groups)])  # Predictive draws repeat, and differ from group to group.
                results = over_samples(module, rename(group), fixed, lambda: list(map(function, batches)), rows)
            yield run, results


def renaming(run: Reader, module: nn.Module) -> Callable[[Tensors], Tensors]:
    """Stored tensors as the module has them: it is the one that was sampled, or that one's network."""
    sampled = run.manifest["target"]["parameters"]
    shapes = {name: list(t.shape) for name, t in module.state_dict(keep_vars=True).items() if torch.is_tensor(t)}
    first = next(iter(sampled))
    prefix = "network." if first.startswith("network.") and first not in shapes else ""
    for name, shape in sampled.items():
        own = shapes.get(name.removeprefix(prefix))
        if own != shape and name.startswith(prefix):
            found = "it has no such tensor" if own is None else f"its own has shape {own}"
            raise SettingError(f"This is not the module that was sampled: {name} has shape {shape}, and {found}.")
    return lambda tensors: like_own(
        module, {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    )


def needed_likelihood(run: Reader, module: nn.Module, given: LikelihoodLike | None) -> Likelihood:
    if (chosen := likelihood_of(module, given)) is None:
        raise SettingError(
            "A run stores no code, so predicting needs the likelihood: pass the BayesianModule that was sampled, or "
            "likelihood= such as Categorical(), Normal(sigma) or your function."
        )
    sampled = run.manifest["target"].get("likelihood")
    if sampled and re.sub(r"dim=-?\d", "", repr(chosen)) != re.sub(r"dim=-?\d", "", sampled):
        raise SettingError(f"This is not the model that was sampled: its likelihood is {chosen}, and was {sampled}.")
    return chosen


def predictive(module: nn.Module, likelihood: Likelihood, inputs: Any) -> Distribution:
    """With the rows as its first axis, also where they all have one distribution."""
    if isinstance(module, BayesianModule):
        found = module.predictive(inputs)
    else:
        output = module(inputs)
        with unvalidated():
            found = likelihood.distribution(output)
    if found.batch_shape not in [(), (1,)] or found.batch_shape == (_rows(inputs),):
        return found
    with unvalidated():
        return found.expand((_rows(inputs),))


def input_batches(module: nn.Module, inputs: Any) -> list[Any]:
    """Of a tensor or an array, in pieces; of a DataLoader, each batch without its targets; or else all as one."""
    if isinstance(inputs, DataLoader):
        return [moved_to(module, batch[0] if isinstance(batch, list | tuple) else batch) for batch in inputs]
    inputs = moved_to(module, inputs)
    return in_pieces(inputs) if isinstance(inputs, Tensor) and inputs.ndim and len(inputs) else [inputs]


def scored_batches(module: nn.Module, data: Any) -> list[tuple[Any, Tensor]]:
    """Of a loader of (input, target) batches, or of one such pair."""
    pairs = [data] if isinstance(data, tuple) else list(data)
    if not pairs or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise SettingError("To be scored, the data must be a pair (inputs, targets), or a loader of such batches.")
    batches: list[tuple[Any, Tensor]] = []
    device = next(module.parameters()).device
    for inputs, targets in pairs:
        pieces, targets = input_batches(module, inputs), torch.as_tensor(targets, device=device)
        batches += zip(pieces, targets.split(len(pieces[0])) if pieces[1:] else [targets], strict=True)
    return batches


def _rows(batch: Any) -> int:
    return next((max(len(leaf), 1) for leaf in tree_leaves(batch) if torch.is_tensor(leaf) and leaf.ndim), 1)
