"""Trainer options and module features under which a run cannot give the right distribution."""

from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from sgmcmc.compat import is_a, overrides
from sgmcmc.errors import SettingError
from sgmcmc.kernels import Auto
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.layers import MOST_JUDGED
from sgmcmc.sampling.settings import Settings


def refuse_unsupported(trainer: Any, module: Any, settings: Settings) -> None:
    clipping = "rescales the gradient, which changes the target. Remove it, and lower lr if the chain is unstable"
    weight_movers = ("StochasticWeightAveraging", "WeightAveraging", "ModelPruning", "BaseFinetuning")
    plan_movers = ("GradientAccumulationScheduler", "LearningRateFinder", "BatchSizeFinder")
    meddlers = [type(c).__name__ for c in trainer.callbacks if is_a(c, *weight_movers, *plan_movers)]
    needs_float64 = (
        isinstance(module, BayesianModule)
        or isinstance(settings.kernel, Auto)
        or settings.likelihood
        or sum(p.numel() for p in module.parameters() if not is_lazy(p)) <= MOST_JUDGED
    )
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
        "until_ess runs on one device: give the run a fixed length": settings.until_ess and trainer.world_size > 1,
        "Apple's GPUs have no float64, which this run needs. Pass accelerator='cpu' to the Trainer": needs_float64
        and trainer.strategy.root_device.type == "mps",
        "A lazy layer has no weights for DDP to share. Call the module on one batch before fit": trainer.world_size > 1
        and any(map(is_lazy, module.parameters())),
        "An embedding's max_norm moves its weights outside the sampler. Remove it: the prior keeps them small": any(
            getattr(layer, "max_norm", None) and layer.weight.requires_grad
            for layer in module.modules()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        ),
        "A Trainer takes one Sampler": sum(is_a(callback, "Sampler") for callback in trainer.callbacks) > 1,
        "The plan needs the run's length: set max_epochs or max_steps": trainer.max_epochs == trainer.max_steps == -1,
        "max_epochs=0, max_steps=0 or limit_train_batches=0 leaves no step to take": 0
        in (trainer.max_epochs, trainer.max_steps, trainer.limit_train_batches),
    }
    for message, found in faults.items():
        if found:
            raise SettingError(f"{message}.")
