"""The source papers' figures and tables, drawn from the run folders of an experiment's sweep."""

from pathlib import Path

from rich.console import Console
from torch.utils.tensorboard import SummaryWriter

from sgmcmc.errors import check_choice
from sgmcmc.report.figures import networks, toys, tutorial
from sgmcmc.report.runs import Loader, StoredRun
from sgmcmc.report.text import table
from sgmcmc.runs.files import runs_in, write_json

FIGURES = {
    "figure1": toys.figure1,
    "figure2": toys.figure2,
    "figure3": toys.figure3,
    "gaussian_grid": toys.gaussian_grid,
    "figure4": networks.figure4,
    "table1": networks.table1,
    "tutorial_regression": tutorial.regression,
    "tutorial_cifar": tutorial.cifar,
}


def reproduce(name: str, runs_folder: Path, console: Console, load: Loader) -> None:
    """Write NAME.png and its numbers as NAME.json into the sweep's folder, and the picture into TensorBoard."""
    check_choice("figure", name, FIGURES)
    figure, rows = FIGURES[name]([StoredRun(run, load) for run in runs_in(runs_folder)])
    figure.savefig(runs_folder / f"{name}.png", dpi=100)
    write_json(runs_folder / f"{name}.json", rows)
    with SummaryWriter(str(runs_folder / "figure")) as writer:
        writer.add_figure(name, figure)
    console.print(table(list(rows[0]), [list(row.values()) for row in rows]), f"Drew {runs_folder / name}.png")
