"""Which features a table gives, and their scales. Only its training rows decide."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sgmcmc.data.tables import encoding
from sgmcmc.data.tables.cells import MOST_CELLS
from sgmcmc.data.tables.collinearity import dependencies
from sgmcmc.data.tables.survey import Survey
from sgmcmc.errors import DataError

RARE_SD = 0.1  # Divided by a smaller sd, an indicator would get a prior of tens or hundreds on the log odds.
MOST_FEATURES = 450


def choose(
    schema: encoding.Schema, survey: Survey, values: encoding.Values, targets: np.ndarray, collinear: str
) -> None:
    """Add to the schema what fills a gap, the features that are kept, and their means and scales."""
    schema["rows"] = len(targets)
    if schema["missing"] == "fill":
        known = {name: v[~np.isnan(v)] for name, v in values.items() if schema["columns"][name] is None}
        schema["fill"] = {name: float(v.mean()) if len(v) else 0.0 for name, v in known.items()}
        schema["indicated"] = [name for name, v in known.items() if len(v) < len(targets)]
    schema["features"] = names = [f for name in schema["columns"] for f in encoding.feature_names(schema, name)]
    check_size(survey.file.path, len(survey.file), len(names), survey.notes)
    if len(set(names)) < len(names):
        raise DataError(f"Two features would be named {max(names, key=names.count)!r}: rename a column.")
    inputs = encoding.design(values, schema)
    varies = np.ptp(inputs, axis=0) > 0
    means, scales = np.where(varies, inputs.mean(0), inputs[0]), np.where(varies, inputs.std(0), 1)
    outcome = (targets - targets.mean()) / targets.std()
    standard = np.column_stack([(inputs - means) / scales, outcome])
    kept = _independent(schema, survey, standard.T @ standard / len(standard), scales, collinear)
    check_size(survey.file.path, len(survey.file), len(kept), survey.notes)
    is_indicator = ((inputs == 0) | (inputs == 1)).all(0)
    scales = np.where(is_indicator & (scales < RARE_SD), 1, scales)
    schema |= {"features": [names[k] for k in kept], "means": means[kept].tolist(), "scales": scales[kept].tolist()}


def _independent(
    schema: encoding.Schema, survey: Survey, gram: np.ndarray, scales: np.ndarray, collinear: str
) -> list[int]:
    """The features to keep. The target is the last column of `gram`; what is still dependent is `collinear`."""
    names, last = [*schema["features"], schema["target"]], len(scales)
    found, parts = dependencies(gram, range(last + 1)), []
    # The features that give the target exactly. With too few rows, some always would.
    exact = found.pop(last, {}) if "unit" in schema and schema["rows"] > last - len(found) + 2 else {}
    adds_up = all(np.isclose(weight * schema["unit"], scales[k]) for k, weight in exact.items())
    if 1 < len(exact) < last - len(found) and adds_up and not survey.keep & {names[k] for k in exact}:
        parts, exact = list(exact), {}
        for part in parts:
            survey.note(f"Left out, since they add up to {schema['target']}", names[part])
    rest = [k for k in range(last) if k not in parts]
    found = dependencies(gram, rest)
    if collinear == "drop":
        for k in [k for k in found if names[k] not in survey.keep]:
            reason = "collinear with earlier columns" if found.pop(k) else "constant"
            survey.note(f"Left out, being {reason}", names[k])
            rest.remove(k)
    dependent = [*exact, last] if exact else next(([*others, k] for k, others in found.items()), [])
    schema["collinear"] = [names[k] for k in dependent]
    return rest


def check_size(path: Path, rows: int, features: int, notes: Sequence[str] = ()) -> None:
    if not features:
        raise DataError(" ".join([f"{path} has no column to predict from.", *notes]))
    if features > MOST_FEATURES or rows * features > MOST_CELLS:
        raise DataError(
            f"{path} gives {rows:,} rows × {features:,} features. The limits are {MOST_FEATURES} features and "
            f"{MOST_CELLS:,} cells: leave columns out with data.ignore, or write a DataModule."
        )
