"""The report as one HTML page, with its pictures and downloads inside it."""

import base64
import io
from collections.abc import Iterator
from html import escape

import matplotlib
from matplotlib.figure import Figure

from sgmcmc.errors import SgmcmcError
from sgmcmc.report import chain_pictures, prediction_pictures
from sgmcmc.report.comparison import FORMATS, Comparison

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1200px; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto }
th, td { font-size: 13px; padding: .25em .45em; border-bottom: 1px solid #ddd; text-align: right }
td:not(:nth-child(3)) { white-space: nowrap }
:is(th, td):is(:first-child, :nth-child(3)) { text-align: left }
img { max-width: 100% } .warning { color: #b00020 } .note { color: #666 }
"""


def render(comparison: Comparison) -> str:
    header, *rows = comparison.cells()
    table = "".join(
        f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in row)}</tr>"
        for tag, row in [("th", header), *(("td", row) for row in rows)]
    )
    downloads = [
        f'<a download="table{suffix}" href="{_inline("text/plain", write(comparison).encode())}">{name}</a>'
        for name, (suffix, write) in zip(["CSV", "Markdown", "LaTeX"], FORMATS.items(), strict=True)
    ]
    with matplotlib.rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False}):  # A $ stays a $.
        pictures = list(_pictures(comparison))
    return "\n".join(
        [
            f'<!doctype html><html lang="en"><meta charset="utf-8"><title>sgmcmc report</title><style>{STYLE}</style>',
            "<h1>Verdict</h1>",
            *_verdict(comparison),
            f"<table>{table}</table>",
            '<p class="note">Mean ± standard error over seeds, on the test set unless named otherwise. '
            f"* is a method's best configuration on validation. Save as {', '.join(downloads)}.</p>",
            *pictures,
            "</html>",
        ]
    )


def _verdict(comparison: Comparison) -> Iterator[str]:
    scored = [row for row in comparison.rows if row.estimate("validation NLL")]
    if scored[1:] and comparison.same_data:
        best = min(scored, key=lambda row: row.estimate("validation NLL") or ())
        yield f"<p><b>{escape(best.name)}</b> has the lowest validation NLL, {best.cell('validation NLL')}.</p>"
    runs = [(row, run) for row in comparison.rows for run in row.runs]
    for row, run in runs:
        if run.summary.get("warnings"):
            text = f"{row.name}, seed {run.config['seed']}: {' '.join(run.summary['warnings'])}"
            yield f'<p class="warning">{escape(text)}</p>'
    if not any(run.summary.get("warnings") for _, run in runs):
        yield "<p>No run raised a warning.</p>"


def _pictures(comparison: Comparison) -> Iterator[str]:
    """Of the first seed of each method's best configuration."""
    shown = {row.name: row.runs[0] for row in comparison.rows if row.best and row.complete}
    for source in (chain_pictures.pictures(comparison, shown), prediction_pictures.pictures(shown)):
        try:
            for title, picture in source:
                yield f"<h2>{escape(title)}</h2>{_image(picture, title)}"
        except SgmcmcError as error:
            yield f'<p class="note">Some pictures are left out: {escape(str(error))}</p>'


def _image(figure: Figure, title: str) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=100)
    return f'<img alt="{escape(title)}" src="{_inline("image/png", png.getvalue())}">'


def _inline(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
