"""The samples of one run, or of several runs of one target."""

import copy
import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from sgmcmc.errors import SettingError, StoreError, VerdictWarning, check_count
from sgmcmc.model.likelihoods import LikelihoodLike
from sgmcmc.posterior import pooling, results
from sgmcmc.posterior.data_tree import data_tree
from sgmcmc.posterior.matching import plain_name
from sgmcmc.posterior.predictor import Predictor
from sgmcmc.posterior.route import Purpose
from sgmcmc.posterior.verdict import NOT_SHOWN, UNRELIABLE
from sgmcmc.runs.files import runs_in
from sgmcmc.runs.store import Reader

if TYPE_CHECKING:
    from sgmcmc.posterior.serving import PosteriorModule


class Posterior:
    """A run's stored samples, and the predictions of their average.

    Get one from `Posterior.load`, `Sampler.posterior` or `sample`. Samples are read when they are asked for, and
    nothing that is read is executed. Loading or using those of an `unreliable` run, or of one at another temperature
    than 1, gives a `VerdictWarning`.

    Args:
        runs: The opened run folders.

    Attributes:
        num_chains: Of all the runs together.
        finished: Whether every run has all the draws that it planned.
        target: What was sampled: the prior, the temperature, N and the parameters' shapes.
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
        """Open stored runs. Several runs of one target pool as chains, cut to the shortest.

        Args:
            *directories: Run folders, or folders of runs.
        """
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
        """The number of draws in each chain."""
        return len(self._draws)

    @property
    def names(self) -> list[str]:
        """The names of the sampled tensors."""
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
        """Every draw of one tensor: [chain, draw, *shape].

        Args:
            name: One of `names` or `quantities`.
        """
        if name in self.quantities:
            return self._column(f"quantity/{name}")
        # A BayesianModule's tensors also answer to the names that they have in its network.
        stored = {plain_name(full_name): full_name for full_name in self.names}
        for full_name in (plain_name(name), f"network.{plain_name(name)}"):
            if full_name in stored:
                return self._column(f"parameter/{stored[full_name]}")
        raise SettingError(f"Nothing named {name!r} was sampled. There are: {', '.join(self.names + self.quantities)}.")

    def scalars(self) -> dict[str, Tensor]:
        """Each number of a small model by name, [chain, draw]. Named coefficients stand in for raw weights."""
        tensors = {name: self.draws(name) for name in self.quantities if not name.startswith("precision/")}
        weights = sum(map(math.prod, self.target["parameters"].values()))
        if sum(tensor[0, 0].numel() for tensor in tensors.values()) < weights:
            raw = [name for name in self.names if name.removeprefix("likelihood.log_") not in tensors]
            tensors = {name.removeprefix("network."): self.draws(name) for name in raw} | tensors
        columns: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            columns |= zip(labels(name, real.shape[2:]), real.reshape(*real.shape[:2], -1).unbind(2), strict=True)
        return columns

    def thinned(self, samples: int) -> "Posterior":
        """The same posterior with fewer samples: evenly spaced draws of every chain, up to the last.

        Args:
            samples: The most to keep, of all the chains together.
        """
        check_count("samples, at least one for each chain,", samples, least=self.num_chains)
        self._check_not_empty()
        thinner, stride = copy.copy(self), -(-self.num_draws // (samples // self.num_chains))
        thinner._draws = self._draws[(self.num_draws - 1) % stride :: stride]
        return thinner

    def as_module(self, module: nn.Module, likelihood: LikelihoodLike | None = None) -> "PosteriorModule":
        """A LightningModule that holds every sample and predicts with their average; thin a large posterior first.

        Args:
            module: The module that was sampled, with any weights.
            likelihood: As for `predict`.
        """
        from sgmcmc.posterior.serving import PosteriorModule

        self._check_not_empty()
        self._warn()
        return PosteriorModule(self.runs, self._draws, module, likelihood, self.verdict)

    def outputs(self, module: nn.Module, inputs: Any, *, progress: bool = True) -> Any:
        """The network's output in evaluation mode under each sample.

        Args:
            module: The module that was sampled, with any weights.
            inputs: As for `predict`.
            progress: Show a progress bar, if it takes over two seconds.

        Returns:
            A tensor [chain, draw, *output shape], or the tuple, dict or `ModelOutput` of them that the network returns.
        """
        predictor = self._predictor(module, inputs, "outputs", None, progress)
        return results.for_each_draw(predictor, self.num_draws, results.output_of)

    def predictive_draws(
        self,
        module: nn.Module,
        inputs: Any,
        likelihood: LikelihoodLike | None = None,
        seed: int = 0,
        *,
        progress: bool = True,
    ) -> Any:
        """One new target for each input under each sample: [chain, draw, *target shape].

        Args:
            module: The module that was sampled, with any weights.
            inputs: As for `predict`.
            likelihood: As for `predict`.
            seed: Of the draws.
            progress: Show a progress bar, if it takes over two seconds.
        """
        predictor = self._predictor(module, inputs, "predict", likelihood, progress, seed)
        return results.for_each_draw(predictor, self.num_draws, results.new_targets)

    def predict(
        self,
        module: nn.Module,
        inputs: Any,
        likelihood: LikelihoodLike | None = None,
        quantiles: Sequence[float] = (0.05, 0.5, 0.95),
        *,
        progress: bool = True,
    ) -> Any:
        """The equally weighted average of the samples' predictive distributions.

        Args:
            module: The module that was sampled, with any weights.
            inputs: A DataLoader or one batch of what the module is trained on, with or without the targets. Or a
                tensor or an array of inputs.
            likelihood: Of the network's output. By default a BayesianModule's own, or the one that the loss shows.
            quantiles: The levels to give, for targets that are numbers.
            progress: Show a progress bar, if it takes over two seconds.

        Returns:
            A `ClassPrediction` if the likelihood is categorical or Bernoulli, and else a `NumberPrediction`. If the
                loss has several heads, a tuple of them.
        """
        predictor = self._predictor(module, inputs, "predict", likelihood, progress)
        return results.predicted(predictor, quantiles, self.verdict)

    def score(
        self, module: nn.Module, data: Any, likelihood: LikelihoodLike | None = None, *, progress: bool = True
    ) -> dict[str, float]:
        """The posterior average's NLL; with accuracy, Brier score and calibration error, or RMSE and 90 % coverage.

        Args:
            module: The module that was sampled, with any weights.
            data: A DataLoader or one batch of what the module is trained on, such as a pair (inputs, targets).
            likelihood: As for `predict`.
            progress: Show a progress bar, if it takes over two seconds.
        """
        return results.scored(self._predictor(module, data, "score", likelihood, progress))

    def log_likelihoods(self, module: nn.Module, data: Any, likelihood: LikelihoodLike | None = None) -> Tensor:
        """Of each datum under each sample: [chain, draw, datum].

        Args:
            module: The module that was sampled, with any weights.
            data: As for `score`.
            likelihood: As for `predict`.
        """
        predictor = self._predictor(module, data, "score", likelihood)
        return -results.for_each_draw(predictor, self.num_draws, results.nll_of)

    def to_arviz(
        self, module: nn.Module | None = None, data: Any = None, likelihood: LikelihoodLike | None = None
    ) -> Any:
        """All the draws, in memory, as the `posterior` group of an ArviZ DataTree.

        Given the module and its data, the tree also has the groups that ArviZ's LOO and predictive checks need. A run
        of a bundled model on a table finds both itself.

        Args:
            module: The module that was sampled, with any weights.
            data: As for `score`.
            likelihood: As for `predict`.
        """
        self._warn()
        return data_tree(self, self._draws, module, data, likelihood)

    def _predictor(self, module: nn.Module, data: Any, purpose: Purpose, *options: Any) -> Predictor:
        self._check_not_empty()
        self._warn(stacklevel=4)
        return Predictor(self.runs, self._draws, module, data, purpose, *options)

    def _warn(self, stacklevel: int = 3) -> None:
        name = ", ".join(str(run.directory) for run in self.runs[:3]) + ", …" * (len(self.runs) > 3)
        if self.verdict == UNRELIABLE:
            reasons = " ".join(self.summary.get("warnings", []))
            warnings.warn(f"The verdict on {name} is unreliable. {reasons}", VerdictWarning, stacklevel=stacklevel)
        if (temperature := self.target.get("temperature", 1)) not in (0, 1):
            message = f"{name} was sampled at temperature {temperature:g}, which is not the Bayesian posterior."
            warnings.warn(message, VerdictWarning, stacklevel=stacklevel)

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
