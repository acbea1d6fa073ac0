"""The trainable hyperparameters as one well-scaled vector with fixed bounds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from botorch.models.model import Model
from gpytorch.constraints import Interval
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Parameter

from ..kernels.lengthscales import lengthscales_in
from ..kernels.warps import AsinhWarp
from .problem import Fit, Parameters, Problem

# As shares of the data's range. An input that barely matters must be able to say so, or its small
# slopes would drag the output scale down.
LENGTHSCALE_RANGE = (1e-4, 1e8)
NOISE_RANGE = (1e-7, 1e2)  # from below the nugget, to where nothing of the signal is left
# The longest step for which a quadratic model may hold, by the parameter's name, where it is not 1.
REACH = {"log_level": 2.0, "logit": 2.0, "entries": 0.3, "raw_outputscale": 3.0}
MOST_BEND, LEAST_SWELL = 28.0, 1e-6  # a logarithm over 12 decades; a straight line
LOG_LIMIT = 100.0  # keeps exp finite


@dataclass
class _Entry:
    """One parameter. If it only has a lower limit, its coordinate is the log of the excess."""

    parameter: Parameter
    constraint: Interval | None = None
    lower: Tensor | float = -math.inf
    upper: Tensor | float = math.inf
    free: Tensor | None = None  # the numbers of the elements that move; None is all

    def __post_init__(self) -> None:
        self.size = self.parameter.numel() if self.free is None else len(self.free)
        if (limits := self.constraint) is None:
            return
        if limits.lower_bound.isfinite().all() and limits.upper_bound.isinf().all():
            self.lower, self.upper = -LOG_LIMIT, LOG_LIMIT
        else:  # its own transform will do, but may leave the bounds to the optimiser
            self.constraint = None
            self.lower = limits.inverse_transform(limits.lower_bound).nan_to_num(-math.inf)
            self.upper = limits.inverse_transform(limits.upper_bound).nan_to_num(math.inf)

    def selected(self, whole: Tensor | float) -> Tensor:
        flat = (torch.zeros_like(self.parameter) + whole).flatten()
        return flat if self.free is None else flat[self.free]

    def read(self, raw: Tensor) -> Tensor:
        if (limits := self.constraint) is None:
            return self.selected(raw)
        return self.selected(limits.transform(raw) - limits.lower_bound).log()

    def raw(self, theta: Tensor) -> Tensor:
        batch = theta.shape[:-1]
        if self.free is not None:
            return self.parameter.detach().expand(*batch, -1).index_copy(-1, self.free, theta)
        theta = theta.reshape((*batch, *self.parameter.shape))
        if (limits := self.constraint) is None:
            return theta
        return limits.inverse_transform(limits.lower_bound + theta.exp())


class Coordinates:
    """The trainable parameters that `start`'s structure uses, except those named in `fixed`.

    Args:
        noisy: The orders whose noise levels move.
    """

    def __init__(self, problem: Problem, start: Fit, fixed: set[str], noisy: list[int]) -> None:
        model, structure = problem.model, start.structure
        view = problem.view(structure.trust)
        entries = {problem.name(entry.parameter): entry for entry in _entries(model)}
        level, orders = model.likelihood.log_level, view.data.point.new_tensor(noisy)
        quietest, loudest = map(math.log, NOISE_RANGE)
        entries[problem.name(level)] = _Entry(level, None, quietest, loudest, orders)
        discrete = [] if model.discrete is None else [model.discrete, *model.discrete.columns]
        limited: list[Any] = [*discrete, model.warp.map, model.output_warp, *model.terms.values()]
        for module in limited:
            for name, limits in module.LIMITS.items():
                entry = entries[problem.name(module.get_parameter(name))]
                entry.lower, entry.upper = limits
        sizes = dict(model.terms.used(structure.form))
        for term in model.terms.values():
            for name, parameter in term.named_parameters():
                entry = entries[problem.name(parameter)]
                if (count := term.in_use(name, sizes[term]) if term in sizes else 0) < entry.size:
                    entry.size, entry.free = count, torch.arange(count, device=orders.device)
        for used, warp in (
            (structure.warp, model.warp),
            (structure.output_warp, model.output_warp),
        ):
            fixed = fixed if used else fixed | set(map(problem.name, warp.parameters()))
        if not (structure.varying and problem.learns_noise):
            fixed = fixed | {problem.name(model.likelihood.drift)}
        fixed = fixed | set(map(problem.name, model.measurements.coefficients))  # learned before
        for inner in model.mean_module.modules():
            if isinstance(inner, Model):  # a fitted model that serves as the mean
                fixed = fixed | set(map(problem.name, inner.parameters()))
        for kernel, span, _ in lengthscales_in(model.covar_module, view.data.points):
            if (entry := entries[problem.name(kernel.raw_lengthscale)]).constraint is not None:
                entry.lower, entry.upper = ((share * span).log() for share in LENGTHSCALE_RANGE)
        self.entries = {
            name: entry
            for name, entry in entries.items()
            if entry.parameter.requires_grad and entry.size and name not in fixed
        }
        # These have the coordinates of `AsinhWarp.plainly`.
        both = (each for each in (model.warp.map, model.output_warp) if isinstance(each, AsinhWarp))
        warps = ([*map(problem.name, each.parameters())] for each in both)
        self._warps = [names for names in warps if set(names) <= self.entries.keys()]
        for bend, swell in ([self.entries[name] for name in names] for names in self._warps):
            bend.lower, bend.upper, swell.lower = -MOST_BEND, MOST_BEND, math.log(LEAST_SWELL)
            # Stretching the middle further than the points resolve would single out one gap.
            swell.upper = math.log(2 * math.log(10 * len(problem.data.points)))
        ends = accumulate(entry.size for entry in self.entries.values())
        pairs = zip(self.entries.items(), ends, strict=True)
        self.slices = {name: slice(end - entry.size, end) for (name, entry), end in pairs}
        self._nothing = view.data.points.new_zeros(0)
        self.lower = self._joined([e.selected(e.lower) for e in self.entries.values()])
        self.upper = self._joined([e.selected(e.upper) for e in self.entries.values()])

    def __len__(self) -> int:
        return len(self.lower)

    @property
    def reach(self) -> NDArray:
        """Each coordinate's `REACH`, `(p,)`."""
        sizes = [entry.size for entry in self.entries.values()]
        return np.repeat([REACH.get(name.split(".")[-1], 1.0) for name in self.entries], sizes)

    def read(self, parameters: Parameters) -> Tensor:
        """θ, `(p,)`, within the bounds."""
        parameters = self._through(AsinhWarp.plainly, parameters)
        parts = [entry.read(parameters[name]) for name, entry in self.entries.items()]
        return self._joined(parts).nan_to_num(-LOG_LIMIT).clamp(self.lower, self.upper)

    def parameters(self, theta: Tensor) -> Parameters:
        """From θ, `(..., p)`; each has θ's batch shape before its own."""
        parts = theta.split([entry.size for entry in self.entries.values()], -1)
        pairs = zip(self.entries.items(), parts, strict=False)
        return self._through(AsinhWarp.from_plain, {name: e.raw(part) for (name, e), part in pairs})

    def _through(self, change: Callable, parameters: Parameters) -> Parameters:
        for names in self._warps:
            changed = change(*map(parameters.get, names))
            parameters = parameters | dict(zip(names, changed, strict=True))
        return parameters

    def _joined(self, parts: list[Tensor]) -> Tensor:
        return torch.cat([self._nothing, *parts]).detach()


def _entries(model: torch.nn.Module) -> Iterator[_Entry]:
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            yield _Entry(parameter, getattr(module, f"{name}_constraint", None))
