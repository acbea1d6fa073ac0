"""One Gaussian process for any mix of values and derivatives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import torch
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean
from torch import Tensor
from torch.nn import Module, ParameterList

from ..arguments.arrays import ArrayLike, as_points, common_device
from ..arguments.categories import categories_in, with_codes
from ..arguments.labels import Names, labels_of, output_name
from ..data.columns import Roles, as_list
from ..data.measurements import Measurements
from ..data.observations import Bounded, Observed
from ..data.preparation import Preparation, check_positive
from ..data.tables import Table, copied, tables_at
from ..data.trust import Trust
from ..inference.method import Method
from ..inference.methods import SOLVERS, method_named
from ..migrations import upgrade_pickled_model, upgrade_state
from ..operators.rows import Rows
from ..operators.sums import sums_for
from ..prior.features import INPUT_WARP, LOGARITHM, Feature, features_of
from ..prior.hyperpriors import typical_lengthscale
from ..prior.levels import discrete_for
from ..prior.near_repeats import near_repeat_scatter
from ..prior.noise import Noise, repeat_scatter
from ..prior.outputs import OutputWarp
from ..prior.prior import OptionalWarp
from ..prior.scaling import Scaling, check_same_order
from ..prior.structure import Record
from ..prior.terms import Form, Terms
from ..prior.transforms import outcome_options, prepared_transform
from ..solvers.ranks import check_distributed
from .base import DerivativeModel
from .modules import adopt, default_kernel


class DerivativeGP(DerivativeModel):
    """A Gaussian process on f, given values and derivatives of any order along any rays.

    For operators L observed as y, the posterior of an operator L* has mean m* + k*ᵀK⁻¹(y − m) and
    variance k** − k*ᵀK⁻¹k*, where K = LL′k + noise. NaN in any data means not observed. Tensors,
    arrays, data frames and lists all work, and are copied. Frames are matched by their labels.

    Args:
        train_X: `(n, d)`.
        train_Y: `(n,)` or `(n, 1)`; `None` if there are only derivatives.
        train_Yvar: Known noise variances of the values: a number or one per point.
        grad: Gradients at `train_X`, `(n, d)`.
        grad_var: Their known noise variances: a number, `(n, 1)`, `(1, d)` or `(n, d)`.
        hess: Hessians at `train_X`, `(n, d, d)`.
        derivatives: Any other data, as a list of `Observed` and `Bounded`.
        cat_dims: The columns that hold a category's code, by number or name. The covariance
            between categories is learned. A frame's categorical columns are found by their dtype.
        fidelity_dim: The column that holds a level of fidelity; the highest is the real thing.
            Gradients may leave out these columns, and any entries for them are ignored.
        covar_module: The kernel of f. By default, a scaled RBF with one lengthscale per input.
        mean_module: A GPyTorch mean, a `Trend` or any smooth module. By default, a constant.
        noise: For rows with no stated variance. With `"auto"`, `fit` learns a level for each
            order where the evidence calls for it. `"exact"` never does.
        warp: A learned map of each input. With `"auto"`, `fit` keeps an asinh warp of the
            default kernel's inputs where the evidence clearly favours one.
        output_warp: With `"auto"`, `fit` keeps a warp of the default kernel's values, from linear
            to logarithmic, where it predicts better. `"log"` models the logarithm of positive
            values. Results stay in the user's units.
        normalize: `True` scales inputs to the unit cube and standardises outputs, with the chain
            rule. `"outputs"` leaves the inputs raw, and `False` both.
        solver: `"cholesky"` is exact. `"iterative"` never forms the matrix, and takes its
            hyperparameters from a subset of the points. `"vecchia"` predicts each point from its
            nearest neighbours, at a cost that is linear in the rows.
        neighbours: For `"vecchia"`, how many. By default 30, or as many as hold 120 to 1,000 rows.
        distributed: For `"vecchia"`, whether the processes of `torch.distributed` share the work.
            All of them must then make the same calls, with the same data.
        input_transform: One of BoTorch's, or a chain of them. The kernel sees its result, and the
            derivatives follow by the chain rule. All data stays in raw units.
        outcome_transform: BoTorch's `Standardize`, which the model does anyway; its `Log`, which
            is `output_warp="log"`; or a chain of the two.
    """

    @torch.inference_mode(False)  # parameters made in that mode could never be trained
    def __init__(
        self,
        train_X: ArrayLike,
        train_Y: ArrayLike,
        train_Yvar: ArrayLike = None,
        *,
        grad: ArrayLike = None,
        grad_var: ArrayLike = None,
        hess: ArrayLike = None,
        derivatives: Iterable[Observed | Bounded] = (),
        cat_dims: Iterable[Any] = (),
        fidelity_dim: Any = None,
        covar_module: Kernel | None = None,
        mean_module: Module | None = None,
        noise: Literal["auto", "exact"] = "auto",
        warp: Literal["auto", "asinh", "kumaraswamy"] | None = "auto",
        output_warp: Literal["auto", "log"] | None = "auto",
        normalize: bool | Literal["outputs"] = True,
        solver: str = "cholesky",
        neighbours: int | None = None,
        distributed: bool = False,
        input_transform: InputTransform | None = None,
        outcome_transform: OutcomeTransform | None = None,
    ) -> None:
        super().__init__()
        normalize = bool(normalize) if isinstance(normalize, np.bool_) else normalize
        check_choice("noise", noise, ["auto", "exact"], " Variances go in train_Yvar and grad_var.")
        check_choice("warp", warp, ["auto", None, "asinh", "kumaraswamy"])
        check_choice("output_warp", output_warp, ["auto", None, "log"])
        check_choice("normalize", normalize, [True, "outputs", False])
        check_choice("solver", solver, list(SOLVERS))
        self.method = method_named(solver, neighbours=neighbours, distributed=distributed)
        check_distributed(distributed)
        given = {"train_Y": train_Y, "train_Yvar": train_Yvar}
        given |= {"grad": grad, "grad_var": grad_var, "hess": hess}
        device, labels = common_device({"train_X": train_X, **given}), labels_of(train_X)
        categories = categories_in(train_X, declared=[*as_list(cat_dims), fidelity_dim])
        X = as_points(with_codes(train_X, categories), "train_X", device=device)
        self.columns, self.output = labels.columns, output_name(train_Y)
        self.roles = Roles.of(cat_dims, fidelity_dim, train_X, X.shape[-1], categories)
        tables, bounds = tables_at(X, labels, self.roles, given, derivatives)
        if any(table.batch_shape for table in tables):
            raise ValueError(
                f"The data has batch dimensions: train_X is {tuple(X.shape)} and train_Y is "
                f"{tuple(tables[0].values.shape)}; expected (n, d) and (n,) or (n, 1). In place of "
                "BoTorch's batch_cross_validation, use leave_one_out(model)."
            )
        self.measurements = Measurements.of(copied(tables, device), copied(bounds, device), [])
        if any(part.requires_grad for t in tables for part in (t.X, t.values, t.variances)):
            self._sources = tables
        self._add_modules(covar_module, mean_module, noise, warp, output_warp, normalize)
        self.input_transform, self.outcome_transform = input_transform, outcome_transform

    @classmethod
    def of(
        cls,
        measurements: Measurements,
        columns: Names,
        roles: Roles,
        method: Method,
        **options: Any,
    ) -> Self:
        """For data that has been checked before, as a stored model's has."""
        model = cls.__new__(cls)
        DerivativeModel.__init__(model)
        model.measurements, model.columns, model.roles = measurements, columns, roles
        model.method, model.output = method, None
        model._add_modules(**options)
        return model

    @property
    def full(self) -> Self:  # type: ignore[override]
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        """A kernel, mean or transform that is assigned later is as one given to the constructor."""
        if name == "outcome_transform":
            return self._take_outcome_transform(value)
        old = self.__dict__.get("_modules", {}).get(name)
        if name == "input_transform":  # BoTorch takes the attribute itself for a transform
            self._modules.pop(name, None)
            if value is None:
                return None
            value = prepared_transform(value, self.train_X)
        super().__setattr__(name, value)
        if name == "measurements" and value.coefficients:
            self.coefficients = ParameterList(value.coefficients)
        is_replaced = name in ("covar_module", "mean_module") and old not in (None, value)
        if is_replaced and name == "covar_module":
            self.has_default_kernel = False
            self.warp.enabled &= not self.warp.automatic
            self.warp.automatic = False
            self._forget_fit()
        if is_replaced or name == "input_transform":
            self._check_modules()
        return None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        upgrade_pickled_model(self)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        upgrade_state(state_dict, prefix, self)
        if (record := state_dict.get(f"{prefix}record._extra_state")) is not None:
            self.record.check_columns(record)
        if (lower := state_dict.get(f"{prefix}scaling.lower")) is not None:
            check_same_order(self.data, lower, state_dict[f"{prefix}scaling.span"])
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _extended(
        self, tables: list[Table], bounds: list[Table], measured: bool
    ) -> tuple[Self, list[Table] | None]:
        self._check_tables([*tables, *bounds])
        model, trust, device = self.clone().eval(), self.record.trust, self.train_X.device
        known = replace(self.measurements, bounds=self.measurements.bounds + copied(bounds, device))
        self.method.CONFLICTS.check({Feature.BOUNDS} if bounds else set())
        trusted = [trust.applied(table) for table in tables] if measured and trust else tables
        if known.fantasies or any(table.batch_shape for table in tables):
            model.measurements = replace(known, fantasies=known.fantasies + trusted)
            return model, trusted
        model.measurements = known.extended(tables := copied(tables, device))
        if self.scaling.logarithmic:
            check_positive(model.data)
        return model, None if model.admit_repeats(tables) else copied(trusted, device)

    def admit_repeats(self, new: list[Table]) -> bool:
        """Switch noise on where the data's `new` tables disagree with a repeat. Says if they do."""
        noise, data = self.likelihood, self.preparation(self.data).data
        noisier = noise.admit(repeat_scatter(data, self.scaling.span, noise.size))
        return (
            noise.learned and noise.admit(near_repeat_scatter(self.prior, data, new))
        ) or noisier

    def _check_tables(self, tables: Iterable[Table]) -> None:
        """Refuse derivatives that the kernel lacks, among the data and `tables`."""
        if self.has_default_kernel and self.input_map is None:
            return
        order, moved = self.data.max_order, self.data.moved
        for X, operators, values, _ in tables:
            seen = ~values.isnan().all(list(range(values.ndim - 1)))
            if used := [o for o, is_seen in zip(operators, seen.tolist(), strict=True) if is_seen]:
                rows = sums_for(X, used).terms
                order, moved = max(order, len(rows.slots)), moved | rows.moved()
        self._check_order(order, moved)

    def _add_modules(
        self,
        covar_module: Kernel | None,
        mean_module: Module | None,
        noise: str,
        warp: str | None,
        output_warp: str | None,
        normalize: bool | str,
    ) -> None:
        if not isinstance(covar_module, Kernel | None):
            raise ValueError(f"covar_module is {covar_module!r}; expected a GPyTorch Kernel.")
        scaling = self._add_scaling(normalize, output_warp == "log", noise == "auto", covar_module)
        self.discrete = discrete_for(self.roles, self.data.points, scaling)
        self.covar_module = (
            default_kernel(typical_lengthscale(scaling, torch.ones_like(scaling.span)))
            if covar_module is None
            else covar_module
        )
        self.has_default_kernel = covar_module is None
        with torch.device(self.train_X.device):
            self.mean_module = ConstantMean() if mean_module is None else mean_module
        self.warp, self.terms = OptionalWarp(warp, scaling), Terms(scaling.span / scaling.width)
        self.output_warp, self.chooses_output_warp = OutputWarp(scaling.span), output_warp == "auto"
        self.record = Record(self.columns)
        self.register_buffer("variance_scale", self.train_X.new_ones(()))
        self._check_modules()

    def _add_scaling(
        self, normalize: bool | str, logarithmic: bool, noisy: bool, kernel: Kernel | None
    ) -> Scaling:
        """With the noise, which is in its units."""
        if logarithmic:
            check_positive(self.data)
            LOGARITHM.check(features_of(self.data))
        modelled = Preparation(Trust(), logarithmic)(self.data).data
        self.scaling = Scaling(modelled, normalize, logarithmic, kernel)
        wide = Feature.WIDE in self.method.features(self.data, self.given_likelihood)
        self.likelihood = Noise(modelled, self.scaling.span, noisy, wide)
        return self.scaling

    @torch.inference_mode(False)
    def _take_outcome_transform(self, transform: OutcomeTransform | None) -> None:
        """It is not kept: BoTorch's model lists would apply it to new data, which must stay raw."""
        scaling, (logs, standardises) = self.scaling, outcome_options(transform)
        if logs > scaling.logarithmic or standardises > scaling.scales_outputs:
            normalize = scaling.scales_inputs or (
                (scaling.scales_outputs or standardises) and "outputs"
            )
            logs |= scaling.logarithmic
            self._add_scaling(normalize, logs, self.likelihood.learned, self.covar_module)
            self.chooses_output_warp &= not logs
            self._forget_fit()

    def _forget_fit(self) -> None:
        self.variance_scale.fill_(1)
        self.structure = replace(self.structure, output_warp=False, form=Form())
        self.record.others, self.record.searched_points = (), 0

    @torch.inference_mode(False)
    def _check_modules(self) -> None:
        for name, module in ("covar_module", self.covar_module), ("mean_module", self.mean_module):
            if not isinstance(module, Module) or getattr(module, "batch_shape", None):
                raise ValueError(f"{name} is {module!r}; expected a module with no batch shape.")
            adopt(module, self.train_X)
        self.method.CONFLICTS.check(features := self.features)
        if self.warp.enabled:
            INPUT_WARP.check(features)
        self.scaling.check_suits(self.covar_module)
        self._check_tables(self.measurements.bounds)
        with torch.no_grad():
            prior, one = self.prior, Rows(self.scaling.lower[None])
            prior.covariance.diagonal(one), prior.mean(one)  # these refuse the wrong dimension
            if (terms := prior.basis(one).shape[-1]) > len(self.data):
                raise ValueError(
                    f"mean_module is a Trend with {terms} terms, and there are {len(self.data)} "
                    "observations; expected a lower degree or more data."
                )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if (device := self.variance_scale.device) != self.train_X.device:
            self.measurements = self.measurements.to(device)
        return self


def check_choice(name: str, value: Any, choices: Sequence[Any], advice: str = "") -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} is {value!r}; expected one of {listed}.{advice}")
