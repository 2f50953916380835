"""Columns that the ones before them determine, found in order as R's `lm` finds them."""

from collections.abc import Iterable

import numpy as np
from scipy.linalg import solve_triangular

LEAST_VARIANCE = 1e-11  # What must be left of a standardised column's variance of 1.


def dependencies(gram: np.ndarray, columns: Iterable[int]) -> dict[int, dict[int, float]]:
    """For each dependent column of a centred Gram matrix, its weights on earlier, independent columns."""
    kept: list[int] = []
    factor, found = np.zeros_like(gram), {}  # The Cholesky factor of the kept columns.
    for column in columns:
        lower = factor[: len(kept), : len(kept)]
        row = solve_triangular(lower, gram[kept, column], lower=True)
        if (left := gram[column, column] - row @ row) > LEAST_VARIANCE:
            factor[len(kept), : len(kept) + 1] = [*row, left**0.5]
            kept.append(column)
        else:
            weights = solve_triangular(lower.T, row)
            found[column] = {other: weight for other, weight in zip(kept, weights, strict=True) if abs(weight) > 1e-6}
    return found
