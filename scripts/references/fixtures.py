"""Two of the tests' own helpers. They import pytest, which the dev extra has."""

import sys

from shared import ROOT

sys.path.append(str(ROOT / "tests"))
from helpers import Named, StepByStep

__all__ = ["Named", "StepByStep"]
