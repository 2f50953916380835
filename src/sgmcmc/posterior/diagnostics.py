"""Whether draws can be trusted: convergence, spread against the target's, and the verdict."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

MOST_DRAWS = 100_000  # For each quantity. More chains than fit add time and no information.
R_HAT_ADVICE, R_HAT_ALARM = 1.01, 1.2
FEW_CYCLES = 8
DISPERSION_ALARM = 1.2
HEAT_ALARM = 1.5


def convergence(draws: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Rank-normalised split R-hat and bulk ESS of draws [chain, draw, quantity]; NaN from too few."""
    from arviz_stats.base import array_stats

    chains, length, count = draws.shape
    if length < 8:
        return np.full(count, np.nan), np.full(count, np.nan)
    used = draws[: max(4, MOST_DRAWS // length)].double().numpy()
    # ArviZ wants two chains for R-hat; one chain's halves serve.
    compared = used if chains > 1 else used[0, : length // 2 * 2].reshape(2, -1, count)
    with np.errstate(all="ignore"):
        r_hat = array_stats.rhat(compared, chain_axis=0, draw_axis=1)
        ess = array_stats.ess(used, chain_axis=0, draw_axis=1)
    return r_hat, ess * chains / len(used)


def dispersion(positions: Tensor, gradients: Tensor, quantities: Tensor, temperature: float) -> tuple[Tensor, float]:
    """Each quantity's sd over the draws as a multiple of the target's, and the configurational temperature.

    Arguments have one row for each draw; `gradients` is the exact ∇U. With Σ = Cov(θ), M = Cov(θ, ∇U)
    is T·I on any target, and Σ·∇²U on a Gaussian whatever the draws: so T·M⁻¹Σ is the target's covariance.
    """
    theta, gradient, quantity = (x.double() - x.double().mean(0) for x in (positions, gradients, quantities))
    virial = theta.T @ gradient / len(theta)
    heat = virial.trace().item() / theta.shape[1]
    try:
        covariance = theta.T @ theta / len(theta)
        slopes = torch.linalg.solve(covariance, theta.T @ quantity / len(theta))
        true = temperature * torch.linalg.solve(virial, covariance)
    except torch.linalg.LinAlgError:
        return torch.full([quantity.shape[1]], math.nan), heat
    return ((slopes * (covariance @ slopes)).sum(0) / (slopes * (true @ slopes)).sum(0)).sqrt(), heat


@dataclass
class Verdict:
    """`warnings` say that the samples are far from the target; `advice`, how to make them better."""

    warnings: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    def judge_mixing(self, r_hat: float, of: str, chains: int, cycles: int) -> None:
        if math.isnan(r_hat):
            self.advice.append("There are too few draws to tell whether the chain has converged.")
        elif r_hat > R_HAT_ALARM and chains == 1 and 1 < cycles < FEW_CYCLES:
            # R-hat then compares single cycles, which are meant to differ.
            self.advice.append(
                f"The draws form {cycles} clusters, one for each cycle (R-hat {r_hat:.2f} for {of}). That is too few "
                "to show convergence: more cycles or chains would."
            )
        elif r_hat > R_HAT_ALARM:
            cause = "The chains disagree" if chains > 1 else "The run is too short: the chain is still drifting"
            self.warnings.append(f"{cause} (R-hat {r_hat:.2f} for {of}): run longer, or lengthen burn_in.")
        elif r_hat > R_HAT_ADVICE:
            self.advice.append(f"R-hat is {r_hat:.3f} for {of}: run longer for more precise results.")

    def judge_spread(self, ratios: dict[str, float]) -> None:
        name = max(ratios, key=lambda name: abs(math.log(ratios[name])) if ratios[name] > 0 else math.inf)
        ratio = ratios[name]
        if not ratio > 0:
            self.warnings.append(f"The draws of {name} do not fit the target's gradients: lower lr and run longer.")
        elif ratio > DISPERSION_ALARM:
            self.warnings.append(
                f"The chain is too hot: the sd of {name} is about {ratio:.2f}× the target's. "
                "Lower lr or raise the batch size."
            )
        elif ratio < 1 / DISPERSION_ALARM:
            self.warnings.append(
                f"The run is too short: the sd of {name} is about {ratio:.2f}× the target's. Run longer or raise lr."
            )

    def judge_heat(self, ratio: float) -> None:
        if ratio > HEAT_ALARM:
            self.warnings.append(
                f"The chain is running at {ratio:.1f}× the target temperature: lower lr or raise the batch size."
            )
