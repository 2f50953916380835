"""One run, from its config to its summary."""

import multiprocessing
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import seed_everything

from sgmcmc.adapt.choices import usual_batch_size
from sgmcmc.cli import config as configs
from sgmcmc.cli import ranks, resolving, resuming
from sgmcmc.cli.building import build_data, build_model, load_weights
from sgmcmc.cli.instantiating import call
from sgmcmc.cli.trainers import build_trainer, ranks_to_start
from sgmcmc.compat import Callback, quiet_lightning
from sgmcmc.data.tensors import TensorData
from sgmcmc.errors import StoreError
from sgmcmc.model.layers import has_hidden_units, random_layers
from sgmcmc.runs import files, locks


@quiet_lightning()
def run(config: configs.Config, directory: Path, stored: configs.Config | None, resume_command: str) -> dict[str, Any]:
    """`stored` is the config of the run in `directory`, if that is to go on."""
    if multiprocessing.get_start_method(allow_none=True) == "loky":  # joblib's, which cannot start loader workers.
        multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)
    seed, checkpoint = config["seed"], directory / files.CHECKPOINT
    call(config["sampler"], "sampler")  # Its faults show before any data are read.
    taken = StoreError(f"{directory} already holds a run. Choose another folder, or continue it: {resume_command}")
    if not stored and ((directory / files.MANIFEST).exists() or checkpoint.exists()):
        raise taken  # On every rank, or the others would wait for the first.
    seed_everything(seed, workers=True, verbose=False)
    data = build_data(config, stored)
    if stored:
        resuming.refuse_other_data(directory, stored, config)
    module, prior = build_model(config)
    if (config.get("data") or {}).get("batch_size", 0) is None and isinstance(data, TensorData):
        data.batch_size = config["data"]["batch_size"] = _batch_size(config, module, data)
    trained = config["init_from"] and not checkpoint.exists()
    missing = load_weights(module, config["init_from"]) if trained else []
    if checkpoint.exists():
        _check_readable(checkpoint)
    start = {"same_start": True} if config["init_from"] else {}
    sampler = call(config["sampler"], "sampler", prior=prior, seed=seed, directory=directory, **start)
    sampler.labels = {group: config["names"][group] for group in ("model", "sampler")}
    sampler.resume_command = resume_command
    trainer = build_trainer(config, module, [sampler, *[_SaveConfig(directory, config)] * bool(stored)], directory)
    if count := ranks_to_start(trainer):
        del data, module  # Each rank builds its own.
        ranks.run_on(count, partial(run, config, directory, stored, resume_command))
        return files.read_json(directory / files.SUMMARY)
    with ExitStack() as cleanup:
        if trainer.is_global_zero:
            cleanup.callback(locks.lock(directory).release)
            if not stored:
                if (directory / files.CONFIG).exists():
                    raise taken
                _claim(directory, config, cleanup)
            if missing:
                print(f"init_from has no {', '.join(missing)}: left as initialised.")
        cleanup.callback(_leave_process_group)
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)
    return files.read_json(directory / files.SUMMARY) if trainer.is_global_zero else {}


def _batch_size(config: configs.Config, module: Any, table: TensorData) -> int:
    """Named samplers' step sizes suit the table's usual one. The choice is stored, so a resumed run keeps it."""
    size = sum(parameter.numel() for parameter in module.parameters())
    if resolving.is_left_to_auto(config):
        rows = len(table.splits["train"])
        return usual_batch_size(rows, size, has_hidden_units(module)) if not random_layers(module) else table.batch_size
    return table.batch_size


@dataclass(eq=False)
class _SaveConfig(Callback):
    """A resumed run's config is replaced only after the Sampler has accepted the new one."""

    directory: Path
    config: configs.Config

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero:
            configs.save(self.directory, self.config)


def _leave_process_group() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _check_readable(checkpoint: Path) -> None:
    try:
        keys = torch.load(checkpoint, "cpu", weights_only=True, mmap=True).keys()
    except PermissionError:
        raise
    except Exception as error:  # The unpickler and the archive reader each have their own.
        raise StoreError(f"{checkpoint} is damaged, or holds more than plain data ({type(error).__name__}).") from error
    if not keys >= {"state_dict", "callbacks", "optimizer_states", "loops"}:
        raise StoreError(f"{checkpoint} is not a Sampler's checkpoint: copy the run's own again.")


def _claim(directory: Path, config: configs.Config, cleanup: ExitStack) -> None:
    """Store a new run's config, and take it back if the run is refused before it starts."""
    path, manifest = directory / files.CONFIG, directory / files.MANIFEST
    configs.save(directory, config)

    def undo(kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Exception) and not manifest.exists():
            path.unlink()

    cleanup.push(undo)
