"""`learn`, `learn_failure` and `Learner`, on functions whose answers are known."""

import numpy as np
import pytest
import torch
from scipy import stats

from gpytorch_degp import Partial, gradient
from gpytorch_degp.adaptive import Learner, learn, learn_failure
from gpytorch_degp.adaptive.choice import Chooser, Costs
from gpytorch_degp.adaptive.goals import Accuracy
from gpytorch_degp.uq.inputs import Distribution

from ..helpers import uniform, well_conditioned

SQUARE, TEST = [(0, 1), (0, 1)], uniform(500, 2, seed=3).numpy()


def wave(x):
    a, b = x
    return np.sin(3 * a) * np.exp(b), np.exp(b) * np.array([3 * np.cos(3 * a), np.sin(3 * a)])


def test_each_gain_is_the_fall_in_variance_that_conditioning_gives():
    model, inputs, rng = well_conditioned(), Distribution.of(SQUARE), np.random.default_rng(0)
    shortfall, offered = Accuracy(0).shortfall(model, inputs, rng), np.ones(3, bool)
    chooser = Chooser([model], inputs, shortfall, [], offered, Costs(), rng)
    rates, wanted = chooser._rates(TEST[:2], np.zeros((2, 3), bool))
    before = model.posterior(targets := chooser.targets.X).variance
    for x, rate in zip(TEST, rates, strict=False):
        after = model.condition_on_observations(x, [0.0], grad=[0.0, 0.0]).posterior(targets)
        assert rate == pytest.approx(float((1 - after.variance / before).sum()), rel=1e-4)
    assert wanted.all()


def test_it_stops_at_the_target_and_says_so():
    found = learn(wave, {"a": (0, 1), "b": stats.uniform()}, target=1e-3)
    truth = wave(TEST.T)[0]
    assert found.success and found.nfev < 14 and found.error <= 1e-3 and "within" in found.message
    assert np.sqrt(np.mean((found.model.predict(TEST) - truth) ** 2)) < 2e-3 * truth.std()
    assert found.model.columns == ["a", "b"] and found.plot().get_xlabel() == "runs"
    assert not learn(wave, SQUARE, max_evaluations=2).success


@pytest.mark.filterwarnings("ignore::gpytorch_degp.DistrustWarning")
def test_no_success_while_a_result_is_set_aside():
    learner, X = Learner(SQUARE, target=0.05), uniform(14, 2).numpy()
    y, G = wave(X.T)
    learner.tell(X[:11], np.where(np.arange(11) == 4, -999, y[:11]), G.T[:11])
    learner.result()
    learner.tell(X[11:], y[11:], G.T[11:])
    assert not learner.converged and "aside" in learner.result().message


def test_two_regions_of_rare_failure():
    def simulate(x):
        return x[0] ** 2 + x[1], [2 * x[0], 1]

    found = learn_failure(simulate, [stats.norm()] * 2, above=20)
    truth = stats.norm.expect(lambda b: stats.chi2.sf(20 - b, 1))
    assert found.success and found.nfev < 20 and found.history.y.max() > 20
    assert found.probability.value == pytest.approx(truth, rel=0.06)
    assert found.plot().get_ylabel() == "failure probability"


def test_costs_buy_the_slope_that_matters():
    asked = []

    def simulate(x, axes):
        asked.append(list(axes))
        return np.sin(7 * x[0]) + 0.01 * x[1:].sum(), np.array([7 * np.cos(7 * x[0]), 0.01, 0.01])[
            axes
        ]

    found = learn(simulate, [(0, 1)] * 3, 0, costs={"value": 1, "direction": 0.5}, budget=14)
    assert 14 <= found.cost == np.isfinite(found.history.y).sum() + sum(map(len, asked)) / 2
    assert sum(map(len, asked[4:])) < 2 * len(asked[4:])
    assert found.model.predict([0.5] * 3, Partial(0))[0, 0] == pytest.approx(
        7 * np.cos(3.5), rel=0.05
    )


def test_slopes_are_bought_at_earlier_points_where_values_are_dear():
    learner, X = Learner(SQUARE, costs={"value": 100, "gradient": 1}), TEST[:6]
    learner.tell(X, wave(X.T)[0], np.vstack([wave(X[0])[1], np.full((5, 2), np.nan)]))
    (x,) = learner.ask()
    assert (x == X[1:]).all(-1).any() and learner.wanted(x).tolist() == [False, True, True]
    learner.tell(x, None, wave(x)[1])
    assert learner.cost == 602


def test_batches_of_several_outputs_with_failures_go_on_from_a_file(tmp_path):
    learner = Learner([stats.Normal(mu=0.5, sigma=0.2), stats.beta(2, 2)])
    learner.tell(TEST[0], np.nan)
    X = learner.ask(5)
    values, slopes = wave(X.T)
    learner.tell(X, np.column_stack([values, X.sum(-1)]), np.stack([slopes.T, X * 0 + 1], 1))
    batch = learner.ask(3)
    assert torch.pdist(torch.tensor(batch)).min() > 0.05
    learner.save(tmp_path / "study")
    again = Learner.load(tmp_path / "study")
    np.testing.assert_allclose(again.ask(), learner.ask())
    found = again.result()
    assert len(again.pending) == 4 and not found.success and "1 of the runs" in found.message
    np.testing.assert_allclose(found.model.predict(TEST[:2], gradient(2))[:, 1], 1, atol=1e-2)


@pytest.mark.parametrize("trouble", [KeyboardInterrupt, ZeroDivisionError])
def test_no_run_is_lost(trouble):
    runs = []

    def simulate(x):
        if len(runs) == 5:
            raise trouble
        runs.append(x)
        return wave(x)[0]

    try:
        found = learn(simulate, SQUARE)
    except ZeroDivisionError as error:
        found = error.result
    assert not found.success and (runs == found.history.X).all() and len(found.learner.ask()) == 1


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Learner([(0, np.inf)]), "expected finite"),
        (lambda: Learner(SQUARE, target=-1), "target is -1"),
        (lambda: Learner(SQUARE, costs={"hessian": 1}), "costs is"),
        (lambda: Learner(SQUARE, above=0, below=1), "below less than above"),
        (lambda: Learner(SQUARE).tell([0, 0, 0], 1), "X has shape"),
        (lambda: Learner(SQUARE).wanted([0, 0]), "no pending point"),
        (lambda: learn_failure(wave, SQUARE), "both None"),
        (lambda: learn(lambda x: (1, [1, 2, 3]), SQUARE), "grad has shape"),
    ],
)
def test_errors(make, words):
    with pytest.raises(ValueError, match=words):
        make()
