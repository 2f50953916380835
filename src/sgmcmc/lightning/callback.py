"""The Sampler callback: it takes over a Trainer's optimisation."""

import atexit
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sgmcmc import seeds
from sgmcmc.adapt.start import Start
from sgmcmc.compat import Callback
from sgmcmc.engine.listeners import Adapter
from sgmcmc.engine.schedules import Schedule
from sgmcmc.errors import DivergenceError, SettingError, StoreError
from sgmcmc.kernels import SGD, Auto, Kernel
from sgmcmc.lightning import backbone, checkpoints, private
from sgmcmc.lightning.child_process import SharedWithParent
from sgmcmc.lightning.interrupts import Interrupts
from sgmcmc.lightning.lazy import materialise
from sgmcmc.lightning.metric_callbacks import MetricCallbacks
from sgmcmc.lightning.monitoring import facts_of, open_monitor
from sgmcmc.lightning.optimizer import ChainOptimizer, ChainScheduler
from sgmcmc.lightning.refusals import refuse_unsupported
from sgmcmc.lightning.source_choice import choose_source
from sgmcmc.model.distribution_priors import PriorLike
from sgmcmc.model.layers import check_selection, freeze_others, frozen_norms
from sgmcmc.model.likelihoods import LikelihoodLike
from sgmcmc.posterior.posterior import Posterior
from sgmcmc.runs import files, locks
from sgmcmc.sampling.monitor import Monitor
from sgmcmc.sampling.recording import choose_directory, open_store
from sgmcmc.sampling.run import Run
from sgmcmc.sampling.settings import Settings


class Sampler(Callback):
    """Samples exp(−U / T), with U = N · the mean training loss − log prior.

    Args:
        kernel: The transition rule, such as `SGHMC(lr, momentum)`. By default `Auto()`, whose warm-up also
            chooses whichever of the schedule, chains, mass and control variates are not given.
        schedule: Scales the step size and switches the noise; constant by default.
        temperature: T. By default 1, the Bayesian posterior; for `SGD`, 0.
        burn_in: The fraction of the run that keeps no draw. By default 0.2; 0 if you give a kernel and cycles;
            and 0.3 where `Auto` learns a Kronecker mass.
        samples: Draws kept for each chain.
        until_ess: Stop at so many effective draws and the verdict `no problem found`. The Trainer's length is then the
            most that may be run.
        chains: How many run side by side. Lightning's logs, hooks and validation_step see the first.
        same_start: Whether all chains start at the module's weights. By default only if those look trained: some are
            frozen, or the prior is centred on them.
        starts: A start for each chain: a trained copy of the module, its state dict or its loaded checkpoint.
        mass: "tensor", "diagonal", "kronecker" or "dense" to learn one in burn-in; or the mass itself.
        control_variates: Subtract the minibatch noise at a point found in burn-in.
        adapters: Further `Adapter`s, which tune the warm-up after the bundled ones.
        compile: Compile whole steps on the fast path, on a GPU as a CUDA graph. By default where it pays.
        prior: For a module that has none of its own, in any form that `BayesianModule` takes. By default N(0, 1); for a
            network under `Auto` with no schedule, `Gaussian(std="auto")`; and on a frozen backbone, a Gaussian around
            the present weights.
        likelihood: Scores the run, in place of the likelihood that is read from the loss.
        num_data: N, the number of terms that the loss is a mean over, where it cannot be found. U is then
            num_data × the loss, whatever a batch holds.
        generalised: Sample the loss as it is, though class weights, smoothing or a penalty make it no likelihood.
        parameters: Name patterns, such as "head.*", of the parameters to sample. The rest are frozen.
        directory: The run's folder. By default the logger's.
        seed: Of the noise, and of the fast path's batches. By default drawn from torch's generator.
        checkpoint_seconds: The time between checkpoints.
        verbose: Print the plan, the progress and the results.
    """

    directory = SharedWithParent[Path](Path)
    summary = SharedWithParent[dict[str, Any]](dict)

    def __init__(
        self,
        kernel: Kernel | None = None,
        schedule: Schedule | None = None,
        *,
        temperature: float | None = None,
        burn_in: float | None = None,
        samples: int | None = None,
        until_ess: int | None = None,
        chains: int | None = None,
        same_start: bool | None = None,
        starts: Sequence[Start] | None = None,
        mass: Any = None,
        control_variates: bool | None = None,
        adapters: Sequence[Adapter] = (),
        compile: bool | None = None,
        prior: PriorLike | None = None,
        likelihood: LikelihoodLike | None = None,
        num_data: int | None = None,
        generalised: bool = False,
        parameters: str | Sequence[str] | None = None,
        directory: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        checkpoint_seconds: float = 60.0,
        verbose: bool = True,
    ) -> None:
        self.settings = Settings(
            kernel=Auto() if kernel is None else kernel,
            schedule=schedule,
            temperature=float(not isinstance(kernel, SGD)) if temperature is None else temperature,
            burn_in=burn_in,
            samples=samples,
            chains=chains,
            same_start=same_start,
            starts=starts,
            until_ess=until_ess,
            adapters=adapters,
            mass=mass,
            control_variates=control_variates,
            compile=compile,
            prior=prior,
            likelihood=likelihood,
            num_data=num_data,
            generalised=generalised,
            parameters=[parameters] if isinstance(parameters, str) else parameters,
            directory=directory,
            seed=seed,
            checkpoint_seconds=checkpoint_seconds,
        )
        self.verbose = verbose
        self.directory = Path(directory) if directory else Path()
        self.summary = {}
        self.labels: dict[str, Any] = {}  # For the HParams row.
        self.resume_command: str | None = None  # Set by a caller that owns the folder and resumes it itself.
        self._cleanup: ExitStack | None = None  # Undoes what a fit has changed. None outside a fit.
        self._run: Run | None = None
        self._monitor: Monitor | None = None  # Only on the first rank.
        self._saved: dict[str, Any] = {}  # The checkpoint that is being resumed, until the run has taken it over.

    @property
    def posterior(self) -> Posterior:
        """The samples of the last `fit`."""
        if not self.summary:
            raise SettingError("This Sampler has no samples yet: pass it to a Trainer as a callback, and call fit.")
        return Posterior.load(self.directory)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        refuse_unsupported(trainer, pl_module, self.settings)
        private.take_rank_from(trainer)
        self._cleanup, self._run, self._saved, self.summary = ExitStack(), None, {}, {}
        self._monitor = None
        self._freeze(pl_module)  # Before DDP takes its list of parameters.
        self._cleanup.callback(stop_filling := backbone.fill_in_on_loading(trainer, pl_module))

        def configure_optimizers() -> tuple[list[ChainOptimizer], list[ChainScheduler]]:
            stop_filling()  # The checkpoint has been loaded.
            self._freeze(pl_module)  # Again, for layers made in the module's own setup.
            check_selection(pl_module, self.settings.parameters)
            optimizer = ChainOptimizer([parameter for parameter in pl_module.parameters() if parameter.requires_grad])
            return [optimizer], [ChainScheduler(optimizer)]

        private.stand_in_for_optimizers(pl_module, configure_optimizers, self._cleanup)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        assert self._cleanup
        private.restore_optimizers(pl_module)
        if trainer.ckpt_path and not self._saved:
            raise SettingError(
                f"{trainer.ckpt_path} is not a Sampler's checkpoint. To start from its weights, load them into the "
                "module and leave ckpt_path out."
            )
        if trainer.ckpt_path:
            files.verify_checkpoint(Path(trainer.ckpt_path))
        materialise(trainer, pl_module)
        self._freeze(pl_module)
        settings = self.settings
        if trainer.fast_dev_run:
            settings = settings.for_smoke_test(tempfile.mkdtemp())
            atexit.register(shutil.rmtree, str(settings.directory), ignore_errors=True)
        self._source = choose_source(trainer, pl_module, settings)
        self._cleanup.callback(self._source.release)
        self._interrupts = Interrupts()  # Before loader workers are forked, which then ignore Ctrl-C too.
        self._cleanup.callback(self._interrupts.close)
        if self._saved:
            checkpoints.restore_before_loader(trainer, self._saved["randomness"])

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        assert self._cleanup
        self._interrupts.listen()
        source, saved, settings = self._source, self._saved, self._source.settings
        if saved and saved["resident"] != (source.data is not None):
            raise SettingError("Resume with the run's own precision, devices, accumulation and callbacks.")
        self._frozen_norms = frozen_norms(pl_module)
        for norm in self._frozen_norms:
            self._cleanup.callback(norm.train, norm.training)
            norm.eval()
        seed = saved.get("seed") if settings.seed is None else settings.seed
        seed = trainer.strategy.broadcast(int(torch.randint(2**32, ())) if seed is None else seed)
        workload, started = source.workload(), time.perf_counter()
        run = Run(settings, pl_module, workload, source.supply(), seed, saved, trainer.log_every_n_steps or 50)
        self._cleanup.callback(lambda: run.weights.release(run.chain.point()))
        source.set_validation_interval(workload, run.plan.horizon)
        source.attach(run)
        self.directory = choose_directory(trainer, settings.directory, saved.get("directory"))
        self._metric_callbacks = MetricCallbacks(trainer, self._cleanup)
        if trainer.is_global_zero:
            self._open(run, started)
        self._run, self._clock = run, checkpoints.Clock(settings.checkpoint_seconds, resumed=bool(saved))
        self._random_state: dict[str, Any] | None = seeds.global_state()
        if saved:
            checkpoints.restore_after_loader(trainer, saved["randomness"], self._cleanup)
        self._saved = {}
        if self._monitor:
            self._monitor.lengthen_if_short()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        for norm in self._frozen_norms:
            norm.training = False  # The module's hooks may have called train().
        if (note := self._source.before_batch(batch, batch_idx)) and self._monitor:
            self._monitor.display.console.print(note)
            self._monitor.learn(facts_of(self._source))

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        self._source.before_backward(loss)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._source.after_backward()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._source.before_step()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        assert self._run
        chain = self._run.chain
        self._random_state = seeds.global_state() if self._source.may_validate(batch_idx) else None
        if not self._source.after_batch():
            return
        validate = chain.step % self._source.validate_every == 0 or chain.finished
        readings = chain.poll(validate)  # On every rank, since a warm-up may go back from a divergence.
        values = self._monitor.after_steps(readings, validate) if self._monitor else {}
        if validate:
            self._metric_callbacks.publish(values, chain.state.draws)
        if self._monitor:
            self._monitor.lengthen_if_short()
        if chain.finished and (self.settings.until_ess or math.isinf(trainer.num_training_batches)):
            trainer.should_stop = True  # The Trainer's own count of steps would go on.
        stop, due = self._clock.poll(trainer, chain.step, self._interrupts.received)
        if stop or due or chain.finished:
            self._save(trainer)
        if stop:
            self._interrupts.stop(stop)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._cleanup and self._run and self._random_state:
            seeds.set_global_state(self._random_state)  # Validating must not change the next shuffle.

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        assert self._run
        if not self._run.chain.finished:
            self._save(trainer)
            place = f"step {self._run.chain.step:,} of {self._run.plan.steps:,}"
            self._report_unfinished("stopped", f"The Trainer stopped at {place}.{self._metric_callbacks.stop_reason()}")
        elif self._monitor:
            self.summary = self._monitor.finish(self.labels, self._source.warnings())
        trainer.strategy.barrier()
        stop = self._interrupts.received
        self._close()
        if stop:
            self._interrupts.stop(stop)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._cleanup:  # Lightning skips training for a checkpoint that is already at the end.
            self.on_train_start(trainer, pl_module)
            self.on_train_end(trainer, pl_module)
            for logger in trainer.loggers:
                logger.finalize("success")
        self._interrupts.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._cleanup and self._run:
            chain = self._run.chain
            if isinstance(exception, ValueError) and str(exception).startswith("Expected parameter") and chain.step:
                exception.add_note(  # A torch distribution checks its parameters before the chain can check itself.
                    f"The chain has probably diverged, by step {chain.step:,}: lower lr from {chain.lr:.3g}, or give "
                    "a learned scale a floor. With validate_args=False, a warm-up can also go back and try again."
                )
            with suppress(StoreError):  # The disk may be full; the first error is the one to show.
                if isinstance(exception, SystemExit | KeyboardInterrupt):
                    self._report_unfinished("interrupted", f"Interrupted at step {chain.step:,}.")
                elif self._monitor:
                    status = "diverged" if isinstance(exception, DivergenceError) else "failed"
                    self.summary = self._monitor.write_summary(status, warnings=[str(exception)])
            self._run = None  # Its state may be from mid-step, and must not reach a checkpoint.
        self._close()

    def state_dict(self) -> dict[str, Any]:
        if not self._run:
            return {}
        state = self._run.state_dict() | {
            "randomness": checkpoints.randomness(self._source.trainer),
            "resident": self._source.data is not None,
            "directory": str(self.directory),
        }
        if self._monitor:
            self._monitor.store.flush()  # A checkpoint never counts a draw that is not on disk.
            state |= {"id": self._monitor.store.manifest["id"], "monitor": self._monitor.state_dict()}
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

    def _freeze(self, module: Any) -> None:
        assert self._cleanup
        for parameter in freeze_others(module, self.settings.parameters):
            self._cleanup.callback(parameter.requires_grad_, True)

    def _open(self, run: Run, started: float) -> None:
        assert self._cleanup
        self._cleanup.callback(locks.lock(self.directory).release)
        store = open_store(run, self.directory, self._saved.get("id"), restart=bool(self.resume_command))
        self._monitor = open_monitor(self._source, run, store, self.verbose, started, self._cleanup)
        if self._saved:
            self._monitor.load_state_dict(self._saved["monitor"])
        self._monitor.write_summary("running")
        self._monitor.display.plan(run, self.directory)

    def _save(self, trainer: Any) -> None:
        assert self._run
        self._run.chain.check()
        checkpoints.save(trainer, self.directory)
        if self._monitor:
            self._monitor.write_summary("running")
        self._clock.reset()

    def _report_unfinished(self, status: str, message: str) -> None:
        if self._monitor:
            self._monitor.display.stop()
            self.summary = self._monitor.write_summary(status, warnings=[message])
            command = self.resume_command or f"trainer.fit(..., ckpt_path={str(self.directory / files.CHECKPOINT)!r})"
            print(f"{message} To continue:\n    {command}", file=sys.stderr)

    def _close(self) -> None:
        cleanup, self._cleanup = self._cleanup, None
        if cleanup:
            cleanup.close()
