"""A scikit-learn regressor that takes gradients."""

import copy
import warnings
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from sklearn.utils.validation import check_is_fitted, validate_data

from .arguments.arrays import ArrayLike
from .arguments.labels import labels_of, matched
from .diagnostics import check_gradients, is_checkable
from .fitting import fit
from .models import DerivativeGP

SCALERS = StandardScaler, MinMaxScaler, MaxAbsScaler, RobustScaler
IN_A_PIPELINE = (
    "A Pipeline transforms X but not grad, which is then in the wrong units. Remove the scaler: "
    "the model scales its inputs itself."
)


class DerivativeGPRegressor(RegressorMixin, BaseEstimator):
    """`DerivativeGP` and `fit` as an estimator. The arguments are theirs.

    Attributes:
        model_: The fitted `DerivativeGP`.
        report_: The `FitReport`.
    """

    __metadata_request__fit: ClassVar = {"grad": True}

    def __init__(
        self,
        *,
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
        self.cat_dims, self.fidelity_dim = cat_dims, fidelity_dim
        self.covar_module, self.mean_module = covar_module, mean_module
        self.noise, self.warp, self.output_warp = noise, warp, output_warp
        self.normalize, self.solver, self.consider = normalize, solver, consider

    def fit(self, X: ArrayLike, y: ArrayLike, grad: ArrayLike = None) -> Self:
        """Fit to points `(n, d)`, values `(n,)` and gradients `(n, d)`, in the units of X and y."""
        labels = labels_of(X)
        y, grad = matched(y, "y", labels), matched(grad, "grad", labels, per_input=True)
        X, y = validate_data(self, X, y, y_numeric=True, dtype=np.float64)
        options = copy.deepcopy(self.get_params(deep=False))  # a fit changes the kernel
        consider = options.pop("consider")
        model = DerivativeGP(X, y, grad=grad, **options)
        model.columns = labels.columns
        scaler = None if grad is None else _scaler_of(X)
        if scaler:
            _check_units(model, scaler)
        self.model_, self.report_ = model, fit(model, consider=consider, progress=False)
        if self.report_.distrusted_inputs and not scaler:
            warnings.warn(f"Was X scaled or transformed? {IN_A_PIPELINE}", stacklevel=2)
        return self

    def predict(self, X: ArrayLike, return_std: bool = False) -> NDArray | tuple[NDArray, NDArray]:
        """The mean at points `(n, d)`, and if `return_std` also the standard deviation; `(n,)`."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, dtype=np.float64)
        return self.model_.predict(X, return_std=return_std)


def _scaler_of(X: NDArray) -> str | None:
    """The name of a scaler that would leave `X` as it is, and so may have made it."""
    unchanged = (s for s in SCALERS if len(X) > 2 and np.allclose(s().fit_transform(X), X, 0, 1e-6))
    return next((scaler.__name__ for scaler in unchanged), None)


def _check_units(model: DerivativeGP, scaler: str) -> None:
    if not is_checkable(model.data):
        return
    check, seems = check_gradients(model), f"X looks like the output of a {scaler}"
    if check.problems:
        raise ValueError(f"{seems}, and grad disagrees with y. {IN_A_PIPELINE}\n{check}")
    if check.undecided:
        warnings.warn(f"{seems}, and y cannot confirm grad. {IN_A_PIPELINE}", stacklevel=3)
