"""Transition rules, one to a file, on flat [chains, D] tensors."""

from sgmcmc.kernels.adjusted import AdjustedLangevin
from sgmcmc.kernels.auto import Auto
from sgmcmc.kernels.baoab import BAOAB
from sgmcmc.kernels.base import Kernel, Outcome, State
from sgmcmc.kernels.corrected import CorrectedKernel, Target
from sgmcmc.kernels.hmc import HMC, NaiveSGHMC
from sgmcmc.kernels.mclmc import MCLMC
from sgmcmc.kernels.metropolis import Metropolis
from sgmcmc.kernels.sghmc import SGD, SGHMC
from sgmcmc.kernels.sgld import SGLD
from sgmcmc.kernels.sgnht import SGNHT

__all__ = [
    "BAOAB",
    "HMC",
    "MCLMC",
    "SGD",
    "SGHMC",
    "SGLD",
    "SGNHT",
    "AdjustedLangevin",
    "Auto",
    "CorrectedKernel",
    "Kernel",
    "Metropolis",
    "NaiveSGHMC",
    "Outcome",
    "State",
    "Target",
]
