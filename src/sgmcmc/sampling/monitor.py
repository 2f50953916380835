"""Watching a run: loggers, validation, the display and summary.json."""

import textwrap
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sgmcmc import __version__
from sgmcmc.posterior.posterior import Posterior
from sgmcmc.posterior.step.facts import StepFacts
from sgmcmc.runs.files import SUMMARY, write_json
from sgmcmc.runs.store import Writer
from sgmcmc.sampling.display import Display
from sgmcmc.sampling.evaluation import Batches, Evaluation
from sgmcmc.sampling.hparams import log_row
from sgmcmc.sampling.overrides import overrides
from sgmcmc.sampling.planning import next_length
from sgmcmc.sampling.run import Run
from sgmcmc.sampling.summary import diagnose

TAGS = {
    "loss": "train/loss",
    "acceptance": "sampler/acceptance",
    "kinetic": "sampler/kinetic_temperature",
    "configurational": "sampler/configurational_temperature",
}


class Monitor:
    """`held_out` may hold batches for `train` (a part of it), `val` and `test`."""

    def __init__(
        self,
        run: Run,
        store: Writer,
        held_out: dict[str, Batches],
        loggers: list[Any],
        display: Display,
        started: float,
    ) -> None:
        self.run, self.store, self.loggers, self.display = run, store, loggers, display
        self.directory: Path = store.directory
        self._held_out = held_out
        run.workload.notes.extend(self._read_held_out())
        self.seconds = {"total": 0.0, "sampling": 0.0, "compiling": 0.0}
        self._tuning = run.automatic or bool(run.chain.setup.potential.learned)
        self._compiling = bool(run.recorded)
        self._judged: tuple[int, dict[str, Any]] = (-1, {})
        self._lap = self._shown = started

    def learn(self, facts: dict[str, Any] | None) -> None:
        """Of the module's step, where they come only with the first batch."""
        if facts and "step" not in self.store.manifest:
            self.store.update_manifest(step=facts)
            self._read_held_out()

    def after_steps(self, readings: dict[str, float] | None, validate: bool) -> dict[str, float]:
        """Log what is due, and return it."""
        chain, values = self.run.chain, {}
        if readings is not None:
            values = {TAGS[name]: value for name, value in readings.items()}
            values["sampler/lr"] = chain.lr * chain.scale(chain.step - 1)
            values["sampler/temperature"] = chain.temperature_at(chain.step - 1)
        if validate:
            self._clock("sampling")
            values |= self._validate()
            self._clock()
        self._log(values)
        if self._tuning and chain.step >= self.run.plan.warm_up:
            self._tuning = False
            self.display.console.print(f"The warm-up chose: {overrides(self.run)}", soft_wrap=True)
        if self._compiling and (recorded := self.run.recorded):
            self.seconds["compiling"] += recorded.preparing_seconds
            recorded.preparing_seconds, self._compiling = 0, not recorded.failure
            if recorded.failure and recorded.compiles:
                self.display.console.print(f"Steps are not compiled, so the run is slower. {recorded.failure}")
        if time.perf_counter() - self._shown > 0.2 or chain.finished:
            self._shown = time.perf_counter()
            self.display.progress(self.run, self.store.count * len(chain.state.position))
        return values

    def lengthen_if_short(self) -> None:
        """With `until_ess`, at the plan's end: go on if the draws fall short and the budget allows."""
        run, wanted = self.run, self.run.settings.until_ess
        if wanted and run.chain.finished and run.plan.steps < run.workload.steps:
            self._clock("sampling")
            run.plan.lengthen(next_length(wanted, run.workload.steps, run.plan, run.weights, self._findings([])))
            self.store.update_manifest(steps=run.plan.steps, draws=len(run.plan.kept))
            self._clock()

    def finish(self, labels: dict[str, Any], warnings: list[str]) -> dict[str, Any]:
        """The only place where the test set is used."""
        self._clock("sampling")
        self.display.stop()
        self.store.flush()
        metrics: dict[str, float] = {}
        for name, evaluation in [("val", self.evaluations.get("val")), ("test", self._test)]:
            if evaluation:
                average, last = evaluation.final(self.store)
                metrics |= _tagged(name, average) | _tagged(f"{name}/last", last)
        findings = self._findings(warnings)
        if not self.run.identifiable and (trace := self._trace()) is not None:
            self.store.save_held_out(trace)
        self._clock()
        summary = self.write_summary("complete", metrics=metrics, **findings)
        scalars = metrics | _tagged("diagnostics", findings["diagnostics"])
        for logger in self.loggers:
            log_row(logger, self._hyperparameters() | labels, scalars, self.run.chain.step)
        self.display.results(summary)
        return summary

    def write_summary(self, status: str, **entries: Any) -> dict[str, Any]:
        run, chains = self.run, len(self.run.weights.position)
        if status == "stopped" and self.store.count and (validation := self.evaluations.get("val")):
            entries["metrics"] = _tagged("val", validation.average(self.store, self.store.count))
        summary: dict[str, Any] = {
            "status": status,
            "seed": run.seed,
            "version": __version__,
            "steps": run.chain.step,
            "gradients": run.gradients,
            "samples": self.store.count * chains,
            "chains": chains,
            "temperature": float(run.settings.temperature),
            "seconds": dict(self.seconds),
            "chosen": overrides(run) or None,
            "metrics": {},
            "warnings": [],
        } | entries
        write_json(self.directory / SUMMARY, summary)
        lines = [summary.get("verdict", status), *summary["warnings"], *summary.get("advice", [])]
        text = "\n\n".join(textwrap.indent(textwrap.fill(line, 90), "    ") for line in lines)  # Markdown stays text.
        for logger in self.loggers if status != "running" else []:
            if hasattr(logger.experiment, "add_text"):
                with suppress(OSError):  # A full disk may be the fault that is being reported.
                    logger.experiment.add_text("verdict", text, run.chain.step)
        return summary

    def state_dict(self) -> dict[str, Any]:
        self._clock("sampling")
        return {"seconds": self.seconds, "evaluations": {name: e.state_dict() for name, e in self.evaluations.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seconds |= state["seconds"]
        for name in self.evaluations.keys() & state["evaluations"].keys():
            self.evaluations[name].load_state_dict(state["evaluations"][name])

    def _read_held_out(self) -> list[str]:
        """Returns notes for the plan."""
        run, facts, notes = self.run, StepFacts.of(self.store), []
        try:
            found = {
                name: Evaluation(run.weights, run.likelihood, data, facts) for name, data in self._held_out.items()
            }
        except Exception as error:
            if run.likelihood:
                raise
            found, notes = {}, [f"The validation data are not used. {error}"]  # Nobody asked for scores.
        if "val" in found and not found["val"].has_scores:
            notes = [f"{found['val'].obstacle}. To have the average scored, pass Sampler(likelihood=)."]
            found = {} if run.identifiable else {"val": found["val"]}
        self._test, self.evaluations = found.pop("test", None), found
        return notes

    def _findings(self, warnings: list[str]) -> dict[str, Any]:
        if warnings or self._judged[0] != self.run.chain.step:
            self.store.flush()
            self._judged = self.run.chain.step, diagnose(self.run, Posterior([self.store]), self._trace(), warnings)
        return self._judged[1]

    def _trace(self) -> Tensor | None:
        if not (evaluation := self.evaluations.get("val")):
            return None
        evaluation.average(self.store, self.store.count)
        return torch.cat(evaluation.trace).unflatten(0, (self.store.count, -1)).transpose(0, 1)

    def _validate(self) -> dict[str, float]:
        point = self.run.chain.point()
        first_chain = self.run.weights.values(point[0])
        values = {f"weights/{name}": tensor.abs().mean().item() for name, tensor in first_chain.items()}
        values |= {name: value[0].item() for name, value in self.run.chain.setup.potential.quantities().items()}
        if self.evaluations:
            self.store.flush()
        for name, evaluation in self.evaluations.items():
            average, current = evaluation.average(self.store, self.run.chain.state.draws), evaluation.current(point)
            if not average and not self.run.settings.temperature:
                average = current  # What an optimiser would predict with, so that its curve overlays the samplers'.
            values |= _tagged(name, average) | _tagged(f"{name}/last", current)
        return values

    def _hyperparameters(self) -> dict[str, Any]:
        """The same keys and types in every run, or the HParams tab drops runs."""
        run = self.run
        return {
            "Run": self.directory.name,  # The tab shows the first five in alphabetical order, capitals first.
            "model": type(run.module).__name__,
            "sampler": type(run.settings.kernel).__name__,
            "lr": run.chain.lr,
            "momentum": run.momentum,
            "temperature": float(run.settings.temperature),
            "schedule": type(run.plan.schedule).__name__,
            "prior": run.prior_text,
            "batch_size": run.workload.batch_size or 0,
            "steps": run.plan.steps,
            "chains": len(run.weights.position),
            "samples": len(run.plan.kept),
            "seed": run.seed,
        }

    def _log(self, values: dict[str, float]) -> None:
        for logger in self.loggers if values else []:
            logger.log_metrics(values, step=self.run.chain.step)

    def _clock(self, *also: str) -> None:
        """Add the time since the last call to the total, and to any other account named."""
        lap, self._lap = time.perf_counter() - self._lap, time.perf_counter()
        for account in ("total", *also):
            self.seconds[account] += lap


def _tagged(prefix: str, values: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items()}
