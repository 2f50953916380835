"""`train.py` and `sgmcmc train`: one run, a sweep, or resuming either. Imports torch only to run."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig

import sgmcmc.cli.interpolations  # noqa: F401
from sgmcmc.cli import CONFIGS, resolving, resuming, sweeps, trust
from sgmcmc.cli import config as configs
from sgmcmc.cli.arguments import overrides_together, with_quotes
from sgmcmc.cli.messages import explained, short_errors
from sgmcmc.cli.startup import import_libraries
from sgmcmc.errors import SettingError, SgmcmcError, StoreError
from sgmcmc.runs import files


def train(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    with short_errors():
        own = {a.partition("=")[0]: a.partition("=")[2] for a in arguments if a.startswith(("resume=", "trust="))}
        others = [with_quotes(argument) for argument in arguments if argument.partition("=")[0] not in own]
        if "resume" in own:
            with trust.imports(trusted := own.get("trust", "").lower() == "true"):
                _resume(Path(own["resume"]).expanduser(), others, trusted)
        else:
            _compose_and_run(others)


def _resume(directory: Path, overrides: list[str], trusted: bool) -> None:
    if not trusted and (link := trust.in_folder(directory)):
        raise StoreError(f"{link} is a link to a file outside the run. If you trust the run, add trust=true.")
    if (directory / files.SWEEP).exists():
        _compose_and_run(sweeps.arguments_to_resume(directory, overrides, trusted))
    else:
        stored = configs.load(directory, trusted)
        _start(resuming.overridden(stored, overrides), directory, stored)


def _compose_and_run(arguments: list[str]) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Errors then come to us as they are.
    sweep = sweeps.begin(arguments)
    overrides = OverridesParser.create().parse_overrides([a for a in arguments if "=" in a and a[0] != "-"])
    for override in overrides:
        group = override.key_or_group
        if (CONFIGS / group).is_dir() and not override.is_sweep_override() and override.value() is None:
            raise SettingError(f"{group}=null is not a choice: `--help` lists the choices, and '~{group}' removes one.")
    swept = ",".join(override.key_or_group for override in overrides if override.is_sweep_override())
    if "sampler" in swept.split(",") or any(argument.startswith("experiment=") for argument in arguments):
        # Hydra first tries the overrides on the default sampler, which may lack keys that the swept ones have.
        arguments = [f"++{a}" if a.startswith(("sampler.kernel.", "sampler.schedule.")) else a for a in arguments]
    before, sys.argv = sys.argv, [sys.argv[0], *overrides_together([*arguments, f"swept='{swept}'"])]
    try:
        with explained():
            hydra.main(str(CONFIGS), "train", version_base="1.3")(job)()
    except Exception as error:  # A launcher has errors of its own for a job that was killed or not submitted.
        if not sweep.directory:
            raise
        if isinstance(error, sweeps.Conflict):
            sweep.restore_record()
        sweep.finish(complete=False)
        fault = error if isinstance(error, SgmcmcError) else sweeps.gist(error)
        raise SgmcmcError(f"Not every run of the sweep finished. The first fault: {fault}") from error
    else:
        sweep.finish(complete=True)
    finally:
        sys.argv = before


def job(composed: DictConfig) -> float:
    """One run of a composed config. Returns the validation NLL, for sweepers."""
    hydra_config = HydraConfig.get()
    directory, in_sweep = Path(hydra_config.runtime.output_dir), hydra_config.mode == RunMode.MULTIRUN
    try:
        with explained():
            return _objective(_start_or_continue(resolving.resolved(composed, hydra_config), directory, in_sweep))
    except Exception as error:
        if not in_sweep:
            if isinstance(error, SgmcmcError):
                sys.exit(f"Error: {error}")  # Raised through Hydra, it would get a preamble.
            raise
        if isinstance(error, resolving.NothingToScale):
            print(f"\n{directory.name} is left out. {error}", flush=True)
            return math.inf
        fault = sweeps.note_failure(directory, error)
        if hydra_config.sweeper._target_.endswith(".BasicSweeper"):  # It runs every job before it raises.
            raise fault from None
        return math.inf  # A search ends at an error or a NaN, and moves away from the worst score.
    finally:
        for empty in (directory, directory.parent):
            with suppress(OSError):
                empty.rmdir()


def _start_or_continue(config: configs.Config, directory: Path, in_sweep: bool) -> dict[str, Any]:
    """A sweep's job, or one that Slurm has requeued, goes on with the run that it finds in its folder."""
    sweep = directory.parent if in_sweep else None
    if in_sweep:
        print(f"\n{directory.name}", flush=True)
    if not (directory / files.CONFIG).exists() or not (in_sweep or os.environ.get("SLURM_RESTART_COUNT", "0") != "0"):
        return _start(config, directory, None, sweep)
    stored, summary = files.read_config(directory), sweeps.summary_of(directory)
    # Release 0.1 had no such settings. Its runs go on by their stored schema, whatever these now say.
    newer = [f"data.{key}" for key in ("missing", "collinear") if key not in (stored.get("data") or {})]
    if (config.get("data") or {}).get("batch_size", 0) is None:  # It was not typed, so the run keeps its own.
        config["data"]["batch_size"] = (stored.get("data") or {}).get("batch_size")
    try:
        resuming.refuse_changes(stored, config, (*resuming.FREE_IN_SWEEP, *newer))
        if summary["status"] == "complete" and resuming.same_length(stored, config):
            print("Finished already.")
            return summary
        return _start(config, directory, stored, sweep)
    except SettingError as error:
        raise sweeps.Conflict(str(error)) from error


def _start(
    config: configs.Config, directory: Path, stored: configs.Config | None, sweep: Path | None = None
) -> dict[str, Any]:
    resolving.check(config)
    import_libraries()
    from sgmcmc.cli.running import run

    command = f"python {sys.argv[0]}" if Path(sys.argv[0]).name == "train.py" else "sgmcmc train"
    if sweep and (sweep / files.SWEEP).exists():
        resume_command = resuming.resume_command(command, sweep, bool(trust.in_command(sweeps.stored_arguments(sweep))))
    else:
        resume_command = resuming.resume_command(command, directory, bool(trust.in_config(config)))
    return run(config, directory, stored, resume_command)


def _objective(summary: dict[str, Any]) -> float:
    value = summary.get("metrics", {}).get("val/nll")
    return math.inf if value is None else value
