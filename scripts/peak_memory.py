"""Peak memory of sampling an 11-million-parameter model and predicting with it, for few samples and for many.

python scripts/peak_memory.py [--samples 10 200]
"""

import argparse
import resource
import subprocess
import sys
import tempfile


def measure(samples: int, steps: int, width: int) -> None:
    import pytorch_lightning as pl
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    from sgmcmc import SGHMC, BayesianModule, Categorical, Gaussian, Posterior, Sampler

    module = BayesianModule(
        nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)), Categorical(), Gaussian(0.1)
    )
    x = torch.randn(64, width)
    loader = DataLoader(TensorDataset(x, torch.randint(10, [64])), batch_size=8)
    with tempfile.TemporaryDirectory() as run:
        sampler = Sampler(SGHMC(1e-5), samples=samples, burn_in=0, directory=run, verbose=False)
        pl.Trainer(
            max_steps=steps,
            callbacks=[sampler],
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
        ).fit(module, loader, loader)
        sampling = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        Posterior.load(run).outputs(module, x)
    print(
        sum(p.numel() for p in module.parameters()),
        sampling // 1024,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=[10, 200])
    parser.add_argument("--width", type=int, default=3320)
    parser.add_argument("--only", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        measure(options.only, max(options.samples), options.width)
        return
    for samples in options.samples:  # A process each, since a peak never falls.
        command = [sys.executable, __file__, *sys.argv[1:], f"--only={samples}"]
        size, sampling, predicting = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
        print(f"{int(size):,} parameters, {samples} samples: {sampling} MiB sampling, {predicting} MiB with prediction")


if __name__ == "__main__":
    main()
