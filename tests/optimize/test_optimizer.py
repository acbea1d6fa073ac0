"""`ask` and `tell`."""

from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist, pdist

from gpytorch_degp.optimize import Optimizer

BOX = [(-2, 2), (0, 3)]


def waves(X):
    x, y = np.atleast_2d(X).T
    return np.sin(3 * x) + (y - 1) ** 2 + x**2 / 4, np.column_stack(
        [3 * np.cos(3 * x) + x / 2, 2 * y - 2]
    )


def told(**options):
    optimizer, X = (
        Optimizer(BOX, **options),
        np.random.default_rng(0).uniform(*np.transpose(BOX), (6, 2)),
    )
    optimizer.tell(X, *waves(X))
    return optimizer


def test_batches_pending_points_failures_and_resuming(tmp_path):
    optimizer, random_state = told(), torch.get_rng_state()
    first = optimizer.ask(3)
    optimizer.tell(first[1].round(4), np.nan)
    optimizer.tell(first[0], *waves(first[0]))
    np.testing.assert_array_equal(optimizer.pending, first[2:])
    optimizer.save(tmp_path / "state")
    second = optimizer.ask(3)
    np.testing.assert_array_equal(Optimizer.load(tmp_path / "state").ask(3), second)
    assert pdist(np.vstack([first, second])).min() > 0.005
    assert (cdist(second, first[1:]).min(-1) > 0.1).sum() >= 2  # only one is the descent's
    assert torch.get_rng_state().equal(random_state)


def test_a_file_of_format_1_still_resumes():
    optimizer = Optimizer.load(Path(__file__).parents[1] / "saved/optimizer-1.pt")
    assert len(optimizer.history) == 9 and len(optimizer.pending) == 1
    optimizer.tell(X := optimizer.pending, *waves(X))
    assert optimizer.ask(2).shape == (2, 2) and optimizer.result().fun == optimizer.history.y.min()


def test_a_descent_in_a_file_of_format_1_goes_on_where_it_was():
    optimizer = Optimizer.load(Path(__file__).parents[1] / "saved/optimizer-1-local.pt")
    optimizer.tell(X := optimizer.pending, *waves(X))
    np.testing.assert_allclose(X := optimizer.ask(), [[1.48731146, 0.99998719]], atol=1e-3)
    while len(X):
        optimizer.tell(X, *waves(X))
        X = optimizer.ask()
    assert optimizer.result().success and len(optimizer.history) < 17


def test_the_schema_has_the_whole_state(tmp_path):
    optimizer = told(search="local")
    optimizer.tell(X := optimizer.ask(), *waves(X))
    optimizer.ask(2), optimizer.save(tmp_path / "state")
    np.testing.assert_equal(plain(Optimizer.load(tmp_path / "state")), plain(optimizer))


def about_to_check():
    optimizer, rng = Optimizer(x0=[1.0, 2.0]), np.random.default_rng(0)
    while not (optimizer._search and optimizer._search.checks):
        (x,) = optimizer.ask()
        optimizer.tell(x, np.cosh(x).sum() + 1e-6 * rng.normal(), np.sinh(x))
    return optimizer


def test_a_check_whose_run_fails_is_made_again():
    counts = []
    for first in 1, np.nan:
        optimizer = about_to_check()
        X = optimizer.ask()
        assert not optimizer.result().success
        while len(X):
            optimizer.tell(X, first * np.cosh(X).sum(-1), np.sinh(X))
            X, first = optimizer.ask(), 1
        assert optimizer.result().success
        counts.append(len(optimizer.history))
    assert counts[1] == counts[0] + 1


def test_a_search_that_is_checking_its_gradients_goes_on_from_a_file(tmp_path):
    (optimizer := about_to_check()).save(tmp_path / "state")
    np.testing.assert_equal(plain(again := Optimizer.load(tmp_path / "state")), plain(optimizer))
    while len(X := again.ask()):
        again.tell(X, np.cosh(X).sum(-1), np.sinh(X))
    assert again.result().success and len(again.history) > len(optimizer.history)


def plain(thing):
    if isinstance(thing, list | tuple):
        return list(map(plain, thing))
    if is_dataclass(thing):
        return {each.name: plain(getattr(thing, each.name)) for each in fields(thing)}
    return {k: plain(v) for k, v in vars(thing).items()} if hasattr(thing, "__dict__") else thing


def test_a_local_search_in_batches_converges():
    optimizer = told(search="local")
    for _ in range(15):
        if len(X := optimizer.ask(3)):
            optimizer.tell(X[::-1], *waves(X[::-1]))
    assert optimizer.converged and np.abs(optimizer.result().jac).max() < 1e-7


def test_a_global_search_with_constraints():
    def constraints(X):
        x, y = X.T
        slopes = [[2 * x, -np.ones_like(x)], [np.ones_like(x), 0 * x]]
        return np.column_stack([x**2 + 0.5 - y, x + 1.5]), np.transpose(slopes, (2, 0, 1))

    optimizer = Optimizer(BOX, [1.8, 2.9], equalities=[0], max_evaluations=14)
    for _ in range(14):
        optimizer.tell(X := optimizer.ask(), *waves(X), *constraints(X))
    x = np.linspace(-1.5, 1.5, 100_001)
    expected = waves(np.column_stack([x, x**2 + 0.5]))[0].min()
    assert optimizer.result().fun == pytest.approx(expected, abs=1e-5)


def test_errors(tmp_path):
    optimizer = told()
    with pytest.raises(ValueError, match="grad is missing"):
        optimizer.tell([0, 0], 1.0)
    with pytest.raises(ValueError, match=r"constraints has shape \(1,\)"):
        optimizer.tell([0, 0], 1.0, [0, 0], [1.0], [[0, 0]])
    with pytest.raises(ValueError, match=r"X has shape \(3,\)"):
        optimizer.tell([0, 0, 0], 1.0, [0, 0])
    torch.save({}, tmp_path / "other")
    with pytest.raises(ValueError, match=r"not a file that Optimizer\.save wrote"):
        Optimizer.load(tmp_path / "other")
    assert len(optimizer.history) == 6
