"""SGHMC by one PyTorch contender: python in_torch.py CONTENDER WORKLOAD DEVICE SECONDS"""

import sys
import tempfile
import time

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset
from workloads import LR, MOMENTUM, PRIOR_PRECISION, WARM_STEPS, WORKLOADS, load, report, seconds_per_step


class UsersModule(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.network, self.noise = model.network, model.likelihood

    def forward(self, inputs, targets):
        return self.noise.nll(self.network(inputs), targets).mean()

    def training_step(self, batch, batch_idx):
        return self(*batch)

    def configure_optimizers(self):
        from torch_uncertainty.optim import SGHMC

        return SGHMC(self.parameters(), lr=LR, friction=1 - MOMENTUM, weight_decay=1e-5, burn_in_steps=WARM_STEPS)


class Stopwatch(lightning.Callback):
    """Times from the end of the first steps, and stops the Trainer when the time is up."""

    def __init__(self, seconds):
        self.seconds = seconds

    def on_train_batch_end(self, trainer, *arguments):
        if trainer.global_step <= WARM_STEPS:
            self.start = time.perf_counter()
        self.steps, self.timed = trainer.global_step - WARM_STEPS, time.perf_counter() - self.start
        trainer.should_stop = self.timed > self.seconds


def under_lightning(model, inputs, targets, batch_size, device, seconds, *callbacks):
    stopwatch = Stopwatch(seconds)
    quiet = {f"enable_{part}": False for part in ("checkpointing", "progress_bar", "model_summary")}
    trainer = lightning.Trainer(
        max_steps=20_000, accelerator=device, devices=1, logger=False, callbacks=[*callbacks, stopwatch], **quiet
    )
    trainer.fit(UsersModule(model), DataLoader(TensorDataset(inputs, targets), batch_size, shuffle=True))
    return stopwatch.timed / stopwatch.steps, stopwatch.timed


def callback(*arguments):
    from sgmcmc import SGHMC, Sampler

    with tempfile.TemporaryDirectory() as run:
        return under_lightning(*arguments, Sampler(SGHMC(LR, MOMENTUM), burn_in=0, directory=run, verbose=False))


def bare_posteriors(model, inputs, targets, batch_size, device, seconds):
    import posteriors

    module, inputs, targets, size = UsersModule(model).to(device), inputs.to(device), targets.to(device), len(targets)

    def log_posterior(parameters, batch):
        squares = sum(parameter.square().sum() for parameter in parameters.values())
        loss = torch.func.functional_call(module, parameters, batch)
        return -loss - squares * (PRIOR_PRECISION / 2 / size), torch.tensor([])

    sampler = posteriors.sgmcmc.sghmc.build(
        log_posterior, lr=LR**0.5, alpha=(1 - MOMENTUM) / LR**0.5, temperature=1 / size, momenta=0.0
    )
    state = sampler.init({name: parameter.detach() for name, parameter in module.named_parameters()})

    def advance():
        for rows in torch.randint(size, (WARM_STEPS, batch_size), device=device):
            sampler.update(
                state, (inputs, targets) if batch_size == size else (inputs[rows], targets[rows]), inplace=True
            )
        assert state.log_posterior.isfinite()
        return WARM_STEPS

    return seconds_per_step(advance, seconds)


if __name__ == "__main__":
    contender, workload, device, seconds = sys.argv[1:]
    run = {"posteriors": bare_posteriors, "TorchUncertainty": under_lightning, "callback": callback}[contender]
    report(*run(*load(workload), WORKLOADS[workload].batch_size, device, float(seconds)))
