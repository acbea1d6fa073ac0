"""One model for a field of thousands of outputs."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
import torch
from botorch.acquisition.objective import PosteriorTransform, ScalarizedPosteriorTransform
from botorch.models.model import Model
from numpy.typing import NDArray
from torch import Tensor

from ..arguments.arrays import ArrayLike, as_points, as_tensor, common_device
from ..arguments.categories import categories_in, with_codes
from ..arguments.labels import Names, labels_of
from ..data.columns import Roles, as_list
from ..data.dataset import Dataset
from ..data.measurements import Measurements
from ..data.observations import Observed
from ..inference.field import FieldProcess, Pooled
from ..inference.field_data import Fields
from ..inference.method import Exact
from ..operators import Operators
from ..operators.algebra import as_operators
from ..operators.rows import piece_size
from ..prior.fingerprint import fingerprint
from ..solvers.memory import require_memory
from .derivative_gp import DerivativeGP, check_choice
from .field_posterior import FieldPosterior
from .state import on_its_own

FITTED_MODES = 32  # the later ones are too small to move the likelihood


class FieldGP(Model):
    """A Gaussian process for m outputs that share one kernel, for the price of one fit.

    A prediction is λᵀD, where the N rows of D are the observed fields and their derivatives, and
    λ = K⁻¹k*. So those span the basis, and none of it is cut off. The errors of two outputs have
    the covariance (k** − k*ᵀK⁻¹k*) DᵢᵀK⁻¹Dⱼ/N, which gives each output, and each sum of them, a
    scale of its own. Data is in any units, and is copied once.

    Args:
        train_X: `(n, d)`.
        train_Y: `(n, m)`. A failed run is a row of NaN. An output that is always NaN stays so.
        grad: The Jacobians, `(n, m, d)`, with NaN in any whole column that is not known.
        derivatives: A list of `Observed`, each with a whole field at each of its points, `(n, m)`.
        cat_dims, fidelity_dim, covar_module, noise, warp: As for `DerivativeGP`.

    Attributes:
        outputs: The names of the outputs, if `train_Y` is a frame.
        guide: The model of one sum of all the outputs, which holds the hyperparameters.
    """

    batch_shape = torch.Size()
    fields: Fields
    guide: DerivativeGP
    outputs: Names
    probe: Tensor  # the weights of the guide's sum
    _cache: tuple[list[Any], FieldProcess] | None = None

    @torch.inference_mode(False)
    def __init__(
        self,
        train_X: ArrayLike,
        train_Y: ArrayLike,
        *,
        grad: ArrayLike = None,
        derivatives: Iterable[Observed] = (),
        cat_dims: Iterable[Any] = (),
        fidelity_dim: Any = None,
        covar_module: Any = None,
        noise: str = "auto",
        warp: str | None = "auto",
    ) -> None:
        super().__init__()
        check_choice("noise", noise, ["auto", "exact"])
        check_choice("warp", warp, ["auto", None, "asinh", "kumaraswamy"])
        device = common_device({"train_X": train_X, "train_Y": train_Y, "grad": grad})
        categories = categories_in(train_X, declared=[*as_list(cat_dims), fidelity_dim])
        X, labels = as_points(with_codes(train_X, categories), "train_X"), labels_of(train_X)
        if train_Y is None or X.ndim != 2:
            raise ValueError("Expected train_X of shape (n, d), and train_Y of shape (n, m).")
        roles = Roles.of(cat_dims, fidelity_dim, train_X, X.shape[-1], categories)
        self.outputs, given = labels_of(train_Y).columns, (train_Y, grad, derivatives)
        self.fields = Fields.read(X.to(device), labels, roles, given, self.outputs)
        _, duals, sizes, scales = self.fields.modes()
        self.probe = (duals / sizes[:, None])[:FITTED_MODES].sum(0) @ self.fields.matrix * scales**2
        options = {"covar_module": covar_module, "mean_module": None, "noise": noise, "warp": warp}
        self.guide = DerivativeGP.of(
            self._of_guide(),
            labels.columns,
            roles,
            Exact(),
            **options,
            output_warp=None,
            normalize=True,
        )
        self.guide.mean_module.requires_grad_(False)

    @classmethod
    def of(cls, fields: Fields, guide: DerivativeGP, probe: Tensor, outputs: Names) -> Self:
        """For data that has been checked before."""
        model = cls.__new__(cls)
        Model.__init__(model)
        model.fields, model.guide, model.probe, model.outputs = fields, guide, probe, outputs
        return model

    @property
    def num_outputs(self) -> int:
        return len(self.probe)

    def predict(
        self, X: ArrayLike, operators: Operators = None, return_std: bool = False
    ) -> NDArray | tuple[NDArray, NDArray]:
        """The mean fields, and if `return_std` also each entry's standard deviation.

        Returns:
            Arrays of shape `(n, m)`, or `(n, m, k)` with k `operators`. So `gradient(d)` gives
            the Jacobians.
        """
        self.guide.warn_if_untrained()
        listed, process, m = as_operators(operators), self.process(), self.num_outputs
        rows = self.guide._rows(X, listed)
        count, flat = rows.X.shape[:-1].numel() * len(listed), rows.unbatched()
        require_memory((1 + return_std) * count * m, flat, "combine for sums of the outputs")
        found, start = np.empty((1 + return_std, count // len(listed), m * len(listed))), 0
        # A piece this size reads the data seldom enough, and takes less memory than it does.
        size = max(piece_size(max(m, len(process.data)), rows.X.device), len(process.data) // 8)
        with torch.no_grad():
            for piece in flat.split(max(size, len(listed))) if count else ():
                posterior, end = FieldPosterior(process, piece), start + piece.shape[0]
                if return_std:
                    found[1, start:end] = posterior.variance.sqrt().cpu()
                found[0, start:end], start = posterior.mean.cpu(), end
        widths = () if operators is None else (len(listed),)
        found = found.reshape(len(found), *rows.X.shape[:-1], m, *widths)
        return (found[0], found[1]) if return_std else found[0]

    def posterior(  # type: ignore[override]
        self,
        X: ArrayLike,
        output_indices: list[int] | None = None,
        observation_noise: bool = False,
        posterior_transform: PosteriorTransform | None = None,
        operators: Operators = None,
    ) -> FieldPosterior:
        """As for `MultiOutputGP`. Its samples are whole fields, for BoTorch's objectives."""
        if isinstance(observation_noise, Tensor):
            raise ValueError("observation_noise is a tensor; expected True or False for a field.")
        matrix, centre, outputs = self.fields.matrix, self.fields.centre, None
        if output_indices is not None:
            matrix, centre = outputs = matrix[:, output_indices], centre[output_indices]
        if isinstance(transform := posterior_transform, ScalarizedPosteriorTransform):
            weights = transform.get_buffer("weights").to(matrix)[:, None]
            outputs = matrix @ weights, centre.nan_to_num() @ weights + transform.offset
            transform = None
        rows = self.guide._rows(X, operators)
        found = FieldPosterior(self.process(), rows, observation_noise, outputs)
        return found if transform is None else transform(posterior=found, X=rows.X)

    @torch.inference_mode(False)
    @torch.no_grad()
    def combine(self, weights: ArrayLike) -> DerivativeGP:
        """The model of a weighted sum of the outputs, which predicts as this one does.

        It is an ordinary `DerivativeGP`. Fitting it again suits its kernel to that sum alone.

        Args:
            weights: `(m,)`. A series or a dict is matched by name, and may leave outputs out.
        """
        vector, process, model = self._weights(weights), self.process(), self.guide.clone()
        scaling, centre = model.scaling, self.fields.centre.nan_to_num() @ vector
        spread = (process.root @ (self.fields.matrix @ vector)).norm()
        spread = spread.where(spread > 0, 1e-16 * centre.abs() + 1e-100)
        model.measurements = Measurements.of(self.fields.combined(vector), [], [])
        model.likelihood.size *= spread / scaling.y_std
        scaling.y_mean.copy_(centre), scaling.y_std.copy_(spread)
        model.mean_module.requires_grad_()
        model.chooses_output_warp, model.output = True, getattr(weights, "name", None)
        return model

    def condition_on_observations(  # type: ignore[override]
        self,
        X: ArrayLike,
        Y: ArrayLike,
        *,
        grad: ArrayLike = None,
        derivatives: Iterable[Observed] = (),
    ) -> Self:
        """A new model with more data, shaped as for the constructor, and the same kernel."""
        guide, given = self.guide, (Y, grad, derivatives)
        points, labels = guide._points(X), guide._labels(X)
        if points.ndim != 2:
            raise ValueError(f"X has shape {tuple(points.shape)}; expected (n, d), with no batch.")
        fields = Fields.read(points, labels, guide.roles, given, self.outputs, self.fields)
        model = self.of(fields, guide.clone(), self.probe, self.outputs)
        model.guide.measurements = model._of_guide()
        model.guide.admit_repeats(model.guide.measurements.tables[len(self.fields.tables) :])
        return model

    def process(self) -> FieldProcess:
        """The posterior, rebuilt whenever a hyperparameter has changed."""
        with on_its_own():
            now = fingerprint(self.guide.eval() if self.guide.training else self.guide)
            if self._cache is None or self._cache[0] != now:
                members = [
                    (weight, each.prior.frozen(), each.variance_scale.clone())
                    for weight, each in self.guide.members()
                ]
                origins = Dataset.origins(self.guide.measurements.tables)
                self._cache = now, FieldProcess(members, self.guide.data, origins, self.fields)
        return self._cache[1]

    def pooled(self) -> Pooled:
        """The likelihood of the leading modes, in the units of the guide's standardised rows."""
        data, scaling, modes = self.guide.data, self.guide.scaling, self.fields.modes()
        numbers, factors = Dataset.origins(self.guide.measurements.tables)
        columns = (modes.shapes * modes.sizes[:, None])[:FITTED_MODES, numbers] * factors
        return Pooled(data, columns / (scaling.y_std * data.ray_lengths(scaling.span)))

    def __repr__(self) -> str:
        return repr(self.guide).replace("DerivativeGP:", f"FieldGP: {self.num_outputs} outputs,")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cache": None}

    def _of_guide(self) -> Measurements:
        return Measurements.of(self.fields.combined(self.probe, centred=True), [], [])

    def _weights(self, given: ArrayLike) -> Tensor:
        m = self.num_outputs
        if hasattr(given, "keys") and (self.outputs or isinstance(given, dict)):
            places = {name: i for i, name in enumerate(self.outputs or range(m))}
            if unknown := [name for name in given.keys() if name not in places]:  # noqa: SIM118
                raise ValueError(f"weights names {unknown[0]!r}, which is not one of the outputs.")
            named, given = dict(given), np.zeros(m)
            given[[places[name] for name in named]] = list(named.values())
        vector = as_tensor(given, "weights").detach().to(self.probe)
        if vector.shape != (m,) or not vector.isfinite().all():
            raise ValueError(
                f"weights has shape {tuple(vector.shape)}; expected {m} finite numbers."
            )
        if (vector != 0)[self.fields.centre.isnan()].any():
            raise ValueError(
                "weights uses an output that is NaN in every run; expected zero there."
            )
        return vector

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if (device := self.guide.train_X.device) != self.probe.device:
            self.fields, self.probe = self.fields.to(device), self.probe.to(device)
        return self
