"""Labels are matched by name, or refused, in every argument that can carry them."""

import pickle

import pandas as pd
import pytest
import torch

from gpytorch_degp import DerivativeGP, Directional, Observed, Partial, load, observe, plots, save
from gpytorch_degp.arguments.labels import slope_order
from gpytorch_degp.diagnostics import GradientCheck

from ..helpers import close, moments, normal, sample, smooth, uniform

X, Y, G = sample(8, 3)
NAMES, MIXED, RUNS = list("abc"), list("cab"), [f"run {i}" for i in range(8)]
TEST = uniform(4, 3, seed=1)


def frame(table, columns=NAMES, index=None):
    return pd.DataFrame(table.numpy(), columns=columns, index=index)


def same(model, expected):
    close(moments(model, TEST), moments(expected, TEST))


MODEL = DerivativeGP(frame(X), Y, grad=G)


def test_points_are_matched():
    test = frame(TEST)
    close(moments(MODEL, test[MIXED].iloc[1]), moments(MODEL, TEST[1]))
    close(moments(MODEL, test[MIXED].assign(y=1.0)), moments(MODEL, TEST))
    close(moments(MODEL, pd.DataFrame(TEST.numpy())), moments(MODEL, TEST))
    close(torch.tensor(MODEL.predict(test[MIXED].iloc[1])), MODEL.predict(TEST[1]))


@pytest.mark.parametrize("part", [lambda table: table, lambda table: table.iloc[0]])
def test_an_unknown_column_is_named(part):
    with pytest.raises(ValueError, match=r"lacks the columns \['c'\], and has \['C'\]"):
        MODEL.posterior(part(frame(TEST, list("Cab"))))


def test_a_missing_slope_column_is_named():
    with pytest.raises(ValueError, match=r"lacks the columns \['dy/db'\]; fill"):
        slope_order(["dy/da", "dy/dc"], "grad", ["a", "b", "c"])


@pytest.mark.parametrize("pattern", ["{}", "dy/d{}", "{}_slope", "d(cab)/d({})"])
def test_gradient_columns_are_matched(pattern):
    slopes = frame(G)[MIXED].rename(columns=pattern.format)
    same(DerivativeGP(frame(X), Y, grad=slopes), MODEL)


def test_names_that_hold_each_other_are_told_apart():
    names = ["x1", "x11", "x"]
    slopes = frame(G, [f"d{name}" for name in names]).iloc[:, [2, 0, 1]]
    same(DerivativeGP(frame(X, names), Y, grad=slopes), MODEL)


def test_unclear_gradient_columns_are_refused():
    with pytest.raises(ValueError, match=r"grad lacks the columns.*to_numpy"):
        DerivativeGP(frame(X), Y, grad=frame(G, ["g1", "g2", "g3"]))


def test_rows_are_aligned():
    variances, by_input = 0.01 * uniform(8), pd.Series([0.3, 0.1, 0.2], MIXED)
    y, var = (pd.Series(a.numpy(), RUNS).sort_values() for a in (Y, variances))
    slopes = frame(G, index=RUNS).sort_values("b")[MIXED]
    model = DerivativeGP(frame(X, index=RUNS), y, var, grad=slopes, grad_var=by_input)
    same(model, DerivativeGP(X, Y, variances, grad=G, grad_var=[[0.1, 0.2, 0.3]]))
    same(DerivativeGP(frame(X, index=RUNS), pd.Series(Y.numpy()), grad=frame(G)), MODEL)


@pytest.mark.parametrize(
    ("points", "y", "message"),
    [
        (frame(X), pd.Series(Y.numpy()).sort_values(), "train_Y has its index in another order"),
        (frame(X, index=RUNS), pd.Series(Y.numpy(), range(1, 9)), "train_Y has another index"),
        (X, pd.Series(Y.numpy()).sort_values(), "train_Y and grad have the same index in diff"),
    ],
)
def test_unclear_rows_are_refused(points, y, message):
    with pytest.raises(ValueError, match=message):
        DerivativeGP(points, y, grad=frame(G))


def test_observed_and_rays_are_matched():
    rays, values, shared = normal(4, 3), normal(4, seed=1), pd.Series([3.0, 1, 2], MIXED)
    points = frame(TEST + 0.1, index=RUNS[:4])[MIXED]
    labelled = [
        Observed(Partial(0), points, pd.Series(values.numpy(), RUNS[:4]).sort_values()),
        Observed(Directional(frame(rays, index=RUNS[:4])[MIXED][::-1]), points, values),
        Observed(Partial(), frame(TEST + 0.2)[MIXED].iloc[0], 1.0),
    ]
    plain = [
        Observed(Partial(0), TEST + 0.1, values),
        Observed(Directional(rays), TEST + 0.1, values),
        Observed(Partial(), TEST[0] + 0.2, 1.0),
    ]
    same(DerivativeGP(frame(X), Y, derivatives=labelled), DerivativeGP(X, Y, derivatives=plain))
    close(moments(MODEL, TEST, Directional(shared)), moments(MODEL, TEST, Directional([1, 2, 3])))
    with pytest.raises(ValueError, match="observe took its axes from the columns"):
        DerivativeGP(frame(X), Y, derivatives=observe(smooth, points, Partial(0)))


def test_new_data_is_matched():
    points, y, slopes = sample(3, 3, seed=5)
    labelled = MODEL.condition_on_observations(
        frame(points, index=RUNS[:3])[MIXED],
        pd.Series(y.numpy(), RUNS[:3])[::-1],
        grad=frame(slopes, index=RUNS[:3])[MIXED].add_prefix("d"),
    )
    expected = MODEL.condition_on_observations(points, y, grad=slopes)
    same(labelled, expected)
    one = MODEL.condition_on_observations(
        frame(points)[MIXED].iloc[0], y[:1], grad=frame(slopes)[MIXED].iloc[0]
    )
    same(one, MODEL.condition_on_observations(points[:1], y[:1], grad=slopes[:1]))


def test_a_state_for_other_columns_is_refused():
    for points in frame(X)[MIXED], frame(2 * X)[MIXED], X[:, [2, 0, 1]]:
        model = DerivativeGP(points, Y, grad=G[:, [2, 0, 1]])
        before = moments(model, TEST)
        with pytest.raises(ValueError, match=r"state_dict is for .*columns"):
            model.load_state_dict(MODEL.state_dict())
        close(moments(model, TEST), before)


def test_names_stay_with_the_model(tmp_path):
    save(MODEL, tmp_path / "model.pt")
    for model in load(tmp_path / "model.pt"), pickle.loads(pickle.dumps(MODEL)):
        close(moments(model, frame(TEST)[MIXED]), moments(MODEL, TEST))
        assert "inputs: a, b, c" in repr(model)
        ax = plots.plot_slice(model, Partial(2), axis=1)
        assert ax.get_xlabel() == "b" and ax.get_ylabel() == "∂$f$ / ∂c"
    assert "input 1 (b): wrong sign" in repr(GradientCheck({1: "wrong sign"}, [], NAMES))
