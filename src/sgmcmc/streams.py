"""Printing where standard output is not UTF-8, as in a redirected Windows console."""

import codecs
import io
import sys

_NEAREST = {"−": "-", "–": "-", "×": "x", "±": "+-", "…": "...", "·": "*", "≥": ">=", "≤": "<="}


def _nearest(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return "".join(_NEAREST.get(letter, "?") for letter in error.object[error.start : error.end]), error.end


def tolerate_any_text() -> None:
    """Print a stand-in for what the encoding lacks, rather than end the run."""
    codecs.register_error("sgmcmc.nearest", _nearest)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="sgmcmc.nearest")
