"""What `DerivativeGP` and `MultiSubmodel` share: the loss, the posterior and BoTorch's hooks."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.gpytorch import GPyTorchModel
from gpytorch.distributions import MultivariateNormal
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import GP
from torch import Tensor

from ..arrays import ArrayLike, as_points, in_column_order
from ..dataset import Dataset
from ..operators import Operator, as_operators
from ..rows import Rows, rows_for
from .likelihood import Likelihood
from .posterior import Posterior
from .predictors import Predictor
from .prior import Prior
from .scaling import Float64
from .summary import summary


class DerivativeModel(Float64, GP, GPyTorchModel):
    """A single-output BoTorch model of f, which can also predict any derivative of f."""

    data: Dataset
    columns: list[Any] | None
    variance_scale: Tensor
    train_inputs: Any
    train_targets: Any
    _num_outputs = 1
    _cache: tuple["_Fingerprint", Predictor] | None = None

    @property
    @abstractmethod
    def prior(self) -> Prior:
        """The kernel, mean, noise, warp and scaling, with their current hyperparameters."""

    @property
    @abstractmethod
    def marginal_likelihood(self) -> Likelihood:
        """What `loss` evaluates."""

    @abstractmethod
    def _new_predictor(self, prior: Prior) -> Predictor: ...

    def loss(self) -> Tensor:
        """The scalar that `fit` minimises, differentiable in the model's parameters.

        It is ½(rᵀK⁻¹r + log|K| + N log 2π) in scaled units, less the log prior of the
        hyperparameters.
        """
        return self.marginal_likelihood.loss(self.prior)

    def posterior(  # type: ignore[override]
        self,
        X: ArrayLike,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
        operators: Operator | Iterable[Operator] | None = None,
    ) -> Posterior:
        """The posterior of k operators at each point, in the user's units; differentiable in X.

        Args:
            X: `(..., n, d)`.
            output_indices: `None` or `[0]`.
            observation_noise: `True` adds the mean noise of the data of the same order. A tensor
                that broadcasts to `(..., n, k)` adds those variances.
            posterior_transform: Applied to the result.
            operators: By default, the value.

        Returns:
            A posterior whose `mean` and `variance` are `(..., n, k)`.
        """
        if output_indices is not None and list(output_indices) != [0]:
            raise ValueError(f"output_indices is {output_indices}; expected None or [0].")
        rows, predictor = self._rows(X, operators), self.predictor()
        noise = rows.X.new_zeros(1, 1)
        if isinstance(observation_noise, Tensor):
            noise = noise + observation_noise
        elif observation_noise:
            noise = rows.unflatten(predictor.noise(rows)) * predictor.prior.scaling.y_std**2
        posterior = Posterior(predictor, rows, noise)
        if posterior_transform is None:
            return posterior
        return posterior_transform(posterior=posterior, X=rows.X)

    def predictor(self) -> Predictor:
        """The factorised model, rebuilt whenever a hyperparameter has changed."""
        if self.training:
            self.eval()
        with torch.inference_mode(False), torch.no_grad():
            fingerprint = _Fingerprint(self)
            if self._cache is None or self._cache[0] != fingerprint:
                self._cache = None  # frees the old factor first
                frozen = self.prior.frozen(self.variance_scale)
                self._cache = fingerprint, self._new_predictor(frozen)
        return self._cache[1]

    def forward(self, X: Tensor) -> MultivariateNormal:
        """In eval mode, the posterior of the values."""
        if self.training:
            raise RuntimeError(
                "mll(model(X), y) would train on the values alone. Use fit(model), "
                "fit_gpytorch_mll(mll), or model.loss() in your own loop."
            )
        return self.posterior(X).distribution

    def custom_fit(self, mll: MarginalLogLikelihood, **_: Any) -> MarginalLogLikelihood:
        """BoTorch's hook: `fit_gpytorch_mll(mll)` calls `fit(model)`."""
        from ..fitting import fit

        fit(self)
        return mll.eval()

    def compute_custom_loss(self, mll: MarginalLogLikelihood) -> Tensor:
        """BoTorch's hook for its own optimisers: the loss per row."""
        return self.loss() / max(len(self.data), 1)

    def load_state_dict(  # type: ignore[override]
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load hyperparameters and scaling. The data stays as the model was given it."""
        return torch.nn.Module.load_state_dict(self, state_dict, strict, assign)

    def __repr__(self) -> str:
        return summary(type(self).__name__, self.data, self.prior, self._details())

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": None}

    def _details(self) -> dict[str, str]:
        return {}

    def _remember(self, predictor: Predictor) -> None:
        self._cache = _Fingerprint(self), predictor

    def _points(self, X: ArrayLike) -> Tensor:
        ordered = in_column_order(X, self.columns)
        return as_points(ordered, "X", self.data.dim, self.data.points.device).clone()

    def _rows(self, X: ArrayLike, operators: Operator | Iterable[Operator] | None) -> Rows:
        rows = rows_for(self._points(X), as_operators(operators))
        if len(rows.slots) > self.data.max_order:
            self._check_order(len(rows.slots))
        return rows

    def _check_order(self, order: int) -> None:
        self.prior.covariance.check(order, self.data.points if len(self.data) else None)


class _Fingerprint:
    """Everything that a prediction depends on. Values, since `.data` edits leave no other trace."""

    def __init__(self, model: DerivativeModel) -> None:
        self.objects = [model.data, *model.modules()]
        self.settings = [
            value
            for module in model.modules()
            for name, value in vars(module).items()
            if isinstance(value, int | float | str) and name != "training"
        ]
        tensors = [*model.parameters(), *model.buffers()]
        self.values = torch.cat([tensor.detach().flatten().double() for tensor in tensors])

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Fingerprint)
            and (self.objects, self.settings) == (other.objects, other.settings)
            and torch.equal(self.values, other.values)
        )
