"""What a run prints: its plan, one progress bar, and the closing tables."""

from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from sgmcmc.adapt.kronecker import kronecker_bytes
from sgmcmc.report.text import METRIC_NAMES, number, plain_console, table
from sgmcmc.sampling.recording import disk_needed
from sgmcmc.sampling.run import Run
from sgmcmc.streams import tolerate_any_text

MOST_ROWS = 60


class Display:
    def __init__(self, quiet: bool, bar: bool) -> None:
        tolerate_any_text()
        self.console: Console = plain_console(quiet)
        columns = [TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()]
        self._bar = bar and not quiet
        self._progress = Progress(*columns, console=self.console, auto_refresh=False, disable=not self._bar)
        self._tenths = 0

    def plan(self, run: Run, directory: Path) -> None:
        settings, workload, plan = run.settings, run.workload, run.plan
        chains = len(run.weights.position)
        start = "" if chains == 1 else ", started apart" if len(set(run.starts)) > 1 else ", from one start"
        batch = f" in batches of {workload.batch_size}" if workload.batch_size else ""
        if workload.rows not in (None, workload.num_data):
            batch = f" terms, from {workload.rows:,} rows{batch}"
        forms: dict[str | None, str] = {
            "adjusted": " with an accept step",
            "microcanonical": f" as {run.chain.setup.kernel}",
        }
        form = "" if getattr(settings.kernel, "energy_error", None) else forms.get(run.tuning, "")
        method = [repr(settings.kernel) + form, repr(plan.schedule)]
        method += [f"{settings.mass if isinstance(settings.mass, str) else 'given'} mass"] * (settings.mass is not None)
        method += ["control variates"] * bool(settings.control_variates)
        temperature = {0: "0 (optimisation)", 1.0: "1"}.get(settings.temperature)
        passes = plan.steps / workload.steps_per_epoch
        epochs = f"{round(passes, 1):,.10g}" if passes >= 1 else f"{passes:.2g}"
        rows = [
            ("sampler", ", ".join(method)),
            ("likelihood", run.identity["density"] or run.identity["likelihood"] or "exp(−the training loss)"),
            ("prior", f"{run.prior_text} on {run.weights.size:,} parameters"),
            ("N", f"{workload.num_data:,}{batch}"),
            ("temperature", temperature or f"{settings.temperature:g} (not the Bayesian posterior)"),
            ("steps", f"{plan.steps:,} ({epochs} epoch{'s' * (epochs != '1')}), {plan.burn_in:,} of them burn-in"),
            ("samples", f"{len(plan.kept):,} × {chains} chain{'s' * (chains > 1)}{start}"),
            ("disk", f"{disk_needed(run) / 1e6:,.1f} MB in {directory}"),
        ]
        notes = [*workload.notes, *filter(None, [settings.kernel.caveat, run.advice])]
        if settings.learned_mass == "kronecker":
            notes.append(f"The mass takes {kronecker_bytes(run.weights) / 1e6:,.1f} MB of memory.")
        if run.randomness:
            notes.append(f"Active {' and '.join(run.randomness)} changes the target: the loss is averaged over it.")
        if settings.until_ess:
            notes.append(
                f"It goes on until {settings.until_ess:,} effective draws, for at most {workload.steps:,} steps."
            )
        if run.chain.step:
            notes.append(f"Resumed at step {run.chain.step:,}.")
        grid = Table("Plan", "", box=None, pad_edge=False)
        grid.columns[1].overflow = "fold"
        for row in [*rows, *(("note", note) for note in notes)]:
            grid.add_row(*row)
        self.console.print(grid)
        self._task = self._progress.add_task("", total=plan.steps, completed=run.chain.step)
        if self.console.is_terminal:
            self._progress.start()

    def progress(self, run: Run, stored: int) -> None:
        """`stored` counts only samples that are whole on disk."""
        step, plan = run.chain.step, run.plan
        phase = plan.phase(max(step - 1, 0)) if run.settings.temperature else "optimising"
        self._progress.update(
            self._task, completed=step, total=plan.steps, description=f"{phase}; {stored} saved", refresh=True
        )
        if self._bar and not self.console.is_terminal and 10 * step // plan.steps > self._tenths:
            self._tenths = 10 * step // plan.steps  # A log file gets ten lines in place of the bar.
            self.console.print(self._progress.get_renderable())

    def stop(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def results(self, summary: dict[str, Any]) -> None:
        metrics = summary["metrics"]
        rows = [
            [f"{split} {title}", metrics[key], metrics[f"{split}/last/{name}"]]
            for split in ("val", "test")
            for name, title in METRIC_NAMES.items()
            if (key := f"{split}/{name}") in metrics
        ]
        if rows:
            self.console.print(table(["", "posterior average", "last sample"], rows))
        if parameters := summary["parameters"]:
            header = ["parameter", *next(iter(parameters.values()))]
            rows = [[name, *map(values.get, header[1:])] for name, values in parameters.items()]
            rest = [[f"{len(rows) - MOST_ROWS:,} more in summary.json"]] * (len(rows) > MOST_ROWS)
            self.console.print(table(header, rows[:MOST_ROWS] + rest))
        if summary["diagnostics"]:
            self.console.print(
                ", ".join(f"{name.replace('_', ' ')} {number(value)}" for name, value in summary["diagnostics"].items())
            )
        self.console.print(f"Verdict: {summary['verdict']}.", style="bold red" if summary["warnings"] else "bold")
        for line in summary["warnings"]:
            self.console.print(f"WARNING: {line}", style="red")
        for line in summary["advice"]:
            self.console.print(line)
