"""The samples of one run, or of several runs of one target."""

import copy
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from sgmcmc.errors import SettingError, StoreError, VerdictWarning, check_count
from sgmcmc.functional import evaluating
from sgmcmc.model.distributions import drawn, unvalidated
from sgmcmc.model.likelihoods import Likelihood, LikelihoodLike
from sgmcmc.posterior import applying, pooling
from sgmcmc.posterior.metrics import Mixture, score_output, scores
from sgmcmc.posterior.predictions import Average, ClassPrediction, NumberPrediction, average_for, joined
from sgmcmc.posterior.tables import fitted_table
from sgmcmc.posterior.verdict import NOT_SHOWN, UNRELIABLE
from sgmcmc.runs.files import runs_in
from sgmcmc.runs.store import Reader

if TYPE_CHECKING:
    from sgmcmc.posterior.serving import PosteriorModule

MOST_POINTWISE = 5 * 10**7  # Samples × rows, up to which `to_arviz` includes a table's rows unasked.


class Posterior:
    """Stored samples. They are read when they are asked for, and nothing that is read is executed.

    Loading or using the samples of an `unreliable` run, or of one at another temperature than 1, gives a warning.
    """

    def __init__(self, runs: list[Reader]) -> None:
        self.runs = runs
        self._draws = range(min(run.count for run in runs))
        self.num_chains = sum(run.manifest["chains"] for run in runs)
        self.finished = all(run.count >= run.manifest["draws"] for run in runs)
        self.target: dict[str, Any] = runs[0].manifest["target"]
        self._summary: dict[str, Any] = {}

    @classmethod
    def load(cls, *directories: str | os.PathLike[str]) -> "Posterior":
        """Open run folders, or folders of runs. Several runs pool as chains, cut to the shortest."""
        runs = [Reader(run) for directory in directories for run in runs_in(Path(directory))]
        if not runs:
            raise SettingError("Posterior.load needs at least one run folder.")
        pooling.check_poolable(runs)
        posterior = cls(runs)
        for run in runs:
            if run.count < run.manifest["draws"]:
                message = f"{run.directory} is unfinished: it has {run.count} of {run.manifest['draws']} draws."
                warnings.warn(message, stacklevel=2)
            elif run.count > posterior.num_draws:
                message = f"Pooling uses the first {posterior.num_draws} of {run.directory}'s {run.count} draws."
                warnings.warn(message, stacklevel=2)
        posterior._warn()
        return posterior

    @property
    def summary(self) -> dict[str, Any]:
        """What summary.json holds. Pooled runs are judged together, and `runs` has each one's own."""
        if not self._summary:
            whole = Posterior(self.runs)
            pooled = self.runs[1:] and pooling.pooled_summary(self.runs, whole.num_draws, whole.scalars)
            self._summary |= pooled or pooling.summary_of(self.runs[0])
        return self._summary

    @property
    def verdict(self) -> str:
        """`no problem found`, `convergence not shown` or `unreliable`; or that the draws are not a sampler's."""
        failed = self.summary.get("status") in ("diverged", "failed")
        return self.summary.get("verdict", UNRELIABLE if failed else NOT_SHOWN)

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
            raw = [name for name in self.names if name.removeprefix("likelihood.log_") not in tensors]
            tensors = {name.removeprefix("network."): self.draws(name) for name in raw} | tensors
        return {
            label: column
            for name, tensor in tensors.items()
            for label, column in zip(
                labels(name, tensor.shape[2:]), tensor.reshape(*tensor.shape[:2], -1).unbind(2), strict=True
            )
        }

    def thinned(self, samples: int) -> "Posterior":
        """At most so many samples in all: evenly spaced draws of every chain, up to the last."""
        check_count("samples, at least one for each chain,", samples, least=self.num_chains)
        self._check_not_empty()
        thinner, stride = copy.copy(self), -(-self.num_draws // (samples // self.num_chains))
        thinner._draws = self._draws[(self.num_draws - 1) % stride :: stride]
        return thinner

    def as_module(self, module: nn.Module, likelihood: LikelihoodLike | None = None) -> "PosteriorModule":
        """A LightningModule that holds every sample and predicts with their average; thin a large posterior first."""
        from sgmcmc.posterior.serving import PosteriorModule

        self._check_not_empty()
        self._warn()
        rename, first = applying.renaming(self.runs[0], module), self.names[0]
        groups = [(fixed, group) for run in self.runs for fixed in [run.fixed()] for group in run.states(self._draws)]
        samples = {
            name: torch.cat(
                [
                    group[name] if name in group else fixed[name].expand(len(group[first]), *fixed[name].shape)
                    for fixed, group in groups
                ]
            )
            for name in sorted({name for _, group in groups for name in group})
        }
        own, stored = module.state_dict(), rename({n: t for n, t in groups[0][0].items() if n not in samples})
        fixed = {name: tensor for name, tensor in stored.items() if not torch.equal(tensor, own[name])}
        chosen = self._likelihood(module, likelihood)
        return PosteriorModule(module, chosen, rename(samples), fixed, self.verdict)

    def outputs(self, module: nn.Module, inputs: Any) -> Any:
        """`module(inputs)` in evaluation mode under each sample: [chain, draw, *output shape]."""
        self._warn()
        return self._for_each_draw(module, applying.input_batches(module, inputs), module)

    def predictive_draws(
        self, module: nn.Module, inputs: Any, likelihood: LikelihoodLike | None = None, seed: int = 0
    ) -> Tensor:
        """One new target for each input under each sample: [chain, draw, *target shape]."""
        self._warn()
        chosen = self._likelihood(module, likelihood)
        return self._for_each_draw(
            module,
            applying.input_batches(module, inputs),
            lambda batch: drawn(applying.predictive(module, chosen, batch)),
            seed,
        )

    def predict(
        self,
        module: nn.Module,
        inputs: Any,
        likelihood: LikelihoodLike | None = None,
        quantiles: Sequence[float] = (0.05, 0.5, 0.95),
    ) -> ClassPrediction | NumberPrediction:
        """The equally weighted average of the samples' predictive distributions.

        Args:
            module: The module that was sampled, with any weights.
            inputs: A tensor or an array; a DataLoader; or anything else that the module takes as one argument.
            likelihood: For a module that is no BayesianModule.
            quantiles: The levels to give, for targets that are numbers.

        Returns:
            A `ClassPrediction` if the likelihood is categorical or Bernoulli, and else a `NumberPrediction`.
        """
        self._warn()
        chosen, samples = self._likelihood(module, likelihood), self.num_chains * self.num_draws
        batches = applying.input_batches(module, inputs)
        with evaluating(module):
            example = applying.predictive(module, chosen, batches[0])
        parts = []
        for block in average_for(example, quantiles, samples).blocks(batches, example):
            average = average_for(example, quantiles, samples)
            for _, results in self.evaluate(module, block, partial(_summarised, average, module, chosen)):
                average.add(_along_rows(results))
            parts.append(average.result(self.verdict))
        return joined(parts)

    def score(self, module: nn.Module, data: Any, likelihood: LikelihoodLike | None = None) -> dict[str, float]:
        """The posterior average's NLL; with accuracy, Brier score and calibration error, or RMSE and 90 % coverage.

        `data` is a loader of (input, target) batches, or one such pair.
        """
        self._warn()
        chosen, batches = self._likelihood(module, likelihood), applying.scored_batches(module, data)
        mixtures, samples = [Mixture() for _ in batches], self.num_chains * self.num_draws
        with evaluating(module):
            for inputs, targets in batches:
                chosen.check(module(inputs), targets)
        for _, results in self.evaluate(module, batches, lambda b: score_output(chosen, module(b[0]), b[1], samples)):
            for mixture, values in zip(mixtures, results, strict=True):
                mixture.add(values)
        return scores(mixtures, [targets for _, targets in batches])

    def to_arviz(
        self, module: nn.Module | None = None, data: Any = None, likelihood: LikelihoodLike | None = None
    ) -> Any:
        """All the draws, in memory, as the `posterior` group of an ArviZ DataTree.

        Given the module and its `data`, a pair (inputs, targets), the tree also has the groups that ArviZ's LOO and
        predictive checks need. A run of a bundled model on a table finds both itself.
        """
        from arviz_base import from_dict

        self._warn()
        # A slash would be read as a path in the tree.
        groups = {"posterior": {n.replace("/", ":"): self.draws(n).numpy() for n in self.names + self.quantities}}
        if module is None and (table := fitted_table(self.runs[0])):
            if self.num_chains * self.num_draws * self.target["num_data"] <= MOST_POINTWISE:
                module, data = table
            else:
                warnings.warn("The pointwise groups would be too large: call thinned() first.", stacklevel=2)
        if module is not None:
            chosen, batches = self._likelihood(module, likelihood), applying.scored_batches(module, data)
            targets = torch.cat([targets for _, targets in batches]).cpu()
            nll = self._for_each_draw(module, batches, lambda b: chosen.nll(module(b[0]), b[1]))
            new = self._for_each_draw(module, batches, lambda b: drawn(applying.predictive(module, chosen, b[0])))
            groups["log_likelihood"], groups["observed_data"] = {"y": -nll.cpu().numpy()}, {"y": targets.numpy()}
            groups["posterior_predictive"] = {"y": new.cpu().reshape(*new.shape[:2], *targets.shape).numpy()}
        return from_dict(groups)

    def evaluate(
        self, module: nn.Module, batches: list[Any], function: Callable[[Any], Any], seed: int = 0
    ) -> Iterator[tuple[Reader, list[Any]]]:
        """`function(batch)` for every batch, stacked over a group of samples at a time. Reads each sample once."""
        self._check_not_empty()
        return applying.under_samples(self.runs, self._draws, module, batches, function, seed)

    def _likelihood(self, module: nn.Module, given: LikelihoodLike | None) -> Likelihood:
        self._check_not_empty()
        applying.renaming(self.runs[0], module)  # It refuses another module.
        return applying.needed_likelihood(self.runs[0], module, given)

    def _for_each_draw(
        self, module: nn.Module, batches: list[Any], function: Callable[[Any], Any], seed: int = 0
    ) -> Any:
        parts: dict[Reader, list[Any]] = {run: [] for run in self.runs}
        for run, results in self.evaluate(module, batches, function, seed):
            parts[run].append(_along_rows(results))
        runs = [tree_map(lambda *same: torch.cat(same).unflatten(0, (self.num_draws, -1)), *p) for p in parts.values()]
        return tree_map(lambda *same: torch.cat(same, 1).transpose(0, 1), *runs)

    def _warn(self) -> None:
        name = ", ".join(str(run.directory) for run in self.runs[:3]) + ", …" * (len(self.runs) > 3)
        if self.verdict == UNRELIABLE:
            reasons = " ".join(self.summary.get("warnings", []))
            warnings.warn(f"The verdict on {name} is unreliable. {reasons}", VerdictWarning, stacklevel=3)
        if (temperature := self.target.get("temperature", 1)) not in (0, 1):
            message = f"{name} was sampled at temperature {temperature:g}, which is not the Bayesian posterior."
            warnings.warn(message, VerdictWarning, stacklevel=3)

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
        state = self.verdict if self.finished else "unfinished"
        return f"Posterior({self.num_chains} chains × {self.num_draws} draws of {len(self.names)} tensors, {state})"


def labels(name: str, shape: Sequence[int]) -> list[str]:
    """A name for each number of a tensor."""
    return [f"{name}[{','.join(map(str, index))}]" for index in np.ndindex(*shape)] if math.prod(shape) > 1 else [name]


def _summarised(average: Average, module: nn.Module, likelihood: Likelihood, batch: Any) -> Any:
    distribution = applying.predictive(module, likelihood, batch)
    with unvalidated():
        return average.summarise(distribution)


def _along_rows(results: list[Any]) -> Any:
    """Batches' results [sample, row, ...] as one."""
    return tree_map(lambda *same: torch.cat(same, 1), *results) if results[1:] else results[0]
