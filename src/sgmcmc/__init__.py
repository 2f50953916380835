"""Bayesian deep learning by stochastic-gradient MCMC.

Names load on first use, so that the command line answers before torch is imported. `__init__.pyi` lists them, for
this file, for editors and for type checkers.
"""

import lazy_loader

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
