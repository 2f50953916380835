"""A run's plan from its settings: how many draws to keep, and with `until_ess`, how long to go on."""

from dataclasses import replace
from typing import Any

from sgmcmc.engine.plan import Plan
from sgmcmc.engine.schedules import Constant, Cyclical
from sgmcmc.engine.weights import Weights
from sgmcmc.engine.workload import Workload
from sgmcmc.errors import SettingError
from sgmcmc.kernels import MCLMC, Auto, CorrectedKernel
from sgmcmc.posterior.verdict import PASS, SEPARATE_MODES
from sgmcmc.sampling.settings import Settings

DISK = 2 * 10**9  # Bytes that the usual number of samples may take.
FIRST_STEPS = 2500  # With `until_ess`: the steps before the first look, of which the warm-up is a part.
QUICK_STEPS = 750
MOST_NUMBERS = 10**8  # That `until_ess` may come to keep, since it reads them all at each look.


def first_horizon(settings: Settings, workload: Workload, quick: bool) -> int:
    """`quick` says that the chains start in a nearly Gaussian posterior, with its mass and exact gradients."""
    if not settings.until_ess:
        return workload.steps
    if quick:
        return min(workload.steps, QUICK_STEPS)
    first = FIRST_STEPS // (4 if isinstance(settings.kernel, CorrectedKernel) else 1)
    return min(workload.steps, max(first, workload.steps // 32))


def make_plan(
    settings: Settings,
    workload: Workload,
    steps: int,
    weights: Weights,
    identifiable: bool,
    gibbs: bool,
    saved: dict[str, Any],
) -> Plan:
    """`steps` is the horizon of a new run."""
    schedule = settings.schedule or Constant()
    if isinstance(schedule, Cyclical) and schedule.noise_throughout is None:
        schedule = replace(schedule, noise_throughout=gibbs)
    if saved:
        plan = Plan(schedule, **saved["plan"])
        if settings.kernel.approximation and workload.steps != plan.steps:
            raise SettingError(f"{type(settings.kernel).__name__} draws only at its end, so its length is fixed.")
        return (
            plan
            if settings.until_ess and workload.steps >= plan.steps
            else plan.extended(workload.steps, settings.samples)
        )
    if settings.kernel.approximation:
        draws = settings.samples or min(200 if identifiable else 30, max(steps // 10, 1))
        return Plan(schedule, max(steps - draws, 0), [(steps, draws)])
    # Each draw costs disk, and a pass over the held-out data.
    usual = 200 if identifiable else 24 if isinstance(schedule, Cyclical) else 40
    if isinstance(settings.kernel, Auto | MCLMC) and not identifiable:
        usual = min(200, max(40, 2 * steps // workload.steps_per_epoch))
    usual = min(usual, max(8, DISK // weights.position.nbytes))
    return Plan.new(schedule, steps, settings.burn_in, settings.samples, usual if settings.temperature else None)


def next_length(wanted: int, budget: int, plan: Plan, weights: Weights, findings: dict[str, Any]) -> int:
    """With `until_ess`: the steps to have taken at the next look, or the present number to stop."""
    ess, checks = findings["diagnostics"].get("ess", 0), findings["checks"]
    can_pass = len(checks["starts"]) > 1
    is_done = ess >= wanted and (findings["verdict"] == PASS or not (can_pass or checks["doubts"]))
    # More draws would not mend a fault of the kernel's, or chains that are still far apart.
    stay_apart = findings["diagnostics"].get("r_hat", 0) > 1.5 and len(plan.segments) > 2
    in_modes = SEPARATE_MODES in " ".join(findings["warnings"])
    is_hopeless = (
        stay_apart or in_modes or (checks["warnings"] and (ess >= wanted / 4 or "divergent" in findings["diagnostics"]))
    )
    if is_done or is_hopeless:
        return plan.steps
    growth = min(max(1.15 * wanted / ess, 1.3), 4) if ess > 0 else 4
    growth = min(growth, MOST_NUMBERS / (len(plan.kept) * weights.position.numel()))
    return (
        max(plan.steps, min(budget, plan.warm_up + int(growth * (plan.steps - plan.warm_up))))
        if growth > 1.1
        else plan.steps
    )
