"""The results of runs, as users give them and as a search keeps them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..arguments.arrays import ArrayLike, as_tensor


@dataclass(frozen=True, eq=False, repr=False)
class Evaluations:
    """n runs with m outputs, in the order they were made.

    Attributes:
        X: The points, `(n, d)`.
        values: `(n, m)`, with NaN for whatever a run did not give.
        slopes: Their gradients, `(n, m, d)`; likewise.
    """

    X: NDArray
    values: NDArray
    slopes: NDArray

    def __len__(self) -> int:
        return len(self.X)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} evaluations, {self.failed.sum()} failed)"

    @property
    def y(self) -> NDArray:
        """The first output, `(n,)`."""
        return self.values[:, 0]

    @property
    def grad(self) -> NDArray:
        """Its gradient, `(n, d)`."""
        return self.slopes[:, 0]

    @cached_property
    def failed(self) -> NDArray:
        """Whether each run gave nothing, `(n,)`."""
        return np.isnan(self.values).all(-1) & np.isnan(self.slopes).all((-2, -1))


def as_array(data: ArrayLike, name: str) -> NDArray:
    """A copy in float64, with NaN for `None`."""
    return as_tensor(data, name).numpy(force=True).copy()


def told_points(X: ArrayLike, d: int) -> NDArray:
    """`(n, d)`, from that or from one point."""
    points = as_array(X, "X")
    if points.ndim > 2 or not ((d == 1 and points.ndim < 2) or points.shape[-1:] == (d,)):
        raise ValueError(f"X has shape {points.shape}; expected ({d},) or (n, {d}).")
    if not np.isfinite(points).all():
        raise ValueError("X holds NaN or infinity; expected finite points.")
    return points.reshape(-1, d)


def shaped(data: ArrayLike, name: str, shape: tuple[int, ...], optional: bool) -> NDArray:
    """`data`, whose axes of length one may be left off. One NaN stands for a whole result."""
    if data is None and not optional:
        raise ValueError(f"{name} is missing; expected shape {shape}.")
    array = as_array(np.nan if data is None else data, name)
    if array.ndim == 0 and not np.isfinite(array):
        return np.full(shape, np.nan)
    if array.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ValueError(f"{name} has shape {array.shape}; expected {shape}.")
    return array.reshape(shape)


def value_and_gradient(found: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
    """Of what a simulator returned, which may lack the gradient."""
    is_pair = isinstance(found, tuple | list) and len(found) == 2
    return (found[0], found[1]) if is_pair else (found, None)
