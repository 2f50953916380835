"""Rows as features, by a schema. Training, resuming and predicting all come through here."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sgmcmc.data.tables import categories, dates, numbers
from sgmcmc.data.tables.file import Column, TableFile

Schema = dict[str, Any]
Values = dict[str, np.ndarray]  # By column: floats, or places among its levels.


def read_columns(file: TableFile, schema: Schema, names: list[str]) -> tuple[Values, np.ndarray]:
    """The columns' values, and which rows can be used."""
    values, usable = {}, np.ones(len(file), bool)
    notation, missing = notation_of(file, schema), schema.get("missing", "drop")
    for name in names:
        if missing == "refuse":
            blank = numbers.MISSING if schema["columns"][name] is None else "cell = ''"
            file[name].refuse_first(blank, "is missing. Fill it in, or choose data.missing=drop or data.missing=fill")
        if schema["columns"][name] is None:
            values[name] = read_floats(file[name], schema.get("formats", {}).get(name, {}), notation)
            usable &= missing == "fill" or ~np.isnan(values[name])
    for name in names:
        if levels := schema["columns"][name]:
            values[name] = categories.read_levels(file[name], levels, usable, name in schema.get("pooled", []))
    return values, usable


def notation_of(file: TableFile, schema: Schema) -> numbers.Notation:
    """A file that is laid out like the training table has its decimal mark, unless it shows another."""
    if "decimal" not in schema:  # The first release took every point for a decimal point.
        return numbers.Notation(points_are_decimal=True)
    alike = file.delimiter == schema["delimiter"] and numbers.decimal_mark(file) in (None, schema["decimal_shown"])
    return numbers.Notation(
        schema["decimal"] if alike else None, last_year=schema.get("last_year", numbers.Notation.last_year)
    )


def read_floats(column: Column, form: dict[str, Any], notation: numbers.Notation) -> np.ndarray:
    if "hours" in form:
        return dates.read_hours(column)
    if "day_first" not in form:
        return numbers.read_numbers(column, notation, form.get("unit"))
    shown = dates.shown_order(column)
    return dates.read_dates(column, form["day_first"] if shown is None else shown, notation.last_year)


def feature_names(schema: Schema, name: str) -> list[str]:
    """All that a column can give. A text column's first level is the reference, and gives none."""
    if levels := schema["columns"][name]:
        return [f"{name}={level}" for level in levels[1:]]
    return [name, *[f"{name} is missing"] * (name in schema.get("indicated", []))]


def used_columns(schema: Schema) -> list[str]:
    features = set(schema["features"])
    return [name for name in schema["columns"] if features.intersection(feature_names(schema, name))]


def design(values: Values, schema: Schema) -> np.ndarray:
    """[row, feature], in the table's units."""
    features = set(schema["features"])
    return np.column_stack(
        [
            column
            for name in used_columns(schema)
            for feature, column in zip(feature_names(schema, name), _encoded(values[name], schema, name), strict=False)
            if feature in features
        ]
    ).astype(float, copy=False)


def standardised(values: Values, schema: Schema) -> np.ndarray:
    """[row, feature], as the model takes them."""
    inputs = design(values, schema)
    inputs -= schema["means"]
    inputs /= schema["scales"]
    return inputs


def _encoded(values: np.ndarray, schema: Schema, name: str) -> Iterator[np.ndarray]:
    if levels := schema["columns"][name]:
        yield from (values == place for place in range(1, len(levels)))
    else:
        yield np.where(np.isnan(values), schema.get("fill", {}).get(name, np.nan), values)
        yield np.isnan(values)
