"""The general gradient source: Lightning's own loop, which keeps precision, accumulation and DDP its job."""

import copy
import math
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from sgmcmc.compat import is_a, overrides
from sgmcmc.data.tensors import Batches
from sgmcmc.engine.gradients import in_turn
from sgmcmc.engine.workload import Workload
from sgmcmc.errors import SettingError
from sgmcmc.functional import seeded
from sgmcmc.lightning.data import loaders
from sgmcmc.lightning.data.coverage import Coverage, coverage_of, refuse_sorted
from sgmcmc.lightning.data.feeds import rows_in
from sgmcmc.lightning.data.padding import Padding
from sgmcmc.lightning.data.rows import rows_of_batch
from sgmcmc.lightning.loss.graph import Node
from sgmcmc.lightning.loss.startup import has_own_loss, inspect_loss, loader_rows
from sgmcmc.lightning.own_step import Batch, OwnStep
from sgmcmc.lightning.source import Source
from sgmcmc.lightning.step_target import LoaderData, StepTarget
from sgmcmc.sampling.run import Run
from sgmcmc.sampling.settings import Settings

_BLIND = ("Sampler", "ProgressBar", "Checkpoint", "Timer")  # They have such hooks, and read no gradient.
_GRADIENT_HOOKS = (
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_before_zero_grad",
    "optimizer_step",
    "on_train_batch_end",
)


class ClosureSource(Source):
    """Lightning's step is the first chain's. Further gradients come from calls of training_step beside it."""

    def __init__(self, trainer: Any, module: Any, settings: Settings, reason: str | None) -> None:
        super().__init__(trainer, module, settings)
        self._reason = reason
        self._step = OwnStep(trainer, module)
        self._shared: list[Batch] | None = None  # The window's batches, if all chains take those.
        self._padding: Padding | None = None
        self._batch: Any = None
        self._inspected = self._window_open = False
        self._first_batch = self._first_step = True
        self._mean_window: float | None = None
        self._rows = self._epoch_rows = self._window_rows = self._skipped = 0
        self._versions: list[int] | None = None

    def workload(self) -> Workload:
        trainer, loader = self.trainer, self.trainer.train_dataloader
        coverage, accumulate = coverage_of(loader), trainer.accumulate_grad_batches
        size = self._count_rows(coverage)
        self._nominal_rows = getattr(loader, "batch_size", None)
        if isinstance(loader, Batches):
            if loader.batch_size % trainer.world_size:
                raise SettingError(f"batch_size={loader.batch_size} must divide among {trainer.world_size} devices.")
            self._nominal_rows = loader.batch_size // trainer.world_size
        batch_size = self._nominal_rows and min(self._nominal_rows * accumulate * trainer.world_size, size)
        if math.isfinite(trainer.num_training_batches):
            epoch = math.ceil(trainer.num_training_batches / accumulate)
            steps = int(trainer.estimated_stepping_batches)
            self._check_coverage(loader, coverage, epoch)
        else:
            if trainer.max_steps < 0 and not batch_size:
                raise SettingError("This loader has no length and no batch_size: set the Trainer's max_steps.")
            epoch = math.ceil(size / (batch_size or size))
            steps = trainer.max_steps if trainer.max_steps > 0 else trainer.max_epochs * epoch
        notes = [f"Lightning's loop takes each step, which is slower, because {self._reason}."] if self._reason else []
        notes += getattr(loader, "notes", [])
        if rows := loader_rows(loader, coverage, self.settings):
            self.reading, self._inspected = inspect_loss(trainer, self.module, rows, size, self.settings), True
            notes += [self._loss_note()] * has_own_loss(self.module)
        with seeded(0):
            probe = rows.collate(rows.load(rows.indices[:16])) if rows and not has_own_loss(self.module) else None
        if has_own_loss(self.module):
            notes.append("The module's own optimiser, with its weight decay, and its scheduler are not used.")
        if trainer.fast_dev_run:
            notes.append("fast_dev_run leaves out the warm-up, and keeps one draw in a temporary folder.")
        self._coverage = coverage
        self._num_data = self.reading.num_data if self.reading else self.settings.num_data or size
        return Workload(
            self._num_data,
            batch_size,
            epoch,
            steps,
            loaders.fingerprint(loader),
            isinstance(loader, Batches) and bool(loader.split.augment),
            notes,
            rows=size,
            probe=probe,
            loss_holds_prior=bool(self.reading and self.reading.rule.penalties),
        )

    def supply(self) -> LoaderData | None:
        self._step.reading, trainer = self.reading, self.trainer
        if trainer.world_size == 1 and not trainer.reload_dataloaders_every_n_epochs:
            return LoaderData(self._step, self._num_data, self._coverage)
        if need := self.settings.needs_target:
            cause = "on several devices" if trainer.world_size > 1 else "with reload_dataloaders_every_n_epochs"
            raise SettingError(f"{need} needs one process to read the same data again, so it does not run {cause}.")
        return None

    def attach(self, run: Run) -> None:
        if (
            (len(run.weights.position) > 1 or self.settings.needs_target)
            and self.reading
            and self.reading.carries_state
        ):
            raise SettingError(
                "training_step carries something from one batch to the next, such as a recurrent state, so it cannot "
                "be called for further chains or gradients. Use sghmc with chains=1, and pool runs with Posterior.load."
            )
        self.run, self._optimizer = run, self.trainer.optimizers[0]
        self._optimizer.transition = self.transition
        if len(run.weights.position) > 1 and not run.target:
            self._shared = []
            run.workload.notes.append("The chains take the same batches, each with its own noise.")
        self._parameters = list(run.weights.parameters.values())
        self._gradient = torch.zeros_like(run.weights.position)
        self._first_gradient, self._loss = self._gradient[0], self._gradient.new_zeros(1)
        self._scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        parts = [self.module, *(callback for callback in self.trainer.callbacks if not is_a(callback, *_BLIND))]
        self._gradients_are_read = bool(self._scaler) or any(
            overrides(part, hook, "Callback", "LightningModule", "ModelHooks")
            for part in parts
            for hook in _GRADIENT_HOOKS
        )
        self._offset = self.trainer.global_step - run.chain.step
        self._boundary = run.chain.step
        self._show()

    def before_batch(self, batch: Any, index: int) -> str | None:
        if self._epoch_rows and self._nominal_rows:  # Counted, since a tensor's first axis need not be the batch.
            self._rows = min(self._nominal_rows, self._epoch_rows - index * self._nominal_rows)
        else:
            self._rows = rows_in(batch)
        self._step.index = index
        if self._shared is not None:
            self._pending = Batch(batch, self._rows).copy()
        self._batch = copy.copy(batch) if isinstance(batch, Mapping) else batch  # The step may pop its labels.
        if not self._first_batch:
            return None
        self._first_batch, self._unit = False, self._nominal_rows or self._rows
        if self._inspected:
            return None
        rows = rows_of_batch(batch, self._rows)
        self.reading = inspect_loss(self.trainer, self.module, rows, self.run.workload.num_data, self.settings)
        self._step.reading = self.reading
        if self.reading and self.reading.rule.penalties:
            raise SettingError(
                "The loss has a penalty, which this loader shows too late for it to become the prior. Move it to a "
                "method log_prior() that returns −num_data × the penalty."
            )
        return self._loss_note() if has_own_loss(self.module) else None

    def before_backward(self, loss: Tensor) -> None:
        """Lightning weighs batches and ranks equally, and a short window too lightly: weigh them by size."""
        accumulate, rows = self.trainer.accumulate_grad_batches, self._rows
        factor = self.reading.rescale(self._returned(loss), loss, self._batch, max(rows, 1)) if self.reading else 1.0
        self._batch, self._window_open = None, True
        self._window_rows += rows
        if self._shared is not None:
            self._shared.append(self._pending)
        if rows and factor:
            scale = self._scaler.get_scale() if self._scaler else 1
            self._loss.add_(loss.detach().reshape(1), alpha=factor * rows * accumulate / scale)
        if self._by_size:
            factor *= rows / self._unit
        if self._is_for_show and not self._gradients_are_read:
            loss.detach_().requires_grad_()  # The backward pass then ends where it starts.
        elif factor != 1:
            loss.register_hook(lambda gradient: gradient * factor)

    def after_backward(self) -> None:
        self._versions = None if self._scaler else self._gradient_versions()

    def before_step(self) -> None:
        if self._scaler:  # It has just unscaled the gradients in place.
            self._versions = self._gradient_versions()

    def after_batch(self) -> bool:
        chain = self.run.chain
        if self.trainer.global_step - self._offset > chain.step and not chain.finished:
            # An overflow, or a training_step that returned None: the chain waits, and the plan goes on.
            self._skipped += 1
            self._close_window()
            chain.end_step()
        stepped, self._boundary = chain.step > self._boundary, chain.step
        return stepped

    def warnings(self) -> list[str]:
        if self._skipped <= 0.1 * self.run.plan.steps + 10 * bool(self._scaler):
            return []
        return [f"{self._skipped} steps had no usable gradient: training_step returned None, or float16 overflowed."]

    def release(self) -> None:
        if self._padding:
            self._padding.restore()

    @property
    def _is_for_show(self) -> bool:
        """Whether the method needs other batches than Lightning's, whose step then serves only logs and hooks."""
        target = self.run.target
        return bool(target and (target.full_batch or target.order.independent or target.state.anchor))

    @property
    def _by_size(self) -> bool:
        return self.trainer.accumulate_grad_batches > 1 or bool(self._padding)

    def _returned(self, loss: Tensor) -> Node:
        """The graph of what training_step returned, before Lightning divided and scaled it."""
        node: Node = loss.grad_fn
        for _ in range(1 + bool(self._scaler and self._scaler.is_enabled())):
            node = node.next_functions[0][0]
        return node

    def _loss_note(self) -> str:
        return self.reading.note if self.reading else "The loss could not be tried. U is num_data × the loss."

    @torch.no_grad()
    def transition(self) -> None:
        chain = self.run.chain
        if not self._window_open or chain.finished:
            return
        if self._first_step and self._versions != self._gradient_versions():
            raise SettingError(
                "A hook clips or edits the gradients after backward (on_after_backward or "
                "on_before_optimizer_step), which changes the target. Remove it."
            )
        self._first_step = False
        self.run.weights.keep_buffers(0)
        if self._is_for_show:
            chain.advance()
        else:
            chain.transition(self._gather(), self._gradient)
        self._show()
        self._close_window()

    def _gather(self) -> Tensor:
        """Write each chain's gradient, and return its loss."""
        chain, weights, rows = self.run.chain, self.run.weights, self._window_rows
        accumulate, unit = self.trainer.accumulate_grad_batches, self._unit
        if self.trainer.world_size > 1:  # Replicas stay identical only if all that they act on is.
            shared = self.trainer.strategy.reduce(
                torch.cat([self._loss, self._loss.new_tensor([rows, unit])]), reduce_op="mean"
            )
            self._loss, (rows, unit) = shared[:1], shared[1:].tolist()
        # So that the data of a short last batch count no more than others.
        share = rows / self._mean_window if self._mean_window and chain.setup.temperature else 1.0
        factor = share * (accumulate * unit / rows if self._by_size else 1.0)
        position, gradients = chain.state.position, [parameter.grad for parameter in self._parameters]
        of_prior = weights.gather_gradient(position[0], gradients, self._num_data, self._first_gradient, factor)
        loss = self._loss / rows if weights.prior.is_plain else self._loss / rows + of_prior
        if len(position) > 1:
            others, self._gradient[1:] = self._other_chains(rows, share)
            return torch.cat([loss, others.to(loss)])
        if self.run.target:
            self.run.target.count_batches(1)
        return loss

    def _other_chains(self, rows: float, share: float) -> tuple[Tensor, ...]:
        """`rows` is the window's size, as a mean over the ranks."""
        run, step = self.run, self._step
        if isinstance(run.target, StepTarget):
            return run.target.minibatch(run.weights.position, first=1)

        def losses(chain: int) -> Iterator[Tensor]:
            for batch in self._shared or []:
                if batch.rows and (loss := step.loss(batch)) is not None:
                    yield loss if batch.rows == rows else loss * (batch.rows / rows)

        with step.unseen():
            found = in_turn(run.weights, self._num_data, run.weights.position, losses, 1, step.loss_scale, share)
        return tuple(self.trainer.strategy.reduce(part, reduce_op="mean") for part in found)

    def _show(self) -> None:
        """Point the module at the first chain, and never at a proposal. cuDNN's RNNs move their weights too."""
        chain = self.run.chain
        self.run.weights.bind(0, chain.point())
        self._optimizer.param_groups[0]["lr"] = chain.lr * chain.scale(min(chain.step, self.run.plan.steps - 1))

    def _close_window(self) -> None:
        self._window_rows, self._window_open = 0, False
        self._loss.zero_()
        if self._shared:
            self._shared.clear()

    def _gradient_versions(self) -> list[int] | None:
        return [p.grad._version for p in self._parameters if p.grad is not None] if self._first_step else None

    def _count_rows(self, coverage: Coverage) -> int:
        """In the whole training set, whatever share of it this process sees."""
        given = self.settings.num_data
        if coverage.reweighted and not (given or self.settings.generalised):
            raise SettingError(
                f"{coverage.reweighted} may reweight the data, which changes the target. Use shuffle=True in its "
                "place, or pass Sampler(generalised=True) to say that the data are meant as it serves them."
            )
        if not (coverage.rows or given):
            raise SettingError(
                "The size of the training set cannot be read from this loader: pass Sampler(num_data=N), where N "
                "counts what the loss is a mean over (rows, tokens or pixels)."
            )
        return len(coverage.rows) or given or 0

    def _check_coverage(self, loader: Any, coverage: Coverage, epoch: int) -> None:
        if not isinstance(loader, DataLoader) or not coverage.batch_size:
            return
        trainer = self.trainer
        limited = trainer.num_training_batches < len(loader)
        sampler = getattr(loader.batch_sampler, "sampler", None) if loader.batch_size else None
        rows = len(sampler) if isinstance(sampler, Sized) else 0
        dropped = loader.drop_last and rows % (loader.batch_size or 1)
        if (limited or dropped) and coverage.order and not (self.settings.num_data or trainer.fast_dev_run):
            option = "limit_train_batches" if limited else "drop_last"
            raise SettingError(f"With {option} and no shuffling, some data are never seen: pass shuffle=True.")
        if coverage.order and self.settings.temperature and not trainer.fast_dev_run:
            step_rows = coverage.batch_size * trainer.accumulate_grad_batches * trainer.world_size
            refuse_sorted(loader, coverage.order, step_rows)
        self._padding = Padding.remove(loader, self.module)
        self._epoch_rows = self._padding.own_rows if self._padding else rows
        if limited:
            return
        if self._padding:
            self._mean_window = self._padding.mean_rows / epoch
        elif rows:
            self._mean_window = (rows - dropped) / epoch
        elif not loader.batch_size:  # A batch sampler's batches may have any size.
            self._mean_window = coverage.batch_size * len(loader) / epoch
