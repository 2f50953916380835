"""A run's side of the store: its folder, and what goes into the manifest and each shard."""

import os
import shutil
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from sgmcmc import __version__
from sgmcmc.engine.listeners import Observer
from sgmcmc.errors import SettingError, StoreError, check_unchanged
from sgmcmc.functional import Tensors
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.runs import store
from sgmcmc.sampling.run import Run


def choose_directory(trainer: Any, given: str | os.PathLike[str] | None, resumed: str | None) -> Path:
    """Every rank calls this, and gets the first one's answer."""
    log_dir = trainer.log_dir if trainer.loggers else None  # It broadcasts too.
    if given:
        directory = Path(given)
    elif resumed:
        beside = Path(trainer.ckpt_path).parent
        directory = beside if (beside / "samples").is_dir() else Path(resumed)
    else:
        directory = Path(log_dir or trainer.default_root_dir)
        if not directory.name.startswith("version_") or (directory / "samples").exists():
            directory /= f"sgmcmc_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_{os.getpid()}"
    return Path(trainer.strategy.broadcast(str(directory)))


def open_store(run: Run, directory: Path, run_id: str | None, restart: bool) -> store.Writer:
    """Start a store, or go on with the one named `run_id`, and send the chain's draws to it.

    `restart` takes over a folder whose run was killed before its first checkpoint.
    """
    weights, buffers = run.weights, run.weights.buffers()
    example = {name: tensor[None].cpu() for name, tensor in (weights.values(weights.position) | buffers).items()}
    planned = {
        "version": __version__,
        "steps": run.plan.steps,
        "draws": len(run.plan.kept),
        "quantities": [*_quantities(run, example), *run.chain.setup.potential.quantities()],
    }
    needed, free = (
        disk_needed(run) * (1 - run.chain.state.draws / len(run.plan.kept)),
        shutil.disk_usage(directory).free,
    )
    if needed > free:
        raise StoreError(
            f"The run needs {needed / 1e9:.1f} GB and {directory} has {free / 1e9:.1f}: keep fewer samples."
        )
    if not run_id and not (restart and (directory / "samples" / "manifest.json").exists()):
        store.create(
            directory,
            {"target": run.identity, "log_density": run.log_density, "chains": len(weights.position), **planned},
            weights.fixed(),
        )
    initial_buffers: Tensors = {}
    writer = store.Writer(directory, partial(_unpack, run, initial_buffers))
    if run_id not in (None, writer.manifest["id"]) or writer.count < run.chain.state.draws:
        raise StoreError(f"The checkpoint's samples are not in {directory}: give the folder of its own run.")
    check_unchanged(writer.manifest["target"], run.identity)
    if writer.count > run.chain.state.draws:
        stored = writer.column("draw/step").tolist()
        if stored != [step + 1 for step in run.plan.kept[: len(stored)]]:
            raise SettingError(f"This run has draws from a plan of {writer.manifest['steps']} steps: ask for as many.")
    writer.update_manifest(**planned)
    initial_buffers |= writer.fixed(buffers.__contains__)
    run.chain.observers.append(_Storing(writer, run))
    return writer


@dataclass
class _Storing(Observer):
    writer: store.Writer
    run: Run

    def on_draw(self, index: int, draw: Tensors) -> None:
        if not index and self.run.chain.setup.potential.learned:
            self.writer.update_manifest(learned_prior=self.run.prior_text)
        self.writer.append(index, draw)


def disk_needed(run: Run) -> int:
    """The draws, the fixed tensors and the checkpoint, which holds the sampled weights and the chain's state."""
    draw = [run.weights.position, run.weights.buffers()]
    once = [run.weights.fixed(), run.weights.parameters, run.state_dict()]
    return len(run.plan.kept) * _bytes(draw) + _bytes(once)


def _bytes(tensors: Any) -> int:
    return sum(t.numel() * t.element_size() for t in tree_leaves(tensors) if isinstance(t, Tensor))


def _quantities(run: Run, draws: Tensors) -> Tensors:
    if not isinstance(run.module, BayesianModule):
        return {}
    shape = next(iter(draws.values())).shape[:2]
    frozen = {name: p for name, p in run.module.named_parameters() if run.identifiable and not p.requires_grad}
    return run.module.quantities({name: p.cpu().expand(*shape, *p.shape) for name, p in frozen.items()} | draws)


def _unpack(run: Run, initial_buffers: Tensors, draws: Tensors) -> Tensors:
    parameters = run.weights.values(draws.pop("position"))
    step, step_size, temperature, cycle = draws.pop("facts").T
    buffers = {name: draws.pop(f"buffer/{name}") for name in initial_buffers}
    groups: dict[str, Tensors] = {
        "parameter": parameters,
        "buffer": {name: buffer for name, buffer in buffers.items() if (buffer != initial_buffers[name]).any()},
        "quantity": _quantities(run, parameters | buffers),
        "draw": {"step": step.long(), "step_size": step_size, "temperature": temperature, "cycle": cycle.long()},
    }
    return draws | {f"{kind}/{name}": tensor for kind, group in groups.items() for name, tensor in group.items()}
