"""A success is a minimum, whatever the units, the constraints and the simulator's flaws."""

import sys

import numpy as np
import pytest
import scipy.optimize
from scipy.optimize import LinearConstraint, NonlinearConstraint, rosen, rosen_der

from benchmarks import cutest
from gpytorch_degp.optimize import minimize

START = [-1.2, 1.0]
ON_SPHERE = {"type": "eq", "fun": lambda x: x @ x - 1, "jac": lambda x: 2 * x}


def rosenbrock(x):
    return rosen(x), rosen_der(x)


def bowl(x):
    return ((x - 0.3) ** 2).sum(), 2 * (x - 0.3)


def lumpy(x):
    weights = np.arange(1, len(x) + 1)
    return 5 + weights @ np.cosh(x - 0.3), weights * np.sinh(x - 0.3)


@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("OSBORNEA", 5.46489e-5),  # the first step overflows
        ("BOXBODLS", 1168.009),  # a plateau
        ("RAT42LS", 8.056523),
        ("ECKERLE4LS", 1.463589e-3),
        ("MISRA1ALS", 0.1245514),  # the inputs' scales differ by a million
        ("HATFLDB", 5.572809e-3),  # singular at a bound
        ("HS61", -143.6461),  # a singular Jacobian
        ("HS72", 727.6794),
    ],
)
def test_cutest_problems_reach_their_published_minima(name, least):
    run = (case := cutest.Case(name)).run("ours")
    assert run.success and case.problem.maxcv(run.x) <= cutest.ACCURACY
    assert case.problem.fun(run.x) == pytest.approx(least, rel=1e-5)


def test_a_pole_at_a_bound():
    result = minimize(lambda x: (x + 4 / x, 1 - 4 / x**2), [30], bounds=[(1e-6, None)])
    assert result.success and result.x == pytest.approx(2) and result.nfev < 25


@pytest.mark.parametrize("limit", [1e5, 1e6, 1e30, sys.float_info.max])
def test_huge_bounds_are_the_same_as_none(limit):
    found = minimize(rosenbrock, START, bounds=[(-limit, limit)])
    np.testing.assert_array_equal(found.history.X, minimize(rosenbrock, START).history.X)


def test_the_origin_does_not_matter():
    moved = minimize(lambda x: lumpy(x - 1000), np.full(3, 1002.0)).history.X[:6] - 1000
    np.testing.assert_allclose(moved, minimize(lumpy, np.full(3, 2.0)).history.X[:6], atol=1e-4)


@pytest.mark.parametrize("is_stated", [False, True])
def test_each_input_finds_its_own_scale(is_stated):
    units = np.array([1e-4, 1, 1e5])

    def fun(x):
        value, slope = lumpy(x / units)
        return value, slope / units

    with np.errstate(over="ignore"):
        result = minimize(fun, 2 * units, x_scale=units if is_stated else None)
    assert result.success and result.nfev < (15 if is_stated else 70)
    np.testing.assert_allclose(result.x / units, 0.3, atol=1e-4)


def test_redundant_equalities():
    result = minimize(bowl, [1, 0.2, -0.5], constraints=[ON_SPHERE, ON_SPHERE])
    assert result.success and result.fun == pytest.approx((1 - 0.3 * 3**0.5) ** 2)
    np.testing.assert_allclose(result.jac, 2 * result.x * result.multipliers.sum(), atol=1e-6)


def test_a_balanced_transport_problem_never_leaves_its_linear_constraints():
    costs, totals = np.array([4, 6, 9, 5, 3, 8.0]), [30, 50, 20, 35, 25]
    A = np.vstack([np.kron(np.eye(2), np.ones(3)), np.tile(np.eye(3), 2)])
    given = {"bounds": [(0, None)], "constraints": LinearConstraint(A, totals, totals)}
    result = minimize(lambda x: (costs @ x, costs), np.ones(6), **given)
    assert result.success
    assert result.fun == pytest.approx(scipy.optimize.linprog(costs, A_eq=A, b_eq=totals).fun)
    assert np.abs(result.history.X @ A.T - totals).max() < 1e-9


def test_multipliers_are_the_rates_at_which_the_minimum_follows_the_limits():
    def solved(limits):
        sphere = NonlinearConstraint(lambda x: x @ x, limits[0], 9, jac=lambda x: 2 * x)
        planes = LinearConstraint([[1, -1, 0], [0, 0, 1]], -5, limits[1:])
        return minimize(lumpy, [0.0, 1, 1], constraints=[sphere, planes])

    limits = np.array([2, -0.9, 4])
    rates = [(solved(limits + h).fun - solved(limits - h).fun) / 2e-4 for h in 1e-4 * np.eye(3)]
    np.testing.assert_allclose((result := solved(limits)).multipliers, rates, atol=1e-5)
    assert result.optimality < 1e-6 and rates[0] > 0 > rates[1]


@pytest.mark.parametrize("search", ["local", "global"])
def test_keep_feasible(search):
    disc = NonlinearConstraint(lambda x: x @ x, 0, 1, jac=lambda x: 2 * x, keep_feasible=True)
    given = {"bounds": [(-2, 2)], "constraints": disc, "max_evaluations": 24}
    result = minimize(rosenbrock, [-0.5, 0], search=search, **given)
    assert (result.history.X**2).sum(-1).max() <= 1
    assert result.success and result.fun == pytest.approx(0.0456748, rel=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_noisy_values_with_exact_gradients(seed):
    rng = np.random.default_rng(seed)
    result = minimize(lambda x: (rosen(x) + 0.01 * rng.normal(), rosen_der(x)), START)
    assert result.success and "objective has noise" in result.message and result.nfev < 70
    np.testing.assert_allclose(result.x, 1, atol=1e-4)


FLAWS = {
    "relative": lambda value, slope, rng: (value, slope * (1 + 0.01 * rng.normal(size=4))),
    "noisy": lambda value, slope, rng: (value, slope + 0.01 * rng.normal(size=4)),
    "biased": lambda value, slope, rng: (value, slope + 0.01),
    "values": lambda value, slope, rng: (value + 1e-5 * rng.normal(), slope),
    "both": lambda value, slope, rng: (
        value + 1e-5 * rng.normal(),
        slope + 1e-3 * rng.normal(size=4),
    ),
    "rippled": lambda value, slope, rng: (value + 1e-5 * np.sin(1e6 * slope.sum()), slope),
    "single": lambda value, slope, rng: (np.float32(value), np.float32(slope)),
    "missing": lambda value, slope, rng: (value, slope * (np.nan if rng.random() < 0.2 else 1)),
    "crashing": lambda value, slope, rng: (np.nan if rng.random() < 0.2 else value, slope),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("flaw", FLAWS)
def test_a_flawed_simulator_stops_with_success(flaw, seed):
    rng = np.random.default_rng(seed)
    result = minimize(lambda x: FLAWS[flaw](*lumpy(x), rng), [2, -1, 1.5, -0.5])
    assert result.success and result.nfev < 90, result.message
    np.testing.assert_allclose(result.x, 0.3, atol=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_constraint(seed):
    rng = np.random.default_rng(seed)
    noisy = ON_SPHERE | {"fun": lambda x: x @ x - 1 + 1e-4 * rng.normal()}
    result = minimize(bowl, [1, 0.2, -0.5], constraints=noisy)
    assert result.success and result.nfev < 50
    np.testing.assert_allclose(result.x, 3**-0.5, atol=1e-3)


@pytest.mark.parametrize("run", [0, 2, 4, 6, 7])
def test_one_unconverged_run_is_not_the_optimum(run):
    calls = []

    def fun(x):
        calls.append(x)
        return lumpy(x)[0] * (0.8 if len(calls) == run + 1 else 1), lumpy(x)[1]

    result = minimize(fun, [1, -0.2, 0.8, 0.9])
    assert result.success and result.fun == pytest.approx(15)
    assert result.history.y[run] > 15 or f"Run {run} is doubted" in result.message


@pytest.mark.parametrize("offset", [[-8, -8], [3, -3]])
def test_wrong_gradients_are_no_success(offset):
    result = minimize(lambda x: (lumpy(x)[0], lumpy(x)[1] + offset), [2, 1.5])
    assert (result.success, result.status) == (False, 4) and "contradict" in result.message


@pytest.mark.parametrize("unit", [1e-3, 1e3])
@pytest.mark.parametrize("mistake", [np.negative, np.flip])
def test_a_mistake_that_shrinks_with_the_gradient_is_no_noise(mistake, unit):
    result = minimize(lambda x: (unit * rosen(x), unit * mistake(rosen_der(x))), [-1.2, 1, 0.5])
    assert (result.success, result.status) == (False, 4) and "contradict" in result.message


@pytest.mark.parametrize("start", [-3, 4])
def test_a_slope_that_was_left_at_zero_is_no_success(start):
    result = minimize(lambda x: (((x - 1) ** 2).sum(), 2 * (x - 1) * [0, 1]), [start, 2])
    assert (result.success, result.status) == (False, 4) and "contradict" in result.message


def test_nor_is_it_when_the_evaluations_run_out_before_it_is_checked():
    def fun(x):
        return np.cosh(x - 1).sum(), np.sinh(x - 1) * [0, 1]

    needed = minimize(fun, [-1, 2]).nfev
    results = [minimize(fun, [-1, 2], max_evaluations=most) for most in range(1, needed + 1)]
    assert not any(result.success for result in results)
    assert any("need checking" in result.message for result in results)


def exponentials(x):
    own, shared = np.exp(3 * x), np.exp(-2 * x.sum())
    return own.sum() + shared, 3 * own - 2 * shared


@pytest.mark.parametrize("factor", [-1, 0])
@pytest.mark.parametrize("entry", [0, -1])
@pytest.mark.parametrize(
    ("f", "start"), [(rosenbrock, [-1.2, 1, -1.2, 1]), (exponentials, [0.05, 1.8, -1.4])]
)
def test_a_steep_start_does_not_excuse_one_wrong_entry(f, start, entry, factor):
    def fun(x):
        value, slope = f(x)
        slope[entry] *= factor
        return value, slope

    assert not minimize(fun, start, max_evaluations=60).success


def test_a_function_with_no_minimum_is_no_success():
    assert not minimize(lambda x: (x.sum(), np.ones(2)), [0, 0], max_evaluations=300).success


def test_a_global_search_says_whether_its_best_point_is_a_minimum():
    result = minimize(rosenbrock, START, bounds=[(-2, 2)], max_evaluations=6)
    assert (result.success, result.status) == (False, 1)
    assert result.optimality == np.abs(result.jac).max()


def test_tolerances_and_the_longest_step():
    start, whole = np.full(4, 2.0), minimize(lumpy, np.full(4, 2.0))
    rough = minimize(lumpy, start, tol=1e-3)
    assert rough.success and rough.nfev < whole.nfev and rough.fun < 15 + 1e-3
    rough = minimize(lumpy, start, gtol=1e-2)
    assert rough.success and rough.nfev < whole.nfev and rough.optimality < 1e-2
    rough = minimize(lumpy, start, constraints=ON_SPHERE, gtol=0.1, constraint_tol=1e-2)
    assert rough.success and 1e-6 < rough.maxcv < 1e-2
    X = minimize(lumpy, start, max_step=0.2).history.X
    assert max(np.linalg.norm(X[:k] - X[k], axis=-1).min() for k in range(1, len(X))) < 0.2 + 1e-9


def test_scipys_conventions():
    assert minimize(rosenbrock, START, options={"maxiter": 3}).nfev == 3
    assert minimize(bowl, [1, 1], constraints=ON_SPHERE | {"type": "INEQ"}).success
    fixed = minimize(bowl, [0, 0], bounds=[(1, 1), (2, 2)])
    assert fixed.success and fixed.nfev == 1 and fixed.x.tolist() == [1, 2]
    with pytest.raises(StopIteration):
        minimize(lambda x: next(iter(())), START)


@pytest.mark.parametrize("bounds", [None, [(-3, 3)] * 2])
def test_a_symmetric_start_does_not_end_at_the_saddle(bounds):
    def wells(x):
        along, across = x.sum() - 1, x[0] - x[1]
        slope = 2 * along + 4 * across * (across**2 - 1) * np.array([1, -1])
        return along**2 + (across**2 - 1) ** 2, slope

    result = minimize(wells, [2.0, 2.0], bounds=bounds, search="local")
    assert result.success and result.fun < 1e-10


@pytest.mark.parametrize("side", [1, -1])
def test_a_minimum_close_to_a_pole(side):
    def steep(x):
        gap = side * (x - 5)
        return (gap + 1e-4 / gap).sum(), side * (1 - 1e-4 / gap**2)

    bounds = [sorted([5 + side * 1e-9, 5 + side * 4])] * 3
    result = minimize(steep, 5 + side * np.array([1, 2, 3]), bounds=bounds, search="local")
    assert result.success and result.fun == pytest.approx(0.06) and result.nfev < 50
