"""The fast gradient source: the data stay on the device, and one Lightning step runs a block of transitions."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from sgmcmc.engine.recorded.compiled import cpu_steps
from sgmcmc.engine.recorded.cores import limited_to, share_cores
from sgmcmc.engine.recorded.replayed import ReplayedSteps
from sgmcmc.engine.target import ResidentTarget
from sgmcmc.engine.workload import Workload
from sgmcmc.kernels import CorrectedKernel
from sgmcmc.lightning import private
from sgmcmc.lightning.data import loaders
from sgmcmc.lightning.source import Source
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.sampling.run import Run
from sgmcmc.sampling.settings import Settings

BLOCK_SECONDS = 0.05


class ResidentSource(Source):
    """The train loader becomes one epoch of empty ticks, and the Trainer's counters follow the chain's."""

    def __init__(self, trainer: Any, module: BayesianModule, settings: Settings, loader: Any) -> None:
        super().__init__(trainer, module, settings)
        split = loaders.as_split(loader)
        assert split
        if trainer.precision == "64-true" and split.inputs.is_floating_point():
            split = replace(split, inputs=split.inputs.double())
        self.data, self._loader = split, loader
        self.run: Run | None = None
        self._threads = torch.get_num_threads()
        self._before = (
            private.swap_train_loader(trainer, _Ticks(self)),
            trainer.limit_val_batches,
            trainer.val_check_interval,
        )
        trainer.limit_val_batches, trainer.val_check_interval, module.automatic_optimization = 0, 1.0, False
        if trainer.progress_bar_callback:
            trainer.progress_bar_callback.disable()  # It would count blocks.

    def workload(self) -> Workload:
        assert self.data
        kernel = self.settings.kernel
        reads_all = kernel.proposes and not isinstance(kernel, CorrectedKernel)
        batch_size = len(self.data) if reads_all else min(self._loader.batch_size, len(self.data))
        # A step that reads all the data is an epoch.
        epoch = 1 if isinstance(kernel, CorrectedKernel) else -(-len(self.data) // batch_size)
        limits = [self.trainer.max_steps, (self.trainer.max_epochs or -1) * epoch]
        steps = min(limit for limit in limits if limit > 0)
        data = self.data
        return Workload(len(data), batch_size, epoch, steps, data.fingerprint(), bool(data.augment), list(data.notes))

    def attach(self, run: Run) -> None:
        self.run, wanted, chain, target = run, self.settings.compile, run.chain, run.target
        assert isinstance(target, ResidentTarget)
        if wanted is False or isinstance(self.settings.kernel, CorrectedKernel):
            return
        if chain.state.position.is_cuda:
            run.recorded = ReplayedSteps(chain, target)
        elif chain.state.position.is_cpu and (steps := cpu_steps(chain, target, bool(wanted))):
            run.recorded, self._threads = steps, share_cores(chain, target)

    def release(self) -> None:
        trainer = self.trainer
        loader, trainer.limit_val_batches, trainer.val_check_interval = self._before
        private.swap_train_loader(trainer, loader)
        private.set_progress(trainer, trainer.global_step)
        self.module.automatic_optimization = True
        if trainer.progress_bar_callback:
            trainer.progress_bar_callback.enable()

    def before_batch(self, batch: Any, index: int) -> None:
        """Take a block of steps."""
        run = self.run
        assert run and run.target
        chain, deadline = run.chain, time.perf_counter() + BLOCK_SECONDS
        pauses = [chain.every, self.validate_every]
        stop = min(run.plan.steps, *(chain.step - chain.step % every + every for every in pauses)) if chain.step else 1
        with torch.no_grad(), limited_to(self._threads):
            while chain.step < stop:
                if not (run.recorded and run.recorded.advance(stop)):
                    chain.advance()
                if time.perf_counter() > deadline:
                    break
        run.weights.bind()
        private.set_progress(self.trainer, chain.step, (chain.step - 1) // run.workload.steps_per_epoch)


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
