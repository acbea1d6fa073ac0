"""Builds a model from data in JetGP's layout."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gpytorch.kernels import Kernel, PeriodicKernel, RBFKernel, RQKernel, ScaleKernel
from torch import Tensor

from .arguments.arrays import ArrayLike, as_points, as_tensor, as_values
from .data.observations import Observed
from .kernels import HalfIntegerMaternKernel
from .models import DerivativeGP, MultiSubmodel
from .operators import Directional, Operator, Partial


class _Derivative(NamedTuple):
    indices: list[int]  # one per order, counting from 0
    rows: list[int]


def from_jetgp(
    x_train: ArrayLike,
    y_train: Sequence[Any],
    der_indices: Sequence[Any] | None = None,
    derivative_locations: Sequence[Any] | None = None,
    *,
    n_order: int | None = None,
    n_bases: int | None = None,
    submodel_type: str | None = None,
    sigma_data: ArrayLike = None,
    rays: ArrayLike = None,
    rays_list: Sequence[Any] | None = None,
    kernel: str = "SE",
    kernel_type: str = "anisotropic",
    smoothness_parameter: int | None = None,
    **options: Any,
) -> DerivativeGP | MultiSubmodel:
    """The unfitted model for the arguments of JetGP's `degp`, `ddegp`, `gddegp` or `wdegp`.

    For a weighted model, `y_train`, `der_indices`, `derivative_locations` and `rays_list` each
    have an outer list with one entry per submodel, and the result is a `MultiSubmodel`.

    Args:
        x_train: `(n, d)`.
        y_train: The column of n values, and then one column per derivative.
        der_indices: Groups of derivatives, read flat. A derivative is a list of `[index, order]`
            pairs, counting from 1: `[[1, 2], [2, 1]]` is ∂³/∂x₁²∂x₂.
        derivative_locations: Each derivative's row numbers of `x_train`; `None` is all rows.
        n_order, n_bases, submodel_type: The data implies them. `n_order` is checked against it.
        sigma_data: The noise's standard deviations: a number, or one for each entry of `y_train`,
            column after column. A weighted model has its values once, and then each submodel's
            derivatives.
        rays: `(d, r)`. An index then names one of its columns.
        rays_list: One array `(d, points)` per index, with a ray for each of its locations.
        kernel: `"SE"`, `"RQ"`, `"Matern"` or `"SineExp"`. The anisotropic `"SE"` is this library's
            default kernel, with its automatic warp.
        kernel_type: `"anisotropic"` for one lengthscale per input, or `"isotropic"`.
        smoothness_parameter: Matérn's ν − ½. By default 1, or the data's highest order if higher.
        options: For `DerivativeGP`, such as `normalize`, `noise` and `warp`.
    """
    if rays is not None and rays_list is not None:
        raise ValueError("Both rays and rays_list were given; expected one of them.")
    X = as_points(x_train, "x_train")
    weighted = _is_weighted(y_train)
    nested = {"der_indices": der_indices, "derivative_locations": derivative_locations}
    nested |= {"rays_list": rays_list}
    submodels = y_train if weighted else [y_train]
    per_submodel = [
        _one_each(argument, name, len(submodels), "submodel") if weighted else [argument]
        for name, argument in nested.items()
    ]
    y = as_values(submodels[0][0], "y_train's first column", (len(X), 1), X.device)
    observed, groups = [], []
    for columns, indices, locations, own_rays in zip(submodels, *per_submodel, strict=True):
        values = as_values(columns[0], "y_train's first column", y.shape, X.device)
        if not values.allclose(y, atol=0, equal_nan=True):
            raise ValueError("y_train's submodels have different values; expected all in each.")
        derivatives = _derivatives(indices, locations, len(X))
        columns = _one_each(columns[1:], "y_train, after the values,", len(derivatives))
        for derivative, column in zip(derivatives, columns, strict=True):
            if derivative.rows:
                operator = _operator(derivative, derivatives, X, rays, own_rays)
                observed.append(Observed(operator, X[derivative.rows], column))
        groups.append(sorted({row for derivative in derivatives for row in derivative.rows}))

    order = max([0, *(item.operator.order for item in observed)])
    if n_order is not None and order > n_order:
        raise ValueError(
            f"n_order is {n_order}, but der_indices has a derivative of order {order}."
        )
    if sigma_data is not None:
        sizes = [len(X), *(len(item.X) for item in observed)]
        options["train_Yvar"], *variances = _variances(sigma_data, sizes, X)
        pairs = zip(observed, variances, strict=True)
        observed = [Observed(o.operator, o.X, o.values, var) for o, var in pairs]
    nu = 0.5 + (max(order, 1) if smoothness_parameter is None else smoothness_parameter)
    covar_module = _kernel(kernel, kernel_type, X.shape[-1], nu)
    model = DerivativeGP(X, y, derivatives=observed, covar_module=covar_module, **options)
    return MultiSubmodel(model, _with_unclaimed(groups, len(X))) if weighted else model


def _variances(sigma_data: ArrayLike, sizes: list[int], X: Tensor) -> tuple[Tensor, ...]:
    """For columns of these `sizes`."""
    sigma = as_tensor(sigma_data, "sigma_data", X.device).flatten()
    if len(sigma) not in (1, sum(sizes)) or not (sigma >= 0).all():
        raise ValueError(
            f"sigma_data has {len(sigma)} entries; expected 1 or {sum(sizes)} standard deviations "
            "≥ 0, one for each value and then for each derivative."
        )
    return sigma.square().expand(sum(sizes)).split(sizes)


def _is_weighted(y_train: Sequence[Any]) -> bool:
    """Whether the first entry is a list of columns, rather than a column of numbers."""
    if not isinstance(y_train, list | tuple) or not y_train:
        raise ValueError("y_train must be a list: the column of values, then one per derivative.")
    first = y_train[0]
    return isinstance(first, list | tuple) and np.shape(first[0])[:1] not in [(), (1,)]


def _one_each(items: Any, name: str, count: int, each: str = "derivative") -> Sequence[Any]:
    if items is not None and len(items) != count:
        raise ValueError(f"{name} has {len(items)} entries; expected {count}, one per {each}.")
    return [None] * count if items is None else items


def _derivatives(der_indices: Any, locations: Any, n: int) -> list[_Derivative]:
    try:
        flat = [
            [index - 1 for index, order in pairs for _ in range(order)]
            for group in ([] if der_indices is None else der_indices)
            for pairs in group
        ]
    except TypeError, ValueError:
        raise ValueError(
            f"der_indices is {der_indices}; expected groups of derivatives, each a list of "
            "[index, order] pairs, such as [[[[1, 1]], [[2, 1]]]]."
        ) from None
    derivatives = []
    for indices, own in zip(
        flat, _one_each(locations, "derivative_locations", len(flat)), strict=True
    ):
        rows = list(range(n)) if own is None else [int(row) for row in own]
        if not all(0 <= row < n for row in rows):
            raise ValueError(f"derivative_locations holds {rows}; expected rows from 0 to {n - 1}.")
        derivatives.append(_Derivative(indices, rows))
    return derivatives


def _operator(
    derivative: _Derivative, others: list[_Derivative], X: Tensor, rays: Any, rays_list: Any
) -> Operator:
    shared = None if rays is None else _as_rays(rays, "rays", X)
    count = len(next(options for options in (shared, rays_list, X.mT) if options is not None))
    if not all(0 <= index < count for index in derivative.indices):
        raise ValueError(f"der_indices has an index out of range; expected 1 to {count}.")
    if shared is not None:
        return Directional(*shared[derivative.indices])
    if rays_list is None:
        return Partial(*derivative.indices)

    def at_own_rows(index: int) -> Tensor:
        table = _as_rays(rays_list[index], f"rays_list[{index}]", X)
        users = sorted((o for o in others if index in o.indices), key=lambda o: len(o.indices))
        for rows in [*(user.rows for user in users), list(range(len(X)))]:
            if len(rows) == len(table) and set(derivative.rows) <= set(rows):
                position = {row: i for i, row in enumerate(rows)}
                return table[[position[row] for row in derivative.rows]]
        raise ValueError(f"rays_list[{index}] has {len(table)} rays; expected one per location.")

    return Directional(*map(at_own_rows, derivative.indices))


def _as_rays(data: ArrayLike, name: str, X: Tensor) -> Tensor:
    """JetGP's columns as rows."""
    table, d = as_tensor(data, name, X.device), X.shape[-1]
    if table.shape[:1] != (d,):
        raise ValueError(f"{name} has shape {tuple(table.shape)}; expected ({d}, rays).")
    return table.reshape(d, -1).mT


def _with_unclaimed(groups: list[list[int]], n: int) -> list[list[int]]:
    """A submodel with no derivatives takes the points that have none."""
    unclaimed = sorted(set(range(n)).difference(*groups))
    return [group for group in groups if group] + (
        [unclaimed] if unclaimed and [] in groups else []
    )


def _kernel(name: str, kernel_type: str, d: int, nu: float) -> Kernel | None:
    kinds = {
        "SE": RBFKernel,
        "RQ": RQKernel,
        "Matern": partial(HalfIntegerMaternKernel, nu),
        "SineExp": PeriodicKernel,
    }
    if name not in kinds:
        raise ValueError(f"kernel is {name!r}; expected one of {', '.join(kinds)}.")
    if kernel_type not in ("anisotropic", "isotropic"):
        raise ValueError(f"kernel_type is {kernel_type!r}; expected 'anisotropic' or 'isotropic'.")
    if (name, kernel_type) == ("SE", "anisotropic"):
        return None
    base = kinds[name](ard_num_dims=d) if kernel_type == "anisotropic" else kinds[name]()
    return ScaleKernel(base).to(torch.float64)
