"""Pictures of the runs' predictions on test data, which need their models and data."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc
from torchvision.transforms.functional import rotate

from sgmcmc.data.images import MNIST, FashionMNIST
from sgmcmc.data.tensors import Split, TensorData
from sgmcmc.model.likelihoods import Categorical
from sgmcmc.report.runs import StoredRun, canvas

ROWS, SAMPLES = 2000, 32  # Bounds on the work for each picture.
SHIFTS: dict[str, list[float]] = {
    "rotation, degrees": [0, 15, 30, 45, 60],
    "noise sd, of the pixel range": [0, 0.1, 0.2, 0.3, 0.5],
}


class _Predictor:
    def __init__(self, run: StoredRun, module: Any, data: TensorData) -> None:
        self.run, self.module, self.data = run, module, data
        whole = data.splits["test"]
        self.test = Split(whole.inputs[:ROWS], whole.targets[:ROWS])
        self.thinned = run.posterior.thinned(max(SAMPLES, run.posterior.num_chains))

    def __call__(self, inputs: Tensor) -> Any:
        return self.thinned.predict(self.module, inputs)


def pictures(runs: dict[str, StoredRun]) -> Iterator[tuple[str, Figure]]:
    loaded = {
        name: (run, *run.load(run.directory)) for name, run in runs.items() if "test/nll" in run.summary["metrics"]
    }
    models = {name: _Predictor(*parts) for name, parts in loaded.items()}
    classifiers = {name: model for name, model in models.items() if isinstance(model.module.likelihood, Categorical)}
    viewers = {name: model for name, model in classifiers.items() if "image" in model.data.schema}
    if models:
        yield "NLL against the number of samples", _learning_curves(models)
    if lines := {
        n: m for n, m in models.items() if n not in classifiers and len(m.data.schema.get("features", "")) == 1
    }:
        yield "Predictive mean and 90 % band", _bands(lines)
    if classifiers:
        yield "Reliability", _reliability(classifiers)
    if viewers:
        name = min(viewers, key=lambda name: viewers[name].run.summary["metrics"].get("val/nll", 0))
        yield f"The most uncertain test images: {name}", _uncertain_images(viewers[name])
        yield "Under shift", _shifts(viewers)
    if digits := {name: model for name, model in viewers.items() if isinstance(model.data, MNIST)}:
        yield "Telling Fashion-MNIST from digits by predictive entropy", _out_of_distribution(digits)


def _learning_curves(models: dict[str, _Predictor]) -> Figure:
    figure, axes = canvas(width=8)
    for name, model in models.items():
        module, batch = model.module, (model.test.inputs, model.test.targets)
        posterior = model.run.posterior.thinned(max(256, model.run.posterior.num_chains))
        groups = posterior.evaluate(module, [batch], lambda batch, m=module: m.likelihood.nll(m(batch[0]), batch[1]))  # type: ignore[misc]
        nll = torch.cat([results[0] for _, results in groups])
        counts = torch.arange(1, len(nll) + 1)
        axes.plot(counts, counts.log() - (-nll).logcumsumexp(0).mean(1), "o-", ms=3 if len(nll) < 30 else 0, label=name)
    axes.set(xlabel="samples", ylabel=f"NLL, on up to {ROWS:,} test data", xscale="log")
    axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
    figure.legend(loc="outside right upper")
    return figure


def _bands(models: dict[str, _Predictor]) -> Figure:
    figure, axes = canvas(width=8)
    for name, model in models.items():
        train, schema = model.data.splits["train"], model.data.schema
        low, high = train.inputs.min().item(), train.inputs.max().item()
        grid = torch.linspace(1.25 * low - 0.25 * high, 1.25 * high - 0.25 * low, 100, dtype=torch.float64)
        found: Any = model.run.posterior.predict(model.module, grid[:, None])
        scale, mean = schema["scales"][0], schema["means"][0]
        (line,) = axes.plot(grid * scale + mean, found.mean, label=name)
        axes.fill_between(
            grid * scale + mean, found.quantiles[0.05], found.quantiles[0.95], color=line.get_color(), alpha=0.15
        )
        axes.plot(train.inputs[:ROWS] * scale + mean, train.targets[:ROWS], "k.", ms=3)
    axes.set(xlabel=schema["features"][0], ylabel=schema.get("target", "y"))
    figure.legend(loc="outside right upper")
    return figure


def _reliability(models: dict[str, _Predictor]) -> Figure:
    figure, axes = canvas(width=7, height=4)
    for name, model in models.items():
        confidence, guess = model(model.test.inputs).probabilities.max(1)
        groups = confidence.argsort().tensor_split(10)
        right = (guess == model.test.targets).double()
        axes.plot(
            *([values[group].mean() for group in groups] for values in (confidence, right)), "o-", ms=3, label=name
        )
    axes.axline((1, 1), slope=1, color="0.6", lw=0.8)
    axes.set(xlabel="confidence, in tenths of the data", ylabel="accuracy")
    figure.legend(loc="outside right upper")
    return figure


def _uncertain_images(model: _Predictor) -> Figure:
    figure, axes = canvas(1, 10, 1.15, 1.6)
    found, classes = model(model.test.inputs), model.data.schema["classes"]
    for panel in axes:
        panel.set_axis_off()
    for panel, row in zip(axes, found.total.argsort(descending=True).tolist(), strict=False):
        panel.imshow(model.test.inputs[row].permute(1, 2, 0), cmap="gray")
        chance, guess = found.probabilities[row].max(0)
        panel.set_title(f"is {classes[model.test.targets[row]]}\n{classes[guess]}: {chance:.0%}", fontsize=8)
    return figure


def _shifts(models: dict[str, _Predictor]) -> Figure:
    figure, axes = canvas(2, 3, 3.6, 2.6)
    for panels, (shift, strengths) in zip(axes, SHIFTS.items(), strict=True):
        for name, model in models.items():
            images, labels = model.test.inputs[:500] / 255, model.test.targets[:500]
            noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
            rotates = shift.startswith("rotation")
            found = model(
                torch.cat([rotate(images, s) if rotates else (images + s * noise).clamp(0, 1) for s in strengths])
            )
            probabilities, repeated = found.probabilities, labels.repeat(len(strengths))
            nll = -probabilities.gather(1, repeated[:, None]).clamp_min(1e-30).log()
            for panel, values in zip(panels, [probabilities.argmax(1) == repeated, nll, found.total], strict=True):
                panel.plot(strengths, values.double().view(len(strengths), -1).mean(1), "o-", ms=3, label=name)
        for panel, title in zip(panels, ["accuracy", "NLL", "predictive entropy"], strict=True):
            panel.set(xlabel=shift, ylabel=title)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside right upper")
    return figure


def _out_of_distribution(models: dict[str, _Predictor]) -> Figure:
    first: Any = next(iter(models.values()))
    clothes = FashionMNIST(first.data.root).test_images()[:ROWS]
    is_clothes = torch.cat([torch.zeros(len(first.test)), torch.ones(len(clothes))]).long()
    areas = {
        name: binary_auroc(model(torch.cat([model.test.inputs, clothes])).total / np.log(10), is_clothes).item()
        for name, model in models.items()
    }
    figure, axes = canvas(width=8, height=1 + 0.35 * len(areas))
    axes.bar_label(axes.barh(list(areas), list(areas.values())), fmt="%.3f", padding=3)
    axes.set(xlabel="AUROC", xlim=(0, 1.08))
    return figure
