"""The comparison's table as CSV, Markdown and LaTeX."""

import csv
import io
import math
import re

from sgmcmc.report.comparison import Comparison
from sgmcmc.report.text import spreadsheet_text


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
                row.starred,
                len(row.finished),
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
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
}


def as_latex(comparison: Comparison) -> str:
    header, *body = [
        " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in comparison.cells()
    ]
    layout = "lrl" + "r" * len(comparison.columns)
    return "\n".join([rf"\begin{{tabular}}{{{layout}}}", header, r"\hline", *body, r"\end{tabular}", ""])


FORMATS = {".csv": as_csv, ".md": as_markdown, ".tex": as_latex}
