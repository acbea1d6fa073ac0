"""A line or a plane through a model's inputs, and the data that shows on it."""

from collections.abc import Callable, Sequence

import torch
from matplotlib.axes import Axes
from numpy.typing import NDArray
from torch import Tensor

from ..arrays import ArrayLike
from ..dataset import NO_RAY
from ..models import MultiSubmodel
from ..models.base import DerivativeModel
from ..operators import Partial

Bounds = tuple[float, float]

MARGIN, RAY_LENGTH = 0.03, 0.04  # as shares of the range


def arrays(*tensors: Tensor) -> list[NDArray]:
    return [tensor.detach().flatten().cpu().numpy() for tensor in tensors]


class View:
    """The inputs `axes` vary within `bounds`, and the others stay as in `at`."""

    def __init__(
        self,
        model: DerivativeModel,
        axes: list[int],
        at: ArrayLike,
        bounds: Sequence[Bounds | None] | None,
    ) -> None:
        self.data, self.axes, self.columns = model.data, axes, model.columns
        if len(set(axes) & set(range(self.data.dim))) < len(axes):
            raise ValueError(f"Got axes {axes}; expected distinct ones below {self.data.dim}.")
        points, lower, span = self.data.points, model.prior.scaling.lower, model.prior.scaling.span
        central = ((points - lower) / span - 0.5).norm(dim=-1).argmin()
        self.at = points[central] if at is None else model._points(at)[0].detach()
        self.limits = [
            given or (float(lower[i] - MARGIN * span[i]), float(lower[i] + (1 + MARGIN) * span[i]))
            for i, given in zip(axes, bounds or [None] * len(axes), strict=True)
        ]
        offsets = (points - self.at).abs() / span
        offsets[:, axes] = 0
        self.visible = offsets.amax(-1) < 1e-6

    def name(self, axis: int) -> str:
        return str(self.columns[axis]) if self.columns else f"$x_{{{axis}}}$"

    def grid(self, count: int) -> Tensor:
        """`count` points along each axis, `(count ** len(axes), d)`."""
        unit = torch.linspace(0, 1, count, dtype=self.at.dtype, device=self.at.device)
        coordinates = torch.cartesian_prod(
            *(low + (high - low) * unit for low, high in self.limits)
        )
        X = self.at.repeat(len(coordinates), 1)
        X[:, self.axes] = coordinates.view(len(X), -1)
        return X

    def tables(self, X: Tensor, field: Tensor) -> list[NDArray]:
        """A plane's `grid` and a number at each of its points, as square arrays."""
        return [a.reshape(round(len(X) ** 0.5), -1) for a in arrays(*X[:, self.axes].mT, field)]

    def measured(self, operator: Partial) -> tuple[Tensor, Tensor]:
        """The points in view at which `operator` was measured, and the results."""
        data = self.data
        rows = self.visible[data.point] & (data.orders == operator.order)
        for i, axis in enumerate(operator.axes[::-1][: data.max_order]):
            rows &= data.directions[:, i] == axis
        return data.points[data.point[rows]], data.values[rows]

    def draw_design(self, ax: Axes) -> None:
        """On a plane: every point, and a stroke along each ray of its derivatives."""
        data, width = self.data, self.at.new_tensor([high - low for low, high in self.limits])
        row, slot = (data.directions != NO_RAY).nonzero().mT
        axes = torch.arange(data.dim, device=row.device)
        on_axes = (axes[:, None] == axes[self.axes]).to(width)
        rays = torch.cat([on_axes, data.rays[:, self.axes]])[data.directions[row, slot]]
        steps = RAY_LENGTH * width * torch.nn.functional.normalize(rays / width, dim=-1)
        starts = data.points[data.point[row]][:, self.axes]
        strokes = torch.stack([starts - steps, starts + steps, torch.nan * steps], 1)
        ax.plot(*arrays(*strokes.unbind(-1)), "k", linewidth=1)
        ax.plot(*arrays(*data.points[:, self.axes].mT), "o", color="w", mec="k", markersize=4)
        ax.set(xlim=self.limits[0], ylim=self.limits[1])
        ax.set(xlabel=self.name(self.axes[0]), ylabel=self.name(self.axes[1]))

    def draw_groups(
        self, ax: Axes, model: MultiSubmodel, height: Callable[[Tensor], Tensor]
    ) -> None:
        """On a line: the points in view, in their groups' colours."""
        points = self.data.points[self.visible]
        colours = [f"C{k}" for k in model.partition.labels[self.visible].tolist()]
        along, heights = arrays(points[:, self.axes], height(points))
        ax.scatter(along, heights, c=colours, edgecolors="k", zorder=3)
