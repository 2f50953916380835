"""A user's mistake as a short message, in place of a traceback."""

import difflib
import errno
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import HydraException, InstantiationException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from sgmcmc.errors import SettingError, SgmcmcError, StoreError
from sgmcmc.runs.files import cannot_write
from sgmcmc.streams import tolerate_any_text

KEYS = (
    *("seed", "init_from", "data_dir", "resume", "model", "model.prior", "data", "sampler", "experiment", "lr_factor"),
    *("data.batch_size", "data.holdout", "trainer.max_epochs", "trainer.max_steps", "sampler.temperature"),
    *("sampler.chains", "sampler.samples", "sampler.burn_in", "sampler.kernel.lr", "sampler.kernel.momentum"),
    *("sampler.schedule.cycles", "sampler.schedule.cycle_steps", "sampler.schedule.exploration"),
)
_CANNOT_WRITE = {
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM),
    *(errno.EEXIST, errno.ENOTDIR, errno.ENAMETOOLONG),
}


@contextmanager
def short_errors() -> Iterator[None]:
    tolerate_any_text()
    try:
        with explained():
            yield
    except SgmcmcError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Each warning as one line on standard error, without the place in the code."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        finally:
            for message in dict.fromkeys(str(warning.message) for warning in caught):
                print(f"Warning: {message}", file=sys.stderr)


@contextmanager
def explained() -> Iterator[None]:
    """The errors of Hydra, OmegaConf and the file system as our own."""
    # TensorBoard's writing thread hands its error to the main one, and would print it as well.
    hook = threading.excepthook
    threading.excepthook = lambda raised: None if isinstance(raised.exc_value, OSError) else hook(raised)
    try:
        yield
    except SgmcmcError:
        raise
    except InstantiationException as error:
        cause = error.__cause__
        place = f"{found[1]}: " if (found := re.search(r"full_key: (\S+)", str(error))) else ""
        text = str(cause if isinstance(cause, SgmcmcError) else _trimmed(error))
        if cause and "HYDRA_FULL_ERROR" in text:  # Its target could not be imported.
            text = f"{text.partition(', set env')[0]}: {cause.__cause__ or cause}"
        raise SettingError(f"{place}{text}") from error
    except (HydraException, OmegaConfBaseException) as error:
        if isinstance(error, MissingMandatoryValue):
            raise SettingError(f"{error.full_key} is needed: add {error.full_key}=...") from error
        cause = error.__cause__ or error
        mistyped = re.match(r"Could not override '([^']+)'\.\s+(To append|No match)", str(error))
        if mistyped or isinstance(cause, ConfigAttributeError | ConfigKeyError):
            raise unknown_key(mistyped[1] if mistyped else str(getattr(cause, "full_key", ""))) from error
        raise SettingError(_trimmed(error)) from error
    except Exception as error:
        fault = error if isinstance(error, OSError) else error.__cause__  # Lightning's logger wraps it.
        if not isinstance(fault, OSError) or fault.errno not in _CANNOT_WRITE:
            raise
        if fault.errno in (errno.EACCES, errno.EPERM):
            raise StoreError(f"You have no permission for {fault.filename}: ask for it, or work on a copy.") from error
        raise cannot_write(fault.filename or "the run's logs", fault) from error
    finally:
        threading.excepthook = hook


def unknown_key(key: str) -> SettingError:
    if key in ("data.path", "data.target"):
        return SettingError(f"{key} is a setting of a table: add data=csv.")
    same_ending = [known for known in KEYS if known.endswith(f".{key.rpartition('.')[2]}")]
    close = same_ending or difflib.get_close_matches(key, KEYS, 1)
    if key in close:
        return SettingError(f"The chosen model, data or sampler has no setting {key}. `--cfg job` lists those it has.")
    hint = f" Did you mean {close[0]}?" if close else ""
    return SettingError(f"There is no setting {key}.{hint} `--cfg job` lists the settings; +{key}=... adds one.")


def _trimmed(error: Exception) -> str:
    text = re.split(r"\n\s*(?:Config search path|full_key|See https)", str(error))[0]
    text = text.removeprefix("SettingError raised while resolving interpolation: ")
    return re.sub(r"\n\t", " ", text).replace("\n\n", "\n").strip()
