"""Covariances between categories, and between levels of fidelity."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, ClassVar

import torch
from gpytorch.kernels import Kernel, ScaleKernel
from torch import Tensor
from torch.nn import Module, ModuleList, Parameter

from ..operators.rows import Rows, side_by_side
from .affine import Affine
from .combinations import Mapped, Product, Scaled, Sum, Weighted
from .covariance import Covariance
from .parts import named_axes
from .radial import Radial, rbf_profile
from .translate import warped
from .warps import InputWarp

MAX_LEVELS = 5  # of fidelity; each has its own parameters, so more are interpolated between these
LOG_SHARES = -15.0, 5.0  # of a standard deviation; from below the nugget, to far above the rest
SHARE_SPREAD = 5.0  # of its prior; an exact relation needs a share of e⁻¹⁵


class Column(Module, ABC):
    """A column whose `levels` each have a function: a mix of shared ones, and a discrepancy."""

    LIMITS: ClassVar[dict[str, tuple[float, float]]]
    MIXING: ClassVar[str]  # the parameter that holds the levels' weights on shared functions
    levels: Tensor  # (L,), sorted, in the kernel's inputs

    def __init__(self, axis: int, levels: Tensor) -> None:
        super().__init__()
        self.axis = axis
        self.register_buffer("levels", levels)

    def shared(self, X: Tensor) -> Tensor:
        """Each point's weights on independent draws from the main kernel, `(..., n, r)`."""
        return self.memberships(X[..., self.axis]) @ self.mixing()[0]

    def own(self, X: Tensor) -> Tensor:
        """The same on draws from the kernel of the discrepancies."""
        return self.memberships(X[..., self.axis]) @ self.mixing()[1]

    @abstractmethod
    def memberships(self, x: Tensor) -> Tensor:
        """`(..., n)` → `(..., n, L)`."""

    @abstractmethod
    def mixing(self) -> tuple[Tensor, Tensor]:
        """`shared` and `own` at the levels, each `(*batch, L, r)`."""

    @abstractmethod
    def penalty(self) -> Tensor:
        """A weak prior toward levels that are alike, in nats."""


class Categories(Column):
    """The covariance between categories is WWᵀ + κ²I for the main kernel, and v²I for the rest."""

    LIMITS: ClassVar = {"loadings": (-8.0, 8.0), "log_private": LOG_SHARES, "log_own": LOG_SHARES}
    MIXING = "loadings"

    def __init__(self, axis: int, levels: Tensor) -> None:
        super().__init__(axis, levels)
        # A second column of zeros would have no slope to leave by.
        second = torch.linspace(-0.1, 0.1, len(levels)).to(levels)
        loadings = torch.stack([torch.full_like(levels, math.asinh(1)), second], -1)
        self.loadings = Parameter(loadings[:, : 1 + (len(levels) > 2)].clone())
        self.log_private = Parameter(levels.new_full((1,), -1.5))
        self.log_own = Parameter(levels.new_full((1,), -1.5))

    def memberships(self, x: Tensor) -> Tensor:
        nearest = (x[..., None] - self.levels).abs().argmin(-1, keepdim=True)
        return (nearest == torch.arange(len(self.levels), device=x.device)).to(x.dtype)

    def mixing(self) -> tuple[Tensor, Tensor]:
        private, own = (
            (log.exp() * torch.ones_like(self.levels)).diag_embed()
            for log in (self.log_private, self.log_own)
        )
        shared = side_by_side(self.loadings.sinh(), private)
        # The kernel's output scale alone sets the size, since only that has a ceiling.
        return shared / shared.square().sum(-1, True).mean(-2, True).sqrt(), own

    def penalty(self) -> Tensor:
        shares = (self.log_private.square() + self.log_own.square()).sum(-1) / SHARE_SPREAD**2
        first, rest = self.loadings[..., 0] - math.asinh(1), self.loadings[..., 1:]
        return (shares + first.square().sum(-1) / 4 + rest.square().sum((-2, -1))) / 2


class Fidelity(Column):
    """Each level is ρ times the one below, plus a discrepancy (Kennedy and O'Hagan 2000)."""

    LIMITS: ClassVar = {"ratios": (-8.0, 8.0), "log_own": LOG_SHARES}
    MIXING = "ratios"

    def __init__(self, axis: int, levels: Tensor) -> None:
        if len(levels) > MAX_LEVELS:
            places = torch.linspace(0, len(levels) - 1, MAX_LEVELS, device=levels.device)
            levels = levels[places.round().long()]
        super().__init__(axis, levels)
        self._start_at(levels)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The levels are those that were fitted, whatever data came between them later."""
        if len(saved := state_dict.get(f"{prefix}levels", self.levels)) != len(self.levels):
            self._start_at(saved.to(self.levels, copy=True))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _start_at(self, levels: Tensor) -> None:
        self.levels = levels
        self.ratios = Parameter(torch.full_like(levels[1:], math.asinh(1)))
        self.log_own = Parameter(torch.full_like(levels[1:], -1.5))

    def memberships(self, x: Tensor) -> Tensor:
        """Linear between the levels, for optimisers that treat the fidelity as a number."""
        passed = ((x[..., None] - self.levels[:-1]) / self.levels.diff()).clamp(0, 1)
        pad = torch.nn.functional.pad
        return pad(passed, (1, 0), value=1) - pad(passed, (0, 1))

    def mixing(self) -> tuple[Tensor, Tensor]:
        new = torch.nn.functional.pad(self.log_own.exp(), (1, 0), value=1).diag_embed()
        lines = [new[..., 0, :]]
        for level, ratio in enumerate(self.ratios.sinh().unbind(-1), start=1):
            lines.append(ratio[..., None] * lines[-1] + new[..., level, :])
        weights = torch.stack(torch.broadcast_tensors(*lines), -2)
        return weights[..., :1], weights[..., 1:]

    def penalty(self) -> Tensor:
        squares = (self.ratios - math.asinh(1)).square() / 4 + (self.log_own / SHARE_SPREAD) ** 2
        return squares.sum(-1) / 2


class Discrete(Module):
    """k = k_main Πⱼ Sⱼ + σ² k_own Σⱼ Oⱼ Πᵢ≠ⱼ Sᵢ, over the discrete columns i and j.

    S and O are the covariances of a `Column`'s `shared` and `own` weights. k_own mixes an RBF
    with its own lengthscales and a quadratic, which few points can pin down. Neither kernel sees
    the discrete columns.

    Args:
        centre, unit: The data's middle and range in each of the kernel's inputs, `(d,)`.
    """

    LIMITS: ClassVar = {"log_lengthscale": (math.log(1e-3), math.log(1e3)), "logit": (-30.0, 30.0)}
    columns: Sequence[Column]
    centre: Tensor
    unit: Tensor

    def __init__(self, columns: Sequence[Column], centre: Tensor, unit: Tensor) -> None:
        super().__init__()
        self.columns = ModuleList(columns)  # type: ignore[assignment]
        self.register_buffer("unit", unit.clone())
        self.register_buffer("centre", centre.clone())
        self.logit = Parameter(unit.new_zeros(1))  # of the RBF's share
        self.axes = [column.axis for column in columns]
        self.log_lengthscale = Parameter(unit.new_zeros(len(unit) - len(columns)))

    @property
    def continuous(self) -> list[int]:
        return [axis for axis in range(len(self.unit)) if axis not in self.axes]

    @property
    def lengthscale(self) -> Tensor:
        """Of k_own, `(*batch, 1, d)`, as a GPyTorch kernel has it."""
        logs = self.log_lengthscale.new_zeros(*self.log_lengthscale.shape[:-1], len(self.unit))
        logs[..., self.continuous] = self.log_lengthscale
        return (logs.exp() * self.unit)[..., None, :]

    def covariance(self, main: Covariance, kernel: Kernel, warp: InputWarp | None) -> Covariance:
        """`main` is from `kernel`, and still sees discrete columns that its `active_dims` name."""
        own: Covariance = Radial("discrepancy", rbf_profile, self)  # type: ignore[arg-type]
        own = Mapped(warped(own, warp), partial(self._hiding, set()))
        shares = (partial(self._share, sign) for sign in (1, -1))
        own = Sum(*map(Scaled, (own, self.quadratic), shares, strict=True))
        if type(kernel) is ScaleKernel:
            own = Scaled(own, lambda: kernel.outputscale)
        shown = named_axes(kernel, len(self.unit))
        parts = [Mapped(main, partial(self._hiding, shown)), *[own] * len(self.columns)]
        return reduce(Sum, map(_weighted, parts, self._mixings(), strict=True))

    @property
    def quadratic(self) -> Covariance:
        return Mapped(Product(Affine(), Affine()), self._centred)

    def weights(self, X: Tensor) -> Tensor:
        """Those of k_main, the RBF and the quadratic between the points, `(*batch, 3, n, n)`."""
        main, *each = (
            math.prod((w := weights(X)) @ w.mT for weights in part) for part in self._mixings()
        )
        own = [self._share(sign)[..., None, None] * sum(each) for sign in (1, -1)]
        return torch.stack(torch.broadcast_tensors(main, *own), -3)

    def penalty(self) -> Tensor:
        """Weak priors on the shares and the columns, in nats."""
        own = (self.logit[..., 0] / (2 * SHARE_SPREAD)) ** 2 / 2
        return sum((column.penalty() for column in self.columns), own)

    def _mixings(self) -> list[list[Callable[[Tensor], Tensor]]]:
        """Each column's weights on k_main, and then on the k_own of each column in turn."""
        return [
            [column.own if column is one else column.shared for column in self.columns]
            for one in (None, *self.columns)
        ]

    def _share(self, sign: int) -> Tensor:
        return (sign * self.logit[..., 0]).sigmoid()

    def _centred(self, rows: Rows) -> list[Rows]:
        rates = 2 / self.unit / math.sqrt(len(self.unit))
        return self._hiding(set(), rows.mapped((rows.X - self.centre) * rates, lambda r: r * rates))

    def _hiding(self, shown: set[int], rows: Rows) -> list[Rows]:
        moving, seen = torch.ones_like(self.unit), torch.ones_like(self.unit)
        moving[self.axes], seen[[axis for axis in self.axes if axis not in shown]] = 0, 0
        return [rows.mapped(rows.X * seen, lambda ray: ray * moving)]


def _weighted(covariance: Covariance, weights: Sequence[Callable[[Tensor], Tensor]]) -> Covariance:
    return reduce(Weighted, weights, covariance)
