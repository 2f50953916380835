"""What the report says in words: what was fitted, which runs can be trusted, and which method won."""

import math
from dataclasses import dataclass

from sgmcmc.data.tables.cells import listed
from sgmcmc.report.comparison import SCORE, Comparison, Row
from sgmcmc.report.runs import PASSED, StoredRun
from sgmcmc.report.text import counted, number, rounded


@dataclass
class Judgement:
    verdict: str
    runs: str
    reason: str


def fitted(rows: list[Row]) -> str:
    """Of rows on one data set."""
    run = rows[0].runs[0]
    runs = [each for row in rows for each in row.runs]
    models = listed(dict.fromkeys(each.config.get("names", {}).get("model") or "A model" for each in runs))
    if not run.data_settings and run.target.get("density"):
        return f"{models}: a density, with no data."
    schema, size = run.schema, run.target.get("num_data") or 0
    likelihoods = listed(dict.fromkeys(_kind(each.target.get("likelihood")) for each in runs))
    priors = listed(dict.fromkeys(_prior(each) for each in runs))
    unit = "training target" if run.manifest.get("step") else "training row"  # N may count tokens or pixels.
    what = f"{counted(size, unit)} of {run.file_name or rows[0].data}"
    if "target" in schema:
        widths = " or ".join(map(str, sorted({len(each.schema.get("features", "")) for each in runs})))
        what += f", to predict {schema['target']} from {widths} feature{'s' * (widths != '1')}"
    return f"{models} fitted to {what}. Likelihood: {likelihoods}. Prior: {priors}."


def winner(rows: list[Row]) -> str:
    """Of rows on one data set, best first."""
    ranked = [row for row in rows if row.ranked]
    if not rows[1:]:
        return _test_scores(rows[0])
    if not ranked:
        scored = any(math.isfinite(row.score) for row in rows)
        return f"Nothing is ranked: {'every scored run is unreliable' if scored else 'no run has a validation score'}."
    first, *others = ranked
    if others:
        gap = others[0].score - first.score
        error = math.hypot(*((row.estimate(SCORE) or (0, 0))[1] for row in ranked[:2]))
        text = f"{first.name} has the lowest validation NLL, {first.cell(SCORE)}: {rounded(gap, gap)} below "
        text += f"{others[0].name}" + (
            ". With one seed, a small gap may be chance."
            if math.isnan(error)
            else f", which is {'more' if gap > 2 * error else 'no more'} than two standard errors over seeds."
        )
    else:
        text = f"Only {first.name} can be ranked. Its validation NLL is {first.cell(SCORE)}."
    if first.verdict != PASSED:
        text += f" The verdict on {first.name} is “{first.verdict}”."
    if lower := [row.name for row in rows if row.score < first.score]:
        text += f" Lower still, but unreliable and so not ranked: {listed(lower, 3)}."
    return f"{text} {_test_scores(first)}"


def judgements(comparison: Comparison) -> list[Judgement]:
    """The runs that passed together, and then each other run with its reason."""
    named = {run: _name(row, run) for row in comparison.rows for run in row.runs}
    passed = [run for run in named if run.verdict == PASSED]
    alike: dict[tuple[str, str], list[str]] = {}
    for run in named:
        key = (PASSED, _margins(passed)) if run in passed else (run.verdict, run.reason)
        alike.setdefault(key, []).append(named[run])
    found = [Judgement(verdict, "; ".join(names), reason) for (verdict, reason), names in alike.items()]
    found += [Judgement("not counted", str(run.directory), "It repeats another run.") for run in comparison.copies]
    return sorted(found, key=lambda judgement: judgement.verdict != PASSED)


def _name(row: Row, run: StoredRun) -> str:
    return f"{row.name}, seed {run.summary.get('seed')}" if row.runs[1:] else row.name


def _margins(runs: list[StoredRun]) -> str:
    diagnostics = [run.summary.get("diagnostics", {}) for run in runs]
    r_hats, sizes = ([found[key] for found in diagnostics if found.get(key)] for key in ("r_hat", "ess"))
    if not (r_hats and sizes):
        return ""
    return f"R-hat is at most {number(max(r_hats))}, with at least {counted(int(min(sizes)), 'effective sample')}."


def _test_scores(row: Row) -> str:
    data, prefix = ("test", "") if row.estimate("NLL") else ("validation", "validation ")
    names = [name for name in ("accuracy", "RMSE", "NLL") if row.estimate(prefix + name)]
    scores = [f"{name} is {row.cell(prefix + name)}" for name in names]
    return f"On the {data} data its {' and its '.join(scores)}." if scores else ""


def _prior(run: StoredRun) -> str:
    learned = run.manifest.get("learned_prior")
    return f"{learned}, learned in the warm-up" if learned else _kind(run.target.get("prior"))


def _kind(description: object) -> str:
    return str(description or "the model's own").partition("(")[0]
