"""`train.py` and `sgmcmc train`: one run, a sweep, or resuming either. Imports torch only to run."""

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

from sgmcmc.cli import CONFIGS, ranks, sweeps, trust
from sgmcmc.cli import config as configs
from sgmcmc.cli.messages import explained, short_errors
from sgmcmc.errors import SgmcmcError
from sgmcmc.runs import files


def train(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    with short_errors():
        if directory := ranks.run_to_join():
            _start(configs.load(directory, trust=True), directory)
            return
        own = {a.partition("=")[0]: a.partition("=")[2] for a in arguments if a.startswith(("resume=", "trust="))}
        others = [argument for argument in arguments if argument.partition("=")[0] not in own]
        if "resume" in own:
            with trust.imports(trusted := own.get("trust", "").lower() == "true"):
                _resume(Path(own["resume"]).expanduser(), others, trusted)
        else:
            _compose_and_run(others)


def _resume(directory: Path, overrides: list[str], trusted: bool) -> None:
    if (directory / sweeps.RECORD).exists():
        _compose_and_run(sweeps.arguments_to_resume(directory, overrides, trusted))
    else:
        stored = configs.load(directory, trusted)
        _start(configs.overridden(stored, overrides), directory, stored)


def _compose_and_run(arguments: list[str]) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Errors then come to us as they are.
    sweep = sweeps.begin(arguments)
    overrides = OverridesParser.create().parse_overrides([a for a in arguments if "=" in a and a[0] != "-"])
    swept = ",".join(override.key_or_group for override in overrides if override.is_sweep_override())
    if "sampler" in swept.split(",") or any(argument.startswith("experiment=") for argument in arguments):
        # Hydra first tries the overrides on the default sampler, which may lack keys that the swept ones have.
        arguments = [f"++{a}" if a.startswith(("sampler.kernel.", "sampler.schedule.")) else a for a in arguments]
    before, sys.argv = sys.argv, [sys.argv[0], *sweeps.overrides_together([*arguments, f"swept='{swept}'"])]
    try:
        hydra.main(str(CONFIGS), "train", version_base="1.3")(job)()
    except SgmcmcError as error:
        if not sweep.directory:
            raise
        sweep.finish(complete=False)
        raise SgmcmcError(f"Not every run of the sweep finished. The first fault: {error}") from error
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
            config = configs.resolved(composed, hydra_config)
            stored = configs.load(directory, trust=True) if in_sweep and (directory / files.CONFIG).exists() else None
            if in_sweep:
                print(f"\n{directory.name}", flush=True)
            if stored:
                configs.refuse_changes(stored, config, configs.FREE_IN_SWEEP)
                summary = sweeps.summary_of(directory)
                if summary["status"] == "complete" and configs.same_length(stored, config):
                    print("Finished already.")
                    return _objective(summary)
            return _objective(_start(config, directory, stored, directory.parent if in_sweep else directory))
    except SgmcmcError as error:
        left_out = in_sweep and isinstance(error, configs.NothingToScale)
        if left_out:
            print(f"\n{directory.name} is left out. {error}", flush=True)
        elif in_sweep:
            sweeps.note_failure(directory, error)
        for empty in (directory, directory.parent):
            with suppress(OSError):
                empty.rmdir()
        if left_out:
            return _objective({})
        if in_sweep:
            raise
        sys.exit(f"Error: {error}")  # Raised through Hydra, it would get a preamble.


def _start(
    config: dict[str, Any], directory: Path, stored: Any = None, to_resume: Path | None = None
) -> dict[str, Any]:
    configs.check(config)
    from sgmcmc.cli.running import run

    script = Path(sys.argv[0]).name
    command = f"python {sys.argv[0]}" if script == "train.py" else "sgmcmc train"
    resume_command = configs.resume_command(command, to_resume or directory, config)
    with ranks.joinable(directory):
        return run(config, directory, stored is not None, resume_command)


def _objective(summary: dict[str, Any]) -> float:
    value = summary.get("metrics", {}).get("val/nll")
    return float("nan") if value is None else value
