"""Covariances of operators. Nothing here solves a linear system."""

from .custom import HalfIntegerMaternKernel, RadialKernel, SmoothKernel, WarpedKernel
from .derivative import DerivativeKernel
from .symmetric import SymmetricKernel
from .warps import AsinhWarp, InputWarp, KumaraswamyWarp

__all__ = [
    "AsinhWarp",
    "DerivativeKernel",
    "HalfIntegerMaternKernel",
    "InputWarp",
    "KumaraswamyWarp",
    "RadialKernel",
    "SmoothKernel",
    "SymmetricKernel",
    "WarpedKernel",
]
