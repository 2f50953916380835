"""Importing torch and Lightning, which is most of a short command's time."""

import gc
import sys
from importlib import import_module


def import_libraries() -> None:
    """Their millions of objects never die. Hiding them from the garbage collector saves about two seconds, half of
    them at exit.
    """
    if "torch" in sys.modules or not gc.isenabled():  # The process is somebody else's.
        return
    gc.disable()
    try:
        import_module("sgmcmc.compat")
    finally:
        gc.freeze()
        gc.enable()
