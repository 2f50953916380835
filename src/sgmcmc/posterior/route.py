"""How a module is run on the user's data: by its forward where that takes them as they are, and else by its step."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from sgmcmc.batches import INTEGER_PADDING, TARGET_KEYS, is_tuple, mapped, needed_arguments, tensors_in
from sgmcmc.errors import SettingError
from sgmcmc.functional import eval_mode, in_pieces, moved_to, working_copy
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.likelihoods import Likelihood
from sgmcmc.posterior.calls import Call, HeadsCall, LossCall, OutputCall
from sgmcmc.posterior.step.facts import StepFacts
from sgmcmc.posterior.step.hooks import has_method
from sgmcmc.posterior.step.runner import METHODS, LayerCall, Step

Purpose = Literal["outputs", "predict", "score", "judge"]  # To judge is to score, or failing that to watch the loss.
LOSS_ROWS = 4  # In each batch whose loss stands in for a log-likelihood, where the loss shows none.
NEEDS_LIKELIHOOD = (
    "A run stores no code, so predicting needs the likelihood: pass the module that was sampled, or likelihood= such "
    "as Categorical(), Normal(sigma) or your function."
)


def batches_of(data: Any, scored: bool) -> tuple[Iterable[Any], bool]:
    """And whether they come from a loader. Anything else is a single batch."""
    if isinstance(data, Dataset) and not isinstance(data, Mapping):
        return DataLoader(data, 128), True
    listed = isinstance(data, list) and all(isinstance(item, Mapping) or (scored and is_tuple(item)) for item in data)
    single = isinstance(data, Tensor | np.ndarray | tuple | list | Mapping | str) or hasattr(data, "to")
    return (data, True) if listed or (isinstance(data, Iterable) and not single) else ([data], False)


class Route:
    """`first` is a batch, `sampled` names the sampled parameters, and `loaded` says that a loader makes the batches.

    Samples must be put into the route's own `module`, which may be a copy. `obstacle` says why there are no scores.
    """

    def __init__(
        self,
        module: nn.Module,
        first: Any,
        purpose: Purpose,
        likelihood: Likelihood | None,
        facts: StepFacts,
        sampled: Collection[str],
        loaded: bool = True,
    ) -> None:
        self.module, self.purpose, self.likelihood, self.facts = module, purpose, likelihood, facts
        self._loaded, self._loss_only = loaded, False
        self.scored = purpose in ("score", "judge")
        self.step: Step | None = None
        self.obstacle = ""
        self._network: LayerCall | None = None
        by_output = likelihood is not None or purpose == "outputs"
        by_forward = by_output and has_method(module, "forward")
        bare = hasattr(first, "dtype") and facts.kind != "tensor"
        fits_forward = bare or (is_tuple(first) and facts.prepares is False and (facts.kind or len(first) <= 2))
        if by_forward and bare and facts.prepares:
            warnings.warn(
                "training_step changes its inputs before it calls the network, and a bare tensor goes to forward as "
                "it is. To have it changed in the same way, pass (x,).",
                stacklevel=6,
            )
        has_step = has_method(module, METHODS[0]) and not (isinstance(module, BayesianModule) and not facts.kind)
        if has_step and not (by_forward and fits_forward):
            try:
                self.step = self._working_step(working_copy(module).eval(), first, sampled, by_output)
                self.module = self.step.module
                self.step.silence()
            except SettingError:
                if not by_forward or (facts.kind and not bare and facts.prepares is not False):
                    raise
        elif not by_output:
            raise SettingError(NEEDS_LIKELIHOOD)

    def calls(self, batch: Any, like: Iterator[Call] | None = None) -> list[Call]:
        """A large batch comes in pieces. `like` gives the calls of an earlier pass over the same data."""
        if not self.step:
            return self._by_forward(batch)
        batch, labelled = self._completed(batch)
        parts = map(self.step.transferred, self._pieces(batch))
        return [next(like).on(part) if like else self._by_step(self.step, part, labelled) for part in parts]

    def _working_step(self, module: nn.Module, first: Any, sampled: Collection[str], by_output: bool) -> Step:
        """The training step, or failing that the validation step."""
        batch, labelled = self._completed(first)
        batch, faults = self._pieces(batch)[0], {}
        for method in dict.fromkeys([self.facts.method or METHODS[0], *METHODS[1:]]):
            if not has_method(module, method):
                continue
            step = Step(module, sampled, method, self.facts.divisor)
            try:
                step.prepare(ready := step.transferred(batch))
                if method != self.facts.method and step.is_random(ready):
                    faults[method] = "draws random numbers even in evaluation mode, as augmentation does"
                elif by_output or step.heads(ready, labelled):
                    self._network = step.network_call(ready) if by_output else None
                    return step
                else:
                    faults[method] = "shows no likelihood that is known here"
            except Exception as error:
                faults[method] = f"fails on these data ({type(error).__name__}: {error})"
        self.obstacle = "The module's " + ", and ".join(f"{method} {fault}" for method, fault in faults.items())
        if self.purpose == "judge" and not by_output and not faults[next(iter(faults))].startswith("fails"):
            self._loss_only = True
            return Step(module, sampled)
        cure = "" if by_output else f" {NEEDS_LIKELIHOOD}"
        raise SettingError(f"{self.obstacle}. Give it what it is trained on, with or without the targets.{cure}")

    def _completed(self, batch: Any) -> tuple[Any, bool]:
        """As the step takes it, and whether its targets are real."""
        batch = mapped(lambda array: torch.tensor(array) if array.dtype.kind in "biuf" else array, batch, np.ndarray)
        if not self.scored:
            return self.facts.completed(batch)
        if self.facts.kind == "tuple" and not (self.facts.fits(batch) or has_method(self.module, METHODS[1])):
            raise SettingError(f"To be scored, the data must be as in training: tuples of {len(self.facts.entries)}.")
        return batch, True

    def _pieces(self, batch: Any) -> list[Any]:
        tensors = tensors_in(batch)
        if not (self.facts.rows_first and tensors and all(t.shape[:1] == tensors[0].shape[:1] for t in tensors)):
            return [batch]
        if self._loaded and not self._loss_only:
            return [batch]
        rows = LOSS_ROWS if self._loss_only else min(len(in_pieces(tensor)[0]) for tensor in tensors)
        return [mapped(lambda t, at=at: t[at : at + rows], batch) for at in range(0, len(tensors[0]), rows)]  # type: ignore[misc]

    def _by_step(self, step: Step, batch: Any, labelled: bool) -> Call:
        if self._loss_only:
            return LossCall(step, batch)
        if not self._network:
            if not (heads := step.heads(batch, labelled)):
                raise SettingError(f"For one of the batches, {step.method} shows no likelihood.")
            return HeadsCall(step, batch, [replace(head, found=None) for head in heads], labelled)
        network = partial(step.output, call=step.network_call(batch) if self._network[1] else self._network)
        call = OutputCall(self.module, self.likelihood, batch, None, network, self.facts.scored_output)
        if self.scored:
            heads = step.heads(batch)  # The step may have changed the targets too.
            call.given = _given_targets(heads[0]) if len(heads) == 1 else _targets_in(batch)
        return call

    def _by_forward(self, batch: Any) -> list[Call]:
        module, inputs, targets = self.module, batch, None
        if is_tuple(batch) and (self._loaded or self.scored or not self._takes(batch)):
            inputs = inputs_in(module, batch[: -1 if self.scored and batch[1:] else None])
        if self.scored:
            targets = torch.as_tensor(_targets_in(batch), device=next(module.parameters()).device)
        call = OutputCall(module, self.likelihood, moved_to(module, inputs), targets, None, self.facts.scored_output)
        has_rows = torch.is_tensor(call.inputs) and call.inputs.shape[:1] > (0,)
        call.rows_first = has_rows and (self.facts.rows_first or not self.facts.kind)
        return call.pieces(len(in_pieces(call.inputs))) if call.rows_first and not self._loaded else [call]

    def _takes(self, inputs: Any) -> bool:
        """Whether a tuple is the inputs alone."""
        if self.facts.kind == "tuple" and self.facts.entries["0"]:
            return False
        try:
            with eval_mode(self.module):
                OutputCall(self.module, None, moved_to(self.module, inputs)).output()
        except Exception:
            return False
        return True


def inputs_in(module: nn.Module, batch: Any) -> Any:
    """A tuple's first entry, or as many as `forward` needs."""
    needed = needed_arguments(module.network if isinstance(module, BayesianModule) else module)
    return batch[:needed] if 1 < needed <= len(batch) and not isinstance(batch[0], tuple | list | Mapping) else batch[0]


def _given_targets(head: Any) -> Tensor:
    masked = head.counted is not None and not head.targets.is_floating_point()
    return head.targets.masked_fill(~head.counted, INTEGER_PADDING) if masked else head.targets


def _targets_in(batch: Any) -> Any:
    if isinstance(batch, Mapping) and (keys := [key for key in TARGET_KEYS if key in batch]):
        return batch[keys[0]]
    if is_tuple(batch) and batch[1:]:
        return batch[1] if len(batch) == 2 else batch[-1]
    raise SettingError(
        "To be scored with a likelihood, a batch must be a tuple that ends in its targets, or a dict that has them "
        f"under one of the keys {', '.join(TARGET_KEYS)}."
    )
