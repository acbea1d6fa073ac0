"""What `DerivativeGP` and `MultiSubmodel` share: the loss, the posterior and BoTorch's hooks."""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

import numpy as np
import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.gpytorch import GPyTorchModel
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from gpytorch.mlls import ExactMarginalLogLikelihood, MarginalLogLikelihood
from gpytorch.models import GP
from numpy.typing import NDArray
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from ..arrays import ArrayLike, as_points
from ..categories import with_codes
from ..dataset import Dataset
from ..kernels.covariance import probe_at
from ..kernels.discrete import Discrete
from ..kernels.terms import Terms
from ..labels import Labels, in_column_order, labels_of
from ..observations import Table
from ..operators import Operator, Partial, as_operators
from ..rows import Rows
from ..sums import sums_for
from .bounds import FITTED_CLEARANCE, Bounds
from .columns import Roles, check_categories
from .description import description, distrust
from .fingerprint import fingerprint
from .hyperpriors import own_penalty, registered_penalty
from .inference import Inference
from .noise import Noise, RowNoise
from .outputs import OutputWarp, is_composable
from .point_mean import point_mean
from .posterior import Normal, Posterior, noise_table
from .predictors import Predictor, conditioned
from .prior import OptionalWarp, Prior
from .scaling import Float64, Scaling
from .structure import Record, Structure
from .summary import summary
from .unwarped import Unwarped


class DerivativeModel(Float64, GP, GPyTorchModel):
    """A single-output BoTorch model of f, which can also predict any derivative of f."""

    data: Dataset
    columns: list[Any] | None
    output: Any  # its name, if it has one
    covar_module: Kernel
    mean_module: Mean
    likelihood: Noise
    warp: OptionalWarp
    terms: Terms
    output_warp: OutputWarp
    chooses_output_warp: bool
    scaling: Scaling
    discrete: Discrete | None
    roles: Roles
    bounds: Sequence[Table]
    record: Record
    variance_scale: Tensor
    has_default_kernel: bool
    custom_fit: Any  # BoTorch's hook, which `fitting` supplies
    train_X: Any
    train_inputs: Any
    train_targets: Any
    _num_outputs = 1
    _cache: tuple[list[Any], Predictor] | None = None
    _trusted: tuple[Dataset, Structure, Inference] | None = None

    @property
    def structure(self) -> Structure:
        """The model's present form: its warp, its noise, and the data that it trusts."""
        noisy = tuple(self.likelihood.active.nonzero()[:, 0].tolist())
        return replace(self.record.structure, warp=self.warp.enabled, noisy=noisy)

    @property
    def prior(self) -> Prior:
        """The kernel, mean, warp, scaling and noise, with their current hyperparameters."""
        scaling, noise = self.scaling, self.likelihood
        row_noise = RowNoise(noise, scaling.span, noise.size, scaling.y_variance)
        return self.prior_for(self.structure, scaling, row_noise)

    def prior_for(self, structure: Structure, scaling: Scaling, noise: RowNoise) -> Prior:
        """The model's own modules, put together as `structure` says."""
        warp = self.warp.map if structure.warp else None
        output = self.output_warp if structure.output_warp else None
        kernel, mean, terms = self.covar_module, self.mean_module, self.terms
        return Prior(
            kernel, mean, warp, terms, structure.form, output, scaling, noise, self.discrete
        )

    @property
    def trusted_data(self) -> Dataset:
        """The data in the user's units, rescaled or left out as the structure says."""
        trust = self.record.structure.trust
        return trust.corrected(self.data).select(trust.kept(self.data)) if trust else self.data

    @property
    def inference(self) -> Inference:
        """The data that the kernel is given, and its solver."""
        structure = self.record.structure
        if self._trusted is None or self._trusted[:2] != (self.data, structure):
            how = structure.trust, self.scaling.logarithmic, structure.output_warp
            self._trusted = self.data, structure, self.inference_on_all().prepared(*how)
        return self._trusted[2]

    @abstractmethod
    def inference_on_all(self) -> Inference:
        """All the data as it was given, and its solver."""

    def calibrated_prior(self) -> Prior:
        """A frozen copy of `prior`, with the calibration that predictions have."""
        factor = self.variance_scale.clone()
        return self.prior.frozen().inflated(factor, self.record.scales_stated)

    @property
    def whole_models(self) -> list["DerivativeModel"]:
        """This model, and then the one inside it if it is an ensemble."""
        return [self]

    def clone(self) -> Self:
        """A copy with its own hyperparameters, which shares the data."""
        return copy.deepcopy(self, {id(item): item for item in self._shared()})

    def loss(self) -> Tensor:
        """The scalar that `fit` minimises, differentiable in the model's parameters.

        It is ½(rᵀK⁻¹r + log|K| + N log 2π) in scaled units, less the log prior of the
        hyperparameters.
        """
        if self.batch_shape:
            raise NotImplementedError("A model with batches of new data has no single loss.")
        prior = self.prior
        penalty = own_penalty(prior, self.has_default_kernel) + registered_penalty(self)
        return self.inference.training.negative_log_likelihood(prior) + penalty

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
                that broadcasts to `(..., n, k)`, or has one entry per point, adds those variances.
            posterior_transform: Applied to the result.
            operators: By default, the value.

        Returns:
            A posterior whose `mean` and `variance` are `(..., n, k)`.
        """
        # With a noise tensor, a model list passes the output's number in the list.
        listed = isinstance(observation_noise, Tensor) and len(output_indices or ()) == 1
        if output_indices is not None and list(output_indices) != [0] and not listed:
            raise ValueError(f"output_indices is {output_indices}; expected None or [0].")
        rows, predictor = self._rows(X, operators), self.predictor()
        noise = rows.X.new_zeros(1, 1)
        if isinstance(observation_noise, Tensor):
            noise = noise + noise_table(observation_noise, rows)
        elif observation_noise:
            noise = rows.unflatten(predictor.noise(rows, stated_too=True)) * predictor.unit**2
        posterior = Posterior(predictor, rows, noise)
        if posterior_transform is None:
            return posterior
        return posterior_transform(posterior=posterior, X=rows.X)

    def predict(
        self,
        X: ArrayLike,
        operators: Operator | Iterable[Operator] | None = None,
        return_std: bool = False,
    ) -> NDArray | tuple[NDArray, NDArray]:
        """The posterior mean as a NumPy array, and if `return_std` also the standard deviation.

        Args:
            X: `(n, d)`, or one point, `(d,)`.
            operators: By default, the value.

        Returns:
            Arrays of shape `(n,)`, or `(n, k)` with k `operators`.
        """
        listed = None if operators is None else as_operators(operators)
        if not return_std and (quick := self._at_one_point(X, listed)) is not None:
            return quick
        with torch.no_grad():
            posterior = self.posterior(X, operators=listed)
            tables = [posterior.mean, *([posterior.variance.sqrt()] if return_std else [])]
        mean, *std = ((t[..., 0] if listed is None else t).cpu().numpy() for t in tables)
        return (mean, std[0]) if return_std else mean

    def predictor(self) -> Predictor:
        """The factorised model, rebuilt whenever a hyperparameter has changed."""
        if self.training:
            self.eval()
        # The result is kept, so it must not belong to any mode or transform of the caller's.
        with temporarily_clear_interpreter_stack(), torch.inference_mode(False), torch.no_grad():
            current, cache = fingerprint(self), self._cache
            if cache is None or cache[0] != current:
                self._cache = cache = None  # frees the old factor first
                self._cache = cache = current, self.new_predictor(self.calibrated_prior())
        return cache[1]

    def __call__(self, X: Tensor) -> MultivariateNormal:  # type: ignore[override]
        """In eval mode, the posterior of the values."""
        if self.training:
            raise RuntimeError(
                "mll(model(X), y) would train on the values alone. Use fit(model), "
                "fit_gpytorch_mll(mll), or model.loss() in your own loop."
            )
        return Normal.of(self.posterior(X))

    def forward(self, X: Tensor) -> NoReturn:
        """Refused: its callers take it for the prior of all the data."""
        raise NotImplementedError(
            "forward would give a prior of the values alone, without the derivatives. Use "
            "model.posterior(X) to predict, and leave_one_out(model) in place of loo_cv."
        )

    def subset_output(self, idcs: list[int]) -> Self:
        """BoTorch's hook for choosing outputs, of which there is only one."""
        if list(idcs) not in ([0], [-1]):
            raise ValueError(f"idcs is {idcs}; expected [0], as the model has one output.")
        return self

    def compute_custom_loss(self, mll: MarginalLogLikelihood) -> Tensor:
        """BoTorch's hook for its own optimisers: the loss per row."""
        check_marginal(mll)
        return self.loss() / max(len(self.data), 1)

    def load_state_dict(  # type: ignore[override]
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load hyperparameters and scaling. The data stays as the model was given it."""
        return torch.nn.Module.load_state_dict(self, state_dict, strict, assign)

    def __repr__(self) -> str:
        return summary(type(self).__name__, self.data, self.prior, self.columns, self._details())

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": None, "_trusted": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Module by module, and not through the portable form that pickles have."""
        memo[id(self)] = result = object.__new__(type(self))
        result.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return result

    def described(self) -> str:
        """The structure that `fit` found, in plain words."""
        return description(self.prior, self.structure, self.columns)

    def distrusted(self) -> list[str]:
        """One sentence for each part of the data that `fit` rescaled or left out."""
        return distrust(self.record.structure.trust, self.train_X, self.columns)

    def _details(self) -> dict[str, str]:
        details = {"structure": self.described(), "warp": self.warp.chosen or "none"}
        if not self.record.searched_points and self.structure == Structure():
            details["structure"] += " (fit has not chosen it)"
        details |= self.roles.described(self.data.points, self.columns)
        if self.bounds:
            limited = (~table.values.isnan().all(-1) for table in self.bounds)
            details["bounds"] = f"{sum(int(each.sum()) for each in limited)}"
        if sentences := self.distrusted():
            details["distrusted"] = " ".join(sentences)
        return details

    @abstractmethod
    def _shared(self) -> list[object]:
        """The data, which is never changed in place."""

    def new_predictor(self, prior: Prior) -> Predictor:
        """Factorised afresh."""
        predictor = self.given_data(prior)
        if not self.bounds:
            return predictor
        calibrated = self.has_default_kernel and self.record.searched_points
        return Bounds(self.bounds).imposed(predictor, FITTED_CLEARANCE if calibrated else 1.0)

    def given_data(self, prior: Prior) -> Predictor:
        """`new_predictor`, without any bounds or fantasies."""
        latent = self.inference.predictor(prior)
        if prior.is_linear:
            return latent
        # Derivatives that came later, without a value, can only update the linearised model.
        data = self.trusted_data
        if not len(rest := (~is_composable(data)).nonzero()):
            return Unwarped(latent)
        given = data.values[rest[:, 0]], data.variances[rest[:, 0]]
        return conditioned(Unwarped(latent), data.rows(rest), *given)

    def _at_one_point(self, X: ArrayLike, operators: list[Operator] | None) -> NDArray | None:
        """`predict` by a shorter way, for what optimisers ask in a loop; or else `None`."""
        d, wanted = self.data.dim, operators or [Partial()]
        entries = [sum(o.axes) + o.order for o in wanted if isinstance(o, Partial) and o.order < 2]
        if len(entries) < len(wanted) or max(entries) > d:  # of the value and then the gradient
            return None
        if not (type(X) is np.ndarray and X.shape in ((d,), (1, d)) and X.dtype == np.float64):
            if (points := self._points(X)).shape != (1, d):
                return None
            X = points.numpy(force=True)
        if not np.isfinite(X).all() or (mean := point_mean(self.predictor())) is None:
            return None
        found = mean(X.reshape(d))[entries]
        return found if operators is None else found[None]

    def _remember(self, predictor: Predictor) -> None:
        self._cache = fingerprint(self), predictor

    def _points(self, X: ArrayLike) -> Tensor:
        ordered = in_column_order(X, "X", self.columns)
        coded = with_codes(ordered, self.roles.names)
        points = as_points(coded, "X", self.data.dim, self.data.points.device).clone()
        check_categories(points, self.discrete, self.scaling, self.columns)
        return points

    def _labels(self, X: ArrayLike) -> Labels:
        """Those that data and rays at the points `X` must match."""
        return Labels(labels_of(X, one_point=self.data.dim > 1).rows, self.columns)

    def _operators(
        self, X: ArrayLike, operators: Operator | Iterable[Operator] | None
    ) -> list[Operator]:
        labels = self._labels(X)
        return [operator.matched(labels) for operator in as_operators(operators)]

    def _rows(self, X: ArrayLike, operators: Operator | Iterable[Operator] | None) -> Rows:
        rows = sums_for(self._points(X), self._operators(X, operators))
        if rows.terms.slots and not self.has_default_kernel:
            order, moved = len(rows.terms.slots), rows.terms.moved()
            if order > self.data.max_order or (moved & ~self.data.moved).any():
                self._check_order(order, moved)
        return rows

    def _check_order(self, order: int, moved: Tensor) -> None:
        """Refuse derivatives of `order`, along the inputs `moved`, that the kernel lacks."""
        points = self.data.points if len(self.data) else self.scaling.lower[None]
        self.prior.covariance.check(order, probe_at(points, moved))


def check_marginal(mll: MarginalLogLikelihood) -> None:
    """Refuse a loss of GPyTorch's that is not the one that these models minimise."""
    if type(mll).forward is not ExactMarginalLogLikelihood.forward:
        raise ValueError(f"mll is a {type(mll).__name__}; expected an ExactMarginalLogLikelihood.")
