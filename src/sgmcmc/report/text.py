"""Numbers as text, and tables for the terminal. Users' text in them stays text."""

import math
import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

METRIC_NAMES = {
    "accuracy": "accuracy",
    "rmse": "RMSE",
    "nll": "NLL",
    "brier": "Brier score",
    "ece": "calibration error",
    "coverage": "90 % coverage",
}
_FORMULA = re.compile(r"(?![+-][\d.,]+(?:[eE][+-]?\d+)?\Z)\s*[=+\-@]")  # A signed number is none.


def plain_console(quiet: bool = False) -> Console:
    console = Console(markup=False, highlight=False, emoji=False, quiet=quiet)
    if not console.is_terminal:
        console.width = 200  # A log file has no edge to wrap at.
    return console


def number(value: object) -> str:
    if isinstance(value, float):
        return "–" if math.isnan(value) else f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:#.4g}"
    return "–" if value is None else str(value)


def rounded(value: float, error: float) -> str:
    """To the second digit of its `error`, and to six digits at most."""
    size = max(abs(value), error)
    if not (error > 0 and 1e-6 < size < 1e12):
        return number(value)
    decimals = min(1 - math.floor(math.log10(error)), 5 - math.floor(math.log10(size)))
    return f"{round(value, decimals) + 0:,.{max(decimals, 0)}f}"


def with_error(mean: float, error: float) -> str:
    """An error below the mean's sixth digit is left out."""
    return f"{rounded(mean, error)} ± {rounded(error, error)}" if error > abs(mean) / 1e5 else number(mean)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def spreadsheet_text(value: object) -> object:
    """Text that a spreadsheet would run as a formula, marked as text."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Table:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, title in enumerate(header):
        grid.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in rows:
        grid.add_row(*map(number, row))
    return grid
