"""Covariances of operators. Nothing here solves a linear system."""

from .custom import (
    GeneralMaternKernel,
    HalfIntegerMaternKernel,
    RadialKernel,
    SmoothKernel,
    WarpedKernel,
)
from .derivative import DerivativeKernel
from .symmetric import SymmetricKernel
from .warps import AsinhWarp, InputWarp, KumaraswamyWarp

__all__ = [
    "AsinhWarp",
    "DerivativeKernel",
    "GeneralMaternKernel",
    "HalfIntegerMaternKernel",
    "InputWarp",
    "KumaraswamyWarp",
    "RadialKernel",
    "SmoothKernel",
    "SymmetricKernel",
    "WarpedKernel",
]
