"""Models in files, pickles and exported graphs."""

from .exporting import export
from .files import load, save
from .pickling import unpickled

__all__ = ["export", "load", "save", "unpickled"]
