"""Arguments for several outputs, split into those of each."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .arrays import ArrayLike, as_tensor
from .labels import Names, column_order, labels_of


def by_output(given: dict[str, Any], outputs: Names, m: int) -> list[dict[str, Any]]:
    """Each output's own part of the arguments."""
    parts: list[dict[str, Any]] = [{} for _ in range(m)]
    values = given.get("Y")
    single = not isinstance(values, Mapping | None) and np.ndim(values_of(values, "Y")) == 1
    for name, data in given.items():
        if data is None:
            continue
        if isinstance(data, Mapping):
            numbered = {
                output_number(output, outputs, m, name): part for output, part in data.items()
            }
        else:
            numbered = dict(enumerate(_split(name, data, outputs, m, single)))
        for i, part in numbered.items():
            parts[i][name] = () if name == "derivatives" and part is None else part
    return parts


def _split(name: str, data: Any, outputs: Names, m: int, single: bool) -> list[Any]:
    """Along the axis of the outputs. `single` says that there is no axis for the points."""
    if name == "derivatives":
        if len(data := list(data)) != m or not all(isinstance(i, Iterable | None) for i in data):
            raise ValueError(f"derivatives must hold {m} lists, one for each output, or be a dict.")
        return data
    if (columns := labels_of(data).columns) is not None and name not in ("grad", "grad_var"):
        order = column_order(columns, name, outputs) or range(len(columns))
        if len(order) == m:
            return [data.iloc[:, i] for i in order]
    array = as_tensor(data, name)
    axis = {"grad": -2, "grad_var": -2, "hess": -3}.get(name, -1)
    if name in ("train_Yvar", "noise", "grad_var"):
        if array.ndim < -axis or array.shape[axis] == 1:
            return [array.squeeze(axis) if axis == -2 and array.ndim > 1 else array] * m
    elif array.ndim == -axis and single:
        array = array[None]
    if array.ndim < -axis or array.shape[axis] != m:
        expected = ", ".join(["n", str(m), *["d"] * (-1 - axis)])
        raise ValueError(f"{name} has shape {tuple(array.shape)}; expected ({expected}).")
    return list(array.split(1, -1) if axis == -1 else array.unbind(axis))


def values_of(data: ArrayLike, name: str) -> ArrayLike:
    """A frame or a series as it is, and anything else as a tensor."""
    return data if labels_of(data).rows else as_tensor(data, name)


def output_number(output: Any, outputs: Names, m: int, name: str) -> int:
    """From an output's name or number."""
    if outputs and output in outputs:
        return outputs.index(output)
    if isinstance(output, int | np.integer) and -m <= output < m:
        return int(output) % m
    expected = f"a number below {m}" + (f", or one of {outputs}" if outputs else "")
    raise ValueError(f"{name} names the output {output!r}; expected {expected}.")
