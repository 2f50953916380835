"""Runs as the rows of a table: one for each configuration, with its seeds averaged."""

import csv
import io
import math
import re
import statistics
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sgmcmc.errors import StoreError
from sgmcmc.report.runs import StoredRun
from sgmcmc.report.text import METRIC_NAMES, number, spreadsheet_text
from sgmcmc.runs.files import leaves

_NO_PART_OF_A_METHOD = ("seed", "data_dir", "figure", "schema*", "names.*", "sampler.verbose", "sampler.checkpoint_*")
COLUMNS = {
    "validation NLL": ("metrics", "val/nll"),
    **{title: ("metrics", f"test/{name}") for name, title in METRIC_NAMES.items()},
    "effective samples": ("diagnostics", "ess"),
    "gradients": (None, "gradients"),
    "seconds": ("seconds", "total"),
}


@dataclass
class Row:
    """`best` is whether no configuration of the same method, on the same data, has a lower validation NLL."""

    method: str
    settings: dict[str, Any]
    runs: list[StoredRun]
    name: str = ""
    best: bool = True

    @property
    def verdict(self) -> str:
        return ", ".join(sorted({run.summary.get("verdict", run.summary["status"]) for run in self.runs}))

    @property
    def complete(self) -> bool:
        return all(run.summary["status"] == "complete" for run in self.runs)

    def estimate(self, column: str) -> tuple[float, float] | None:
        """The mean and its standard error over seeds; None if any seed lacks the value."""
        section, key = COLUMNS[column]
        values: list[Any] = [(run.summary.get(section, {}) if section else run.summary).get(key) for run in self.runs]
        if None in values:
            return None
        return statistics.fmean(values), statistics.stdev(values) / len(values) ** 0.5 if values[1:] else math.nan

    def cell(self, column: str) -> str:
        if not (estimate := self.estimate(column)):
            return "–"
        return number(estimate[0]) + (f" ± {estimate[1]:.2g}" if estimate[1] > 0 else "")


class Comparison:
    def __init__(self, runs: list[StoredRun]) -> None:
        self.rows: list[Row] = []
        several_models = len({run.config["names"]["model"] for run in runs}) > 1
        data_names = _data_names(runs)
        self.same_data = len(data_names) == 1
        for run in runs:
            model = [run.config["names"]["model"]] * several_models
            method = " ".join([*model, run.label, *[f"on {data_names[run.data]}"] * (not self.same_data)])
            settings = {k: v for k, v in leaves(run.config) if not any(fnmatchcase(k, p) for p in _NO_PART_OF_A_METHOD)}
            row = next((row for row in self.rows if (row.method, row.settings) == (method, settings)), None)
            row.runs.append(run) if row else self.rows.append(Row(method, settings, [run]))
        for row in self.rows:
            rivals = [other for other in self.rows if other.method == row.method]
            swept = [key for key, value in row.settings.items() if any(o.settings.get(key) != value for o in rivals)]
            row.name = " ".join([row.method, *(f"{key.rpartition('.')[2]}={row.settings[key]}" for key in swept)])
            row.best = row is min(rivals, key=lambda other: (other.estimate("validation NLL") or [math.inf])[0])
        self.columns = [column for column in COLUMNS if any(row.estimate(column) for row in self.rows)]
        if not self.columns:
            raise StoreError("None of these runs has started.")

    def cells(self) -> list[list[str]]:
        """The header and the rows. A star marks the best of a swept method's rows."""
        body = [
            [
                row.name + " *" * (row.best and row.name != row.method),
                str(len(row.runs)),
                row.verdict,
                *map(row.cell, self.columns),
            ]
            for row in self.rows
        ]
        return [["configuration", "seeds", "verdict", *self.columns], *body]


def _data_names(runs: list[StoredRun]) -> dict[str, str]:
    """A short name for each training set: its config's, and what sets it apart from others of that config."""
    sets, names = {run.data: run for run in runs}, {}
    for data, run in sets.items():
        name = str(run.config["names"]["data"])
        alike = [other.data_settings for other in sets.values() if other.config["names"]["data"] == name]
        own = {key: value for key, value in run.data_settings.items() if any(o.get(key) != value for o in alike)}
        parts = [Path(value).name if key == "path" else f"{key}={value}" for key, value in own.items()]
        names[data] = " ".join([name, *parts])
    taken = list(names.values())  # A file may have changed between runs.
    return {data: name if taken.count(name) == 1 else f"{name} ({data})" for data, name in names.items()}


def as_csv(comparison: Comparison) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(
        ["configuration", "best", "seeds", "verdict", *(f"{c}{s}" for c in comparison.columns for s in ("", " s.e."))]
    )
    for row in comparison.rows:
        numbers = [x for column in comparison.columns for x in row.estimate(column) or (math.nan, math.nan)]
        writer.writerow(
            [
                spreadsheet_text(row.name),
                row.best,
                len(row.runs),
                spreadsheet_text(row.verdict),
                *("" if math.isnan(x) else x for x in numbers),
            ]
        )
    return text.getvalue()


def as_markdown(comparison: Comparison) -> str:
    header, *body = [[re.sub(r"([\\|<>\[\]*_`&])", r"\\\1", cell) for cell in row] for row in comparison.cells()]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *body])


_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "–": "--",
}


def as_latex(comparison: Comparison) -> str:
    header, *body = [
        " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in comparison.cells()
    ]
    layout = "lrl" + "r" * len(comparison.columns)
    return "\n".join([rf"\begin{{tabular}}{{{layout}}}", header, r"\hline", *body, r"\end{tabular}", ""])


FORMATS = {".csv": as_csv, ".md": as_markdown, ".tex": as_latex}
