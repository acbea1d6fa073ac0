"""How a model's output varies when its inputs are random, and which of them drive it.

Each function takes a fitted model and the distribution of its inputs. Each result is
made of `Estimate`s, prints as a table, and has a `plot`. A `MultiOutputGP` gets a list of results.
"""

from .estimates import Estimate
from .failure import FailureProbability, failure_probability
from .fields import FieldMoments
from .sensitivity import ActiveSubspace, SobolIndices, active_subspace, sobol_indices
from .variation import Moments, expected_error, moments

__all__ = [
    "ActiveSubspace",
    "Estimate",
    "FailureProbability",
    "FieldMoments",
    "Moments",
    "SobolIndices",
    "active_subspace",
    "expected_error",
    "failure_probability",
    "moments",
    "sobol_indices",
]
