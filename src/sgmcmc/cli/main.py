"""The `sgmcmc` command."""

import argparse
import sys
from importlib import import_module

from sgmcmc import __version__

COMMANDS = {
    "train": "sample a model; takes Hydra overrides, as train.py does",
    "predict": "predict for a table, images or ratings from a run",
    "report": "compare runs on one page",
}


def main() -> None:
    listing = "\n".join(f"  {name:8} {purpose}" for name, purpose in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="sgmcmc", epilog=f"commands:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS)
    command = parser.parse_args(sys.argv[1:2]).command
    getattr(import_module(f"sgmcmc.cli.{command}"), command)(sys.argv[2:])
