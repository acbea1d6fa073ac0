"""A scikit-learn regressor that takes gradients."""

import copy
import warnings
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data

from .arguments.arrays import ArrayLike
from .arguments.categories import CategoryNames, categories_in, with_codes
from .arguments.labels import labels_of, matched
from .diagnostics import check_gradients, is_checkable
from .fitting import fit
from .models import DerivativeGP, MultiOutputGP
from .models.base import DerivativeModel
from .models.multi_output import outputs_of

SCALERS = StandardScaler, MinMaxScaler, MaxAbsScaler, RobustScaler
IN_A_PIPELINE = (
    "A Pipeline transforms X but not grad, which is then in the wrong units. Remove the scaler: "
    "the model scales its inputs itself."
)


class DerivativeGPRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """`DerivativeGP` and `fit` as an estimator. The arguments are theirs, apart from `alpha`.

    Args:
        alpha: The known variance of the values' noise: a number, or one for each row.

    Attributes:
        model_: The fitted `DerivativeGP`, or the `MultiOutputGP` of several targets.
        report_: What `fit` gave.
    """

    __metadata_request__fit: ClassVar = {"grad": True}
    # As a pickle of release 0.2 lacks them.
    alpha: ArrayLike = None
    _categories: CategoryNames = {}  # noqa: RUF012

    def __init__(
        self,
        *,
        alpha: ArrayLike = None,
        cat_dims: tuple[int, ...] = (),
        fidelity_dim: int | None = None,
        covar_module: Any = None,
        mean_module: Any = None,
        noise: str = "auto",
        warp: str | None = "auto",
        output_warp: str | None = "auto",
        normalize: bool | str = True,
        solver: str = "cholesky",
        consider: tuple[str, ...] | None = None,
    ) -> None:
        self.alpha, self.cat_dims, self.fidelity_dim = alpha, cat_dims, fidelity_dim
        self.covar_module, self.mean_module = covar_module, mean_module
        self.noise, self.warp, self.output_warp = noise, warp, output_warp
        self.normalize, self.solver, self.consider = normalize, solver, consider

    def fit(self, X: ArrayLike, y: ArrayLike, grad: ArrayLike = None) -> Self:
        """Fit to points `(n, d)`, values `(n,)` and gradients `(n, d)`, in the units of X and y.

        For m targets, the values are `(n, m)` and the gradients `(n, m, d)`.
        """
        labels, options = labels_of(X), copy.deepcopy(self.get_params(deep=False))
        alpha, consider = options.pop("alpha"), options.pop("consider")
        y, grad = matched(y, "y", labels), matched(grad, "grad", labels, per_input=True)
        self._categories = categories_in(X)
        coded = with_codes(X, self._categories)
        array, y = validate_data(
            self, coded, y, y_numeric=True, multi_output=True, dtype=np.float64
        )
        points = X if labels.columns else array
        if y.size == len(y):
            model: Any = DerivativeGP(points, y, alpha, grad=grad, **options)
        else:
            alpha = np.reshape(alpha, (-1, 1)) if np.ndim(alpha) == 1 else alpha
            model = MultiOutputGP(points, y, alpha, grad=grad, **options)
        scaler = None if grad is None else _scaler_of(array)
        for each in outputs_of(model) if scaler else ():
            _check_units(each, scaler)
        self.model_, self.report_ = model, fit(model, consider=consider, progress=False)
        if any(report.distrusted_inputs for report in np.ravel(self.report_)) and not scaler:
            warnings.warn(f"Was X scaled or transformed? {IN_A_PIPELINE}", stacklevel=2)
        return self

    def predict(self, X: ArrayLike, return_std: bool = False) -> NDArray | tuple[NDArray, NDArray]:
        """The mean at `(n, d)` points, and perhaps the standard deviation; `(n,)` or `(n, m)`."""
        points = self._points(X)
        return self.model_.predict(points, return_std=return_std)

    def sample_y(self, X: ArrayLike, n_samples: int = 1, random_state: Any = 0) -> NDArray:
        """Joint draws from the posterior, `(n, n_samples)` or `(n, m, n_samples)`."""
        points, rng, draws = self._points(X), check_random_state(random_state), []
        for model in outputs_of(self.model_):
            base = torch.from_numpy(rng.normal(size=(n_samples, len(points))))
            draws.append(model.posterior(points).rsample_from_base_samples(base.shape[:1], base))
        found = torch.cat(draws, -1).movedim(0, -1).numpy()
        return found if len(draws) > 1 else found[:, 0]

    def _points(self, X: ArrayLike) -> NDArray:
        check_is_fitted(self)
        coded = with_codes(X, self._categories)
        return validate_data(self, coded, reset=False, dtype=np.float64)


def _scaler_of(X: NDArray) -> str | None:
    """The name of a scaler that would leave `X` as it is, and so may have made it."""
    unchanged = (s for s in SCALERS if len(X) > 2 and np.allclose(s().fit_transform(X), X, 0, 1e-6))
    return next((scaler.__name__ for scaler in unchanged), None)


def _check_units(model: DerivativeModel, scaler: str | None) -> None:
    if not is_checkable(model.data):
        return
    check, seems = check_gradients(model), f"X looks like the output of a {scaler}"
    if check.problems:
        raise ValueError(f"{seems}, and grad disagrees with y. {IN_A_PIPELINE}\n{check}")
    if check.undecided:
        warnings.warn(f"{seems}, and y cannot confirm grad. {IN_A_PIPELINE}", stacklevel=3)
