"""Turn what users pass (tensors, arrays, frames, lists) into checked float64 tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

ArrayLike = Any
"""A tensor, NumPy array, data frame, series, list or number."""


def as_tensor(data: ArrayLike, name: str, device: torch.device | None = None) -> Tensor:
    """`data` in float64. Tensors keep their graph, and must already be on `device`."""
    if isinstance(data, list | tuple) and data and all(isinstance(i, Tensor) for i in data):
        data = torch.stack(list(data))
    if isinstance(data, Tensor):
        if device is not None and data.device != device:
            raise ValueError(f"{name} is on device {data.device}; expected device {device}.")
        if data.is_complex():
            raise ValueError(f"{name} is complex; expected real numbers.")
        return data.double()
    try:
        if hasattr(data, "to_numpy") and hasattr(data, "isna"):
            data = data.astype("float64").to_numpy()  # pandas' NA becomes NaN
        if np.iscomplexobj(data):
            raise ValueError("it is complex")
        array = np.ma.filled(np.ma.array(data, dtype=np.float64), np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None
    return torch.from_numpy(np.array(array, order="C")).to(device or "cpu")


def is_transformed(tensor: Tensor) -> bool:
    """Whether `tensor` is inside a transform of `torch.func`; `requires_grad` may not say."""
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


def common_device(arguments: Mapping[str, ArrayLike]) -> torch.device:
    """The one device of the tensors among `arguments`; the CPU if there are none."""
    devices = {name: a.device for name, a in arguments.items() if isinstance(a, Tensor)}
    if len(set(devices.values())) > 1:
        found = ", ".join(f"{name} on {device}" for name, device in devices.items())
        raise ValueError(f"Expected all data on one device; got {found}.")
    return next(iter(devices.values()), torch.device("cpu"))


def as_points(
    data: ArrayLike, name: str, dim: int | None = None, device: torch.device | None = None
) -> Tensor:
    """Finite points, `(..., n, d)`. A flat array is n points if d = 1, else one point."""
    X = as_tensor(data, name, device)
    if X.ndim < 2:
        X = X.reshape(1, -1) if X.numel() == dim else X.reshape(-1, 1)
    if X.shape[-1] == 0 or dim not in (None, X.shape[-1]):
        raise ValueError(
            f"{name} has shape {tuple(X.shape)}; expected (n, {dim or 'd'}), one point per row."
        )
    if not is_transformed(X) and not X.isfinite().all():  # vmap allows no such test
        raise ValueError(f"{name} holds NaN or infinity; expected finite points.")
    return X


def as_values(data: ArrayLike, name: str, shape: Sequence[int], device: torch.device) -> Tensor:
    """Measurements of `shape`, whose trailing ones may be left off. NaN is not observed."""
    values = as_tensor(data, name, device)
    if values.ndim == 1 and tuple(shape) == (1, len(values)):  # one point's
        values = values[None]
    padding = (1,) * (len(shape) - values.ndim)
    if (*values.shape, *padding) != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(values.shape)}; expected {tuple(shape)}.")
    if values.isinf().any():
        raise ValueError(f"{name} holds infinity; expected finite numbers, or NaN if unobserved.")
    return values.reshape(tuple(shape))


def as_variances(data: ArrayLike, name: str, values: Tensor) -> Tensor:
    """Variances broadcast to `values`, `(..., n, k)`, with NaN where none is stated."""
    if data is None:
        return torch.full_like(values, torch.nan)
    var = as_tensor(data, name, values.device)
    given, (n, k) = tuple(var.shape), values.shape[-2:]
    if given == (n,) and n == k > 1:
        raise ValueError(
            f"{name} of shape {given} is ambiguous; expected ({n}, 1) for one per point "
            f"or (1, {k}) for one per input."
        )
    if (var < 0).any() or var.isinf().any():
        raise ValueError(f"{name} holds negative or infinite entries; expected variances ≥ 0.")
    try:
        return (var[:, None] if given == (n,) else var).expand_as(values)
    except RuntimeError:
        raise ValueError(
            f"{name} has shape {given}; expected a number, ({n},) or {tuple(values.shape)}."
        ) from None
