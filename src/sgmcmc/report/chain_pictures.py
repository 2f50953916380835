"""Pictures that need only the runs' folders."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from sgmcmc.report.coefficients import typical_steps
from sgmcmc.report.comparison import Row
from sgmcmc.report.panels import GREY, Panel, Picture, colour
from sgmcmc.report.runs import StoredRun
from sgmcmc.report.text import counted

MOST_PARAMETERS, MOST_CHAINS, MOST_PAIRS = 6, 4, 3


def against_temperature(rows: list[Row]) -> Iterator[Picture]:
    scored = {row: t for row in rows if row.estimate("NLL") and (t := row.finished[0].summary["temperature"])}
    if len(set(scored.values())) < 2:
        return
    curves: dict[str, list[tuple[float, ...]]] = {}
    for row, temperature in scored.items():
        name = " ".join(word for word in row.name.split(" ") if not word.startswith("temperature="))
        curves.setdefault(name, []).append((temperature, *(row.estimate("NLL") or ())))
    panel = Panel("temperature", "test NLL")
    for place, points in enumerate(curves.values()):
        panel.axes.errorbar(*np.array(sorted(points)).T, fmt="o-", ms=4, color=colour(place))
    panel.logarithmic("x")
    legend = {name: (colour(place), "line") for place, name in enumerate(curves)}
    yield Picture("NLL against temperature", "The mean over seeds, with its standard error.", [panel], legend)


def parameters(run: StoredRun) -> Picture:
    """Of the parameter with the highest R-hat, and of those with the largest effects."""
    draws, found, steps = run.posterior.scalars(), run.summary["parameters"], typical_steps(run)
    worst = max(found, key=lambda name: found[name].get("r_hat") or 0)
    strongest = sorted(found, key=lambda name: -abs((found[name]["mean"] or 0) * steps.get(name, 0)))
    shown = {name: draws[name].double().numpy() for name in [*dict.fromkeys([worst, *strongest])][:MOST_PARAMETERS]}
    chains, panels = min(run.posterior.num_chains, MOST_CHAINS), []
    for name, values in shown.items():
        panels.append(panel := Panel("draw", "value", name, (3.4, 1.8)))
        for chain in range(chains):
            panel.axes.plot(values[chain], lw=0.6, color=colour(chain))
        margin = panel.axes.inset_axes([1.02, 0, 0.2, 1], sharey=panel.axes)
        if np.ptp(values) > 1e-12 * np.abs(values).max():
            margin.hist(values.flatten(), 30, orientation="horizontal", color="0.7")
        margin.set_axis_off()
    standard = {name: (values - values.mean()) / (values.std() or 1) for name, values in shown.items()}
    pairs = sorted(combinations(shown, 2), key=lambda pair: -abs(np.mean(standard[pair[0]] * standard[pair[1]])))
    for pair in pairs[:MOST_PAIRS]:
        panels.append(panel := Panel(*pair, size=(3.4, 1.8)))
        every = -(-shown[worst].size // 4000)
        panel.axes.plot(*(shown[name].flatten()[::every] for name in pair), ".", ms=2, alpha=0.4, color=GREY)
    caption = f"Traces of {chains} of {counted(run.posterior.num_chains, 'chain')}."
    if pairs:
        caption += " The scatter plots are of the most correlated pairs."
    if len(shown) < len(found):
        caption += f" Of {len(found):,} parameters, these are the one with the highest R-hat and the strongest others."
    legend = {f"chain {chain + 1}": (colour(chain), "line") for chain in range(chains)}
    legend |= {"histogram of all chains": ("#b3b3b3", "band")} | ({"draws": (GREY, "dots")} if pairs else {})
    return Picture("Traces, marginals and pairs", caption, panels, legend)


def held_out_traces(runs: dict[str, StoredRun], colours: dict[str, str]) -> Iterator[Picture]:
    """What a network's verdict rests on."""
    caption = (
        "The mean NLL of the validation data that are traced, under each draw. Chains should be level, and overlap."
    )
    picture = Picture("Traces", caption)
    for name, run in runs.items():
        trace = run.posterior.runs[0].held_out()
        if trace is not None and trace.shape[1] > 1 and run.summary["diagnostics"]:
            picture.panels.append(panel := Panel("draw", "NLL" if run.summary["metrics"] else "loss", name, (3.4, 1.8)))
            for chain, values in enumerate(trace[:MOST_CHAINS].mean(2).double().numpy()):
                panel.axes.plot(values, lw=0.8, color=colour(chain))
                picture.legend[f"chain {chain + 1}"] = (colour(chain), "line")
    if picture.panels:
        yield picture


def step_sizes(runs: dict[str, StoredRun], colours: dict[str, str]) -> Iterator[Picture]:
    panel, peaks = Panel("step", "step size (lr)"), []
    for name, run in runs.items():
        store = run.posterior.runs[0]
        lr = store.column("draw/step_size").numpy() * run.posterior.target["num_data"]
        kept = np.stack([store.column("draw/step").numpy(), lr])
        known = np.unique(np.hstack([kept, run.curve("sampler/lr")]), axis=1)  # The log alone can miss whole cycles.
        panel.axes.plot(*known, lw=1, color=colours[name])
        panel.axes.plot(*kept, "o", ms=2, color=colours[name])
        peaks.append(known[1].max())
    if max(peaks) > 30 * min(peaks) > 0:
        panel.axes.set_ylim(min(peaks) / 30, 2 * max(peaks))  # A cycle's end goes to 0.
        panel.logarithmic("y")
    else:
        panel.axes.set_ylim(0, 1.1 * panel.axes.get_ylim()[1])
    legend = {name: (colours[name], "line") for name in runs} | {"a kept draw": (GREY, "dots")}
    yield Picture("Step size", "", [panel], legend)


def temperatures(runs: dict[str, StoredRun], colours: dict[str, str]) -> Iterator[Picture]:
    caption = "As a multiple of the target temperature. A chain that stays above 1 is too hot: it is too widely spread."
    picture = Picture("Temperature", caption)
    for kind in ("kinetic", "configurational"):
        panel, shown = Panel("step", "temperature / target", kind), []
        for name, run in runs.items():
            steps, values = run.curve(f"sampler/{kind}_temperature")
            if len(steps) and run.summary["temperature"] and not run.target.get("approximation"):
                ratios = values / run.summary["temperature"]
                panel.axes.plot(steps, ratios, ".", ms=4, color=colours[name])
                shown += ratios[np.isfinite(ratios)].tolist()
                picture.legend[name] = (colours[name], "dots")
        panel.axes.axhline(1, color=GREY, lw=0.8, ls="--")
        low, high = min([0, *shown]), max([1.8, *shown])
        if wide := max(-low, high) > 20:  # A very hot chain must not flatten the others.
            panel.axes.set_yscale("symlog", linthresh=1)
            panel.axes.yaxis.set_major_formatter("{x:g}")
        panel.axes.set_ylim(np.multiply([low, high], 3 if wide else 1.1))
        if shown:
            picture.panels.append(panel)
    if picture.panels:
        picture.legend["the target"] = (GREY, "dashes")
        yield picture


OF_RUNS = [held_out_traces, temperatures, step_sizes]
