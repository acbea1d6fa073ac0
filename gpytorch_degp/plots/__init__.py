"""Pictures of what a model believes. Each takes and returns axes. Needs the `plot` extra.

Axes carry the names of the data's columns, and are logarithmic where the model or the design is.

For a `MultiOutputGP`, `output=` picks one output by name or number. Without it, each output gets
its own axes, and `ax` and `truth` hold one for each.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm
from matplotlib.ticker import LogLocator
from torch import Tensor

from ..arguments.arrays import ArrayLike
from ..data.observations import observe
from ..models import FieldGP, MultiSubmodel
from ..models.base import DerivativeModel
from ..models.posterior import Posterior
from ..operators import Operator, Partial
from ..validation import Z_95, leave_one_out
from .marks import draw_design, draw_groups, draw_slopes
from .outputs import per_output
from .style import add_legend, arrays, axes_for, set_title
from .view import Bounds, View, label_of, output_scale

__all__ = [
    "plot_field",
    "plot_leave_one_out",
    "plot_slice",
    "plot_submodels",
    "plot_surface",
    "plot_weights",
]

Truth = Callable[[Tensor], Tensor]

VALUE = Partial()
CURVE_POINTS, GRID_POINTS = 400, 60
LEVELS, TAILS = 20, [0.025, 0.975]
LOG_REACH = 100


@per_output
def plot_slice(
    model: DerivativeModel,
    operator: Operator = VALUE,
    *,
    axis: int | str = 0,
    at: ArrayLike = None,
    bounds: Bounds | None = None,
    truth: Truth | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The mean and 95% band of `operator` along one input, with the data on that line.

    Where the next derivative along the line was measured, a short stroke marks its slope.

    Args:
        axis: The input that varies, by number or name.
        at: A point `(d,)` that fixes the other inputs. By default, the most central data point.
        bounds: The range of the input. By default, a little more than the data's.
        truth: f as a torch function of `(n, d)`, to draw beside the model.
        ax: Where to draw. By default, a new figure.
    """
    view, ax = View(model, [axis], at, [bounds]), axes_for(ax)
    (axis,) = view.axes
    X = _line(ax, view, label_of(operator, model), output_scale(model, operator))
    _band(ax, X[:, axis], model.posterior(X, operators=operator), "C0", "mean, 95% band")
    if truth is not None:
        (true,) = observe(truth, X, operator)
        ax.plot(*arrays(X[:, axis], true.values), "k--", linewidth=1, label="truth")
    _keep_near_data(ax, model)
    if isinstance(operator, Partial):
        points, values = view.measured(operator)
        if len(points):
            ax.plot(*arrays(points[:, axis], values), "ko", markersize=4, label="data", zorder=4)
        points, slopes = view.measured(Partial(*operator.axes, axis))
        if len(points):
            heights = model.posterior(points, operators=operator).mean
            draw_slopes(ax, points[:, axis], heights, slopes)
    add_legend(ax)
    return ax


@per_output
def plot_surface(
    model: DerivativeModel,
    show: Literal["mean", "std", "error"] = "mean",
    operator: Operator = VALUE,
    *,
    axes: tuple[int | str, int | str] = (0, 1),
    at: ArrayLike = None,
    bounds: tuple[Bounds, Bounds] | None = None,
    truth: Truth | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A map over two inputs, with the data projected onto it.

    An arrow shows which way f rises at a point, and a stroke the ray of any other derivative.

    Args:
        show: The mean, the standard deviation, or the mean less `truth`.
        axes: The two inputs that vary. The other arguments are as for `plot_slice`.
    """
    if show not in ("mean", "std", "error") or (show == "error" and truth is None):
        raise ValueError(f'show is {show!r}; expected "mean", "std", or "error" with truth=f.')
    view, label, ax = View(model, list(axes), at, bounds), label_of(operator, model), axes_for(ax)
    X = view.grid(GRID_POINTS)
    posterior = model.posterior(X, operators=operator)
    field = (posterior.variance.sqrt() if show == "std" else posterior.mean)[:, 0]
    if show == "error" and truth is not None:
        field = field - observe(truth, X, operator)[0].values
    colours = {"mean": "viridis", "std": "Purples", "error": "RdBu_r"}[show]
    tables = [a.reshape(GRID_POINTS, -1) for a in arrays(*X[:, view.axes].mT, field)]
    norm: Any = CenteredNorm() if show == "error" else None
    levels: Any = LEVELS
    if show != "error" and output_scale(model, operator) == "log" and 0 < field.min() < field.max():
        norm, levels = LogNorm(), np.geomspace(tables[2].min(), tables[2].max(), LEVELS + 1)
    filled = ax.contourf(*tables, levels, cmap=colours, norm=norm)
    words = {"mean": "mean", "std": "standard deviation", "error": "error"}[show]
    bar = ax.figure.colorbar(filled, ax.inset_axes((1.04, 0, 0.05, 1)))
    if isinstance(norm, LogNorm):
        bar.set_ticks(LogLocator())
    (x, y), (x_scale, y_scale) = view.axes, view.scales
    ax.set(xlabel=view.name(x), xscale=x_scale, ylabel=view.name(y), yscale=y_scale, box_aspect=1)
    draw_design(ax, view)
    ax.set(xlim=view.limits[0], ylim=view.limits[1])
    set_title(ax, f"{words} of {label}", view.held())
    add_legend(ax)
    return ax


def plot_field(
    model: FieldGP,
    at: ArrayLike,
    operator: Operator = VALUE,
    *,
    positions: ArrayLike = None,
    outputs: Any = slice(None),
    truth: ArrayLike = None,
    ax: Axes | None = None,
) -> Axes:
    """The field that is predicted at one point, as a curve with its 95% band.

    Args:
        at: The point, `(d,)`.
        operator: What to draw of the field, such as its slope along an input.
        positions: Where each output lies, `(m,)`. By default, the outputs' labels if those are
            numbers, and otherwise their order.
        outputs: The numbers of those to draw, or a slice or a mask, such as for one line of a mesh.
        truth: The true field, `(m,)`, to draw beside it.
    """
    mean, std = model.predict(at, operator, return_std=True)
    if len(mean) != 1:
        raise ValueError(f"at has {len(mean)} points; expected one, of shape (d,).")
    are_numbers = model.outputs and all(isinstance(label, Real) for label in model.outputs)
    default = model.outputs if are_numbers else range(model.num_outputs)
    ax, x = axes_for(ax), np.asarray(default if positions is None else positions)[outputs]
    order, mean, reach = x.argsort(), mean[0, outputs, 0], Z_95 * std[0, outputs, 0]
    ax.plot(x[order], mean[order], label="mean, 95% band")
    ax.fill_between(x[order], (mean - reach)[order], (mean + reach)[order], alpha=0.25)
    if truth is not None:
        ax.plot(x[order], np.ravel(truth)[outputs][order], "k--", linewidth=1, label="truth")
    xlabel = "position" if are_numbers or positions is not None else "output"
    ax.set(xlabel=xlabel, ylabel=label_of(operator, model.guide))
    add_legend(ax)
    return ax


def plot_submodels(
    model: MultiSubmodel,
    operator: Operator = VALUE,
    *,
    axis: int | str = 0,
    at: ArrayLike = None,
    bounds: Bounds | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each submodel's mean and 95% band, and the ensemble's mean. Arguments as for `plot_slice`."""
    view, ax = View(model, [axis], at, [bounds]), axes_for(ax)
    (axis,) = view.axes
    X = _line(ax, view, label_of(operator, model), output_scale(model, operator))
    for k, posterior in enumerate(model.submodel_posteriors(X, operator)):
        _band(ax, X[:, axis], posterior, f"C{k}", f"submodel {k}")
    mean = model.posterior(X, operators=operator).mean[:, 0]
    ax.plot(*arrays(X[:, axis], mean), "k", linewidth=1, label="ensemble")
    _keep_near_data(ax, model)
    draw_groups(ax, view, model, lambda points: model.posterior(points, operators=operator).mean)
    add_legend(ax)
    return ax


def plot_weights(
    model: MultiSubmodel,
    *,
    axis: int | str = 0,
    at: ArrayLike = None,
    bounds: Bounds | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each submodel's weight along one input. The arguments are as for `plot_slice`."""
    view, ax = View(model, [axis], at, [bounds]), axes_for(ax)
    (axis,) = view.axes
    X = _line(ax, view, "weight", "linear")
    for k, weight in enumerate(model.weights(X).unbind(-1)):
        ax.plot(*arrays(X[:, axis], weight), color=f"C{k}", label=f"submodel {k}")
    draw_groups(ax, view, model, lambda points: model.weights(points).amax(-1))
    add_legend(ax)
    return ax


@per_output
def plot_leave_one_out(model: DerivativeModel, *, ax: Axes | None = None) -> Axes:
    """Each value against its prediction, and 95% interval, without that point's data."""
    result, ax = leave_one_out(model), axes_for(ax)
    observed, mean, reach = arrays(result.observed, result.mean, Z_95 * result.variance.sqrt())
    ends, scale = [observed.min(), observed.max()], output_scale(model, VALUE)
    ax.errorbar(observed, mean, reach, fmt="o", markersize=4, elinewidth=1)
    ax.plot(ends, ends, color="grey", linewidth=1, zorder=1)
    name = label_of(VALUE, model)
    ax.set(xlabel=f"observed {name}", ylabel="predicted without its point")
    ax.set(xscale=scale, yscale=scale)
    set_title(ax, f"RMSE {result.rmse:.3g}; {result.coverage:.0%} inside 95% intervals")
    return ax


def _line(ax: Axes, view: View, label: str, scale: str) -> Tensor:
    """The points of a slice, for which `ax` is made ready."""
    ax.set(xlabel=view.name(view.axes[0]), xscale=view.scales[0], ylabel=label, yscale=scale)
    set_title(ax, view.held())
    return view.grid(CURVE_POINTS)


def _keep_near_data(ax: Axes, model: DerivativeModel) -> None:
    """Far from the data, a band on a logarithmic axis can span hundreds of decades."""
    if ax.get_yscale() == "log":
        low, high = map(float, model.train_targets[model.train_targets > 0].aminmax())
        limits = ax.dataLim.intervaly.clip(low / LOG_REACH, high * LOG_REACH)
        if (limits != ax.dataLim.intervaly).any():
            ax.set_ylim(*limits)


def _band(ax: Axes, x: Tensor, posterior: Posterior, colour: str, label: str) -> None:
    along, mean, low, high = arrays(x, posterior.mean, *posterior.quantile(x.new_tensor(TAILS)))
    ax.fill_between(along, low, high, color=colour, alpha=0.2, linewidth=0)
    ax.plot(along, mean, color=colour, label=label)
