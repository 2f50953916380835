"""Runs as the rows of a table: one for each configuration, with its finished seeds averaged."""

import math
import statistics
import zlib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from sgmcmc.report.names import Settings, differences, settings_of
from sgmcmc.report.runs import StoredRun
from sgmcmc.report.text import METRIC_NAMES, number, with_error

_NO_PART_OF_A_METHOD = (
    *("seed", "data_dir", "data.path", "figure", "format", "schema*", "names.*"),
    *("sampler.verbose", "sampler.checkpoint_*"),
)
SCORE = "validation NLL"
COLUMNS = {
    SCORE: ("metrics", "val/nll"),
    **{title: ("metrics", f"test/{name}") for name, title in METRIC_NAMES.items()},
    **{f"validation {title}": ("metrics", f"val/{name}") for name, title in METRIC_NAMES.items() if name != "nll"},
    "R-hat": ("diagnostics", "r_hat"),
    "effective samples": ("diagnostics", "ess"),
    "gradients": (None, "gradients"),
    "seconds": ("seconds", "total"),
}


@dataclass(eq=False)
class Row:
    """Of a method's rows on one data set, the best that can be ranked is `starred`, and the rest are `beaten`."""

    data: str
    method: str
    settings: Settings
    runs: list[StoredRun]
    name: str = ""
    swept: bool = False
    starred: bool = False
    beaten: bool = False

    @property
    def finished(self) -> list[StoredRun]:
        return [run for run in self.runs if run.finished]

    @property
    def verdict(self) -> str:
        return ", ".join(sorted({run.verdict for run in self.runs}))

    @property
    def unreliable(self) -> bool:
        return any(run.verdict in ("unreliable", "diverged") for run in self.runs)

    @property
    def score(self) -> float:
        return (self.estimate(SCORE) or [math.inf])[0]

    @property
    def ranked(self) -> bool:
        return math.isfinite(self.score) and not self.unreliable

    def estimate(self, column: str) -> tuple[float, float] | None:
        """The mean over finished seeds and its standard error; None if one of them lacks the value."""
        section, key = COLUMNS[column]
        sections = [run.summary.get(section, {}) if section else run.summary for run in self.finished]
        values: list[Any] = [found.get(key) for found in sections]
        if not values or None in values:
            return None
        return statistics.fmean(values), statistics.stdev(values) / len(values) ** 0.5 if values[1:] else math.nan

    def cell(self, column: str) -> str:
        if not (estimate := self.estimate(column)):
            return "–"
        mean, error = estimate
        if column in ("gradients", "effective samples") and not error > 0:
            return number(float(mean)) if mean >= 1000 else f"{mean:.0f}"
        return with_error(mean, error)


class Comparison:
    """Rows come data set by data set, best first. `copies` repeat a run that is counted already."""

    def __init__(self, runs: list[StoredRun]) -> None:
        self.rows: list[Row] = []
        self.copies: list[StoredRun] = []
        data_names = _data_names(runs)
        several_models = len({run.config["names"]["model"] for run in runs if run.config}) > 1
        for run in sorted(runs, key=lambda run: not run.finished):
            model = [run.config["names"]["model"]] if several_models and run.config else []
            self._add(run, data_names.get(run, ""), " ".join([*model, run.label]))
        data_sets = list(dict.fromkeys(data_names.values()))
        for data, method in {(row.data, row.method) for row in self.rows}:
            rivals = [row for row in self.rows if (row.data, row.method) == (data, method)]
            _name_and_star(rivals, suffix=f" on {data}" if data and len(data_sets) > 1 else "")
        self.rows.sort(key=lambda row: ([*data_sets, ""].index(row.data), not row.ranked, row.score))
        known = [column for column in COLUMNS if any(row.estimate(column) for row in self.rows)]
        # A run made in Python has no test data, and shows its validation scores in their place.
        spare = {f"validation {column}" for column in known} - {SCORE}
        self.columns = [column for column in known if column not in spare]

    def _add(self, run: StoredRun, data: str, method: str) -> None:
        settings = {
            key: value
            for key, value in settings_of(run.config or {"in": str(run.directory.parent)})
            if not any(fnmatchcase(key, pattern) for pattern in _NO_PART_OF_A_METHOD)
        }
        own = next((row for row in self.rows if (row.data, row.method, row.settings) == (data, method, settings)), None)
        if any(_repeats(run, other, row is own) for row in self.rows for other in row.runs):
            self.copies.append(run)
        elif own:
            own.runs.append(run)
        else:
            self.rows.append(Row(data, method, settings, [run]))

    def by_data(self) -> dict[str, list[Row]]:
        """The rows that got as far as their data."""
        return {row.data: [other for other in self.rows if other.data == row.data] for row in self.rows if row.data}

    def cells(self) -> list[list[str]]:
        """The header and the rows. A star marks the best of a swept method's rows."""
        body = [
            [
                row.name + " *" * (row.starred and row.swept),
                f"{len(row.finished)}" + f" of {len(row.runs)}" * (len(row.finished) < len(row.runs)),
                row.verdict,
                *map(row.cell, self.columns),
            ]
            for row in self.rows
        ]
        return [["configuration", "seeds", "verdict", *self.columns], *body]


def _name_and_star(rivals: list[Row], suffix: str) -> None:
    """Of one method's rows on one data set."""
    winner = min((row for row in rivals if row.ranked), key=lambda row: row.score, default=None)
    for row, words in zip(rivals, differences([row.settings for row in rivals]), strict=True):
        row.name = " ".join([row.method, *words]) + suffix
        row.swept, row.starred, row.beaten = len(rivals) > 1, row is winner, winner not in (None, row)


def _repeats(run: StoredRun, other: StoredRun, same_settings: bool) -> bool:
    """A copy of its folder, or the same command with the same seed."""
    copied = "id" in run.manifest and run.manifest["id"] == other.manifest.get("id")
    return copied or (same_settings and run.summary.get("seed") == other.summary.get("seed"))


def _data_names(runs: list[StoredRun]) -> dict[StoredRun, str]:
    """Runs share a name if their scores can be compared. Two encodings of a table's rows have the same targets."""
    started = [run for run in runs if run.target]
    targets = {run.target.get("data"): own for run in started if (own := run.schema.get("targets_checksum"))}
    checksums = {run: targets.get(run.target.get("data"), run.target.get("data")) for run in started}
    marks = {run: [run.data_settings or run.target.get("num_data"), run.target.get("density")] for run in started}
    keys = {run: checksums[run] or f"{zlib.crc32(repr(marks[run]).encode()):08x}" for run in started}
    kinds: dict[str, dict[str, StoredRun]] = {}  # By file or data set, a run for each key.
    names: dict[str, str] = {}
    for run, key in keys.items():
        given = run.config.get("names", {})
        kind = run.file_name or given.get("data") or given.get("model") or "data given in Python"
        kinds.setdefault(kind, {}).setdefault(key, run)
    for kind, sets in kinds.items():
        apart = differences([dict(settings_of(run.data_settings)) for run in sets.values()])
        names = {key: " ".join([kind, *words]) for key, words in zip(sets, apart, strict=True)} | names
    taken = list(names.values())  # A file may have changed between runs.
    return {run: names[key] + f" ({key[:8]})" * (taken.count(names[key]) > 1) for run, key in keys.items()}
