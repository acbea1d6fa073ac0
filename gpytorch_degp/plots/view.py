"""A line or a plane through a model's inputs, and the data that shows on it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..arguments.arrays import ArrayLike
from ..data.columns import column_number
from ..models.base import DerivativeModel
from ..operators import SUMS, Operator, Partial
from ..operators.rows import Rows
from .style import scale_for

Bounds = tuple[float, float]

MARGIN = 0.03  # as a share of the range
MAX_HELD = 8  # inputs in a title
CROWDED = 0.1, 100  # data whose median is in this share of its range, and that has this ratio


class View:
    """The inputs `axes` vary within `bounds`, and the others stay as in `at`.

    Attributes:
        scales: For each of `axes`, "log" or "linear".
    """

    def __init__(
        self,
        model: DerivativeModel,
        axes: list[Any],
        at: ArrayLike,
        bounds: Sequence[Bounds | None] | None,
    ) -> None:
        argument = "axis" if len(axes) == 1 else "axes"
        axes = [column_number(argument, axis, model.columns, model.data.dim) for axis in axes]
        self.model, self.data, self.axes = model, model.data, axes
        if len(set(axes)) < len(axes):
            raise ValueError(f"Got axes {axes}; expected distinct ones.")
        points, scaling = self.data.points, model.scaling
        self.at = points[self._most_central()] if at is None else model._points(at)[0].detach()
        given = list(zip(axes, bounds or [None] * len(axes), strict=True))
        self.scales = [
            "linear" if limits and min(limits) <= 0 else self._scale(i) for i, limits in given
        ]
        self.limits = [
            limits or self._range(i, scale)
            for (i, limits), scale in zip(given, self.scales, strict=True)
        ]
        offsets = (points - self.at).abs() / scaling.span
        offsets[:, axes] = 0
        self.distances = offsets.amax(-1)
        self.visible = self.distances < 1e-6

    def name(self, axis: int) -> str:
        return _input_name(self.model, axis)

    def held(self) -> str:
        """Where the other inputs are, in words."""

        def placed(axis: int) -> str:
            x, columns = float(self.at[axis]), self.model.columns
            names = self.model.roles.names.get(columns[axis]) if columns else None
            return f"{self.name(axis)}={names[round(x)] if names else format(x, '.4g')}"

        others = [axis for axis in range(self.data.dim) if axis not in self.axes]
        words = [placed(axis) for axis in others[:MAX_HELD]]
        words += [f"and {len(others) - MAX_HELD} more"] * (len(others) > MAX_HELD)
        return f"at {', '.join(words)}" if words else ""

    def grid(self, count: int) -> Tensor:
        """`count` points along each axis, `(count ** len(axes), d)`."""
        unit = torch.linspace(0, 1, count, dtype=self.at.dtype, device=self.at.device)
        lines = (
            low * (high / low) ** unit if scale == "log" else low + (high - low) * unit
            for (low, high), scale in zip(self.limits, self.scales, strict=True)
        )
        coordinates = torch.cartesian_prod(*lines)
        X = self.at.repeat(len(coordinates), 1)
        X[:, self.axes] = coordinates.view(len(X), -1)
        return X

    def widths(self, points: Tensor) -> Tensor:
        """The picture's whole width in each of `axes`, at the scale that it has at `points`."""
        ends, own = points.new_tensor(self.limits).mT, points[:, self.axes]
        is_log = own.new_tensor([scale == "log" for scale in self.scales]).bool()
        return torch.where(is_log, own * (ends[1] / ends[0]).log(), ends[1] - ends[0])

    def measured(self, operator: Partial) -> tuple[Tensor, Tensor]:
        """The points in view at which `operator` was measured, and the results."""
        data = self.data
        rows = self.visible[data.point] & (data.orders == operator.order)
        for i, axis in enumerate(operator.axes[::-1][: data.max_order]):
            rows &= data.directions[:, i] == axis
        return data.points[data.point[rows]], data.values[rows]

    def _most_central(self) -> Tensor:
        """Of the points at the highest fidelity."""
        points, fidelity = self.data.points, self.model.roles.fidelity
        distances = (self.model.scaling.unit_points(points) - 0.5).norm(dim=-1)
        if fidelity is not None:
            distances[points[:, fidelity] < points[:, fidelity].max()] = torch.inf
        return distances.argmin()

    @torch.no_grad()
    def _scale(self, axis: int) -> str:
        """Logarithmic if the design was laid out that way, or if the model warps it that way."""
        x, prior = self.data.points[:, axis], self.model.prior
        crowded = x.median() - x.min() < CROWDED[0] * (x.max() - x.min()) and len(x) > 4
        if crowded and 0 < CROWDED[1] * x.min() < x.max():
            return "log"
        if prior.warp is None:
            return "linear"
        return scale_for(x, prior.warp(prior.scaling(Rows(self.data.points)).X)[:, axis])

    def _range(self, axis: int, scale: str) -> Bounds:
        low, span = float(self.model.scaling.lower[axis]), float(self.model.scaling.span[axis])
        if scale == "linear":
            return low - MARGIN * span, low + (1 + MARGIN) * span
        low, high = map(float, self.data.points[:, axis].aminmax())
        return low / (high / low) ** MARGIN, high * (high / low) ** MARGIN


@torch.no_grad()
def output_scale(model: DerivativeModel, operator: Operator) -> str:
    """ "log" for the values, if the model works on their logarithm or on something close to it."""
    if operator.group != 0 or (prior := model.prior).output.is_linear:
        return "linear"
    data = model.prepared()[0].data
    latent = prior.output.forward(data)[0][data.orders == 0]
    return "log" if prior.scaling.logarithmic else scale_for(prior.output.inverse(latent), latent)


def label_of(operator: Operator, model: DerivativeModel) -> str:
    """With the names of the output and the inputs, where they have any."""
    if not isinstance(operator, Operator):
        raise ValueError(f"operator is {operator!r}; expected one such as Partial(0), or axis=.")
    name = "$f$" if model.output is None else str(model.output)
    if operator.group == SUMS:
        return f"sum of operators on {name}"
    if not isinstance(operator, Partial):
        return f"derivative of {name} along rays, order {operator.order}"
    if operator.order == 0:
        return name
    power = "" if operator.order == 1 else f"$^{operator.order}$"
    inputs = " ".join(f"∂{_input_name(model, axis)}" for axis in operator.axes)
    return f"∂{power}{name} / {inputs}"


def _input_name(model: DerivativeModel, axis: int) -> str:
    return str(model.columns[axis]) if model.columns else f"$x_{{{axis}}}$"
