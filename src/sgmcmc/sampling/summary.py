"""What a finished run says about its samples: each parameter, the diagnostics and the verdict."""

import math
from typing import Any

import torch
from torch import Tensor

from sgmcmc.engine.readings import means
from sgmcmc.engine.target import exact
from sgmcmc.kernels.mclmc import EXACT_ERROR
from sgmcmc.posterior.posterior import Posterior, labels
from sgmcmc.posterior.verdict import UNRELIABLE, Findings, Judged, as_approximate
from sgmcmc.sampling.overrides import scale_overrides
from sgmcmc.sampling.run import Run
from sgmcmc.sampling.spread import BLOCKS, Moments, Spread

DISPERSION_WORK = 2e10  # Draws × data × parameters that the exact gradients may cost.
DISPERSION_PASS, DISPERSION_ALARM = 1.15, 1.2
HEAT_PASS, HEAT_ALARM = 1.3, 1.5
DIVERGENT_DOUBT, DIVERGENT_ALARM = 0.001, 0.01
LEAST_ACCEPTANCE = 0.02
MANY = 20_000  # With fewer parameters, a network's configurational temperature is too noisy to judge.
FEW_READINGS = 50  # And from fewer readings, too noisy to report.
_SMOOTHER = (
    "write a hierarchy in its non-centred form; give a bounded parameter a prior with that support; and narrow the "
    "prior of one that the data bound on one side only, as for a rare category of a single class, or leave it out"
)


def diagnose(run: Run, posterior: Posterior, trace: Tensor | None, warnings: list[str]) -> dict[str, Any]:
    """`trace` is [chain, draw, datum]: held-out NLLs, which stand in for a network's weights."""
    judged = judged_draws(run, posterior, trace)
    if (approximation := run.settings.kernel.approximation) or not run.settings.temperature:
        label = f"approximate: {approximation}" if approximation else "optimised, not sampled"
        parameters = judged.table(sampled=False) if judged and run.identifiable else {}
        labelled = {"parameters": parameters, "diagnostics": {}, "verdict": UNRELIABLE if warnings else label}
        return labelled | {"warnings": warnings, "advice": []}
    diagnostics, own = _readings(run), Findings([*warnings, *filter(None, [run.settings.kernel.caveat])])
    parameters = judged.table() if judged and run.identifiable else {}
    if judged:
        diagnostics |= judged.diagnostics()
        cycles = len(posterior.runs[0].column("draw/cycle").unique())
        mixing = judged.findings(len(set(run.starts)) > 1, cycles, _faster(run))
    else:
        mixing = Findings(doubts=["A network's convergence is judged on validation data: give the run some."])
    own += _judge_proposals(diagnostics) if run.is_exact else Findings()
    # A few divergences may come from a steep wall, which hides nothing. The spread then decides.
    in_doubt = DIVERGENT_DOUBT < diagnostics.get("divergent", 0) <= DIVERGENT_ALARM and run.is_steady
    if in_doubt or not run.is_exact:
        own += _judge_law(run, posterior, judged, diagnostics, parameters, is_drifting=bool(mixing.warnings))
    if (wanted := run.settings.until_ess) and diagnostics.get("ess", wanted) < wanted and not mixing.warnings:
        mixing.advice.append(f"There are {diagnostics['ess']:,.0f} effective draws, where {wanted:,} were wanted.")
    mixing.advice += filter(None, [run.advice])
    checks = {"starts": sorted(set(run.starts))[:4], "warnings": own.warnings, "doubts": own.doubts}
    shown = Findings(own.warnings) if mixing.warnings else own
    summary: dict[str, Any] = {
        "parameters": parameters,
        "diagnostics": diagnostics,
        **(mixing + shown).summary(),
        "checks": checks,
    }
    if (error := getattr(run.chain.setup.kernel, "energy_error", None) or 0) > EXACT_ERROR and not own.warnings:
        # A named sampler has another default prior, so the learned one goes with it.
        cure = " ".join([f"sampler=mclmc sampler.kernel.energy_error={EXACT_ERROR:g}", *scale_overrides(run)])
        text = (
            f"The step's energy error of {error:g} explores quickly, and leaves a bias of unknown size. A pass needs "
            f"at most {EXACT_ERROR:g}: run longer, with {cure}, or in Python MCLMC({EXACT_ERROR:g})."
        )
        summary["advice"], checks["doubts"] = [text, *summary["advice"]], [text, *own.doubts]
        return as_approximate(summary, "approximate: MCLMC with a large step")
    return summary


def _judge_law(
    run: Run,
    posterior: Posterior,
    judged: Judged | None,
    diagnostics: dict[str, float],
    parameters: dict[str, dict[str, float]],
    is_drifting: bool,
) -> Findings:
    """Whether the draws have the target's spread. What is measured is added to `diagnostics` and `parameters`."""
    found = Findings()
    if not (judged and run.identifiable and (measured := _spread(run, posterior, judged, found))):
        heat = diagnostics.get("configurational_temperature") if run.weights.size >= MANY else None
        too_few = ["There are too few steps to compare the spread with the target's: run longer."] * run.identifiable
        return found + _judge_heat(run, diagnostics, heat) + Findings(doubts=too_few)
    names, spread, is_precise = measured
    diagnostics["configurational_temperature"] = spread.temperature
    for name, ratio in zip(names, spread.log_ratio.exp().tolist(), strict=True):
        parameters.get(name, {})["dispersion"] = ratio
    of_spread = _judge_spread(run, names, spread, is_precise)
    # A drifting chain's spread would read as heat, whose cure is the opposite.
    found += Findings(doubts=of_spread.warnings + of_spread.doubts) if is_drifting else of_spread
    return found if is_precise else found + _judge_heat(run, diagnostics, spread.temperature)


def judged_draws(run: Run, posterior: Posterior, trace: Tensor | None) -> Judged | None:
    if run.identifiable:
        return Judged.parameters(posterior.scalars())
    return None if trace is None else Judged.held_out(trace)


def _readings(run: Run) -> dict[str, float]:
    readings = run.chain.state.readings
    sums = dict(readings.overall)
    is_noisy = run.tuning == "microcanonical" or sums.get("configurational", (0, 0))[1] < FEW_READINGS
    if run.weights.size < MANY and is_noisy:
        sums.pop("configurational", None)
    rates = {} if run.tuning == "microcanonical" else readings.rates()
    return {f"{name}_temperature": value for name, value in means(sums).items()} | rates


def _faster(run: Run) -> str:
    if run.noise_limited:
        return "raise the batch size, since its noise holds the step down, or run longer"
    is_cool = _readings(run).get("kinetic_temperature", math.inf) < 1.1 * run.settings.temperature
    return "raise lr or run longer" if is_cool and not run.automatic else "run longer"


def _judge_proposals(diagnostics: dict[str, float]) -> Findings:
    """With an accept step the target is exact, but a chain can be shut out of a part of it."""
    acceptance, divergent = diagnostics.get("acceptance", 1), diagnostics.get("divergent", 0)
    if acceptance < LEAST_ACCEPTANCE:
        text = f"Only {acceptance:.1%} of the proposals were accepted, under {LEAST_ACCEPTANCE:.0%}"
        return Findings([f"{text}: lower the step size, or leave it to be adapted."])
    if divergent > DIVERGENT_ALARM:
        text = f"{divergent:.2%} of the proposals were divergent, above {DIVERGENT_ALARM:.0%}"
        return Findings([f"{text}, so a narrow part of the posterior may be missing: {_SMOOTHER}."])
    return Findings()


def _judge_heat(run: Run, diagnostics: dict[str, float], configurational: float | None) -> Findings:
    found, temperature = Findings(), run.settings.temperature
    ratio, readings = diagnostics.get("kinetic_temperature", 0) / temperature, run.chain.state.readings.overall
    chance = 3 * (2 / (run.weights.position.numel() * readings.get("kinetic", (0, 1))[1])) ** 0.5
    if ratio > max(HEAT_PASS, 1 + chance):
        limit, lines = (
            (HEAT_ALARM, found.warnings) if ratio > max(HEAT_ALARM, 1 + 2 * chance) else (HEAT_PASS, found.doubts)
        )
        lines.append(f"The kinetic temperature is {ratio:.2f}× the target's, above {limit}: {_cooler(run)}.")
    elif configurational is not None and not 1 / HEAT_PASS <= (ratio := configurational / temperature) <= HEAT_PASS:
        found.doubts.append(
            f"The configurational temperature is {max(ratio, 0):.2f}× the target's, and a pass needs it within a "
            f"factor of {HEAT_PASS}: {_cooler(run) if ratio > 1 else _wider(run)}."
        )
    return found


def _cooler(run: Run) -> str:
    """A network that is still descending turns its loss into heat."""
    return "run longer or raise the batch size" if run.tuning == "kronecker" else "lower lr or raise the batch size"


def _wider(run: Run) -> str:
    silent = not all(map(run.plan.has_noise, range(run.plan.warm_up, run.plan.steps, max(1, run.plan.steps // 997))))
    return "use fewer and longer cycles, or noise_throughout=True" if silent else _faster(run)


def _judge_spread(run: Run, names: list[str], spread: Spread, is_precise: bool) -> Findings:
    """A measurement that is not precise gets the benefit of its standard errors, unless they are too large."""
    excess, error = spread.log_ratio.abs().nan_to_num(math.inf), spread.error.nan_to_num(math.inf)
    # Among many quantities, some have a large excess or a small standard error by chance.
    error = error.clamp_min(error.median()) * (3 + math.log10(len(names)))
    slack = 0 if is_precise else error.clamp_max(math.log(DISPERSION_PASS))
    wrong = (excess > math.log(DISPERSION_ALARM)) & (excess > error + math.log(1.1) * (not is_precise))
    doubtful = excess > math.log(DISPERSION_PASS) + slack
    if not (wrong | doubtful).any():
        return Findings()
    worst = int(torch.where(wrong if wrong.any() else doubtful, excess, 0).argmax())
    ratio = spread.log_ratio[worst].exp().item()
    text = f"the sd of {names[worst]} is about {ratio:.2f}× the target's"
    if not wrong.any():
        text = text if math.isfinite(ratio) else f"the draws of {names[worst]} do not fit the target's gradients"
        return Findings(
            doubts=[f"Perhaps by chance, {text}. A pass needs a factor of at most {DISPERSION_PASS}: run longer."]
        )
    kind, cure = ("too hot", _cooler(run)) if ratio > 1 else ("too narrow", _wider(run))
    kind, cure = ("missing a part of the posterior", _SMOOTHER) if run.is_exact else (kind, cure)
    return Findings([f"The draws are {kind}: {text}, beyond a factor of {DISPERSION_ALARM}. To mend it, {cure}."])


def _spread(run: Run, posterior: Posterior, judged: Judged, own: Findings) -> tuple[list[str], Spread, bool] | None:
    """The quantities' names, their spread, and whether that is from exact gradients and whole matrices."""
    size, total = run.weights.size, posterior.num_chains * posterior.num_draws
    count = min(total, 20_000, max(20 * size, int(DISPERSION_WORK / (run.workload.num_data * size))))
    count = count if size <= 500 else min(count, 1000)
    rows = torch.linspace(0, total - 1, count, dtype=torch.float64).long()
    positions = run.weights.free({name: posterior.draws(name).flatten(0, 1)[rows] for name in posterior.names})
    moments = run.moments.state if run.moments else Moments(size <= 500 and count >= 10 * size)
    if not run.moments:
        assert run.target
        with run.target.uncounted():
            energies, gradients = exact(run.target, run.chain.setup.potential, positions.to(run.weights.position))
        if not energies.isfinite().all():
            own.warnings.append("The density is zero at some draws: use HMC(), or give a prior with that support.")
        for block, parts in enumerate(
            zip(*(x.tensor_split(BLOCKS) for x in (positions.to(gradients), gradients)), strict=True)
        ):
            moments.add(block, *parts) if len(parts[0]) else None
    names, slopes = (
        [label for name, shape in run.weights.shapes.items() for label in labels(name.removeprefix("network."), shape)],
        None,
    )
    if moments.dense and count > 2 * size:
        names = [name for name, counted in zip(judged.names, judged.counted, strict=True) if counted]
        theta, values = (x.cpu().double() for x in (positions, judged.draws.flatten(0, 1)[rows][:, judged.counted]))
        theta, values = (x - x.mean(0) for x in (theta, values))
        slopes = torch.linalg.solve_ex(theta.T @ theta, theta.T @ values).result
    spread = moments.spread(run.settings.temperature, slopes)
    return spread and (names, spread, moments.dense and not run.moments)
