"""What a finished run says about its samples: each parameter, the diagnostics and the verdict."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgmcmc.engine.readings import means
from sgmcmc.posterior.diagnostics import HEAT_ALARM, R_HAT_ALARM, Verdict, convergence, dispersion
from sgmcmc.posterior.posterior import Posterior
from sgmcmc.sampling.run import Run

DISPERSION_WORK = 2e10  # Draws × data × parameters that the exact gradients may cost.
MANY = 20_000  # With fewer parameters, a network's configurational temperature is too noisy to judge.
FEW_READINGS = 50  # And from fewer readings, too noisy to report.


def diagnose(run: Run, posterior: Posterior, trace: Tensor | None) -> dict[str, Any]:
    """`trace` is [draw × chain, datum]: held-out NLLs, which stand in for a network's weights."""
    verdict, approximation = Verdict(), run.settings.kernel.approximation
    temperature = 0 if approximation else run.settings.temperature
    readings = dict(run.chain.readings.overall) if temperature else {}
    if run.weights.size < MANY and readings.get("configurational", (0, 0))[1] < FEW_READINGS:
        readings.pop("configurational", None)
    diagnostics = means(readings)
    for name in sorted(diagnostics.keys() & {"kinetic", "configurational"}):
        diagnostics[f"{name}_temperature"] = diagnostics.pop(name)
    parameters: dict[str, dict[str, float]] = {}
    spread_known, cycles = False, len(posterior.runs[0].column("draw/cycle").unique())
    if run.small:
        scalars = posterior.scalars()
        names, values = list(scalars), torch.stack(list(scalars.values()), 2)
        flat = values.flatten(0, 1)
        sd, mean = torch.std_mean(flat, 0) if len(flat) > 1 else (flat[0] * math.nan, flat[0])
        columns = {"mean": mean, "sd": sd}
        if temperature:
            r_hat, ess = convergence(values)
            columns |= {"r_hat": torch.tensor(r_hat), "ess": torch.tensor(ess)}
            worst = int(np.argmax(r_hat))
            diagnostics |= {"r_hat": float(r_hat[worst]), "ess": float(ess.min())}
            verdict.judge_mixing(r_hat[worst], names[worst], posterior.num_chains, cycles)
            if spread := _dispersion(run, posterior, flat):
                columns["dispersion"], diagnostics["configurational_temperature"] = spread
                if not verdict.warnings:  # A drifting chain's spread would read as heat, whose cure is the opposite.
                    verdict.judge_spread(dict(zip(names, spread[0].tolist(), strict=True)))
                spread_known = True
        parameters = {name: {key: column[i].item() for key, column in columns.items()} for i, name in enumerate(names)}
    elif temperature and trace is not None:
        r_hat, ess = convergence(trace.unflatten(0, (posterior.num_draws, -1)).transpose(0, 1))
        r_hat, ess = (values[~np.isnan(values)] if np.isfinite(values).any() else values for values in (r_hat, ess))
        diagnostics |= {"r_hat": float(np.median(r_hat)), "ess": float(np.median(ess))}
        verdict.judge_mixing(diagnostics["r_hat"], "held-out predictions", posterior.num_chains, cycles)
    elif temperature:
        lacking = "validation data" if run.likelihood else "validation data and Sampler(likelihood=)"
        verdict.advice.append(f"Convergence was not checked: that needs {lacking}.")
    if temperature and not spread_known and "kinetic_temperature" in diagnostics:
        verdict.judge_heat(diagnostics["kinetic_temperature"] / temperature)
    heat = diagnostics.get("configurational_temperature", math.nan) / (temperature or 1)
    if cold := run.weights.size >= MANY and heat < 1 / HEAT_ALARM:
        verdict.advice.append(
            f"The weights have spread to only {max(heat, 0):.2f}× the target temperature: "
            "run longer, or use longer cycles."
        )
    if diagnostics.get("acceptance", 1) < 0.02:
        verdict.warnings.append("Almost no proposal was accepted: lower the step size, or leave it to be adapted.")
    if caveat := temperature and run.settings.kernel.caveat:
        verdict.warnings.append(caveat)
    converged = diagnostics.get("r_hat", math.nan) <= R_HAT_ALARM and not cold
    label = "no problem found" if converged else "convergence not shown" if temperature else "optimised, not sampled"
    label = "unreliable" if verdict.warnings else f"approximate: {approximation}" if approximation else label
    return {"parameters": parameters, "diagnostics": diagnostics, "verdict": label, **vars(verdict)}


def _dispersion(run: Run, posterior: Posterior, quantities: Tensor) -> tuple[Tensor, float] | None:
    """None where the exact ∇U at the draws is not to be had."""
    size, live = run.weights.size, run.weights.position
    if not run.target or run.chain.gibbs_steps or run.chance or len(quantities) < 10 * size:
        return None
    count = min(len(quantities), 20_000, max(20 * size, int(DISPERSION_WORK / (run.workload.num_data * size))))
    rows = torch.linspace(0, len(quantities) - 1, count, dtype=torch.float64).long()
    chain, draw = rows // posterior.num_draws, rows % posterior.num_draws
    positions = torch.cat([posterior.draws(name)[chain, draw].reshape(count, -1) for name in posterior.names], 1)
    spent = run.target.gradients
    groups = positions.to(live).split(max(64, 2**18 // run.workload.num_data))
    gradients = torch.cat([run.chain.potential.gradient(group, run.target.full(group)[1]) for group in groups])
    run.target.gradients = spent  # Checking the samples is no part of drawing them.
    return dispersion(positions, gradients.cpu(), quantities[rows], run.settings.temperature)
