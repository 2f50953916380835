"""Several runs as chains of one posterior: whether they may be, and their verdict together."""

import math
import re
from collections.abc import Callable
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from sgmcmc.errors import StoreError
from sgmcmc.posterior.verdict import NOT_SHOWN, Findings, Judged, as_approximate
from sgmcmc.runs.files import SUMMARY, read_json
from sgmcmc.runs.store import Reader


def summary_of(run: Reader) -> dict[str, Any]:
    path = run.directory / SUMMARY
    summary = read_json(path) if path.exists() else {}
    if not isinstance(summary, dict):
        raise StoreError(f"{path} is damaged: copy it again.")
    return summary


def target_of(run: Reader) -> dict[str, Any]:
    """With the prior that the warm-up has learned, if it did."""
    return run.manifest["target"] | ({"prior": learned} if (learned := run.manifest.get("learned_prior")) else {})


def check_poolable(runs: list[Reader]) -> None:
    first = runs[0]
    for run in runs[1:]:
        refusal = f"{first.directory} and {run.directory} sample different targets, so they cannot be pooled"
        learned = next((own for each in (first, run) if (own := each.manifest.get("learned_prior"))), None)
        for key, value in target_of(first).items():
            if (other := target_of(run).get(key)) != value:
                cure = _cure_for_learned_prior(learned) if learned and key == "prior" else ""
                raise StoreError(f"{refusal}: {key} is {value} in one and {other} in the other.{cure}")
        # A learned prior's values were stored before the warm-up, so only its text is compared.
        densities = {
            n: v for n, v in (first.manifest.get("log_density") or {}).items() if not (learned and n == "prior")
        }
        if part := differing_density(densities, run.manifest.get("log_density")):
            raise StoreError(f"{refusal}: their {part}s have different values at the same weights.")
    traces = {run: _first_numbers(run) for run in runs if run.count and runs[1:]}
    for one, other in combinations(runs, 2):
        if one.manifest["id"] == other.manifest["id"]:
            raise StoreError(f"{one.directory} and {other.directory} are the same run: give it once.")
        if one.count and other.count and _share_their_noise(traces[one], traces[other]):
            raise StoreError(
                f"{one.directory} and {other.directory} have the same draws, as runs with one seed do, so they are "
                "not two chains. Give each run a seed of its own."
            )


def differing_density(first: dict[str, list[Any]] | None, second: dict[str, list[Any]] | None) -> str | None:
    """The part, if any, whose stored log densities differ by more than another machine's rounding."""
    for part in sorted((first or {}).keys() & (second or {}).keys()):
        for a, b in zip(first[part], second[part], strict=False):  # type: ignore[index]
            if a != b and (None in (a, b) or not math.isclose(a, b, rel_tol=2e-5, abs_tol=1e-5)):
                return part
    return None


def pooled_summary(runs: list[Reader], draws: int, scalars: Callable[[], dict[str, Tensor]]) -> dict[str, Any]:
    """The chains' mixing is judged afresh. Whatever else was found in a run still counts."""
    summaries = [summary_of(run) for run in runs]
    chains, found = sum(run.manifest["chains"] for run in runs), Findings()
    pooled: dict[str, Any] = {"status": "complete", "chains": chains, "samples": chains * draws, "runs": summaries}
    pooled |= {"temperature": runs[0].manifest["target"].get("temperature"), "parameters": {}, "diagnostics": {}}
    checks = [summary.get("checks") or {} for summary in summaries]
    for run, summary, own in zip(runs, summaries, checks, strict=True):
        missing = "it is unfinished" if summary.get("status") != "complete" else "resume it, to have it checked again"
        warnings = own.get(
            "warnings", summary.get("warnings", []) if summary.get("status") not in ("interrupted", "stopped") else []
        )
        doubts = own.get("doubts", [f"a pass needs this run's own checks, and {missing}."])
        found += Findings(*([f"{run.directory.name}: {line}" for line in lines] for lines in (warnings, doubts)))
        pooled["status"] = pooled["status"] if summary.get("status") == "complete" else "unfinished"
    verdicts = [summary.get("verdict", NOT_SHOWN) for summary in summaries]
    label = next((verdict for verdict in verdicts if verdict.startswith(("optimised", "approximate"))), None)
    if label and not all(checks):  # Only a sampler's chains can be compared.
        return pooled | {"verdict": label, "warnings": found.warnings, "advice": []}
    traces = [run.held_out() for run in runs]
    judged = None
    if draws and all(summary.get("parameters") for summary in summaries):
        judged = Judged.parameters(scalars())
        pooled["parameters"] = judged.table()
    elif all(trace is not None and trace.shape[1] >= draws > 0 for trace in traces):
        width = min(trace.shape[2] for trace in traces)  # type: ignore[union-attr]
        judged = Judged.held_out(torch.cat([trace[:, :draws, :width] for trace in traces]))  # type: ignore[index]
    if judged:
        starts = {start for own in checks for start in own.get("starts", [])}
        apart = len(starts) > 1 and len({summary.get("seed") for summary in summaries}) == len(runs)
        pooled |= {"diagnostics": judged.diagnostics()} | (judged.findings(apart) + found).summary()
    else:
        pooled |= (found + Findings(doubts=["The runs have nothing by which to compare their chains."])).summary()
    return as_approximate(pooled, label) if label and not found.warnings else pooled


def _cure_for_learned_prior(learned: str) -> str:
    stds = re.findall(r"std=\((.*?)\)", learned)
    override = f" (model.prior.std=[{stds[0].replace(' ', '').rstrip(',')}])" if len(stds) == 1 else ""
    return f" To pool them, give every run this prior: {learned}{override}"


def _first_numbers(run: Reader) -> Tensor:
    """Of the first chain's first tensor, in the last draws: [draw, number]."""
    groups = run.states(range(run.count)[-8:])
    name = next(iter(run.manifest["target"]["parameters"]))
    rows = [group[name][:: run.manifest["chains"]] for group in groups]
    return torch.cat([part.reshape(len(part), -1)[:, :64] for part in rows]).double()


def _share_their_noise(first: Tensor, second: Tensor) -> bool:
    """Chains with the same noise come together, wherever they start."""
    if first.shape != second.shape or not first.any():
        return False
    return torch.equal(first, second) or bool((first - second).norm() < 0.01 * (first - first.mean(0)).norm())
