"""Gaussian processes that learn from derivatives, for GPyTorch and BoTorch."""

from . import uq
from .diagnostics import check_gradients
from .exporting import export
from .fitting import DistrustWarning, FitReport, fit
from .kernels import (
    AsinhWarp,
    DerivativeKernel,
    HalfIntegerMaternKernel,
    KumaraswamyWarp,
    RadialKernel,
    SmoothKernel,
    SymmetricKernel,
    WarpedKernel,
)
from .means import DerivativeMean, Trend
from .models import DerivativeGP, MultiOutputGP, MultiSubmodel
from .observations import Bounded, Observed, observe
from .operators import Directional, Operator, Partial, gradient, hessian, laplacian
from .solvers.iterative import ConvergenceWarning
from .storage import load, save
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
    "FitReport",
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
