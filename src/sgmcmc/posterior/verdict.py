"""Whether draws can be trusted. A pass needs evidence; its absence is a doubt, and evidence of a fault is a warning."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgmcmc.posterior.diagnostics import Mixing, mixing

PASS, NOT_SHOWN, UNRELIABLE = "no problem found", "convergence not shown", "unreliable"
LEAST_ESS = 100
R_HAT_ADVICE, R_HAT_PASS, R_HAT_ALARM = 1.01, 1.05, 1.2
R_HAT_LOST = 1.5  # Beyond this, chains do not even approximate one law.
FEW_CYCLES = 8
_BEST = Mixing(*torch.tensor([1.0, torch.inf, torch.inf]))  # For a quantity that never varies.
SEPARATE_MODES = (
    "each chain has settled in a mode of its own, so the modes' weights are unknown, and a longer run may not help. "
    "Give a prior whose support leaves only the mode that you mean"
)


@dataclass
class Findings:
    """Each entry names a quantity, its threshold and a cure. `advice` is for a run that passes all the same."""

    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    def __add__(self, other: "Findings") -> "Findings":
        return Findings(self.warnings + other.warnings, self.doubts + other.doubts, self.advice + other.advice)

    def summary(self) -> dict[str, Any]:
        verdict = UNRELIABLE if self.warnings else NOT_SHOWN if self.doubts else PASS
        return {"verdict": verdict, "warnings": self.warnings, "advice": self.doubts + self.advice}


def as_approximate(summary: dict[str, Any], label: str) -> dict[str, Any]:
    """For a method that claims no exactness: slow mixing is then advice, unless the chains are far apart."""
    if summary["diagnostics"].get("r_hat", 0) > R_HAT_LOST and summary["warnings"]:
        return summary
    return summary | {"verdict": label, "warnings": [], "advice": [*summary["warnings"], *summary["advice"]]}


@dataclass
class Judged:
    """The draws [chain, draw, quantity] of a model's parameters, or of a network's held-out log-likelihoods."""

    names: list[str]
    draws: Tensor
    are_parameters: bool

    def __post_init__(self) -> None:
        self.mixing = mixing(self.draws)
        varies = (self.draws != self.draws[:1, :1]).flatten(0, 1).any(0)  # A padding row, say, does not.
        self.counted = varies if varies.any() else ~varies

    @classmethod
    def parameters(cls, scalars: dict[str, Tensor]) -> "Judged":
        return cls(list(scalars), torch.stack(list(scalars.values()), 2), True)

    @classmethod
    def held_out(cls, trace: Tensor) -> "Judged":
        return cls([f"held-out datum {row}'s log-likelihood" for row in range(trace.shape[2])], trace, False)

    def diagnostics(self) -> dict[str, float]:
        """The worst parameter's; or for a network, the median datum's."""
        r_hat, ess = self.mixing.r_hat[self.counted], self.mixing.ess[self.counted]
        if self.are_parameters:
            return {"r_hat": r_hat.max().item(), "ess": ess.min().item()}
        return {"r_hat": r_hat.nanquantile(0.5).item(), "ess": ess.nanquantile(0.5).item()}

    def findings(self, started_apart: bool, cycles: int = 1, faster: str = "run longer") -> Findings:
        """`faster` is the cure for slow mixing."""
        (chains, length, _), found = self.draws.shape, Findings()
        r_hat, ess, spread_ess = (
            torch.where(self.counted, x, fill) for x, fill in zip(self.mixing, _BEST, strict=True)
        )
        worst, least = int(r_hat.argmax()), int(ess.fmin(spread_ess).argmin())
        r_text = f"R-hat is {r_hat[worst]:.3g} for {self.names[worst]}"
        if r_hat.isnan().any():
            found.doubts.append("There are too few different draws to compute R-hat: keep 8 or more, and run longer.")
        elif self.diagnostics()["r_hat"] > R_HAT_ALARM and chains > 1:
            cure = SEPARATE_MODES if self._are_in_separate_modes(worst) else faster
            found.warnings.append(f"The chains disagree. {r_text}, above {R_HAT_ALARM}: {cure}.")
        elif r_hat[self.counted].quantile(0.75) > R_HAT_ALARM and self.are_parameters and not 1 < cycles < FEW_CYCLES:
            # Among many parameters the worst is high by chance; and few cycles are meant to differ.
            found.warnings.append(f"The chain is still drifting. {r_text}, above {R_HAT_ALARM}: {faster}.")
        elif r_hat[worst] > R_HAT_PASS:
            found.doubts.append(f"{r_text}, and a pass needs at most {R_HAT_PASS}: {faster}.")
        elif r_hat[worst] > R_HAT_ADVICE:
            found.advice.append(f"R-hat is {r_hat[worst]:.3f} for {self.names[worst]}: {faster} for more precision.")
        if (effective := ess.fmin(spread_ess)[least]) < LEAST_ESS and not found.warnings:
            cure = "keep more samples" if effective > chains * length / 2 else faster
            found.doubts.append(
                f"{self.names[least]} has {effective:.0f} effective draws, and a pass needs {LEAST_ESS}: {cure}."
            )
        if chains == 1:
            found.doubts.append(
                "One chain cannot show that its start is forgotten. A pass needs two or more that start apart: set "
                "chains=4, or pool runs from different seeds and initial weights with Posterior.load."
            )
        elif not started_apart:
            found.doubts.append(
                "The chains did not start apart, or share their noise, so their agreement shows nothing: set "
                "same_start=False, and give pooled runs different seeds and initial weights."
            )
        return found

    def _are_in_separate_modes(self, quantity: int) -> bool:
        draws = self.draws[..., quantity : quantity + 1]
        sd, mean = torch.std_mean(draws, 1, keepdim=True)
        within = mixing((draws - mean) / sd)
        return bool(self.are_parameters and within.r_hat <= R_HAT_PASS and within.ess >= 20 * len(draws))

    def table(self, sampled: bool = True) -> dict[str, dict[str, float]]:
        """Each parameter's mean, sd and 90 % interval, and with `sampled` its R-hat and effective draws."""
        flat = self.draws.flatten(0, 1).double()
        sd, mean = torch.std_mean(flat, 0) if len(flat) > 1 else (flat[0] * torch.nan, flat[0])
        columns = {"mean": mean, "sd": sd}
        if len(flat) > 1:
            low, high = np.quantile(flat.numpy(), [0.05, 0.95], axis=0)
            columns |= {"q05": low, "q95": high}
        if sampled:
            columns |= {"r_hat": self.mixing.r_hat, "ess": self.mixing.ess}
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return {name: dict(zip(columns, row, strict=True)) for name, row in zip(self.names, rows, strict=True)}
