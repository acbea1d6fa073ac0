"""The models: data in the user's units, a prior, a solver, and posteriors in the user's units."""

from . import paths  # noqa: F401  (registers the models with BoTorch's pathwise sampling)
from .derivative_gp import DerivativeGP
from .field import FieldGP
from .multi_output import MultiOutputGP
from .multi_submodel import MultiSubmodel
from .variational import VariationalDerivativeGP

__all__ = ["DerivativeGP", "FieldGP", "MultiOutputGP", "MultiSubmodel", "VariationalDerivativeGP"]
