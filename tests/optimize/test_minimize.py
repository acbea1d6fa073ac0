"""`minimize`, in SciPy's conventions."""

import numpy as np
import pytest
import scipy.optimize
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint, rosen, rosen_der
from scipy.stats import gmean

from benchmarks import descent
from benchmarks.designs import DESIGNS, smooth_functions
from gpytorch_degp.optimize import minimize


def rosenbrock(x):
    return rosen(x), rosen_der(x)


def bowl(x, centre=0.3):
    return ((x - centre) ** 2).sum() + np.exp(x[0] - centre) - x[0], 2 * (x - centre) + (
        np.exp(x[0] - centre) - 1
    ) * (np.arange(len(x)) == 0)


def test_it_converges_to_rounding_level_and_repeats_no_point():
    result = minimize(rosenbrock, [-1.2, 1, 0.5])
    assert result.success and result.status == 0 and result.nfev < 50
    np.testing.assert_allclose(result.x, 1, atol=1e-10)
    assert len(np.unique(result.history.X, axis=0)) == result.nfev == len(result.history.y)
    assert result.fun == result.history.y.min() == rosen(result.x)


def test_fewer_evaluations_than_scipy():
    def count(method):
        x0, functions = descent.start(6, 0), smooth_functions(6).values()
        return gmean([len(descent.values_seen(method, f, x0, 1e-8, 200)) for f in functions])

    assert count("ours") < min(0.75 * count("L-BFGS-B"), 0.9 * count("SLSQP"))


@pytest.mark.parametrize(("scale", "offset", "unit"), [(1e-9, 0, 1e4), (1e9, 1e12, 1e-5)])
def test_any_units(scale, offset, unit):
    def fun(x):
        value, slope = bowl(x / unit)
        return offset + scale * value, scale * slope / unit

    result = minimize(fun, unit * np.array([1, -1]), bounds=[(-2 * unit, 2 * unit)], search="local")
    assert result.success and result.nfev < 25
    np.testing.assert_allclose(result.x / unit, 0.3, atol=1e-6)


@pytest.mark.parametrize("search", ["local", "global"])
@pytest.mark.parametrize("unit", [1e-9, 1e12])
def test_constraints_in_any_units(unit, search):
    on_hyperbola = NonlinearConstraint(
        lambda x: unit * x.prod(), unit, np.inf, lambda x: unit * x[::-1]
    )
    options = {"bounds": [(0.1, 3)] * 2, "constraints": on_hyperbola, "max_evaluations": 14}
    result = minimize(lambda x: (x @ [1, 4], [1, 4]), [0.3, 0.2], search=search, **options)
    assert result.success
    np.testing.assert_allclose(result.x, [2, 0.5], rtol=1e-4)


def test_a_global_search_takes_the_same_points_in_any_units():
    def points(unit):
        def fun(x):
            return unit * (np.sin(5 * x) + x**2).sum(), unit * (5 * np.cos(5 * x) + 2 * x)

        return minimize(fun, [1.0, 1.0], bounds=[(-2, 2)], max_evaluations=14).history.X

    np.testing.assert_allclose(points(2.0**-40), points(1.0), atol=1e-6)


def test_noisy_gradients():
    rng = np.random.default_rng(0)
    result = minimize(
        lambda x: (bowl(x)[0], bowl(x)[1] + 0.05 * rng.normal(size=4)),
        np.ones(4),
        max_evaluations=60,
    )
    np.testing.assert_allclose(result.x, 0.3, atol=1e-4)


def test_active_bounds_and_a_fixed_input_from_a_start_outside():
    bounds = Bounds([0.5, -np.inf, 2], [1, 0, 2])
    result = minimize(bowl, [5, -3, 0], bounds=bounds)
    assert (
        result.success and ((bounds.lb <= result.history.X) & (bounds.ub >= result.history.X)).all()
    )
    np.testing.assert_allclose(result.x, [0.5, 0, 2], atol=1e-12)


@pytest.mark.parametrize("name", DESIGNS)
def test_constrained_designs_from_a_random_start(name):
    assert descent.evaluations_to_solve(DESIGNS[name], "ours", 2) < 30


def test_scipys_constraints_are_called_once_at_each_point():
    seen = []

    def circle(x):
        seen.append(x)
        return x[:2] @ x[:2]

    constraints = [
        NonlinearConstraint(circle, 2, 2, jac=lambda x: [2 * x[0], 2 * x[1], 0]),
        LinearConstraint([[1, -1, 0], [0, 1, 1]], [0.5, -np.inf], [3, 0.2]),
        {"type": "ineq", "fun": lambda x, a: a - x[2], "jac": lambda x, a: [0, 0, -1], "args": [5]},
    ]
    result = minimize(bowl, [3.0, 0.5, 0], constraints=constraints)
    np.testing.assert_array_equal(seen, result.history.X)
    expected = scipy.optimize.minimize(
        bowl, [3.0, 0.5, 0], jac=True, constraints=constraints, tol=1e-14
    )
    assert result.success and result.maxcv < 1e-6 and result.nfev < 25
    np.testing.assert_allclose(result.x, expected.x, atol=1e-5)


def test_constraints_that_cannot_be_met():
    never = {"type": "ineq", "fun": lambda x: -1 - x @ x, "jac": lambda x: -2 * x}
    result = minimize(bowl, [1.0, 1.0], constraints=never)
    assert not result.success and result.status == 2 and result.maxcv == pytest.approx(1, abs=1e-3)


def test_as_scipys_method_with_both_kinds_of_callback():
    points, options = [], {"method": minimize, "args": (0.7,)}
    result = scipy.optimize.minimize(bowl, [0, 0], jac=True, callback=points.append, **options)
    np.testing.assert_allclose([result.x, points[-1]], 0.7, atol=1e-7)

    def stop(intermediate_result):
        if intermediate_result.nfev == 3:
            raise StopIteration

    stopped = scipy.optimize.minimize(bowl, [0, 0], jac=True, callback=stop, **options)
    assert (stopped.nfev, stopped.status, stopped.success) == (3, 99, False)
    limited = scipy.optimize.minimize(
        rosen, [0, 0], (), minimize, rosen_der, options={"maxiter": 4}
    )
    assert (limited.nfev, limited.status, limited.success) == (4, 1, False)


@pytest.mark.parametrize("trouble", [KeyboardInterrupt, OSError])
def test_no_evaluation_is_lost(trouble):
    calls = []

    def fun(x):
        calls.append(x)
        if len(calls) == 5:
            raise trouble
        return rosenbrock(x)

    try:
        result = minimize(fun, [0, 0])
    except OSError as error:
        result = error.result
    assert not result.success and result.nfev == 4
    np.testing.assert_array_equal(result.optimizer.ask()[0], calls[4])


def test_failed_runs_are_avoided():
    def fun(x):
        return (
            (np.nan, None) if x[0] + x[1] < 0.5 or abs(x[0] - 1.3) < 0.1 > x[1] - 0.3 else bowl(x)
        )

    result = minimize(fun, [-1, 1], bounds=[(-1, 2), (-1, 2)], search="local", max_evaluations=40)
    assert result.history.failed[0] and result.history.failed.mean() < 0.5
    np.testing.assert_allclose(result.x, 0.3, atol=1e-6)


def test_a_global_search_leaves_the_first_basin_and_gives_a_model():
    def wells(x):
        return (x**4 - 16 * x**2 + 5 * x).sum(), 4 * x**3 - 32 * x + 5

    problem = {"x0": [3, 3], "bounds": [(-5, 5)] * 2, "max_evaluations": 16}
    assert (minimize(wells, search="local", **problem).x > 0).all()
    result = minimize(wells, **problem)
    np.testing.assert_allclose(result.x, -2.903534, atol=1e-5)
    assert result.success and result.model.predict([1, -1]) == pytest.approx(-30, abs=0.5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fun": rosen}, "no gradient"),
        ({"fun": lambda x: (1.0, [1, 2, 3])}, r"grad has shape \(3,\)"),
        ({"bounds": [(0, 1)] * 3}, "expected 2 pairs"),
        ({"bounds": [(1, 0)] * 2}, "lower ≤ upper"),
        ({"constraints": {"type": "eq", "fun": sum}}, '"jac" is a function'),
        ({"search": "wide"}, 'expected "global" or "local"'),
    ],
)
def test_errors(changes, message):
    with pytest.raises(ValueError, match=message):
        minimize(**{"fun": rosenbrock, "x0": [0, 0], **changes})
