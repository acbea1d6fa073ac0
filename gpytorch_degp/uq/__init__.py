"""How a model's output varies when its inputs are random, and which of them drive it.

Each function takes a fitted model and one independent distribution for each input. Each result is
made of `Estimate`s, prints as a table, and has a `plot`. A `MultiOutputGP` gets a list of results.
"""

from .estimates import Estimate
from .sensitivity import ActiveSubspace, SobolIndices, active_subspace, sobol_indices
from .variation import FailureProbability, Moments, failure_probability, moments

__all__ = [
    "ActiveSubspace",
    "Estimate",
    "FailureProbability",
    "Moments",
    "SobolIndices",
    "active_subspace",
    "failure_probability",
    "moments",
    "sobol_indices",
]
