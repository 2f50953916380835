"""Trainer options, module features and settings under which a run cannot give the right distribution."""

from typing import Any

from sgmcmc.errors import SettingError
from sgmcmc.flavours import is_a, overrides
from sgmcmc.kernels import VI, CorrectedKernel, Metropolis
from sgmcmc.sampling.mass import DENSE_LIMIT
from sgmcmc.sampling.plan import Plan
from sgmcmc.sampling.settings import Settings

METROPOLIS_LIMIT = 1000


def refuse_unsupported(trainer: Any, module: Any) -> None:
    clipping = "rescales the gradient, which changes the target. Remove it, and lower lr if the chain is unstable"
    weight_movers = ("StochasticWeightAveraging", "WeightAveraging", "ModelPruning", "BaseFinetuning")
    plan_movers = ("GradientAccumulationScheduler", "LearningRateFinder", "BatchSizeFinder")
    meddlers = [type(c).__name__ for c in trainer.callbacks if is_a(c, *weight_movers, *plan_movers)]
    faults = {
        f"gradient_clip_val {clipping}": trainer.gradient_clip_val,
        f"The module's configure_gradient_clipping {clipping}": overrides(
            module, "configure_gradient_clipping", "LightningModule"
        ),
        f"precision={trainer.precision!r} rounds the noise away. Use 'bf16-mixed' or '32-true'": str(trainer.precision)
        not in ("32-true", "64-true", "16-mixed", "bf16-mixed"),
        "Manual optimisation steps the module's own optimiser, not the sampler. Remove automatic_optimization = "
        "False and return the loss from training_step": not module.automatic_optimization,
        f"The strategy {type(trainer.strategy).__name__} shards the weights. Use strategy='ddp'": is_a(
            trainer.strategy, "FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAFSDPStrategy"
        ),
        f"{' and '.join(meddlers)} would change the weights or the plan under the sampler. Remove it": meddlers,
        "overfit_batches hides most of the data that N counts. Train on a Subset": trainer.overfit_batches,
        "A Trainer takes one Sampler": sum(is_a(callback, "Sampler") for callback in trainer.callbacks) > 1,
        "The plan needs the run's length: set max_epochs or max_steps": trainer.max_epochs == trainer.max_steps == -1,
        "max_epochs=0, max_steps=0 or limit_train_batches=0 leaves no step to take": 0
        in (trainer.max_epochs, trainer.max_steps, trainer.limit_train_batches),
    }
    for message, found in faults.items():
        if found:
            raise SettingError(f"{message}.")


def refuse_unsuitable(settings: Settings, plan: Plan, size: int, chance: list[str]) -> None:
    """A method that does not suit a model of `size` parameters, whose loss depends on `chance`."""
    name = type(settings.kernel).__name__
    corrected = isinstance(settings.kernel, CorrectedKernel)
    if chance and (corrected or settings.control_variates):
        raise SettingError(
            f"{name if corrected else 'control_variates'} needs an exact U, and with {' and '.join(chance)} "
            "there is none. Use sghmc or csghmc, without control variates."
        )
    if isinstance(settings.kernel, Metropolis) and size > METROPOLIS_LIMIT:
        raise SettingError(
            f"Metropolis cannot explore {size:,} parameters (its limit is {METROPOLIS_LIMIT:,}). Use sghmc."
        )
    if isinstance(settings.mass, str) and settings.mass == "dense" and size > DENSE_LIMIT:
        raise SettingError(f"A dense mass is for at most {DENSE_LIMIT:,} parameters, not {size:,}. Use 'diagonal'.")
    if settings.kernel.approximation and (settings.mass is not None or settings.control_variates):
        raise SettingError(f"{name} takes no mass and no control variates.")
    if (corrected or isinstance(settings.kernel, VI)) and not all(map(plan.has_noise, [0, plan.warm_up // 2])):
        raise SettingError(f"{name} has no noiseless phase: set the schedule's exploration and warm_start to 0.")
