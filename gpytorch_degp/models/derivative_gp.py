"""One Gaussian process for any mix of values and derivatives."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any, Literal, Self

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, RBFKernel, ScaleKernel
from gpytorch.means import ConstantMean
from torch import Tensor
from torch.nn import Module, Parameter

from ..arrays import ArrayLike, as_points, common_device
from ..categories import categories_in, with_codes
from ..dataset import Dataset
from ..kernels.parts import swapped_axes
from ..kernels.terms import Terms
from ..kernels.warps import AsinhWarp, KumaraswamyWarp
from ..labels import Names, labels_of, output_name
from ..observations import Bounded, Observed, Table, copied
from ..rows import Rows
from ..solvers.ranks import check_distributed
from ..sums import sums_for
from .columns import Roles, as_list
from .hyperpriors import typical_lengthscale
from .inference import Inference, Iterated
from .near_repeats import near_repeat_scatter
from .noise import Noise, repeat_scatter
from .outputs import OutputWarp, check_logarithm, logarithm_of
from .prior import OptionalWarp
from .scaling import Scaling, check_same_order, ranges_for
from .structure import RELEASE_0_1, Record, Structure
from .updatable import UpdatableModel
from .vecchia import Vecchia


class DerivativeGP(UpdatableModel):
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
    """

    roles = Roles()
    bounds: Sequence[Table] = ()
    solver: str
    neighbours: int | None = None
    distributed = False
    output = None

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
        solver: Literal["cholesky", "iterative", "vecchia"] = "cholesky",
        neighbours: int | None = None,
        distributed: bool = False,
    ) -> None:
        super().__init__()
        _check_choice("noise", noise, ["auto", "exact"])
        _check_choice("warp", warp, ["auto", None, "asinh", "kumaraswamy"])
        _check_choice("output_warp", output_warp, ["auto", None, "log"])
        _check_choice("normalize", normalize, [True, "outputs", False])
        _check_choice("solver", solver, ["cholesky", "iterative", "vecchia"])
        _check_vecchia_options(solver, neighbours, distributed)
        self.solver, self.distributed = solver, distributed
        self.neighbours = neighbours and int(neighbours)
        given = {"train_Y": train_Y, "train_Yvar": train_Yvar}
        given |= {"grad": grad, "grad_var": grad_var, "hess": hess}
        device, labels = common_device({"train_X": train_X, **given}), labels_of(train_X)
        categories = categories_in(train_X, declared=[*as_list(cat_dims), fidelity_dim])
        X = as_points(with_codes(train_X, categories), "train_X", device=device)
        self.columns, self.output = labels.columns, output_name(train_Y)
        self.roles = Roles.of(cat_dims, fidelity_dim, train_X, X.shape[-1], categories)
        tables, bounds = self._tables_at(X, labels, given, derivatives)
        if any(table.batch_shape for table in tables):
            raise ValueError(
                f"The data has batch dimensions: train_X is {tuple(X.shape)} and train_Y is "
                f"{tuple(tables[0].values.shape)}; expected (n, d) and (n,) or (n, 1)."
            )
        self.bounds = copied(bounds, device)
        self._set_data(copied(tables, device))
        if output_warp == "log":
            check_logarithm(self.data, whole=True)
        self._add_modules(covar_module, mean_module, noise, warp, output_warp, normalize)

    @classmethod
    def from_tables(
        cls,
        tables: list[Table],
        bounds: list[Table],
        columns: Names,
        roles: Roles,
        solver: str,
        neighbours: int | None,
        distributed: bool,
        **options: Any,
    ) -> Self:
        """For data that has been checked before, as a stored model's has."""
        model = cls.__new__(cls)
        UpdatableModel.__init__(model)
        model.bounds, model.columns, model.roles = bounds, columns, roles
        model.solver, model.neighbours, model.distributed = solver, neighbours, distributed
        model._set_data(tables)
        model._add_modules(**options)
        return model

    def __setattr__(self, name: str, value: Any) -> None:
        """A kernel or mean that is assigned later is treated as one given to the constructor."""
        old = self.__dict__.get("_modules", {}).get(name)
        super().__setattr__(name, value)
        if name in ("covar_module", "mean_module") and old not in (None, value):
            if name == "covar_module":
                self.has_default_kernel = False
                self.warp.enabled &= not self.warp.automatic
                self.warp.automatic = False
                self.variance_scale.fill_(1)
                self.record.structure = Structure(trust=self.record.structure.trust)
            self._check_modules()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "record" not in self._modules:  # pickled by release 0.1
            self.chooses_output_warp, self.scaling.logarithmic = True, False
            self.discrete = None
            self._add_structure()
            self.record.set_extra_state(RELEASE_0_1)
            del self._loss_data
            self._set_inference()
            self.likelihood.follows_kernel = self._inference.is_wide
            self.scaling.scales_outputs = bool(self.scaling.y_mean != 0 or self.scaling.y_std != 1)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (record := f"{prefix}record._extra_state") not in state_dict and (
            f"{prefix}warp._extra_state" in state_dict
        ):  # saved by release 0.1, which had none of these modules
            state_dict[record] = RELEASE_0_1
            for name in "terms", "output_warp":
                state_dict.update(getattr(self, name).state_dict(prefix=f"{prefix}{name}."))
        if record in state_dict:
            self.record.check_columns(state_dict[record])
        if (lower := state_dict.get(f"{prefix}scaling.lower")) is not None:
            check_same_order(self.data, lower, state_dict[f"{prefix}scaling.span"])
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def inference_on_all(self) -> Inference:
        return self._inference

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """The points that have values, as BoTorch expects."""
        return (self._observed_values()[0],)

    @property
    def train_targets(self) -> Tensor:
        """The values alone, in the user's units."""
        return self._observed_values()[1]

    @property
    def train_X(self) -> Tensor:
        """The points as given, `(n, d)`, followed by those of `condition_on_observations`."""
        return self._tables[0].X

    @property
    def residual(self) -> float | None:
        """The iterative solver's largest relative residual so far; `None` for exact solvers."""
        return getattr(self.predictor().solver, "residual", None)

    def _extended(
        self, tables: list[Table], bounds: list[Table], measured: bool
    ) -> tuple[Self, list[Table] | None]:
        self._check_tables([*tables, *bounds])
        model, trust, device = self.clone().eval(), self.record.structure.trust, self.train_X.device
        model.bounds = [*self.bounds, *copied(bounds, device)]
        model._check_solver()
        trusted = [trust.applied(table) for table in tables] if measured and trust else tables
        if self._fantasies or any(table.batch_shape for table in tables):
            model._fantasies += trusted
            return model, trusted
        tables = copied(tables, device)
        values = self._tables[0].followed_by(tables[0])
        model._set_data([values, *self._tables[1:], *tables[1:]])
        if self.scaling.logarithmic:
            check_logarithm(model.data, whole=False)
        noise, data = model.likelihood, model.inference.data
        noisier = noise.admit(repeat_scatter(data, self.scaling.span, noise.size))
        if noise.learned:
            noisier |= noise.admit(near_repeat_scatter(model.prior, data, tables))
        return model, None if noisier else copied(trusted, device)

    def _check_tables(self, tables: Iterable[Table]) -> None:
        """Refuse derivatives that the kernel lacks, among the data and `tables`."""
        if self.has_default_kernel:
            return
        order, moved = self.data.max_order, self.data.moved
        for X, operators, values, _ in tables:
            seen = ~values.isnan().all(list(range(values.ndim - 1)))
            if used := [o for o, is_seen in zip(operators, seen.tolist(), strict=True) if is_seen]:
                rows = sums_for(X, used).terms
                order, moved = max(order, len(rows.slots)), moved | rows.moved()
        self._check_order(order, moved)

    def _shared(self) -> list[object]:
        return [self.data, self._inference, *self._tables, *self._fantasies, *self.bounds]

    def _set_data(self, tables: list[Table]) -> None:
        self._check_solver()
        self._tables, self.data = tables, Dataset.from_tables(tables)
        self._fantasies: list[Table] = []
        self._set_inference()

    def _set_inference(self) -> None:
        self._inference = Inference(data := self.data)
        if self.solver == "iterative":
            self._inference = Iterated.on(data)
        elif self.solver == "vecchia" and len(data):
            self._inference = Vecchia.on(data, self.neighbours, self.distributed)

    def _check_solver(self) -> None:
        if self.solver == "vecchia" and (self.bounds or self.roles.fidelity is not None):
            name = "Bounded" if self.bounds else "fidelity_dim"
            raise ValueError(
                f'solver="vecchia" cannot take {name}, whose effect reaches past any neighbours; '
                'expected solver="cholesky".'
            )

    def _observed_values(self) -> tuple[Tensor, Tensor]:
        batch, points, values = self.batch_shape, [], []
        for table in (*self._tables, *self._fantasies):
            for i in (i for i, operator in enumerate(table.operators) if operator.group == 0):
                column = table.values[..., i].expand(*batch, -1)
                seen = ~column.isnan().reshape(batch.numel(), column.shape[-1]).any(0)
                points.append(table.X.expand(*batch, -1, -1)[..., seen, :])
                values.append(column[..., seen])
        return torch.cat(points, -2), torch.cat(values, -1)

    def _add_modules(
        self,
        covar_module: Kernel | None,
        mean_module: Module | None,
        noise: str,
        warp: str | None,
        output_warp: str | None,
        normalize: bool | str,
    ) -> None:
        modelled = logarithm_of(self.data) if output_warp == "log" else self.data
        if not isinstance(covar_module, Kernel | None):
            raise ValueError(f"covar_module is {covar_module!r}; expected a GPyTorch Kernel.")
        self.scaling = Scaling(modelled, normalize, output_warp == "log", covar_module)
        self.discrete = self.roles.module(self.data.points, self.scaling)
        self.likelihood = Noise(
            modelled, self.scaling.span, noise == "auto", self._inference.is_wide
        )
        self.covar_module = _default_kernel(self.scaling) if covar_module is None else covar_module
        self.has_default_kernel = covar_module is None
        with torch.device(self.train_X.device):
            self.mean_module = ConstantMean() if mean_module is None else mean_module
        self.warp = self._new_warp(warp)
        self.chooses_output_warp = output_warp == "auto"
        self._add_structure()
        self.register_buffer("variance_scale", self.train_X.new_ones(()))
        self._check_modules()

    def _add_structure(self) -> None:
        self.terms = Terms(self.scaling.span / self.scaling.width)
        self.output_warp, self.record = OutputWarp(self.scaling.span), Record(self.columns)

    def _new_warp(self, choice: str | None) -> OptionalWarp:
        lower = self.scaling(Rows(self.scaling.lower[None])).X
        corners = torch.cat([lower, lower + self.scaling.span / self.scaling.width])
        name = "kumaraswamy" if choice == "kumaraswamy" else "asinh"
        kind = KumaraswamyWarp if choice == "kumaraswamy" else AsinhWarp
        automatic = choice == "auto" and self.has_default_kernel and not self._inference.is_wide
        automatic &= len(self.roles.axes) < self.data.dim
        return OptionalWarp(kind(corners), name, choice == name, automatic)

    @torch.inference_mode(False)
    def _check_modules(self) -> None:
        for name, module in ("covar_module", self.covar_module), ("mean_module", self.mean_module):
            if not isinstance(module, Module) or getattr(module, "batch_shape", None):
                raise ValueError(f"{name} is {module!r}; expected a module with no batch shape.")
            _make_trainable(module)
            module.to(self.train_X)
        self._check_scaling()
        self._check_tables(self.bounds)
        with torch.no_grad():
            prior, one = self.prior, Rows(self.scaling.lower[None])
            prior.covariance.diagonal(one), prior.mean(one)  # these refuse the wrong dimension
            if (terms := prior.basis(one).shape[-1]) > len(self.data):
                raise ValueError(
                    f"mean_module is a Trend with {terms} terms, and there are {len(self.data)} "
                    "observations; expected a lower degree or more data."
                )

    def _check_scaling(self) -> None:
        scaling, kernel = self.scaling, self.covar_module
        if self.warp.enabled and swapped_axes(kernel, self.data.dim):
            raise ValueError("A warp of each input would undo a SymmetricKernel; use warp=None.")
        ranges = scaling.lower, scaling.span
        if scaling.scales_inputs and not all(map(torch.equal, ranges_for(kernel, *ranges), ranges)):
            raise ValueError(
                "A SymmetricKernel or an IndexKernel decides how inputs are scaled; expected it as "
                "the constructor's covar_module."
            )

    def _details(self) -> dict[str, str]:
        return {**super()._details(), "solver": self.solver}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if (device := self.variance_scale.device) != self.train_X.device:
            self._tables = copied(self._tables, device)
            self._fantasies = copied(self._fantasies, device)
            self.bounds = copied(self.bounds, device)
            self.data = self.data.to(device)
            self._set_inference()
        return self


def _default_kernel(scaling: Scaling) -> Kernel:
    def logarithmic() -> Positive:
        return Positive(transform=torch.exp, inv_transform=torch.log)

    with torch.device(scaling.span.device):
        rbf = RBFKernel(ard_num_dims=len(scaling.span), lengthscale_constraint=logarithmic())
        kernel = ScaleKernel(rbf, outputscale_constraint=logarithmic()).double()
        rbf.lengthscale = typical_lengthscale(scaling)
    return kernel


def _make_trainable(root: Module) -> None:
    """Replace any tensors that were made in inference mode, which autograd cannot use."""
    for module in root.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.is_inference():
                setattr(module, name, Parameter(parameter.clone(), parameter.requires_grad))
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_inference():
                setattr(module, name, buffer.clone())


def _check_vecchia_options(solver: str, neighbours: Any, distributed: bool) -> None:
    if solver != "vecchia" and (neighbours is not None or distributed):
        raise ValueError(f'neighbours and distributed need solver="vecchia", and not {solver!r}.')
    if neighbours is not None and not (isinstance(neighbours, Integral) and int(neighbours) > 1):
        raise ValueError(f"neighbours is {neighbours!r}; expected a whole number, 2 or more.")
    check_distributed(distributed)


def _check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}.")
