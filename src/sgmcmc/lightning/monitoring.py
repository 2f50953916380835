"""What the first rank opens when a fit starts: the run's folder, its held-out data and its display."""

from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch

from sgmcmc import seeds
from sgmcmc.lightning.data import loaders
from sgmcmc.lightning.data.held_out import held_out
from sgmcmc.lightning.loss.description import loss_values, step_facts
from sgmcmc.lightning.source import Source
from sgmcmc.runs.store import Writer
from sgmcmc.sampling.display import Display
from sgmcmc.sampling.monitor import Monitor
from sgmcmc.sampling.run import Run


def open_monitor(source: Source, run: Run, store: Writer, verbose: bool, started: float, cleanup: ExitStack) -> Monitor:
    trainer = source.trainer
    train = source.data or loaders.as_split(trainer.train_dataloader)
    device = run.weights.position.device if run.is_resident else torch.device("cpu")
    with seeds.preserved_randomness():
        batches = held_out(trainer, train, device) if source.validates else {}
    if facts := facts_of(source):
        store.update_manifest(step=facts)
    if source.reading and not run.chain.step and (values := loss_values(source.reading)):
        store.update_manifest(log_density=(store.manifest.get("log_density") or {}) | {"training_step": values})
    display = Display(quiet=not verbose, bar=source.data is not None or not trainer.progress_bar_callback)
    cleanup.callback(display.stop)
    return Monitor(run, store, batches, trainer.loggers, display, started)


def facts_of(source: Source) -> dict[str, Any] | None:
    facts = step_facts(source.reading)
    return asdict(facts) if facts else None
