"""Every public name says what it is for and what each argument is, and stands in the reference."""

import inspect
import re

import pytest
from helpers import ROOT

import sgmcmc

REFERENCE = (ROOT / "docs/reference.md").read_text(encoding="utf-8")


def unnamed(function, docstring):
    """The arguments that have no entry of their own."""
    names = [name for name in inspect.signature(function).parameters if name != "self"]
    return [name for name in names if not re.search(rf"^\s+\*{{0,2}}{name}( \(.*\))?: \S", docstring, re.M)]


@pytest.mark.parametrize("name", sgmcmc.__all__)
def test_a_public_name_is_documented(name):
    public = getattr(sgmcmc, name)
    docstring = (vars(public).get("__doc__") if inspect.isclass(public) else public.__doc__) or ""
    assert docstring and not docstring.startswith(f"{name}("), "It has no docstring of its own."
    constructors = [
        vars(base).keys() & {"__init__", "__new__"}
        for base in getattr(public, "__mro__", ())
        if base.__module__.startswith("sgmcmc")
    ]
    if inspect.isfunction(public) or any(constructors):
        assert not unnamed(public, docstring)
    assert f"\n::: sgmcmc.{name}\n" in REFERENCE


@pytest.mark.parametrize("name", [name for name in vars(sgmcmc.Posterior) if name[0] != "_"])
def test_what_a_posterior_offers_is_documented(name):
    member = getattr(sgmcmc.Posterior, name)
    assert member.__doc__ and not (callable(member) and unnamed(member, member.__doc__))
