"""Minimisation of expensive functions that return their gradient."""

from .driver import minimize
from .history import History
from .optimizer import Optimizer

__all__ = ["History", "Optimizer", "minimize"]
