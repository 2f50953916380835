"""Watching a run: loggers, validation, the display and summary.json."""

import time
from pathlib import Path
from typing import Any

import torch

from sgmcmc import __version__
from sgmcmc.posterior.posterior import Posterior
from sgmcmc.runs.files import SUMMARY, write_json
from sgmcmc.runs.store import Writer
from sgmcmc.sampling.display import Display
from sgmcmc.sampling.evaluation import Batches, Evaluation
from sgmcmc.sampling.hparams import log_row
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
        likelihood = run.likelihood
        self.evaluations = {
            name: Evaluation(run.weights, likelihood, batches) for name, batches in held_out.items() if likelihood
        }
        self._test = self.evaluations.pop("test", None)
        self.seconds = {"total": 0.0, "sampling": 0.0, "compiling": 0.0}
        self._tuning, self._compiling = run.automatic, bool(run.fast)
        self._lap = self._shown = started

    def after_steps(self, readings: dict[str, float] | None, validate: bool) -> dict[str, float]:
        """Log what is due, and return it."""
        chain, values = self.run.chain, {}
        if readings is not None:
            values = {TAGS[name]: value for name, value in readings.items()}
            values["sampler/lr"] = chain.step_size * chain.scale(chain.step - 1) * chain.potential.num_data
            values["sampler/temperature"] = chain.temperature_at(chain.step - 1)
        if validate:
            self._clock("sampling")
            values |= self._validate()
            self._clock()
        self._log(values)
        if self._tuning and chain.step >= chain.plan.warm_up:
            self._tuning = False
            self.display.console.print(f"The warm-up chose: {self.run.overrides()}", soft_wrap=True)
        if self._compiling and (fast := self.run.fast) and fast.preparing_seconds:
            self._compiling = False
            self.seconds["compiling"] += fast.preparing_seconds
            if fast.failure:
                self.display.console.print(f"Steps are not compiled, so the run is slower. {fast.failure}")
        if time.perf_counter() - self._shown > 0.2 or chain.finished:
            self._shown = time.perf_counter()
            self.display.progress(self.run, self.store.count * len(chain.position))
        return values

    def finish(self, labels: dict[str, Any], warnings: list[str]) -> dict[str, Any]:
        """The only place where the test set is used."""
        self._clock("sampling")
        self.display.stop()
        self.store.flush()
        metrics: dict[str, float] = {}
        for name, evaluation in [("val", self.evaluations.get("val")), ("test", self._test)]:
            if evaluation:
                metrics |= _tagged(name, evaluation.average(self.store, self.store.count))
                metrics |= _tagged(f"{name}/last", evaluation.last(self.store))
        trace = torch.cat(self.evaluations["val"].trace) if "val" in self.evaluations else None
        findings = diagnose(self.run, Posterior([self.store]), trace)
        if warnings:
            findings |= {"verdict": "unreliable", "warnings": findings["warnings"] + warnings}
        self._clock()
        summary = self.write_summary("complete", metrics=metrics, **findings)
        scalars = metrics | _tagged("diagnostics", findings["diagnostics"])
        for logger in self.loggers:
            log_row(logger, self._hyperparameters() | labels, scalars, self.run.chain.step)
            if hasattr(logger.experiment, "add_text"):
                lines = [findings["verdict"], *findings["warnings"], *findings["advice"]]
                logger.experiment.add_text("verdict", "\n".join(f"    {line}" for line in lines), self.run.chain.step)
        self.display.results(summary)
        return summary

    def write_summary(self, status: str, **entries: Any) -> dict[str, Any]:
        run, chains = self.run, len(self.run.weights.position)
        summary = {
            "status": status,
            "seed": run.seed,
            "version": __version__,
            "steps": run.chain.step,
            "gradients": run.gradients,
            "samples": self.store.count * chains,
            "chains": chains,
            "temperature": float(run.settings.temperature),
            "seconds": dict(self.seconds),
            "chosen": run.overrides() if run.automatic else None,
            "metrics": {},
            "warnings": [],
        } | entries
        write_json(self.directory / SUMMARY, summary)
        return summary

    def state_dict(self) -> dict[str, Any]:
        self._clock("sampling")
        return {"seconds": self.seconds, "evaluations": {name: e.state_dict() for name, e in self.evaluations.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seconds |= state["seconds"]
        for name in self.evaluations.keys() & state["evaluations"].keys():
            self.evaluations[name].load_state_dict(state["evaluations"][name])

    def _validate(self) -> dict[str, float]:
        weights = self.run.weights
        first_chain = weights.views(weights.position[0])
        values = {f"weights/{name}": tensor.abs().mean().item() for name, tensor in first_chain.items()}
        values |= {name: value[0].item() for name, value in self.run.chain.potential.quantities().items()}
        if self.evaluations:
            self.store.flush()
        for name, evaluation in self.evaluations.items():
            average, current = evaluation.average(self.store, self.run.chain.draws), evaluation.current()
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
            "lr": run.chain.step_size * run.workload.num_data,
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
