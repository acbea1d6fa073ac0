"""The plots draw the model's numbers, on the axes that they are given."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from gpytorch_degp import DerivativeGP, Directional, Partial, leave_one_out, observe, plots

from ..helpers import (
    KINDS,
    build,
    close,
    moments,
    sample,
    smooth,
    tensor,
    uniform,
    well_conditioned,
)


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    figure.canvas.draw()
    plt.close(figure)


def drawn(ax, label):
    return tensor(next(line for line in ax.lines if line.get_label() == label).get_xydata())


@KINDS
@pytest.mark.parametrize("operator", [Partial(), Partial(0, 1), Directional([1, 2])])
def test_a_slice_shows_the_mean_and_band(kind, operator, ax):
    model = well_conditioned(kind)
    assert plots.plot_slice(model, operator, axis=1, at=[0.4, 0], truth=smooth, ax=ax) is ax
    x, y = drawn(ax, "mean, 95% band").mT
    mean, std = moments(model, [[0.4, value] for value in x.tolist()], operator)[..., 0]
    close(y, mean)
    close(
        tensor(ax.collections[0].get_paths()[0].vertices[:, 1].max()),
        (mean + 1.96 * std).max(),
        1e-3,
        1e-3,
    )


def test_slope_marks_have_the_measured_slopes(ax):
    X, y, G = sample(4, 1)
    plots.plot_slice(build("full", X, y, grad=G), ax=ax)
    order = X[:, 0].argsort()
    close(drawn(ax, "data")[:, 1], y[order])
    run, rise = np.array([np.diff(line.get_data())[:, 0] for line in ax.lines[-4:]]).T
    close(tensor(rise / run), G[order, 0], rtol=1e-6)


@pytest.mark.parametrize("show", ["mean", "std", "error"])
def test_a_surface_shows_the_field_the_points_and_the_rays(show, ax):
    model = well_conditioned(d=3)
    options = {"axes": (2, 0), "at": [0, 0.5, 0], "bounds": [(0, 1), (0, 1)], "truth": smooth}
    assert plots.plot_surface(model, show, **options, ax=ax) is ax
    X = tensor([[a, 0.5, b] for a in np.linspace(0, 1, 60) for b in np.linspace(0, 1, 60)])
    mean, std = moments(model, X)[..., 0]
    field = {"mean": mean, "std": std, "error": mean - smooth(X)}[show]
    close(tensor(ax.collections[0].zmax), field.max())
    close(drawn(ax, "data, projected"), model.data.points[:, [2, 0]])
    arrows, slopes = ax.collections[1], model.data.gradients()[:, [2, 0]]
    close(tensor(np.column_stack([arrows.U, arrows.V])), slopes / slopes.norm(dim=-1, keepdim=True))
    assert "$x_{1}$=0.5" in ax.get_title()


def test_other_derivatives_are_strokes(ax):
    X, y, _ = sample(5, 2)
    plots.plot_surface(
        build("full", X, y, derivatives=observe(smooth, X, Directional([1, 2]))), ax=ax
    )
    strokes = drawn(ax, "other derivative").view(5, 3, 2)
    run, rise = (strokes[:, 1] - strokes[:, 0]).mT
    close(rise, 2 * run)


@pytest.mark.parametrize("plot", [plots.plot_slice, plots.plot_surface, plots.plot_leave_one_out])
def test_names_logarithmic_axes_and_a_legend_that_is_clear_of_the_data(plot):
    unit = uniform(12, 3).numpy()
    X = pd.DataFrame({"load": 1e4 ** unit[:, 0], "span": unit[:, 1], "depth": 2.5})
    X["metal"] = pd.Categorical(["steel"] * 12)
    ax = plot(DerivativeGP(X, (X.load * (1 + X.span)).rename("stress"), output_warp="log"))
    ax.figure.canvas.draw()
    words = ax.get_xlabel() + ax.get_ylabel() + ax.get_title()
    assert ax.get_xscale() == "log" and "stress" in words
    assert ax.get_yscale() == ("linear" if plot is plots.plot_surface else "log")
    if plot is not plots.plot_leave_one_out:
        assert ax.get_xlabel() == "load" and "depth=2.5, metal=steel" in words
        assert not ax.get_legend().get_window_extent().overlaps(ax.get_window_extent())
    plt.close(ax.figure)


def test_inputs_go_by_name(ax):
    X, y, G = sample(5, 2)
    model = DerivativeGP(pd.DataFrame(X.numpy(), columns=["load", "span"]), y, grad=G)
    x, mean = drawn(plots.plot_slice(model, axis="span", at=[0.5, 0], ax=ax), "mean, 95% band").mT
    close(mean, model.posterior([[0.5, each] for each in x.tolist()]).mean[:, 0])
    with pytest.raises(ValueError, match="or axis="):
        plots.plot_slice(model, 1, ax=ax)
    with pytest.raises(ValueError, match="operator is 1"):
        plots.plot_surface(model, "mean", 1, ax=ax)


def test_submodels_and_weights(ax):
    model = well_conditioned("ensemble", d=1, n=6)
    assert plots.plot_weights(model, ax=ax) is ax
    x, weight = drawn(ax, "submodel 2").mT
    close(weight, model.weights(x)[:, 2])
    ax.clear()
    assert plots.plot_submodels(model, Partial(0), ax=ax) is ax
    close(drawn(ax, "submodel 1")[:, 1], model.submodel_posteriors(x, Partial(0))[1].mean[:, 0])


@KINDS
def test_leave_one_out_parity(kind, ax):
    model = well_conditioned(kind)
    assert plots.plot_leave_one_out(model, ax=ax) is ax
    close(tensor(ax.containers[0][0].get_ydata().astype(float)), leave_one_out(model).mean)


def test_errors(ax):
    with pytest.raises(ValueError, match="truth"):
        plots.plot_surface(well_conditioned(), "error", ax=ax)
    with pytest.raises(ValueError, match="axis has 2; expected a column number below 2"):
        plots.plot_slice(well_conditioned(), axis=2, ax=ax)
