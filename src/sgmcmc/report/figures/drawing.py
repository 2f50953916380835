"""What the experiments' figures share."""

from typing import Any

from matplotlib.figure import Figure

Drawing = tuple[Figure, list[dict[str, Any]]]  # A picture, and its numbers as the rows of a table.


def canvas(
    rows: int = 1, columns: int = 1, width: float = 4.4, height: float = 3.6, **options: Any
) -> tuple[Figure, Any]:
    """A figure that needs no display, and its axes."""
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, **options)
