"""SGHMC by one PyTorch contender.

python in_torch.py CONTENDER WORKLOAD DEVICE SECONDS      times its step
python in_torch.py CONTENDER WORKLOAD race LR MOST_STEPS  times its way to a test NLL
"""

import json
import sys
import tempfile
import time

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset
from workloads import (
    LR,
    MOMENTUM,
    PRIOR_PRECISION,
    QUALITIES,
    WARM_STEPS,
    WORKLOADS,
    Race,
    load,
    report,
    seconds_per_step,
)


class UsersModule(lightning.LightningModule):
    def __init__(self, model, optimizer=None):
        super().__init__()
        self.network, self.noise, self.optimizer = model.network, model.likelihood, optimizer

    def forward(self, inputs, targets):
        return self.noise.nll(self.network(inputs), targets).mean()

    def training_step(self, batch, batch_idx):
        return self(*batch)

    def configure_optimizers(self):
        from torch_uncertainty.optim import SGHMC

        usual = {"lr": LR, "friction": 1 - MOMENTUM, "weight_decay": 1e-5, "burn_in_steps": WARM_STEPS}
        return SGHMC(**self.optimizer or {"params": self.parameters(), **usual})


class Stopwatch(lightning.Callback):
    """Times from the end of the first steps, and stops the Trainer when the time is up."""

    def __init__(self, seconds):
        self.seconds = seconds

    def on_train_batch_end(self, trainer, *arguments):
        if trainer.global_step <= WARM_STEPS:
            self.start = time.perf_counter()
        self.steps, self.timed = trainer.global_step - WARM_STEPS, time.perf_counter() - self.start
        trainer.should_stop = self.timed > self.seconds


def fit(module, inputs, targets, batch_size, device, steps, *callbacks):
    quiet = {f"enable_{part}": False for part in ("checkpointing", "progress_bar", "model_summary")}
    trainer = lightning.Trainer(
        max_steps=steps, accelerator=device, devices=1, logger=False, callbacks=[*callbacks], **quiet
    )
    trainer.fit(module, DataLoader(TensorDataset(inputs, targets), batch_size, shuffle=True))


def under_lightning(model, inputs, targets, batch_size, device, seconds, *callbacks):
    stopwatch = Stopwatch(seconds)
    fit(UsersModule(model), inputs, targets, batch_size, device, 20_000, *callbacks, stopwatch)
    return stopwatch.timed / stopwatch.steps, stopwatch.timed


def callback(*arguments):
    from sgmcmc import SGHMC, Sampler

    with tempfile.TemporaryDirectory() as run:
        return under_lightning(*arguments, Sampler(SGHMC(LR, MOMENTUM), burn_in=0, directory=run, verbose=False))


def posteriors_steps(model, inputs, targets, batch_size, device, lr, momentum, precision):
    """A function that takes so many steps, and leaves the weights in the model."""
    import posteriors

    module, inputs, targets, size = UsersModule(model).to(device), inputs.to(device), targets.to(device), len(targets)

    def log_posterior(parameters, batch):
        squares = sum(precision(name) * parameter.square().sum() for name, parameter in parameters.items())
        loss = torch.func.functional_call(module, parameters, batch)
        return -loss - squares / (2 * size), torch.tensor([])

    sampler = posteriors.sgmcmc.sghmc.build(
        log_posterior, lr=lr**0.5, alpha=(1 - momentum) / lr**0.5, temperature=1 / size, momenta=0.0
    )
    state = sampler.init({name: parameter.detach() for name, parameter in module.named_parameters()})

    def advance(steps):
        for rows in torch.randint(size, (steps, batch_size), device=device):
            sampler.update(
                state, (inputs, targets) if batch_size == size else (inputs[rows], targets[rows]), inplace=True
            )
        for name, parameter in module.named_parameters():
            parameter.data = state.params[name]
        return state.log_posterior.isfinite()

    return advance


def bare_posteriors(model, inputs, targets, batch_size, device, seconds):
    advance = posteriors_steps(model, inputs, targets, batch_size, device, LR, MOMENTUM, lambda name: PRIOR_PRECISION)

    def warm_steps():
        assert advance(WARM_STEPS)
        return WARM_STEPS

    return seconds_per_step(warm_steps, seconds)


def race(contender, workload, lr, most_steps):
    quality, (model, inputs, targets), (_, *test) = QUALITIES[workload], load(workload), load(workload, "test")

    @torch.no_grad()
    def test_nlls():
        batches = zip(*(part.split(500) for part in test), strict=True)
        return torch.cat([model.likelihood.nll(model(x), y) for x, y in batches])

    if contender == "posteriors":
        advance = posteriors_steps(
            model, inputs, targets, quality.batch_size, "cpu", lr, quality.momentum, quality.precision
        )
        judge, step = Race(quality.nll, most_steps), 0
        while not (step and judge.is_over(step, test_nlls)):
            advance(quality.every)
            step += quality.every
        return

    def after_step(trainer, *arguments):
        trainer.should_stop = trainer.global_step % quality.every == 0 and judge.is_over(trainer.global_step, test_nlls)

    import torch_uncertainty.optim  # noqa: F401  Imports are off the clock.

    groups = [{"params": [p], "weight_decay": quality.precision(n) / len(targets)} for n, p in model.named_parameters()]
    module = UsersModule(model, {"params": groups, "lr": lr, "noise_factor": len(targets) ** -0.5})
    judge, watcher = (
        Race(quality.nll, most_steps),
        lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=after_step),
    )
    fit(module, inputs, targets, quality.batch_size, "cpu", most_steps, watcher)


if __name__ == "__main__":
    contender, workload, device, *numbers = sys.argv[1:]
    if device == "race":
        race(contender, workload, *map(json.loads, numbers))
    else:
        run = {"posteriors": bare_posteriors, "TorchUncertainty": under_lightning, "callback": callback}[contender]
        report(*run(*load(workload), WORKLOADS[workload].batch_size, device, float(numbers[0])))
