"""Which source of gradients a run gets, and why."""

from typing import Any

import torch

from sgmcmc.compat import is_a, overrides
from sgmcmc.data.tensors import Batches, Split
from sgmcmc.errors import SettingError
from sgmcmc.lightning import private
from sgmcmc.lightning.closure import ClosureSource
from sgmcmc.lightning.data import loaders
from sgmcmc.lightning.data.rows import rows_of
from sgmcmc.lightning.loss.startup import inspect_loss
from sgmcmc.lightning.resident import ResidentSource
from sgmcmc.lightning.source import Source
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.sampling.settings import Settings

_HOOKS = (
    *("on_train_batch_start", "on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end"),
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"),
    *("on_validation_start", "on_validation_end", "on_validation_epoch_start", "on_validation_epoch_end"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
    *("training_step", "validation_step", "on_validation_batch_end", "backward", "optimizer_step"),
)
_BASES = ("Callback", "BayesianModule", "LightningModule", "ModelHooks", "DataHooks")


def choose_source(trainer: Any, module: Any, settings: Settings) -> Source:
    reason = None
    if isinstance(module, BayesianModule):
        loader = private.given_train_loader(trainer)
        if not (reason := _obstacle(trainer, module, settings, loader)):
            return ResidentSource(trainer, module, settings, loader)
        if module.likelihood.gibbs:
            raise SettingError(
                f"A noise level with Gibbs steps needs its data in tensors, on the fast path; here {reason}."
            )
    return ClosureSource(trainer, module, settings, reason)


def _obstacle(trainer: Any, module: Any, settings: Settings, loader: Any) -> str | None:
    """Why this run must go through Lightning's own loop, step by step."""
    split = loaders.as_split(loader)
    if split is None:
        return "the data are not a DataLoader of a TensorDataset(inputs, targets)"
    hooked = [
        f"{type(part).__name__}.{hook}"
        for part in filter(None, [module, trainer.datamodule, *trainer.callbacks])
        if not _works_with_blocks(part)
        for hook in _HOOKS
        if overrides(part, hook, *_BASES)
    ]
    device = trainer.strategy.root_device
    too_large = device.type == "cuda" and split.inputs.nbytes > torch.cuda.mem_get_info(device)[0] / 2
    obstacles = {
        f"{hooked[0] if hooked else ''} must see every step": hooked,
        "it runs on several devices": trainer.world_size > 1,
        f"precision is {trainer.precision}": "mixed" in str(trainer.precision),
        "accumulate_grad_batches is set": trainer.accumulate_grad_batches > 1,
        "limit_train_batches is set": not trainer.fast_dev_run
        and (trainer.limit_train_batches != 1 or isinstance(trainer.limit_train_batches, int)),
        "limit_val_batches is set": not trainer.fast_dev_run and trainer.limit_val_batches not in (0, 1),
        "val_check_interval is a time": not isinstance(trainer.val_check_interval, int | float),
        "reload_dataloaders_every_n_epochs is set": trainer.reload_dataloaders_every_n_epochs,
        "num_data is not the size of the data": settings.num_data not in (None, len(split)),
        "the data do not fit on the device": too_large,
    }
    reason = next((reason for reason, found in obstacles.items() if found), None)
    return reason or _loss_obstacle(trainer, module, settings, split, loader.batch_size)


def _loss_obstacle(trainer: Any, module: Any, settings: Settings, split: Split, batch_size: int) -> str | None:
    """Resident data take the loss for a mean over rows, as it is unless a subclass has changed it."""
    rows = rows_of(Batches(split, batch_size, seed=0), range(len(split)), batch_size)
    assert rows
    reading = inspect_loss(trainer, module, rows, len(split), settings, resident=True)
    if reading and (reading.faults or not reading.unscaled or reading.num_data != len(split)):
        return "its loss is not a plain mean over rows"
    return None


def _works_with_blocks(callback: Any) -> bool:
    if is_a(callback, "ModelCheckpoint"):  # Lightning's default one saves only the end.
        return not (
            callback.monitor
            or private.saves_by_step(callback)
            or callback.save_top_k != 1
            or callback.every_n_epochs > 1
        )
    return is_a(callback, "Sampler", "ProgressBar", "Timer")
