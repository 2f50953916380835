"""`sgmcmc predict`: a run's predictions for new rows, images or ratings, as a CSV file."""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sgmcmc.cli import config as configs
from sgmcmc.cli import trust
from sgmcmc.cli.messages import plain_warnings, short_errors
from sgmcmc.cli.outputs import check_output
from sgmcmc.cli.startup import import_libraries
from sgmcmc.errors import StoreError
from sgmcmc.runs import files


def predict(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("sgmcmc predict", description="Predict with a run's posterior average.")
    parser.add_argument("run", type=Path, help="a run's folder, or a folder of runs of one target")
    parser.add_argument("inputs", type=Path, nargs="+", metavar="input", help="a table, or image files and folders")
    parser.add_argument("--out", type=Path, required=True, help="the CSV file to write")
    parser.add_argument("--samples", type=int, help="use at most so many samples")
    parser.add_argument("--trust", action="store_true", help="let the run's config import code from elsewhere")
    options = parser.parse_args(arguments)
    with short_errors(), trust.imports(options.trust), plain_warnings():
        runs = files.runs_in(options.run)
        check_output(options.out, runs, options.inputs)
        config, *others = (configs.load(run, options.trust) for run in runs)
        for run, other in zip(runs[1:], others, strict=True):
            if difference := configs.data_difference(config, other):
                raise StoreError(f"{runs[0]} and {run} were fitted to different data ({difference}): choose one.")
        import_libraries()
        columns = _predictions(config, options)
        files.write_atomically(options.out, lambda path: _write(path, columns))
    print(f"Wrote {sum(value != '' for value in columns['epistemic']):,} predictions to {options.out}")


def _predictions(config: configs.Config, options: argparse.Namespace) -> dict[str, list[Any]]:
    from sgmcmc.cli.building import build_model
    from sgmcmc.data.new_inputs import read_inputs
    from sgmcmc.posterior.posterior import Posterior
    from sgmcmc.posterior.predictions import ClassPrediction

    posterior, schema = Posterior.load(options.run), config.get("schema") or {}
    if options.samples is not None:
        posterior = posterior.thinned(options.samples)
    module = build_model(config)[0]
    given = read_inputs(schema, options.inputs)
    for note in given.notes:
        print(note)
    found = posterior.predict(module, given.inputs)
    if isinstance(found, ClassPrediction):
        classes = schema["classes"]
        results = {"class": [classes[index] for index in found.probabilities.argmax(1).tolist()]}
        results |= {f"p({name})": column.tolist() for name, column in zip(classes, found.probabilities.T, strict=True)}
        results |= {name: getattr(found, name).tolist() for name in ("total", "aleatoric", "epistemic")}
    else:
        results = {name: getattr(found, name).tolist() for name in ("mean", "sd", "aleatoric", "epistemic")}
        results |= {f"q{100 * level:02.0f}": values.tolist() for level, values in found.quantiles.items()}
    taken = {*results, *given.labels}
    labels = {_renamed(name, taken) if name in results else name: values for name, values in given.labels.items()}
    return labels | {name: _with_gaps(iter(values), given.usable) for name, values in results.items()}


def _renamed(name: str, taken: set[str]) -> str:
    """For an input's column that has a result's name. The input may itself be a file of predictions."""
    return _renamed(f"{name} (input)", taken) if name in taken else name


def _with_gaps(values: Iterator[Any], usable: list[bool]) -> list[Any]:
    return [next(values) if has_one else "" for has_one in usable]


def _write(path: Path, columns: dict[str, list[Any]]) -> None:
    from sgmcmc.report.text import spreadsheet_text

    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            map(spreadsheet_text, row) for row in [columns, *zip(*columns.values(), strict=True)]
        )
