"""The general gradient source: Lightning's own loop, which keeps precision, accumulation and DDP its job."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from sgmcmc.compat import is_a
from sgmcmc.data.tensors import Batches
from sgmcmc.engine.gradients import in_turn
from sgmcmc.engine.workload import Workload
from sgmcmc.errors import SettingError
from sgmcmc.functional import seeded
from sgmcmc.lightning.data import loaders
from sgmcmc.lightning.data.epoch import Epoch
from sgmcmc.lightning.data.rows import Batch, Rows, rows_of_batch
from sgmcmc.lightning.gradient_hooks import EditGuard, may_read_gradients
from sgmcmc.lightning.loss.graph import Node
from sgmcmc.lightning.loss.startup import has_own_loss, inspect_loss
from sgmcmc.lightning.own_step import OwnStep
from sgmcmc.lightning.source import Source
from sgmcmc.lightning.step_target import LoaderData, StepTarget
from sgmcmc.sampling.run import Run
from sgmcmc.sampling.settings import Settings


class ClosureSource(Source):
    """Lightning's step is the first chain's. Further gradients come from calls of training_step beside it.

    A window is the batches that the Trainer accumulates for one step. `reason` says why the fast path is not taken.
    """

    def __init__(self, trainer: Any, module: Any, settings: Settings, reason: str | None) -> None:
        super().__init__(trainer, module, settings)
        self._reason = reason
        self._step = OwnStep(trainer, module)
        self._cleanup = ExitStack()
        self._inspected, self._first_batch = False, True
        self._batch: Any = None
        self._rows: float = 0  # In that batch.
        self._window_open = False
        self._window_rows: float = 0
        self._shared: list[Batch] | None = None  # The window's batches, if all chains take those.
        self._skipped = 0

    def workload(self) -> Workload:
        self._epoch = epoch = Epoch(self.trainer, self.module, self.settings)
        if epoch.padding:
            self._cleanup.callback(epoch.padding.restore)
        loader, sample, probe = epoch.loader, epoch.sample, None
        if sample:
            self._inspect(sample, epoch.rows)
            if not has_own_loss(self.module):
                with seeded(0):
                    probe = sample.collate(sample.load(sample.indices[:16]))
        self._num_data = self.reading.num_data if self.reading else self.settings.num_data or epoch.rows
        return Workload(
            self._num_data,
            epoch.step_rows,
            epoch.steps,
            epoch.run_steps,
            loaders.fingerprint(loader),
            isinstance(loader, Batches) and bool(loader.split.augment),
            self._notes(),
            rows=epoch.rows,
            probe=probe,
            loss_holds_prior=bool(self.reading and self.reading.structure.penalties),
        )

    def supply(self) -> LoaderData | None:
        trainer = self.trainer
        if trainer.world_size == 1 and not trainer.reload_dataloaders_every_n_epochs:
            return LoaderData(self._step, self._num_data, self._epoch.coverage)
        if need := self.settings.needs_target:
            cause = "on several devices" if trainer.world_size > 1 else "with reload_dataloaders_every_n_epochs"
            raise SettingError(f"{need} needs one process to read the same data again, so it does not run {cause}.")
        return None

    def attach(self, run: Run) -> None:
        several = len(run.weights.position) > 1
        if (several or self.settings.needs_target) and self.reading and self.reading.carries_state:
            raise SettingError(
                "training_step carries something from one batch to the next, such as a recurrent state, so it cannot "
                "be called for further chains or gradients. Use sghmc with chains=1, and pool runs with Posterior.load."
            )
        self.run, self._optimizer = run, self.trainer.optimizers[0]
        self._optimizer.transition = self.transition
        if several and not run.target:
            self._shared = []
            earlier = takewhile(lambda callback: not is_a(callback, "Sampler"), self.trainer.callbacks)
            self._step.hooks.already_applied = set(map(id, earlier))
            run.workload.notes.append("The chains take the same batches, each with its own noise.")
        self._calls_step = several or bool(run.target)
        if self._calls_step:
            self._cleanup.enter_context(self._step.hooks.watching_callbacks())
        self._parameters = list(run.weights.parameters.values())
        self._gradient = torch.zeros_like(run.weights.position)
        self._first_gradient, self._loss = self._gradient[0], self._gradient.new_zeros(1)
        self._scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        self._gradients_are_read = bool(self._scaler) or may_read_gradients(self.trainer, self.module)
        self._guard = EditGuard(self._parameters)
        self._steps_ahead = self.trainer.global_step - run.chain.step  # Of the Trainer's count over the chain's.
        self._last_step = run.chain.step
        self._update_module()

    def before_batch(self, batch: Any, index: int) -> str | None:
        self._rows = self._epoch.rows_in(batch, index)
        self._step.index = index
        if self._shared is not None:
            self._pending = Batch(batch, self._rows).copy()  # type: ignore[arg-type]
        self._batch = copy.copy(batch) if isinstance(batch, Mapping) else batch  # The step may pop its labels.
        note = self._meet_first_batch(batch) if self._first_batch else None
        if self._calls_step:
            self._step.hooks.watch_module_once()
        return note

    def _meet_first_batch(self, batch: Any) -> str | None:
        self._first_batch, self._usual_rows = False, self._epoch.batch_rows or self._rows
        if self._inspected:
            return None
        self._inspect(rows_of_batch(batch, round(self._rows)), self.run.workload.num_data)
        if self.reading and self.reading.structure.penalties:
            raise SettingError(
                "The loss has a penalty, which this loader shows too late for it to become the prior. Move it to a "
                "method log_prior() that returns −num_data × the penalty."
            )
        return self._loss_note() if has_own_loss(self.module) else None

    def before_backward(self, loss: Tensor) -> None:
        """Make each term count once. Lightning weighs batches and ranks equally, whatever their rows."""
        accumulate, rows, reading = self.trainer.accumulate_grad_batches, self._rows, self.reading
        factor = reading.rescale(self._returned_node(loss), loss, self._batch, max(rows, 1)) if reading else 1.0
        self._batch, self._window_open = None, True
        self._window_rows += rows
        if self._shared is not None:
            self._shared.append(self._pending)
        if rows and factor:
            scale = self._scaler.get_scale() if self._scaler else 1
            self._loss.add_(loss.detach().reshape(1), alpha=factor * rows * accumulate / scale)
        if self._weighs_by_rows:
            factor *= rows / self._usual_rows
        if self._is_only_for_logs and not self._gradients_are_read:
            loss.detach_().requires_grad_()  # The backward pass then ends where it starts.
        elif factor != 1:
            loss.register_hook(lambda gradient: gradient * factor)

    def after_backward(self) -> None:
        self._guard.remember()

    def before_step(self) -> None:
        if self._scaler:  # It has just unscaled the gradients in place.
            self._guard.remember()

    def after_batch(self) -> bool:
        chain = self.run.chain
        if self.trainer.global_step - self._steps_ahead > chain.step and not chain.finished:
            # An overflow, or a training_step that returned None: the chain waits, and the plan goes on.
            self._skipped += 1
            self._close_window()
            chain.end_step()
        stepped, self._last_step = chain.step > self._last_step, chain.step
        return stepped

    def warnings(self) -> list[str]:
        if self._skipped <= 0.1 * self.run.plan.steps + 10 * bool(self._scaler):
            return []
        return [f"{self._skipped} steps had no usable gradient: training_step returned None, or float16 overflowed."]

    def release(self) -> None:
        self._cleanup.close()

    @property
    def _is_only_for_logs(self) -> bool:
        """Whether the kernel needs other batches than Lightning's, whose step then serves only logs and hooks."""
        target = self.run.target
        return bool(target and (target.full_batch or target.order.independent or target.state.anchor))

    @property
    def _weighs_by_rows(self) -> bool:
        return self.trainer.accumulate_grad_batches > 1 or bool(self._epoch.padding)

    def _returned_node(self, loss: Tensor) -> Node:
        """The graph of what training_step returned, before Lightning divided and scaled it."""
        node: Node = loss.grad_fn
        for _ in range(1 + bool(self._scaler and self._scaler.is_enabled())):
            node = node.next_functions[0][0]
        return node

    def _inspect(self, rows: Rows, size: int) -> None:
        self.reading = self._step.reading = inspect_loss(self.trainer, self.module, rows, size, self.settings)
        self._inspected = True

    def _notes(self) -> list[str]:
        notes = [f"Lightning's loop takes each step, which is slower, because {self._reason}."] if self._reason else []
        notes += getattr(self._epoch.loader, "notes", [])
        if has_own_loss(self.module):
            notes += [self._loss_note()] if self._inspected else []
            notes.append("The module's own optimiser, with its weight decay, and its scheduler are not used.")
        if self.trainer.fast_dev_run:
            notes.append("fast_dev_run leaves out the warm-up, and keeps one draw in a temporary folder.")
        return notes

    def _loss_note(self) -> str:
        return self.reading.note if self.reading else "The loss could not be tried. U is num_data × the loss."

    @torch.no_grad()
    def transition(self) -> None:
        chain = self.run.chain
        if not self._window_open or chain.finished:
            return
        self._guard.check()
        self._refuse_late_edits()
        self.run.weights.keep_buffers(0)
        if self._is_only_for_logs:
            chain.advance()
        else:
            chain.transition(self._gather(), self._gradient)
        self._update_module()
        self._close_window()

    def _refuse_late_edits(self) -> None:
        target, owner = self.run.target, self._step.hooks.late_editor
        if owner and target and (target.full_batch or target.state.anchor or self.run.chain.setup.kernel.proposes):
            raise SettingError(
                f"{owner}.on_train_batch_start edits only some batches, and this sampler needs one fixed loss on all "
                "the data. Edit every batch alike, or use a kernel such as SGHMC, without control variates."
            )

    def _gather(self) -> Tensor:
        """Write each chain's gradient, and return its loss."""
        chain, weights, rows = self.run.chain, self.run.weights, self._window_rows
        accumulate, usual_rows = self.trainer.accumulate_grad_batches, self._usual_rows
        if self.trainer.world_size > 1:  # The ranks' chains stay identical only if they all use the same numbers.
            shared = self.trainer.strategy.reduce(
                torch.cat([self._loss, self._loss.new_tensor([rows, usual_rows])]), reduce_op="mean"
            )
            self._loss, (rows, usual_rows) = shared[:1], shared[1:].tolist()
        # So that the data of a short last batch count no more than others.
        mean_rows = self._epoch.mean_step_rows
        share = rows / mean_rows if mean_rows and chain.setup.temperature else 1.0
        factor = share * (accumulate * usual_rows / rows if self._weighs_by_rows else 1.0)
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

        with step.without_side_effects():
            found = in_turn(run.weights, self._num_data, run.weights.position, losses, 1, step.loss_scale, share)
        return tuple(self.trainer.strategy.reduce(part, reduce_op="mean") for part in found)

    def _update_module(self) -> None:
        """Give it the first chain's weights again: a proposal, or one of cuDNN's RNNs, may have replaced them."""
        chain = self.run.chain
        self.run.weights.bind(0, chain.point())
        self._optimizer.param_groups[0]["lr"] = chain.lr * chain.scale(min(chain.step, self.run.plan.steps - 1))

    def _close_window(self) -> None:
        self._window_rows, self._window_open = 0, False
        self._loss.zero_()
        if self._shared:
            self._shared.clear()
