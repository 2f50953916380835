"""Imports point one way."""

import ast

import pytest
from helpers import ROOT

PACKAGE = ROOT / "src" / "sgmcmc"
# From the bottom up. A part may import those in earlier rows, and the primitives at the package's root.
LAYERS = [
    {"model", "kernels", "data", "runs"},
    {"engine", "zoo", "posterior", "testing.py"},
    {"adapt", "baselines", "report"},
    {"sampling"},
    {"lightning"},
    {"cli"},
]
MAY_IMPORT = {part: set().union(*LAYERS[:height]) for height, layer in enumerate(LAYERS) for part in layer}


@pytest.mark.parametrize("part", sorted(path.name for path in PACKAGE.iterdir() if path.name[0] != "_"))
def test_a_part_imports_only_what_lies_below_it(part):
    files = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] == part]
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
    names = [f"{n.module}.{alias.name}" for n in nodes if isinstance(n, ast.ImportFrom) for alias in n.names]
    names += [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    parts = {name.split(".")[1] for name in names if name.startswith("sgmcmc.")}
    assert {name for name in parts if (PACKAGE / name).is_dir()} <= {part, *MAY_IMPORT.get(part, [])}
    assert part == "cli" or not any(name.startswith(("hydra", "omegaconf")) for name in names)
