"""Gaussian processes that learn from derivatives, for GPyTorch and BoTorch."""

from . import uq
from .data.observations import Bounded, Observed, observe
from .diagnostics import check_gradients
from .fitting import DistrustWarning, FitReport, fit
from .kernels import (
    AsinhWarp,
    DerivativeKernel,
    GeneralMaternKernel,
    HalfIntegerMaternKernel,
    KumaraswamyWarp,
    RadialKernel,
    SmoothKernel,
    SymmetricKernel,
    WarpedKernel,
)
from .migrations import keep_module_names
from .models import DerivativeGP, FieldGP, MultiOutputGP, MultiSubmodel, VariationalDerivativeGP
from .operators import Directional, Operator, Partial
from .operators.algebra import gradient, hessian, laplacian
from .prior.means import DerivativeMean, Trend
from .solvers.iterative import ConvergenceWarning
from .storage import export, load, save
from .storage import unpickled as unpickled
from .validation import leave_one_out

__all__ = [
    "AsinhWarp",
    "Bounded",
    "ConvergenceWarning",
    "DerivativeGP",
    "DerivativeKernel",
    "DerivativeMean",
    "Directional",
    "DistrustWarning",
    "FieldGP",
    "FitReport",
    "GeneralMaternKernel",
    "HalfIntegerMaternKernel",
    "KumaraswamyWarp",
    "MultiOutputGP",
    "MultiSubmodel",
    "Observed",
    "Operator",
    "Partial",
    "RadialKernel",
    "SmoothKernel",
    "SymmetricKernel",
    "Trend",
    "VariationalDerivativeGP",
    "WarpedKernel",
    "check_gradients",
    "export",
    "fit",
    "gradient",
    "hessian",
    "laplacian",
    "leave_one_out",
    "load",
    "observe",
    "save",
    "uq",
]


keep_module_names()
