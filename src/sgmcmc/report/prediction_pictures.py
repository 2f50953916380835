"""Pictures of the runs' predictions on test data, which need their models and data."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc
from torchvision.transforms.functional import rotate

from sgmcmc.data.images import MNIST, FashionMNIST
from sgmcmc.data.tensors import Split
from sgmcmc.errors import DataError
from sgmcmc.posterior.posterior import Posterior
from sgmcmc.posterior.predictions import ClassPrediction
from sgmcmc.report.panels import GREY, Panel, Picture
from sgmcmc.report.runs import StoredRun

# Bounds on the work, which is nearly all in forward passes.
ROWS, SHIFTED_ROWS = 2000, 500
SAMPLES, CURVE_SAMPLES = 32, 256
_BOUNDS = f"From up to {ROWS:,} test data and {SAMPLES} samples."


class Predictor:
    """A run's model, and the part of its test data that is pictured."""

    def __init__(self, run: StoredRun, colour: str) -> None:
        self.run, self.colour = run, colour
        self.module, self.data = run.load(run.directory)
        if "test" not in getattr(self.data, "splits", {}):
            raise DataError("Predictions are pictured only for the bundled kinds of data.")
        test = self.data.splits["test"]
        self.test = Split(test.inputs[:ROWS], test.targets[:ROWS])

    def thinned(self, samples: int) -> Posterior:
        return self.run.posterior.thinned(max(samples, self.run.posterior.num_chains))

    def __call__(self, inputs: Tensor) -> Any:
        return self.thinned(SAMPLES).predict(self.module, inputs)

    @cached_property
    def on_test(self) -> Any:
        return self(self.test.inputs)


Models = dict[str, Predictor]  # All of one data set.


def _lines(models: Models) -> dict[str, tuple[str, str]]:
    return {name: (model.colour, "line") for name, model in models.items()}


def learning_curves(models: Models) -> Iterator[Picture]:
    panel = Panel("samples averaged", "test NLL")
    for model in models.values():
        by_chain = model.thinned(CURVE_SAMPLES).log_likelihoods(model.module, (model.test.inputs, model.test.targets))
        by_sample = by_chain.transpose(0, 1).flatten(0, 1)
        counts = torch.arange(1, len(by_sample) + 1)
        nll = counts.log() - by_sample.logcumsumexp(0).mean(1)
        panel.axes.plot(counts, nll, "o-", lw=1.2, ms=3 if len(nll) < 30 else 0, color=model.colour)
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
    if picture.panels:
        yield picture


def reliability(models: Models) -> Iterator[Picture]:
    if not (models := {name: model for name, model in models.items() if "classes" in model.run.schema}):
        return
    panel = Panel("confidence, in tenths of the data", "accuracy")
    for model in models.values():
        confidence, guess = model.on_test.probabilities.max(1)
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
    found, classes, panels = model.on_test, model.run.schema["classes"], []
    for row in found.total.argsort(descending=True)[:10].tolist():
        probability, guess = found.probabilities[row].max(0)
        title = f"is {classes[model.test.targets[row]]}"
        panels.append(panel := Panel(f"{classes[guess]}: {probability:.0%}", title=title, size=(1, 1)))
        panel.axes.imshow(model.test.inputs[row].permute(1, 2, 0), cmap="gray")
        panel.axes.set_axis_off()
    yield Picture("The most uncertain test images", f"Under each is the best guess of {name}.", panels)


def _noisy(images: Tensor, sd: float) -> Tensor:
    return (images + sd * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))).clamp(0, 1)


SHIFTS: dict[str, tuple[Callable[[Tensor, float], Tensor], list[float]]] = {
    "rotation, degrees": (rotate, [15, 30, 45, 60]),
    "noise sd, of the pixel range": (_noisy, [0.1, 0.2, 0.3, 0.5]),
}


def shifts(models: Models) -> Iterator[Picture]:
    if not (models := {name: model for name, model in models.items() if "image" in model.run.schema}):
        return
    picture = Picture("Under shift", f"From {SHIFTED_ROWS} test images and {SAMPLES} samples.", legend=_lines(models))
    for label, (shifted, strengths) in SHIFTS.items():
        panels = [Panel(label, title) for title in ("accuracy", "NLL", "predictive entropy")]
        for model in models.values():
            images, labels = model.test.inputs[:SHIFTED_ROWS] / 255, model.test.targets[:SHIFTED_ROWS]
            # In any other layout, convolutions and pooling take twice as long.
            found = [model(shifted(images, s).contiguous(memory_format=torch.channels_last)) for s in strengths]
            scores = np.array([_class_scores(each, labels) for each in [model.on_test, *found]])
            for panel, values in zip(panels, scores.T, strict=True):
                panel.axes.plot([0, *strengths], values, "o-", ms=3, color=model.colour)
        picture.panels += panels
    yield picture


def _class_scores(found: ClassPrediction, labels: Tensor) -> list[float]:
    """The accuracy, NLL and entropy of the first rows, for which there are labels."""
    probabilities, entropy = found.probabilities[: len(labels)], found.total[: len(labels)]
    nll = -probabilities.gather(1, labels[:, None]).clamp_min(1e-30).log()
    return [values.double().mean().item() for values in (probabilities.argmax(1) == labels, nll, entropy)]


def out_of_distribution(models: Models) -> Iterator[Picture]:
    first = next(iter(models.values()))
    if not isinstance(first.data, MNIST):
        return
    clothes = FashionMNIST(str(first.data.root)).test_images()[:ROWS]
    is_clothes = torch.cat([torch.zeros(len(first.test)), torch.ones(len(clothes))]).long()
    entropies = [torch.cat([model.on_test.total, model(clothes).total]) for model in models.values()]
    areas = [binary_auroc(entropy / np.log(10), is_clothes).item() for entropy in entropies]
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
