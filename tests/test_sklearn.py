"""`DerivativeGPRegressor`."""

import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpytorch_degp.sklearn import DerivativeGPRegressor

from .helpers import sample

X, Y, G = sample(15, 2)


# The checks are of the interface, and fit some hundred times, so the search is kept short.
PLAIN = {"warp": None, "output_warp": None, "consider": ()}


@parametrize_with_checks([DerivativeGPRegressor(**PLAIN)])
def test_the_estimator_checks(estimator, check):
    check(estimator)


def test_cross_validation_slices_the_gradients():
    frame, slopes = (pd.DataFrame(a.numpy(), columns=["a", "b"]) for a in (X, G))
    scores = [
        cross_val_score(DerivativeGPRegressor(), frame, Y.numpy(), cv=2, params=params).min()
        for params in ({"grad": slopes[["b", "a"]]}, {})
    ]
    assert scores[0] > 0.999 > scores[1]


@pytest.mark.parametrize("scaler", [StandardScaler, MinMaxScaler])
def test_raw_gradients_after_a_scaler_are_caught(scaler):
    pipeline = make_pipeline(scaler(), DerivativeGPRegressor(**PLAIN))
    with pytest.raises(ValueError, match=f"output of a {scaler.__name__}.*Pipeline"):
        pipeline.fit(10 * X.numpy(), Y.numpy(), derivativegpregressor__grad=G.numpy() / 10)


def test_gradients_that_were_scaled_too_are_taken():
    scaler = StandardScaler().fit(X.numpy())
    with warnings.catch_warnings(action="error"):
        regressor = DerivativeGPRegressor().fit(scaler.transform(X), Y, G.numpy() * scaler.scale_)
    mean, std = regressor.predict(scaler.transform(X[:3]), return_std=True)
    np.testing.assert_allclose([mean, std], [Y[:3], np.zeros(3)], atol=1e-3)


def test_several_targets_a_variance_for_each_row_and_samples():
    variances = np.linspace(0.01, 0.1, 15)
    given = X.numpy(), np.stack([Y, -2 * Y], -1), np.stack([G, -2 * G], 1)
    regressor = DerivativeGPRegressor(alpha=variances, **PLAIN).fit(*given)
    np.testing.assert_allclose(
        regressor.model_[1].measurements.tables[0].variances[:, 0], variances
    )
    mean, std = regressor.predict(X[:4] + 0.5, return_std=True)
    draws = regressor.sample_y(X[:4] + 0.5, 4000)
    assert mean.shape == std.shape == (4, 2) and draws.shape == (4, 2, 4000)
    np.testing.assert_allclose((draws.mean(-1) - mean) / std, 0, atol=0.06)
    np.testing.assert_allclose(draws.std(-1), std, rtol=0.05)


@pytest.mark.parametrize("kinds", [[7, 3, 5], ["steel", "tin", "zinc"]])
def test_a_categorical_column(kinds):
    frame = pd.DataFrame(X.numpy(), columns=["a", "b"]).assign(kind=pd.Categorical(kinds * 5))
    regressor = DerivativeGPRegressor(**PLAIN).fit(frame, Y.numpy(), G.numpy())
    assert regressor.model_.roles.categorical == (2,)
    np.testing.assert_allclose(regressor.predict(frame[:2]), Y[:2], atol=1e-3)
    assert regressor.sample_y(frame[:2], 3).shape == (2, 3)
