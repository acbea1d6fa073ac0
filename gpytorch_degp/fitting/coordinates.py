"""The trainable hyperparameters as one well-scaled vector with bounds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from gpytorch.constraints import Interval
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module, Parameter

from ..kernels.lengthscales import lengthscales_in
from ..models.prior import Prior
from ..rows import Rows

LENGTHSCALE_RANGE = (1e-4, 1e4)  # as shares of the data's range
LOG_LIMIT = 100.0
MIN_NOISE = 1e-6


@dataclass
class _Entry:
    """One parameter. If it only has a lower limit, its coordinate is the log of the excess."""

    parameter: Parameter
    constraint: Interval | None = None
    lower: Tensor | float = -math.inf
    upper: Tensor | float = math.inf
    free: Tensor | None = None  # which elements; None is all

    def __post_init__(self) -> None:
        limits = self.constraint
        self.logarithmic = limits is not None and bool(
            limits.lower_bound.isfinite().all() and limits.upper_bound.isinf().all()
        )
        if self.logarithmic:
            self.lower, self.upper = -LOG_LIMIT, LOG_LIMIT
        elif limits is not None and not limits.enforced:
            self.lower, self.upper = limits.lower_bound, limits.upper_bound
        self.size = self.parameter.numel() if self.free is None else int(self.free.sum())

    def selected(self, whole: Tensor | float) -> Tensor:
        whole = torch.zeros_like(self.parameter) + whole
        return whole.flatten() if self.free is None else whole[self.free]

    def read(self) -> Tensor:
        if self.constraint is None or not self.logarithmic:
            return self.selected(self.parameter)
        return self.selected(
            self.constraint.transform(self.parameter) - self.constraint.lower_bound
        ).log()

    def raw(self, theta: Tensor) -> Tensor:
        if self.free is not None:
            return self.parameter.detach().masked_scatter(self.free, theta)
        theta = theta.view(self.parameter.shape)
        if self.constraint is None or not self.logarithmic:
            return theta
        return self.constraint.inverse_transform(self.constraint.lower_bound + theta.exp())


class _Tied(_Entry):
    """A parameter that moves as a whole: its one coordinate is its mean."""

    def __init__(self, parameter: Parameter, shape: Tensor) -> None:
        super().__init__(parameter, None, -LOG_LIMIT, LOG_LIMIT)
        self.size, self.offsets = 1, (shape - shape.mean()).view(parameter.shape)

    def selected(self, whole: Tensor | float) -> Tensor:
        return super().selected(whole).mean()[None]

    def raw(self, theta: Tensor) -> Tensor:
        return self.offsets + theta


class Coordinates:
    """All of a prior's trainable parameters that are in use, except those in `fixed`.

    `tied`, `(d,)`, holds the default kernel's log lengthscales to that shape.
    """

    def __init__(
        self,
        prior: Prior,
        points: Tensor,
        fixed: list[Parameter],
        max_noise: Tensor,
        tied: Tensor | None,
    ) -> None:
        noise = _Entry(
            prior.noise.log_level, None, math.log(MIN_NOISE), max_noise.log(), prior.noise.active
        )
        modules = [prior.kernel, prior.mean_module, *[prior.warp] * prior.warp.enabled]
        entries = {id(e.parameter): e for e in (*_entries(torch.nn.ModuleList(modules)), noise)}
        inputs = prior.scaling(Rows(points)).X
        for name, limits in prior.warp.map.limits(inputs).items() if prior.warp.enabled else ():
            entry = entries[id(getattr(prior.warp.map, name))]
            entry.lower, entry.upper = limits
        for kernel, span, _ in lengthscales_in(prior.kernel, inputs):
            if (entry := entries[id(kernel.raw_lengthscale)]).logarithmic:
                entry.lower, entry.upper = ((share * span).log() for share in LENGTHSCALE_RANGE)
        if tied is not None:
            raw = prior.kernel.base_kernel.raw_lengthscale
            entries[id(raw)] = _Tied(raw, tied)
        skipped = {id(parameter) for parameter in fixed}
        self.entries = [
            entry
            for key, entry in entries.items()
            if entry.parameter.requires_grad and entry.size and key not in skipped
        ]
        self.like = points
        with torch.no_grad():
            self.lower = _joined([entry.selected(entry.lower) for entry in self.entries])
            self.upper = _joined([entry.selected(entry.upper) for entry in self.entries])

    @torch.no_grad()
    def read(self) -> NDArray:
        return _joined([entry.read() for entry in self.entries]).clip(self.lower, self.upper)

    def write(self, theta: NDArray) -> None:
        self._theta = self.like.new_tensor(theta).requires_grad_()
        parts = self._theta.split([entry.size for entry in self.entries])
        self._raw = [entry.raw(part) for entry, part in zip(self.entries, parts, strict=True)]
        with torch.no_grad():
            for entry, raw in zip(self.entries, self._raw, strict=True):
                entry.parameter.copy_(raw)

    def gradient(self, loss: Tensor) -> NDArray:
        """Of a loss that was computed since the last `write`."""
        parameters = [entry.parameter for entry in self.entries]
        of_raw = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return _joined(torch.autograd.grad(self._raw, self._theta, of_raw))


def _entries(root: Module) -> Iterator[_Entry]:
    for module in root.modules():
        for name, parameter in module.named_parameters(recurse=False):
            yield _Entry(parameter, getattr(module, f"{name}_constraint", None))


def _joined(parts: list[Tensor] | tuple[Tensor, ...]) -> NDArray:
    return torch.cat(parts).cpu().numpy() if parts else np.zeros(0)
