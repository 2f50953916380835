"""The report as one HTML page, with its pictures and downloads inside it."""

import base64
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import jinja2
import matplotlib

from sgmcmc.data.downloads import offline
from sgmcmc.errors import SgmcmcError
from sgmcmc.report import chain_pictures, findings, panels, prediction_pictures
from sgmcmc.report.coefficients import Forest
from sgmcmc.report.comparison import Comparison, Row
from sgmcmc.report.exports import FORMATS
from sgmcmc.report.panels import Picture
from sgmcmc.report.runs import PASSED, StoredRun


@dataclass
class Estimates:
    name: str
    run: StoredRun
    forest: Forest
    traces: Picture | None


class Section:
    """What the page shows of one data set. Pictures are of the first finished seed of each method's best row."""

    def __init__(self, name: str, rows: list[Row]) -> None:
        self.name, self.fitted, self.winner = name, findings.fitted(rows), findings.winner(rows)
        self.best = rows[0] if rows[0].ranked and rows[1:] else None
        runs = [run for row in rows for run in row.runs]
        self.notes = list(dict.fromkeys(note for run in runs for note in run.schema.get("notes", [])))
        self.several_seeds = any(row.finished[1:] for row in rows)
        self.left_out: dict[str, None] = {}  # The reasons, in order and each once.
        self.estimates: list[Estimates] = []
        self.pictures = list(chain_pictures.against_temperature(rows))
        # A configuration that went wrong is shown too, since its pictures say how.
        pictured = [row for row in rows if row.finished and (row.unreliable or not row.beaten)]
        self._draw({row.name.removesuffix(f" on {name}"): row.finished[0] for row in pictured})

    def _draw(self, shown: dict[str, StoredRun]) -> None:
        colours = {name: panels.colour(place) for place, name in enumerate(shown)}
        readable, models = {}, {}
        for name, run in shown.items():
            with self._or_say_why():
                if run.summary.get("parameters"):
                    traces = chain_pictures.parameters(run) if run.summary["samples"] > 8 else None
                    self.estimates.append(Estimates(name, run, Forest(run), traces))
                readable[name] = run
                if "test/nll" in run.summary["metrics"] and run.config:
                    models[name] = prediction_pictures.Predictor(run, colours[name])
        self.estimates.sort(key=lambda each: (each.run.verdict != PASSED, not each.traces))  # The first is unfolded.
        for of_chains in chain_pictures.OF_RUNS if readable else []:
            with self._or_say_why():
                self.pictures += of_chains(readable, colours)
        for of_predictions in prediction_pictures.PICTURES if models else []:
            with self._or_say_why():
                self.pictures += of_predictions(models)

    @contextmanager
    def _or_say_why(self) -> Iterator[None]:
        try:
            yield
        except SgmcmcError as error:
            self.left_out[str(error)] = None


def render(comparison: Comparison) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["base64"] = lambda content: base64.b64encode(content).decode()
    pages.filters["mood"] = _mood
    with offline(), matplotlib.rc_context(panels.STYLE):
        return pages.get_template("page.html").render(
            sections=[Section(name, rows) for name, rows in comparison.by_data().items()],
            comparison=comparison,
            tally=Counter(run.verdict.partition(":")[0] for row in comparison.rows for run in row.runs),
            judgements=findings.judgements(comparison),
            downloads={suffix: write(comparison).encode() for suffix, write in FORMATS.items()},
        )


def _mood(verdict: str) -> str:
    bad = any(word in verdict for word in ("unreliable", "diverged", "refused", "failed", "unreadable"))
    return "bad" if bad else "good" if verdict == PASSED else "unsure"
