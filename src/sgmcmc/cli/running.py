"""One run, from its config to its summary."""

import logging
import multiprocessing
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import seed_everything
from pytorch_lightning.utilities import rank_zero_only

from sgmcmc.cli import config as configs
from sgmcmc.cli.building import build_data, build_model, load_weights
from sgmcmc.cli.instantiating import call, value_of
from sgmcmc.errors import SettingError, StoreError
from sgmcmc.flavours import package_of
from sgmcmc.runs import files


def run(config: configs.Config, directory: Path, resuming: bool, resume_command: str) -> dict[str, Any]:
    _quieten_lightning()
    if multiprocessing.get_start_method(allow_none=True) == "loky":  # joblib's, which cannot start loader workers.
        multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)
    seed, checkpoint = config["seed"], directory / files.CHECKPOINT
    call(config["sampler"], "sampler")  # Its faults show before any data are read.
    first_rank = getattr(rank_zero_only, "rank", 0) == 0  # A cluster may have started several.
    with ExitStack() as cleanup:
        if first_rank and not resuming and (directory / files.CONFIG).exists():
            raise StoreError(
                f"{directory} already holds a run. Choose another folder, or continue it: {resume_command}"
            )
        seed_everything(seed, workers=True, verbose=False)
        data = build_data(config)
        module, prior = build_model(config)
        trained = config["init_from"] and not checkpoint.exists()
        if trained and (missing := load_weights(module, config["init_from"])):
            print(f"init_from has no {', '.join(missing)}: left as initialised.")
        if checkpoint.exists():
            _check_readable(checkpoint)
        start = {"same_start": True} if config["init_from"] else {}
        sampler = call(config["sampler"], "sampler", prior=prior, seed=seed, directory=directory, **start)
        sampler.labels = {group: config["names"][group] for group in ("model", "sampler")}
        sampler.resume_command = resume_command
        trainer = _trainer(config, module, sampler, directory)
        if first_rank:
            cleanup.callback(files.lock(directory).release)
            _claim(directory, config, resuming, cleanup)
        cleanup.callback(_leave_process_group)
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)
    return files.read_json(directory / files.SUMMARY) if trainer.is_global_zero else {}


def _leave_process_group() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _check_readable(checkpoint: Path) -> None:
    try:
        torch.load(checkpoint, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # The unpickler and the archive reader each have their own.
        raise StoreError(f"{checkpoint} is damaged, or holds more than plain data ({type(error).__name__}).") from error


def _claim(directory: Path, config: configs.Config, resuming: bool, cleanup: ExitStack) -> None:
    """Store the config, which DDP's other ranks read; take it back if the run is refused before it starts."""
    path, manifest = directory / files.CONFIG, directory / "samples" / "manifest.json"
    if not resuming and (path.exists() or manifest.exists()):
        raise StoreError(f"{directory} already holds a run. Choose another folder.")
    before = files.read_config(directory) if resuming else None
    stamp = manifest.exists() and manifest.stat().st_mtime_ns
    configs.save(directory, config)

    def undo(kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Exception) and stamp == (manifest.exists() and manifest.stat().st_mtime_ns):
            configs.save(directory, before) if before else path.unlink()

    cleanup.push(undo)


def _trainer(config: configs.Config, module: Any, sampler: Any, directory: Path) -> Any:
    package = package_of(module)
    assert package
    options = value_of(config["trainer"], "trainer")
    options["max_steps"] = options["max_steps"] or -1
    options["max_epochs"] = options["max_epochs"] or -1
    if options["accelerator"] == "auto" and torch.backends.mps.is_available():
        options["accelerator"] = "cpu"  # Apple's GPUs have no float64.
    options["callbacks"] = [sampler, *options.get("callbacks", [])]
    logger = package.loggers.TensorBoardLogger(directory, name="", version="", default_hp_metric=False)
    own: dict[str, Any] = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    own |= {"enable_autolog_hparams": False, "logger": logger, "default_root_dir": directory}
    try:
        return package.Trainer(**own | options)
    except Exception as error:  # Lightning's checks raise many kinds.
        raise SettingError(f"trainer: {error}") from error


def _quieten_lightning() -> None:
    for name in ("pytorch_lightning", "lightning.pytorch", "lightning_fabric", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
        logging.getLogger(f"{name}.utilities.rank_zero").setLevel(logging.WARNING)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    for text in (
        "have no `val_dataloader`",
        "does not have many workers",
        "smaller than the logging interval",
        "LeafSpec",
    ):
        warnings.filterwarnings("ignore", f".*{text}")
