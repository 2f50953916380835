"""A small model's parameters by name, with the bars of a forest plot."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from sgmcmc.report.runs import StoredRun
from sgmcmc.report.text import rounded

LEVELS = [0.025, 0.25, 0.5, 0.75, 0.975]


@dataclass
class Coefficient:
    """`bar` has the places of `LEVELS` along the axis, in per cent. What is off the axis is just beyond its end."""

    name: str
    cells: dict[str, str]
    bar: list[float] | None


class Forest:
    """`ticks` are the axis's labels, by their place in per cent."""

    def __init__(self, run: StoredRun) -> None:
        draws = {name: values.double().numpy() for name, values in run.posterior.scalars().items()}
        quantiles, steps = {name: np.quantile(values, LEVELS) for name, values in draws.items()}, typical_steps(run)
        bars = {name: quantiles[name] * step for name, step in steps.items() if name in quantiles}
        widest = 6 * np.median([np.ptp(bar) for bar in bars.values()])  # A rare category must not flatten the rest.
        ends = np.nan_to_num([0, *(end for bar in bars.values() if np.ptp(bar) <= widest for end in bar)])
        ticks = np.asarray(MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(ends.min(), ends.max()))

        def place(values: Any) -> Any:
            return (100 * (values - ticks[0]) / (ticks[-1] - ticks[0])).clip(-5, 105).round(2).tolist()

        self.ticks, self.zero = {place(tick): f"{tick:,g}" for tick in ticks}, place(np.float64(0))
        self.rows = [
            Coefficient(name, _cells(draws[name], own, run, name), place(bars[name]) if name in bars else None)
            for name, own in quantiles.items()
        ]
        self.meaning, self.axis = _meaning(run)


def typical_steps(run: StoredRun) -> dict[str, float]:
    """What puts the coefficients on one axis: a numeric column's sd, or 1. An intercept or a spread has no place."""
    schema = run.schema
    if "features" not in schema:
        return dict.fromkeys(run.summary["parameters"], 1.0)
    numeric = [name for name, levels in schema.get("columns", dict.fromkeys(schema["features"])).items() if not levels]
    steps, reported = {}, " ".join(run.summary["parameters"])
    for name, scale in zip(schema["features"], schema["scales"], strict=True):
        renamed = f"{name} (column)"  # As is a column that has a parameter's name, such as sigma.
        steps[renamed if renamed in reported else name] = scale if name in numeric else 1.0
    outcomes = schema.get("classes", [])[1:] or ["mean"]
    steps |= {f"{outcome}: {name}": step for outcome in outcomes for name, step in steps.items()}
    named = {name: steps[name] for name in run.summary["parameters"] if name in steps}
    return named or dict.fromkeys(run.summary["parameters"], 1.0)


def _cells(draws: np.ndarray, quantiles: np.ndarray, run: StoredRun, name: str) -> dict[str, str]:
    found, sd = run.summary["parameters"].get(name, {}), float(draws.std())
    return {
        "mean": rounded(float(draws.mean()), sd),
        "sd": rounded(sd, sd) if sd else "–",
        "95 % interval": f"{rounded(float(quantiles[0]), sd)} to {rounded(float(quantiles[-1]), sd)}" if sd else "–",
        "R-hat": f"{found['r_hat']:.3f}" if found.get("r_hat") else "–",
        "effective samples": f"{found['ess']:,.0f}" if found.get("ess") else "–",
    }


def _meaning(run: StoredRun) -> tuple[str, str]:
    """What a coefficient means, and the label of the axis."""
    schema = run.schema
    if "features" not in schema:
        return "", "value"
    target = scale = schema.get("target", "y")
    if classes := schema.get("classes"):
        outcome = f"{target}={classes[1]}" if len(classes) == 2 else "the named class"
        scale = f"the log odds of {outcome} against {target}={classes[0]}"
    elif str(run.target.get("likelihood")).startswith(("Poisson", "NegativeBinomial")):
        scale = f"the logarithm of the expected {target}"
    meaning = f"A coefficient is the change in {scale} for one unit of its column."
    if str(run.target.get("likelihood")).startswith("Heteroscedastic"):
        meaning += f" Those marked sd: are for softplus⁻¹(the noise's sd / the sd of {target}), and have no bar."
    if references := [f"{name}={levels[0]}" for name, levels in schema.get("columns", {}).items() if levels]:
        meaning += f" Categories are measured against {', '.join(references)}."
    return meaning, f"change in {scale}, for a category or for one sd of a numeric column"
