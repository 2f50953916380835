"""A posterior as an ordinary module."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Distribution

from sgmcmc.batches import arguments_for, is_tuple, refilled, rows_in, tensors_in
from sgmcmc.compat import LightningModule
from sgmcmc.errors import SettingError
from sgmcmc.functional import Tensors, call_with, moved_to, over_samples, patched, seeded, working_copy
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.distributions import drawn, elementwise
from sgmcmc.model.likelihoods import FromFunction, LikelihoodLike
from sgmcmc.posterior.matching import Matching, checked_likelihood, layer_named
from sgmcmc.posterior.metrics import Mixture, Scores
from sgmcmc.posterior.predictions import DRAWS
from sgmcmc.posterior.route import NEEDS_LIKELIHOOD, Route, inputs_in
from sgmcmc.posterior.step.facts import LINKS, StepFacts
from sgmcmc.posterior.step.hooks import has_method, step_of
from sgmcmc.posterior.step.intercepting import until_call
from sgmcmc.posterior.step.runner import Step
from sgmcmc.runs.store import Reader


class PosteriorModule(LightningModule):
    """A copy of the module in which the output that the loss scores is the posterior average.

    That is the predictive mean; or for classes the log of the mean probabilities, which serve as logits. The module's
    own `test_step` and `predict_step` see it in the same place. It holds its samples in memory, is differentiable in
    its inputs, and passes `torch.export`. Calls from several threads take turns.

    Attributes:
        verdict: The posterior's.
    """

    def __init__(
        self, runs: list[Reader], draws: range, module: nn.Module, likelihood: LikelihoodLike | None, verdict: str
    ) -> None:
        super().__init__()
        matching, facts = Matching(runs[0], module), StepFacts.of(runs[0])
        module, (samples, fixed) = matching.module, matching.stacked(runs, draws)
        likelihood = checked_likelihood(runs[0], module, likelihood)
        # A function may name the module's own parameters, so the samples must stand in for those too.
        is_function = isinstance(likelihood, FromFunction)
        self.module = working_copy(module, share_weights=is_function)
        vars(self.module).update({"_trainer": None} if "_trainer" in vars(module) else {})
        own = likelihood is not None and likelihood is getattr(module, "likelihood", None)
        self.likelihood: Any = self.module.likelihood if own else likelihood
        self._links = {} if is_function else facts.layers
        self._by_output = bool(self._links or (likelihood and has_method(module, "forward")))
        if not (self._by_output or has_method(module, "training_step")):
            raise SettingError(NEEDS_LIKELIHOOD)
        self._facts, self._sampled, self.verdict = facts, matching.sampled, verdict
        self._names = {"samples": list(samples), "fixed": list(fixed)}
        for kind, tensors in [("samples", samples), ("fixed", fixed)]:
            for index, tensor in enumerate(tensors.values()):
                self.register_buffer(f"{kind}_{index}", tensor)
        self._tested: dict[int, tuple[Route | None, Scores]] = {}
        self.eval()

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        """Takes what the module's `forward` takes; if it has none, a batch with or without its targets."""
        if not (self._by_output and has_method(self.module, "forward")):
            batch = keywords or (arguments if arguments[1:] else arguments[0])
            return self._by_step(batch) if self._by_output else self._by_loss(batch)
        if len(arguments) == 1 and not (
            keywords or torch.is_tensor(arguments[0]) or isinstance(self.module, BayesianModule)
        ):
            arguments, keywords = arguments_for(self.module, arguments[0])
        arguments, keywords = moved_to(self.module, (arguments, keywords))
        return self._averaged_result(lambda: self.module(*arguments, **keywords), (arguments, keywords))

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        if has_method(self.module, "predict_step"):
            return self._own_step("predict_step", batch, batch_idx, dataloader_idx)
        if not self._by_output:
            return self._by_loss(batch)
        if self._links and self._facts.prepares is not False:
            return self._by_step(batch)
        return self(inputs_in(self.module, batch) if is_tuple(batch) else batch)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Scores the average as `Posterior.score` does, and runs the module's own `test_step`."""
        has_own = has_method(self.module, "test_step")
        with self._running(batch):
            if dataloader_idx not in self._tested:
                self._tested[dataloader_idx] = None, Scores()
                try:
                    route = Route(self.module, batch, "score", self.likelihood, self._facts, self._sampled)
                    self._tested[dataloader_idx] = route, Scores()
                except SettingError:
                    if not has_own:
                        raise
            if scorer := self._tested[dataloader_idx][0]:
                self._score(scorer, self._tested[dataloader_idx][1], batch)
        return self._own_step("test_step", batch, batch_idx, dataloader_idx) if has_own else None

    def on_test_epoch_end(self) -> None:
        tested, self._tested = self._tested, {}
        for index, (_, scores) in tested.items():
            ending = f"/dataloader_idx_{index}" * (len(tested) > 1)
            self.log_dict({f"test/{name}{ending}": value for name, value in scores.result().items()}, sync_dist=True)
        self._own_hook("on_test_epoch_end")

    def _attached(self) -> AbstractContextManager:
        """The inner module sees this one's Trainer, and logs through it."""
        return patched(self.module, _trainer=self._trainer, log=self.log, log_dict=self.log_dict)

    def _own_hook(self, name: str) -> None:
        if has_method(self.module, name):
            with self._attached():
                getattr(self.module, name)()

    def _own_step(self, name: str, batch: Any, *indices: int) -> Any:
        def run() -> Any:
            with self._attached():  # In new containers each time, since a step may pop its labels.
                return step_of(self.module, name)(refilled(batch, tensors_in(batch)), *indices)

        with self._running(batch):
            batch = Step(self.module, (), name).transferred(batch)
            if self._by_output and (known := self._with_averages(run, rows_in(batch))) is not None:
                return known[1]
        fault = f"The module's {name} does not call the layer whose output is averaged, so it would use one sample"
        if name == "predict_step":
            raise SettingError(f"{fault}. Let it call self(...), or use Posterior.predict.")
        warnings.warn(f"{fault}, and is left out.", stacklevel=1)
        return None

    def _by_step(self, batch: Any) -> Any:
        """The network's output, for a batch that only the module's step can prepare."""
        step = Step(self.module, self._sampled, self._facts.method or "training_step")
        name, count = self._facts.network
        with self._running(batch):
            batch = step.transferred(self._facts.completed(batch)[0])
        return self._averaged_result(partial(step.output, batch, (layer_named(self.module, name), count)), batch)

    def _by_loss(self, batch: Any) -> Any:
        """Where no layer's output is the prediction, the average is that of the loss's own distributions."""
        with self._running(batch):
            route = Route(self.module, batch, "predict", self.likelihood, self._facts, self._sampled)
            (call,) = call_with(route.module, self._tensors("fixed"), partial(route.calls, batch))
            each = self._under_samples(
                lambda: list(map(self._to_average, call.distributions())), rows_in(batch), route.module
            )
        means = [LINKS[link][1](values.mean(0)) for head in each for link, values in head.items()]
        return tuple(means) if means[1:] else means[0]

    def _averaged_result(self, function: Callable[[], Any], inputs: Any) -> Any:
        with self._running(inputs):
            if not self._links:
                return self._mean_of(lambda: self._predictive(function()), rows_in(inputs))
            if (known := self._with_averages(function, rows_in(inputs))) is None:
                raise SettingError("forward does not call the layer whose output the loss scores.")
            rerun, result = known
            if len(tensors := tensors_in(result)) < 2:
                return result
            # The other outputs, such as hidden states, are plain means.
            each = self._under_samples(lambda: tensors_in(rerun()), rows_in(inputs))
            return refilled(
                result, [e.mean(0) if t.is_floating_point() else t for t, e in zip(tensors, each, strict=True)]
            )

    def _with_averages(self, function: Callable[[], Any], rows: int) -> tuple[Callable[[], Any], Any] | None:
        """The function with the average in place of each scored output, and its result; None if it has no such output.

        It runs under every sample up to the first such output, then with that one replaced up to the second, and so on.
        """
        links = {layer_named(self.module, name): link for name, link in self._links.items()} or {self.module: []}
        known: list[Any] = []

        def summary() -> Any:
            if (stopped := until_call(function, links, known)).layer is None:
                return {}
            if not (link := links[stopped.layer]):
                return self._predictive(stopped.output)
            precise = stopped.output.to(torch.promote_types(stopped.output.dtype, torch.float32))
            return {link[0]: LINKS[link[0]][0](precise, link[1])}

        last = self._tensors("fixed") | {name: tensor[-1] for name, tensor in self._tensors("samples").items()}
        while (mean := self._mean_of(summary, rows)) is not None:
            known.append(mean)
            if (ended := call_with(self.module, last, lambda: until_call(function, links, known))).layer is None:
                return lambda: until_call(function, links, known).output, ended.output
        return None

    def _predictive(self, output: Any) -> Tensors:
        return self._to_average(self.likelihood.distribution(self.likelihood.taken_from(output)))

    def _to_average(self, distribution: Distribution) -> Tensors:
        if isinstance(core := elementwise(distribution), Bernoulli):
            return {"sigmoid": core.probs}
        if isinstance(core, Categorical):
            return {"softmax": core.probs.movedim(-1, getattr(self.likelihood, "dim", -1) or 1)}
        with suppress(NotImplementedError):
            return {"identity": distribution.mean}
        with seeded(0):
            return {"identity": drawn(distribution, (-(-DRAWS // len(self.get_buffer("samples_0"))),)).mean(0)}

    def _mean_of(self, summary: Callable[[], Tensors], rows: int) -> Tensor | None:
        """`summary` gives what is averaged, under the name of its link."""
        return next((LINKS[link][1](each.mean(0)) for link, each in self._under_samples(summary, rows).items()), None)

    def _score(self, route: Route, scores: Scores, batch: Any) -> None:
        count = len(self.get_buffer("samples_0"))
        for call in call_with(route.module, self._tensors("fixed"), partial(route.calls, batch)):
            heads = self._under_samples(partial(call.scored, count), rows_in(batch), route.module)
            for values, targets in zip(heads, call.targets, strict=True):
                mixture = Mixture()
                mixture.add(values)
                scores.add(mixture, targets)

    def _under_samples(self, function: Callable[[], Any], rows: int, module: nn.Module | None = None) -> Any:
        return over_samples(module or self.module, self._tensors("samples"), self._tensors("fixed"), function, rows)

    def _running(self, inputs: Any) -> AbstractContextManager:
        tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(inputs))
        return self._facts.running(self.module, gradients=tracked)

    def _tensors(self, kind: str) -> Tensors:
        return {name: self.get_buffer(f"{kind}_{index}") for index, name in enumerate(self._names[kind])}

    def on_test_start(self) -> None:
        self._tested = {}
        self._own_hook("on_test_start")

    def on_test_epoch_start(self) -> None:
        self._own_hook("on_test_epoch_start")

    def on_test_end(self) -> None:
        self._own_hook("on_test_end")

    def on_predict_start(self) -> None:
        self._own_hook("on_predict_start")

    def on_predict_epoch_start(self) -> None:
        self._own_hook("on_predict_epoch_start")

    def on_predict_epoch_end(self) -> None:
        self._own_hook("on_predict_epoch_end")

    def on_predict_end(self) -> None:
        self._own_hook("on_predict_end")
