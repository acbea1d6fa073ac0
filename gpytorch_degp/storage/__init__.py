"""Models in files and pickles."""

from .files import load, save
from .pickling import unpickled

__all__ = ["load", "save", "unpickled"]
