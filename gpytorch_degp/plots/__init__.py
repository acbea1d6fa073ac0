"""Pictures of what a model believes. Each takes and returns axes. Needs the `plot` extra.

For a `MultiOutputGP`, `output=` picks one output by name or number. Without it, each output gets
its own axes, and `ax` and `truth` hold one for each.
"""

from collections.abc import Callable
from typing import Literal

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from torch import Tensor

from ..arrays import ArrayLike
from ..labels import Names
from ..models import MultiSubmodel
from ..models.base import DerivativeModel
from ..models.posterior import Posterior
from ..observations import observe
from ..operators import SUMS, Operator, Partial
from ..validation import Z_95, leave_one_out
from .outputs import per_output
from .view import Bounds, View, arrays

__all__ = ["plot_leave_one_out", "plot_slice", "plot_submodels", "plot_surface", "plot_weights"]

Truth = Callable[[Tensor], Tensor]

VALUE = Partial()
CURVE_POINTS, GRID_POINTS = 400, 60


@per_output
def plot_slice(
    model: DerivativeModel,
    operator: Operator = VALUE,
    *,
    axis: int = 0,
    at: ArrayLike = None,
    bounds: Bounds | None = None,
    truth: Truth | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The mean and 95% band of `operator` along one input, with the data on that line.

    Where the next derivative along the line was measured, a short stroke marks its slope.

    Args:
        axis: The input that varies.
        at: A point `(d,)` that fixes the other inputs. By default, the most central data point.
        bounds: The range of the input. By default, a little more than the data's.
        truth: f as a torch function of `(n, d)`, to draw beside the model.
        ax: Where to draw. By default, a new figure.
    """
    view, ax = View(model, [axis], at, [bounds]), ax or plt.subplots()[1]
    X = view.grid(CURVE_POINTS)
    _band(ax, X[:, axis], model.posterior(X, operators=operator), "C0", "mean, 95% band")
    if truth is not None:
        (true,) = observe(truth, X, operator)
        ax.plot(*arrays(X[:, axis], true.values), "k--", linewidth=1, label="truth")
    if isinstance(operator, Partial):
        points, values = view.measured(operator)
        if len(points):
            ax.plot(*arrays(points[:, axis], values), "ko", markersize=4, label="data", zorder=4)
        points, slopes = view.measured(Partial(*operator.axes, axis))
        if len(points):
            _slope_marks(ax, points[:, axis], model.posterior(points, operators=operator), slopes)
    ax.set(xlabel=view.name(axis), ylabel=_label(operator, model.columns))
    ax.legend(fontsize="x-small")
    return ax


@per_output
def plot_surface(
    model: DerivativeModel,
    show: Literal["mean", "std", "error"] = "mean",
    operator: Operator = VALUE,
    *,
    axes: tuple[int, int] = (0, 1),
    at: ArrayLike = None,
    bounds: tuple[Bounds, Bounds] | None = None,
    truth: Truth | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A map over two inputs, with the data's points and rays projected onto it.

    Args:
        show: The mean, the standard deviation, or the mean less `truth`.
        axes: The two inputs that vary. The other arguments are as for `plot_slice`.
    """
    if show not in ("mean", "std", "error") or (show == "error" and truth is None):
        raise ValueError(f'show is {show!r}; expected "mean", "std", or "error" with truth=f.')
    view, ax = View(model, list(axes), at, bounds), ax or plt.subplots()[1]
    X = view.grid(GRID_POINTS)
    posterior = model.posterior(X, operators=operator)
    field = (posterior.variance.sqrt() if show == "std" else posterior.mean)[:, 0]
    if show == "error" and truth is not None:
        field = field - observe(truth, X, operator)[0].values
    colours = {"mean": "viridis", "std": "Purples", "error": "RdBu_r"}[show]
    norm = CenteredNorm() if show == "error" else None
    filled = ax.contourf(*view.tables(X, field), 20, cmap=colours, norm=norm)
    ax.figure.colorbar(filled, ax=ax)
    view.draw_design(ax)
    ax.set_title(f"{show} of {_label(operator, model.columns)}")
    return ax


def plot_submodels(
    model: MultiSubmodel,
    operator: Operator = VALUE,
    *,
    axis: int = 0,
    at: ArrayLike = None,
    bounds: Bounds | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each submodel's mean and 95% band, and the ensemble's mean. Arguments as for `plot_slice`."""
    view, ax = View(model, [axis], at, [bounds]), ax or plt.subplots()[1]
    X = view.grid(CURVE_POINTS)
    for k, posterior in enumerate(model.submodel_posteriors(X, operator)):
        _band(ax, X[:, axis], posterior, f"C{k}", f"submodel {k}")
    mean = model.posterior(X, operators=operator).mean[:, 0]
    ax.plot(*arrays(X[:, axis], mean), "k", linewidth=1, label="ensemble")
    view.draw_groups(ax, model, lambda points: model.posterior(points, operators=operator).mean)
    ax.set(xlabel=view.name(axis), ylabel=_label(operator, model.columns))
    ax.legend(fontsize="x-small")
    return ax


def plot_weights(
    model: MultiSubmodel,
    *,
    axis: int = 0,
    at: ArrayLike = None,
    bounds: Bounds | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each submodel's weight along one input. The arguments are as for `plot_slice`."""
    view, ax = View(model, [axis], at, [bounds]), ax or plt.subplots()[1]
    X = view.grid(CURVE_POINTS)
    for k, weight in enumerate(model.weights(X).unbind(-1)):
        ax.plot(*arrays(X[:, axis], weight), color=f"C{k}", label=f"submodel {k}")
    view.draw_groups(ax, model, lambda points: model.weights(points).amax(-1))
    ax.set(xlabel=view.name(axis), ylabel="weight")
    ax.legend(fontsize="x-small")
    return ax


@per_output
def plot_leave_one_out(model: DerivativeModel, *, ax: Axes | None = None) -> Axes:
    """Each value against its prediction, and 95% interval, without that point's data."""
    result, ax = leave_one_out(model), ax or plt.subplots()[1]
    observed, mean, reach = arrays(result.observed, result.mean, Z_95 * result.variance.sqrt())
    ax.axline((observed[0], observed[0]), slope=1, color="grey", linewidth=1)
    ax.errorbar(observed, mean, reach, fmt="o", markersize=4, elinewidth=1)
    ax.set(xlabel="observed", ylabel="predicted without its point")
    ax.set_title(f"RMSE {result.rmse:.3g}; {result.coverage:.0%} inside 95% intervals")
    return ax


def _band(ax: Axes, x: Tensor, posterior: Posterior, colour: str, label: str) -> None:
    along, mean, reach = arrays(x, posterior.mean, Z_95 * posterior.variance.sqrt())
    ax.fill_between(along, mean - reach, mean + reach, color=colour, alpha=0.2, linewidth=0)
    ax.plot(along, mean, color=colour, label=label)


def _slope_marks(ax: Axes, x: Tensor, posterior: Posterior, slopes: Tensor) -> None:
    """Strokes of one length on the page, at the data's angle."""
    along, height, rise = arrays(x, posterior.mean, slopes)
    width, tall = ax.dataLim.size
    run = 0.035 / ((1 / width) ** 2 + (rise / tall) ** 2) ** 0.5
    ends = [along - run, along + run], [height - run * rise, height + run * rise]
    ax.plot(*ends, color="C3", linewidth=2, zorder=3)[0].set_label("measured slope")


def _label(operator: Operator, columns: Names) -> str:
    if operator.group == SUMS:
        return "sum of operators"
    if not isinstance(operator, Partial):
        return f"derivative of order {operator.order} along rays"
    if operator.order == 0:
        return "$f$"
    if columns:
        return f"derivative in {', '.join(str(columns[axis]) for axis in operator.axes)}"
    power = "" if operator.order == 1 else f"^{operator.order}"
    below = "".join(rf"\partial x_{{{axis}}}" for axis in operator.axes)
    return rf"$\partial{power} f/{below}$"
