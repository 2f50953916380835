"""The samples of one run, or of several runs of one target."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sgmcmc.errors import SettingError, StoreError
from sgmcmc.files import runs_in
from sgmcmc.functional import Tensors, evaluating, in_pieces, moved_to, over_samples
from sgmcmc.likelihoods import Likelihood
from sgmcmc.posterior.predictions import ClassPrediction, NormalPrediction, averager
from sgmcmc.store import Reader


class Posterior:
    """Nothing is read until it is asked for, and nothing that is read is executed."""

    def __init__(self, runs: list[Reader]) -> None:
        self.runs = runs
        self.num_draws = min(run.count for run in runs)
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
        own = getattr(module, "likelihood", None)
        chosen = own if isinstance(own, Likelihood) else likelihood
        average = averager(chosen, quantiles)
        assert chosen
        if chosen is not own and list(chosen.parameters()):
            raise SettingError("This module has no sampled sigma: give a known one, as in Normal(sigma=0.5).")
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
        rename = self._names_in(module)
        for run in self.runs:
            fixed = moved_to(module, rename(run.fixed()))
            for group in run.states(stop=self.num_draws):
                samples = moved_to(module, rename(group))
                with evaluating(module):
                    results = [
                        over_samples(module, samples, fixed, lambda: function(batch), _rows(batch))  # noqa: B023
                        for batch in batches
                    ]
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
        columns = [run.column(key)[: self.num_draws] for run in self.runs]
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
