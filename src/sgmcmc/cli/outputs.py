"""Where `--out` may point: never at what the command reads, nor at a run's own file."""

from pathlib import Path

from sgmcmc.errors import SettingError
from sgmcmc.runs import files

ENDINGS = (".csv", ".html", ".md", ".tex")  # Of what the commands write. No run's file ends so.


def check_output(out: Path, runs: list[Path], inputs: list[Path]) -> None:
    if out.exists() and not out.is_file():
        raise SettingError(f"--out must name a file, and {out} is {'a folder' if out.is_dir() else 'none'}.")
    configs = [files.read_config(run) for run in runs if out.exists() and (run / files.CONFIG).exists()]
    settings = [value for config in configs for _, value in files.leaves(config | {"schema": None})]
    for path in [*inputs, *(Path(value) for value in settings if isinstance(value, str))]:
        if out.exists() and _is_or_holds(path, out):
            raise SettingError(f"--out would overwrite {out}, which this command or its run reads. Name another.")
    folder = out.resolve().parent
    in_run = any((folder / mark).exists() for mark in (files.MANIFEST, files.SWEEP))
    if (folder.name == "samples" and (folder.parent / files.MANIFEST).exists()) or (in_run and not _is_result(out)):
        raise SettingError(
            f"--out={out} could overwrite a file of a run. Beside a run's files, a name must end in "
            f"{' or '.join(ENDINGS)}, and nothing goes into samples/."
        )


def _is_or_holds(path: Path, out: Path) -> bool:
    try:
        if path.is_dir():
            return out.resolve().is_relative_to(path.resolve()) and not _is_result(out)
        # A run from elsewhere names its table where it lay then.
        return path.samefile(out) if path.exists() else bool(path.suffix) and path.name == out.name
    except (OSError, ValueError):  # The setting is no path.
        return False


def _is_result(out: Path) -> bool:
    return out.resolve().suffix.lower() in ENDINGS
