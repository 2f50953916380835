"""The fast gradient source: the data stay on the device, and one Lightning step runs a block of transitions."""

import time
from collections.abc import Iterator
from typing import Any

import torch

from sgmcmc.data.tensors import Split
from sgmcmc.flavours import is_a, overrides
from sgmcmc.kernels import CorrectedKernel
from sgmcmc.models.bayesian import BayesianModule
from sgmcmc.sampling import loaders
from sgmcmc.sampling.fast.compiled import CompiledSteps, pays
from sgmcmc.sampling.fast.replayed import ReplayedSteps
from sgmcmc.sampling.run import Run
from sgmcmc.sampling.settings import Settings, Workload
from sgmcmc.sampling.source import Source

BLOCK_SECONDS = 0.05
_HOOKS = (
    *("on_train_batch_start", "on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end"),
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"),
    *("on_validation_start", "on_validation_end", "on_validation_epoch_start", "on_validation_epoch_end"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
    *("training_step", "validation_step", "on_validation_batch_end", "backward", "optimizer_step"),
)
_BASES = ("Callback", "BayesianModule", "LightningModule", "ModelHooks", "DataHooks")


def obstacle(trainer: Any, module: Any, settings: Settings, loader: Any) -> str | None:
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
        "limit_train_batches is set": trainer.limit_train_batches != 1 or isinstance(trainer.limit_train_batches, int),
        "limit_val_batches is set": trainer.limit_val_batches not in (0, 1),
        "val_check_interval is a time": not isinstance(trainer.val_check_interval, int | float),
        "reload_dataloaders_every_n_epochs is set": trainer.reload_dataloaders_every_n_epochs,
        "num_data is not the size of the data": settings.num_data not in (None, len(split)),
        "the data do not fit on the device": too_large,
    }
    return next((reason for reason, found in obstacles.items() if found), None)


def _works_with_blocks(callback: Any) -> bool:
    if is_a(callback, "ModelCheckpoint"):  # Lightning's default one saves only the end.
        return not (
            callback.monitor or callback._every_n_train_steps or callback.save_top_k != 1 or callback.every_n_epochs > 1
        )
    return is_a(callback, "Sampler", "ProgressBar", "Timer")


class ResidentSource(Source):
    """The train loader becomes one epoch of empty ticks, and the Trainer's counters follow the chain's."""

    def __init__(self, trainer: Any, module: BayesianModule, settings: Settings, loader: Any) -> None:
        super().__init__(trainer, module, settings)
        split = loaders.as_split(loader)
        assert split
        if trainer.precision == "64-true" and split.inputs.is_floating_point():
            split = Split(split.inputs.double(), split.targets, split.augment)
        self.data, self._loader = split, loader
        self.run: Run | None = None
        self._data_source = trainer.fit_loop._data_source
        self._before = self._data_source.instance, trainer.limit_val_batches, trainer.val_check_interval
        self._data_source.instance, trainer.limit_val_batches, trainer.val_check_interval = (
            _Ticks(self),
            0,
            1.0,
        )
        module.automatic_optimization = False
        vars(module)["training_step"] = self._run_block
        if trainer.progress_bar_callback:
            trainer.progress_bar_callback.disable()  # It would count blocks.

    def workload(self) -> Workload:
        assert self.data
        batch_size = min(self._loader.batch_size, len(self.data))
        # A step that reads all the data is an epoch.
        epoch = 1 if isinstance(self.settings.kernel, CorrectedKernel) else -(-len(self.data) // batch_size)
        limits = [self.trainer.max_steps, (self.trainer.max_epochs or -1) * epoch]
        steps = min(limit for limit in limits if limit > 0)
        return Workload(len(self.data), batch_size, epoch, steps, self.data.fingerprint(), bool(self.data.augment))

    def attach(self, run: Run) -> None:
        self.run, wanted, chain, target = run, self.settings.compile, run.chain, run.target
        assert target
        if wanted is False or isinstance(self.settings.kernel, CorrectedKernel):
            return
        if chain.position.is_cuda:
            run.fast = ReplayedSteps(chain, target)
        elif chain.position.is_cpu and (wanted or pays(chain, target)):
            run.fast = CompiledSteps(chain, target)

    def release(self) -> None:
        trainer = self.trainer
        self._data_source.instance, trainer.limit_val_batches, trainer.val_check_interval = self._before
        trainer.fit_loop._combined_loader = None  # The ticks are no use to another fit.
        progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step
        progress.total.completed = trainer.global_step
        self.module.automatic_optimization = True
        del self.module.training_step
        if trainer.progress_bar_callback:
            trainer.progress_bar_callback.enable()

    def _run_block(self, tick: Any, batch_idx: int) -> None:
        run = self.run
        assert run and run.target
        chain, deadline = run.chain, time.perf_counter() + BLOCK_SECONDS
        pauses = [chain.readings.every, self.validate_every]
        stop = min(run.plan.steps, *(chain.step - chain.step % every + every for every in pauses)) if chain.step else 1
        with torch.no_grad():
            while chain.step < stop:
                if not (run.fast and run.fast.advance(stop)):
                    chain.advance(run.target)
                if time.perf_counter() > deadline:
                    break
        run.weights.bind()
        loop = self.trainer.fit_loop
        loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = chain.step
        loop.epoch_progress.current.processed = (chain.step - 1) // run.workload.steps_per_epoch


class _Ticks:
    def __init__(self, source: ResidentSource) -> None:
        self.source = source

    def __iter__(self) -> Iterator[int]:
        while not (self.source.run and self.source.run.chain.finished):
            yield 0

    # Without these, Lightning warns on resuming that the loader's place is lost.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
