"""The data as it is drawn: points, slopes, gradients and groups."""

from collections.abc import Callable

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke
from torch import Tensor
from torch.nn.functional import normalize

from ..data.dataset import NO_RAY
from ..models import MultiSubmodel
from .style import arrays
from .view import View

STROKE, ARROW = 0.035, 0.07  # as shares of the picture's width; a stroke has that on each side
MAX_POINTS = 150  # more would hide the surface
OUTLINE: list = [withStroke(linewidth=2, foreground="w")]  # so that black shows on any colour


def draw_slopes(ax: Axes, x: Tensor, heights: Tensor, slopes: Tensor) -> None:
    """On a line: strokes of one length on the page, at the data's angle."""
    along, height, rise = arrays(x, heights, slopes)
    ax.autoscale_view()
    to_page, points = ax.transScale + ax.transLimits, np.column_stack([along, height])
    step = 1e-7 * ax.dataLim.width * np.column_stack([np.ones_like(rise), rise])
    if ax.get_xscale() == "log":
        step *= along[:, None] / ax.dataLim.width
    centres = to_page.transform(points)
    run = to_page.transform(points + step) - centres
    run *= STROKE / np.linalg.norm(run, axis=-1, keepdims=True)
    ends = np.stack([to_page.inverted().transform(centres + side * run) for side in (-1, 1)])
    strokes = ax.plot(ends[..., 0], ends[..., 1], color="C3", linewidth=2, zorder=3)
    strokes[0].set_label("measured slope")


def draw_design(ax: Axes, view: View) -> None:
    """On a plane: the points, an arrow for each gradient, and a stroke along each other ray."""
    data, shown = view.data, view.distances.argsort(stable=True)[:MAX_POINTS].sort().values
    points, slopes = data.points[shown], data.gradients()[shown][:, view.axes]
    has_arrow = slopes.isfinite().all(-1)
    name = "data" if view.visible[shown].all() else "data, projected"
    name = name if len(shown) == len(data.points) else f"{len(shown)} of the points"
    ax.plot(*arrays(*points[:, view.axes].mT), "o", c="w", mec="k", ms=4, label=name, zorder=4)
    if has_arrow.any():
        uphill = normalize(slopes * view.widths(points), dim=-1, eps=1e-300)[has_arrow]
        style: dict = {"width": 0.005, "scale": 1 / ARROW, "scale_units": "width"}
        ax.quiver(
            *arrays(*points[has_arrow][:, view.axes].mT, *uphill.mT),
            zorder=3,
            path_effects=OUTLINE,
            **style,
        )
        ax.plot([], [], "k", marker="$→$", ms=12, mew=0.3, ls="", label="gradient")
    in_arrow = torch.isin(data.point, shown[has_arrow]) & (data.axes >= 0)
    _draw_rays(ax, view, torch.isin(data.point, shown) & ~in_arrow)


def draw_groups(
    ax: Axes, view: View, model: MultiSubmodel, height: Callable[[Tensor], Tensor]
) -> None:
    """On a line: the points in view, in their groups' colours."""
    points = view.data.points[view.visible]
    colours = [f"C{k}" for k in model.method.labels.to(view.visible.device)[view.visible].tolist()]
    along, heights = arrays(points[:, view.axes], height(points))
    ax.scatter(along, heights, c=colours, edgecolors="k", zorder=3)


def _draw_rays(ax: Axes, view: View, rows: Tensor) -> None:
    data = view.data
    row, slot = ((data.directions != NO_RAY) & rows[:, None]).nonzero().mT
    axes = torch.arange(data.dim, device=row.device)
    on_axes = (axes[:, None] == axes[view.axes]).to(data.points)
    rays = torch.cat([on_axes, data.rays[:, view.axes]])[data.directions[row, slot]]
    if rays.any():
        widths = view.widths(points := data.points[data.point[row]])
        starts, steps = points[:, view.axes], STROKE * widths * normalize(rays / widths, dim=-1)
        strokes = torch.stack([starts - steps, starts + steps, torch.nan * steps], 1)
        ax.plot(
            *arrays(*strokes.unbind(-1)), "k", lw=1, path_effects=OUTLINE, label="other derivative"
        )
