"""Bayesian deep learning by stochastic-gradient MCMC.

Names load on first use, so that the command line answers before torch is imported.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "errors": ["DivergenceError", "SgmcmcError"],
    "kernels": ["Auto", "BAOAB", "HMC", "Kernel", "Metropolis", "NaiveSGHMC", "SGD", "SGHMC", "SGLD", "SGNHT", "State"],
    "baselines.kernels": ["MCDropout", "SWAG", "VI"],
    "model.likelihoods": ["Categorical", "Normal"],
    "model.bayesian": ["BayesianModule"],
    "model.density": ["Density"],
    "posterior.posterior": ["Posterior"],
    "model.priors": ["Flat", "Gaussian", "GaussianGamma"],
    "lightning.callback": ["Sampler"],
    "engine.schedules": ["Constant", "Cyclical", "Polynomial"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sgmcmc' has no attribute {name!r}")
    return getattr(import_module(f"sgmcmc.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
