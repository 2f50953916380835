"""Pictures of the runs' predictions on test data, which need their models and data."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc
from torchvision.transforms.functional import rotate

from sgmcmc.data.images import MNIST, FashionMNIST
from sgmcmc.data.tensors import Split
from sgmcmc.errors import DataError
from sgmcmc.report.panels import GREY, Panel, Picture
from sgmcmc.report.runs import StoredRun

ROWS, SAMPLES = 2000, 32  # Bounds on the work for each picture.
SHIFTS: dict[str, list[float]] = {
    "rotation, degrees": [0, 15, 30, 45, 60],
    "noise sd, of the pixel range": [0, 0.1, 0.2, 0.3, 0.5],
}
_BOUNDS = f"From up to {ROWS:,} test data and {SAMPLES} samples."


class Predictor:
    """A run's model and data. The data must be those that it was fitted to."""

    def __init__(self, run: StoredRun, colour: str) -> None:
        self.run, self.colour = run, colour
        self.module, self.data = run.load(run.directory)
        splits = getattr(self.data, "splits", None)
        if splits is None:
            raise DataError("Predictions are pictured only for the bundled kinds of data.")
        stored = run.schema.get("checksums", {"train": run.target.get("data")})
        changed = any(known and known != splits[name].fingerprint() for name, known in stored.items() if name in splits)
        if changed or "test" not in splits:
            raise DataError(f"{run.file_name or 'The data set'} has changed since the run: its rows are not the same.")
        self.test = Split(splits["test"].inputs[:ROWS], splits["test"].targets[:ROWS])
        self.thinned = run.posterior.thinned(max(SAMPLES, run.posterior.num_chains))

    def __call__(self, inputs: Tensor) -> Any:
        return self.thinned.predict(self.module, inputs)


Models = dict[str, Predictor]  # All of one data set.


def _lines(models: Models) -> dict[str, tuple[str, str]]:
    return {name: (model.colour, "line") for name, model in models.items()}


def learning_curves(models: Models) -> Iterator[Picture]:
    panel = Panel("samples averaged", "test NLL")
    for model in models.values():
        module, batch = model.module, (model.test.inputs, model.test.targets)
        posterior = model.run.posterior.thinned(max(256, model.run.posterior.num_chains))
        nll = -posterior.log_likelihoods(module, batch).transpose(0, 1).flatten(0, 1)
        counts = torch.arange(1, len(nll) + 1)
        averages = counts.log() - (-nll).logcumsumexp(0).mean(1)
        panel.axes.plot(counts, averages, "o-", lw=1.2, ms=3 if len(nll) < 30 else 0, color=model.colour)
    panel.logarithmic("x")
    yield Picture("NLL against the number of samples", f"On up to {ROWS:,} test data.", [panel], _lines(models))


def bands(models: Models) -> Iterator[Picture]:
    picture = Picture("Predictive mean and 90 % band", "", legend={"training rows": ("#000000", "dots")})
    for name, model in models.items():
        train, schema = model.data.splits["train"], model.run.schema
        if "classes" in schema or len(schema.get("features", "")) != 1:
            continue
        low, high = train.inputs.min().item(), train.inputs.max().item()
        grid = torch.linspace(1.25 * low - 0.25 * high, 1.25 * high - 0.25 * low, 100, dtype=torch.float64)
        found: Any = model.run.posterior.predict(model.module, grid[:, None])
        scale, mean = schema["scales"][0], schema["means"][0]
        picture.panels.append(panel := Panel(schema["features"][0], schema.get("target", "y"), name))
        panel.axes.plot(train.inputs[:ROWS] * scale + mean, train.targets[:ROWS], "k.", ms=2)
        panel.axes.plot(grid * scale + mean, found.mean, color=model.colour)
        edges = found.quantiles[0.05], found.quantiles[0.95]
        panel.axes.fill_between(grid * scale + mean, *edges, color=model.colour, alpha=0.2, lw=0)
    picture.legend |= {"the mean": (GREY, "line"), "where 90 % of new rows should fall": ("#cccccc", "band")}
    yield from [picture] * bool(picture.panels)


def reliability(models: Models) -> Iterator[Picture]:
    if not (models := {name: model for name, model in models.items() if "classes" in model.run.schema}):
        return
    panel = Panel("confidence, in tenths of the data", "accuracy")
    for model in models.values():
        confidence, guess = model(model.test.inputs).probabilities.max(1)
        groups = confidence.argsort().tensor_split(min(10, len(guess)))
        right = (guess == model.test.targets).double()
        means = ([values[group].mean() for group in groups] for values in (confidence, right))
        panel.axes.plot(*means, "o-", ms=3, color=model.colour)
    panel.axes.axline((1, 1), slope=1, color=GREY, lw=0.8, ls="--")
    yield Picture("Reliability", _BOUNDS, [panel], _lines(models) | {"perfect calibration": (GREY, "dashes")})


def uncertain_images(models: Models) -> Iterator[Picture]:
    name, model = next(iter(models.items()))
    if "image" not in model.run.schema:
        return
    found, classes, panels = model(model.test.inputs), model.run.schema["classes"], []
    for row in found.total.argsort(descending=True)[:10].tolist():
        chance, guess = found.probabilities[row].max(0)
        title = f"is {classes[model.test.targets[row]]}"
        panels.append(panel := Panel(f"{classes[guess]}: {chance:.0%}", title=title, size=(1, 1)))
        panel.axes.imshow(model.test.inputs[row].permute(1, 2, 0), cmap="gray")
        panel.axes.set_axis_off()
    yield Picture("The most uncertain test images", f"Under each is the best guess of {name}.", panels)


def shifts(models: Models) -> Iterator[Picture]:
    if not (models := {name: model for name, model in models.items() if "image" in model.run.schema}):
        return
    picture = Picture("Under shift", f"From 500 test images and {SAMPLES} samples.", legend=_lines(models))
    for shift, strengths in SHIFTS.items():
        panels = [Panel(shift, title) for title in ("accuracy", "NLL", "predictive entropy")]
        for model in models.values():
            images, labels = model.test.inputs[:500] / 255, model.test.targets[:500]
            noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
            rotates = shift.startswith("rotation")
            found = model(
                torch.cat([rotate(images, s) if rotates else (images + s * noise).clamp(0, 1) for s in strengths])
            )
            probabilities, repeated = found.probabilities, labels.repeat(len(strengths))
            nll = -probabilities.gather(1, repeated[:, None]).clamp_min(1e-30).log()
            for panel, values in zip(panels, [probabilities.argmax(1) == repeated, nll, found.total], strict=True):
                means = values.double().view(len(strengths), -1).mean(1)
                panel.axes.plot(strengths, means, "o-", ms=3, color=model.colour)
        picture.panels += panels
    yield picture


def out_of_distribution(models: Models) -> Iterator[Picture]:
    first = next(iter(models.values()))
    if not isinstance(first.data, MNIST):
        return
    clothes = FashionMNIST(str(first.data.root)).test_images()[:ROWS]
    is_clothes = torch.cat([torch.zeros(len(first.test)), torch.ones(len(clothes))]).long()
    areas = [
        binary_auroc(model(torch.cat([model.test.inputs, clothes])).total / np.log(10), is_clothes).item()
        for model in models.values()
    ]
    panel = Panel("AUROC", size=(3.4, 0.6 + 0.25 * len(areas)))
    bars = panel.axes.barh(-np.arange(len(areas)), areas, color=[model.colour for model in models.values()])
    panel.axes.bar_label(bars, fmt="%.3f", padding=3)
    panel.axes.set(xlim=(0, 1.18), xticks=[0, 0.5, 1], yticks=[])
    legend = {name: (model.colour, "band") for name, model in models.items()}
    yield Picture("Telling Fashion-MNIST from digits by predictive entropy", _BOUNDS, [panel], legend)


PICTURES: list[Callable[[Models], Iterator[Picture]]] = [
    learning_curves,
    bands,
    reliability,
    uncertain_images,
    shifts,
    out_of_distribution,
]
