"""The samples of one run, or of several runs of one target."""

import copy
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sgmcmc.errors import SettingError, StoreError, check_count
from sgmcmc.functional import Tensors, evaluating, in_pieces, moved_to, over_samples
from sgmcmc.model.likelihoods import Categorical, Likelihood, Normal
from sgmcmc.posterior.predictions import ClassAverage, ClassPrediction, NormalAverage, NormalPrediction
from sgmcmc.runs.files import runs_in
from sgmcmc.runs.store import Reader

if TYPE_CHECKING:
    from sgmcmc.posterior.serving import PosteriorModule


class Posterior:
    """Nothing is read until it is asked for, and nothing that is read is executed."""

    def __init__(self, runs: list[Reader]) -> None:
        self.runs = runs
        self._draws = range(min(run.count for run in runs))
        self.num_chains = sum(run.manifest["chains"] for run in runs)
        self.finished = all(run.count >= run.manifest["draws"] for run in runs)
        self.target: dict[str, Any] = runs[0].manifest["target"]

    @classmethod
    def load(cls, *directories: str | os.PathLike[str]) -> "Posterior":
        """Open run folders, or folders of runs. Several runs pool as chains, cut to the shortest."""
        runs = [Reader(run) for directory in directories for run in runs_in(Path(directory))]
        if not runs:
            raise SettingError("Posterior.load needs at least one run folder.")
        _check_poolable(runs)
        posterior = cls(runs)
        for run in runs:
            if run.count < run.manifest["draws"]:
                message = f"{run.directory} is unfinished: it has {run.count} of {run.manifest['draws']} draws."
                warnings.warn(message, stacklevel=2)
            elif run.count > posterior.num_draws:
                message = f"Pooling uses the first {posterior.num_draws} of {run.directory}'s {run.count} draws."
                warnings.warn(message, stacklevel=2)
        return posterior

    @property
    def num_draws(self) -> int:
        """For each chain."""
        return len(self._draws)

    @property
    def names(self) -> list[str]:
        """The sampled tensors."""
        return list(self.target["parameters"])

    @property
    def quantities(self) -> list[str]:
        """What else was stored with each draw, such as `sigma`, named coefficients and Gibbs precisions."""
        return list(self.runs[0].manifest["quantities"])

    @property
    def steps(self) -> Tensor:
        """The number of transitions behind each draw: [chain, draw]."""
        return self._column("draw/step")

    def draws(self, name: str) -> Tensor:
        """A tensor of `names` or a quantity of `quantities`: [chain, draw, *shape]."""
        if name in self.quantities:
            return self._column(f"quantity/{name}")
        # A BayesianModule's tensors also answer to the names that they have in its network.
        for full_name in (name, f"network.{name}"):
            if full_name in self.names:
                return self._column(f"parameter/{full_name}")
        raise SettingError(f"Nothing named {name!r} was sampled. There are: {', '.join(self.names + self.quantities)}.")

    def scalars(self) -> dict[str, Tensor]:
        """Each number of a small model by name, [chain, draw]. Named coefficients stand in for raw weights."""
        tensors = {name: self.draws(name) for name in self.quantities if not name.startswith("precision/")}
        if sum(tensor[0, 0].numel() for tensor in tensors.values()) < sum(
            map(math.prod, self.target["parameters"].values())
        ):
            raw = [name for name in self.names if name != "likelihood.log_sigma"]
            tensors = {name.removeprefix("network."): self.draws(name) for name in raw} | tensors
        return {
            f"{name}[{','.join(map(str, index))}]" if tensor[0, 0].numel() > 1 else name: tensor[(..., *index)]
            for name, tensor in tensors.items()
            for index in np.ndindex(tensor.shape[2:])
        }

    def thinned(self, samples: int) -> "Posterior":
        """At most so many samples in all: evenly spaced draws of every chain, up to the last."""
        check_count("samples, at least one for each chain,", samples, least=self.num_chains)
        self._check_not_empty()
        thinner, stride = copy.copy(self), -(-self.num_draws // (samples // self.num_chains))
        thinner._draws = self._draws[(self.num_draws - 1) % stride :: stride]
        return thinner

    def as_module(self, module: nn.Module, likelihood: Likelihood | None = None) -> "PosteriorModule":
        """A LightningModule that holds every sample and predicts with their average; thin a large posterior first."""
        from sgmcmc.posterior.serving import PosteriorModule

        self._check_not_empty()
        rename, groups = self._names_in(module), []
        for run in self.runs:
            groups += [(run.fixed(), group) for group in run.states(self._draws)]
        varying = {name for _, group in groups for name in group}
        samples = {
            name: torch.cat(
                [
                    group[name] if name in group else fixed[name].expand(len(group[self.names[0]]), *fixed[name].shape)
                    for fixed, group in groups
                ]
            )
            for name in sorted(varying)
        }
        wrapped = PosteriorModule(module, _likelihood_of(module, likelihood), moved_to(module, rename(samples)))
        wrapped.module.load_state_dict(rename(groups[0][0]), strict=False)
        return wrapped

    def outputs(self, module: nn.Module, inputs: Any) -> Tensor:
        """`module(inputs)` in evaluation mode under each sample: [chain, draw, *output shape]."""
        parts: dict[Reader, list[Tensor]] = {run: [] for run in self.runs}
        for run, outputs in self.evaluate(module, _batches(module, inputs), module):
            parts[run].append(torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0])
        return torch.cat([torch.cat(part).unflatten(0, (self.num_draws, -1)) for part in parts.values()], 1).transpose(
            0, 1
        )

    def predict(
        self,
        module: nn.Module,
        inputs: Any,
        likelihood: Likelihood | None = None,
        quantiles: Sequence[float] = (0.05, 0.5, 0.95),
    ) -> ClassPrediction | NormalPrediction:
        """The equally weighted average of the samples' predictive distributions. A BayesianModule knows its own
        likelihood. `quantiles` are for regression.
        """
        chosen = _likelihood_of(module, likelihood)
        average = NormalAverage(chosen, quantiles) if isinstance(chosen, Normal) else ClassAverage()
        batches = _batches(module, inputs)
        for _, moments in self.evaluate(module, batches, lambda batch: chosen.moments(module(batch))):
            average.add(torch.cat(moments, 1))
        return average.result()

    def to_arviz(self) -> Any:
        """All the draws, in memory, as the `posterior` group of an ArviZ DataTree."""
        from arviz_base import from_dict

        # A slash would be read as a path in the tree.
        return from_dict(
            {"posterior": {n.replace("/", ":"): self.draws(n).numpy() for n in self.names + self.quantities}}
        )

    def evaluate(
        self, module: nn.Module, batches: list[Any], function: Callable[[Any], Any]
    ) -> Iterator[tuple[Reader, list[Any]]]:
        """`function(batch)` for every batch, stacked over a group of samples at a time. Reads each sample once."""
        self._check_not_empty()
        rename, rows = self._names_in(module), sum(map(_rows, batches))
        for run in self.runs:
            fixed = moved_to(module, rename(run.fixed()))
            for group in run.states(self._draws):
                samples = moved_to(module, rename(group))
                with evaluating(module):
                    results = over_samples(module, samples, fixed, lambda: list(map(function, batches)), rows)
                yield run, results

    def _names_in(self, module: nn.Module) -> Callable[[Tensors], Tensors]:
        """Stored names as the module has them: it is the one that was sampled, or that one's network."""
        shapes = {
            name: list(tensor.shape)
            for name, tensor in module.state_dict(keep_vars=True).items()
            if torch.is_tensor(tensor)
        }
        prefix = "network." if self.names[0].startswith("network.") and self.names[0] not in shapes else ""
        for name, shape in self.target["parameters"].items():
            own = shapes.get(name.removeprefix(prefix))
            if own != shape and name.startswith(prefix):
                found = "it has no such tensor" if own is None else f"its own has shape {own}"
                raise SettingError(f"This is not the module that was sampled: {name} has shape {shape}, and {found}.")
        return lambda tensors: {
            name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)
        }

    def _column(self, key: str) -> Tensor:
        self._check_not_empty()
        columns = [run.column(key)[self._draws.start : self._draws.stop : self._draws.step] for run in self.runs]
        if key.startswith("draw/"):
            columns = [
                c.unsqueeze(1).expand(-1, run.manifest["chains"]) for c, run in zip(columns, self.runs, strict=True)
            ]
        return torch.cat(columns, 1).transpose(0, 1)

    def _check_not_empty(self) -> None:
        for run in self.runs:
            if not run.count:
                raise StoreError(f"{run.directory} has no samples yet: resume it.")

    def __repr__(self) -> str:
        state = "" if self.finished else ", unfinished"
        return f"Posterior({self.num_chains} chains × {self.num_draws} draws of {len(self.names)} tensors{state})"


def _likelihood_of(module: nn.Module, given: Likelihood | None) -> Categorical | Normal:
    own = getattr(module, "likelihood", None)
    chosen = own if isinstance(own, Likelihood) else given
    if not isinstance(chosen, Categorical | Normal):
        raise SettingError("To predict, pass likelihood=Categorical() or likelihood=Normal(sigma).")
    if chosen is not own and list(chosen.parameters()):
        raise SettingError("This module has no sampled sigma: give a known one, as in Normal(sigma=0.5).")
    return chosen


def _batches(module: nn.Module, inputs: Any) -> list[Any]:
    inputs = moved_to(module, inputs)
    return in_pieces(inputs) if isinstance(inputs, Tensor) and inputs.ndim and len(inputs) else [inputs]


def _rows(batch: Any) -> int:
    return next((max(len(leaf), 1) for leaf in tree_leaves(batch) if torch.is_tensor(leaf) and leaf.ndim), 1)


def _check_poolable(runs: list[Reader]) -> None:
    first = runs[0]
    seen: dict[str, Reader] = {}
    for run in runs:
        for key, value in first.manifest["target"].items():
            other = run.manifest["target"].get(key)
            if other != value:
                raise StoreError(
                    f"{first.directory} and {run.directory} sample different targets, so they cannot be "
                    f"pooled: {key} is {value} in one and {other} in the other."
                )
        if (twin := seen.setdefault(run.manifest["id"], run)) is not run:
            raise StoreError(f"{twin.directory} and {run.directory} are the same run: give it once.")
