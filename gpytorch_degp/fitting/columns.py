"""Which change of the `Table`'s covariance each coordinate makes."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..kernels.radial import Mixture
from .levels import LevelChanges
from .objective import Objective
from .pairs import Changes
from .table import Factored, Shape, Table

STEP = 1e-4  # for differences of what is cheap and smooth


class Columns:
    """For α = K⁻¹r and a symmetric Q, as for `Changes`.

    Attributes:
        of_warp: The coordinates of each of the warp's parameters.
    """

    def __init__(self, objective: Objective, state: Factored, alpha: Tensor, Q: Tensor) -> None:
        self.objective, self.prior = objective, objective.prior
        self.state, self.alpha = state, alpha
        self.changes = Changes(state.pairs, alpha, Q)
        self.levels = LevelChanges(state.parts, alpha, Q) if state.parts else None
        self._others = list(self._differenced())
        self.of_warp = [at for module, at in self._others if module is self.prior.warp]

    def at(self, point: Tensor, table: Table, of_noise: Tensor) -> tuple[Tensor, Tensor]:
        """`Changes` for each coordinate, `(N + 1, p)`, and that of the log stretches, `(p, N)`."""
        state, alpha, levels, others = self.state, self.alpha, self.levels, self._others
        slices = self.objective.coordinates.slices
        found = alpha.new_zeros(len(alpha) + 1, len(point))
        stretches, (n, d) = alpha.new_zeros(len(point), len(alpha)), state.shape.points.shape
        direct = self._direct()
        for name in slices.keys() & direct.keys():
            found[:, slices[name]] = direct[name]
        if not others:
            return found, stretches
        steps = point.new_zeros(len(others), len(point))
        for step, (_, at) in zip(steps, others, strict=True):
            step[at] = STEP
        both = self.objective.using(point + torch.cat([steps, -steps]), table.shape)
        slopes = Shape(*map(partial(_central, len(others)), both, state.shape, strict=True))
        noise = table.of(slopes.noise) / state.stretch**2
        # A change of the data counts twice as much as one of the kernel.
        data = math.sqrt(2) * table.of(slopes.latent) / state.stretch
        outer = torch.column_stack([noise * alpha - data, noise @ of_noise / 2])
        for i, (module, at) in enumerate(others):
            own = Shape(*(part[i] for part in slopes))
            if module is self.prior.warp:
                found[:, at] = self.changes.moved(own.points)
                found[:, at] += levels.rbf.moved(own.points) if levels else 0
                stretches[at, n:].view(d, d, n).diagonal().copy_(own.log_stretch)
            elif module is self.prior.terms.subspace:
                found[:, at] = direct["V"] @ own.V.mT.reshape(-1, 1)
            elif module in (self.prior.terms.tail, self.prior.terms.rough):
                found[:, at] = _of_profile(self.changes, state.shape, own, direct)
            elif levels and module is self.prior.discrete:
                found[:, at] = levels.reweighted(own.related / state.shape.related)
            else:
                found[:, at] = outer[i, :, None]
        return found, stretches

    def _direct(self) -> dict[str, Tensor]:
        """By the parameter's name, for those whose coordinates `Changes` knows."""
        prior, changes, levels, shape = self.prior, self.changes, self.levels, self.state.shape
        kernel, terms, form, name = prior.kernel, prior.terms, prior.form, self._name
        found = {name(kernel.base_kernel, "raw_lengthscale"): changes.lengthscales()}
        whole = changes.whole(changes.kernel)
        if form.additive:
            found["weights"], found["lengths"] = weights, lengths = changes.singles()
            whole = whole + weights.sum((0, 2))[:, None]
            found[name(terms.additive, "logit")] = weights.sum(0) - whole * changes.pairs.shares[1:]
            found[name(terms.additive, "log_lengthscale")] = lengths.sum(0)
        if form.product:
            logits, lengths = changes.factors()
            found[name(terms.product, "logit")] = logits
            found[name(terms.product, "log_lengthscale")] = lengths
        if rank := shape.V.shape[-1]:
            found["V"] = torch.cat(list(changes.directions()), -1)
            found[name(terms.metric, "entries")] = found["V"] / terms.metric.unit.repeat(rank)
        if levels and (discrete := prior.discrete):
            lengths = levels.rbf.lengthscales()
            found[name(discrete, "log_lengthscale")] = lengths[:, discrete.continuous]
            whole = levels.reweighted(torch.ones_like(shape.related))
        return found | {name(kernel, "raw_outputscale"): whole}

    def _name(self, module: Module, parameter: str) -> str:
        return self.objective.problem.name(getattr(module, parameter))

    def _differenced(self) -> Iterator[tuple[Module, slice]]:
        """The other coordinates, by module. A warp's go together, as each moves its own input."""
        prior, objective = self.prior, self.objective
        terms: list[Any] = [prior.terms.subspace, prior.terms.tail, prior.terms.rough]
        modules = [prior.warp, prior.output_warp, prior.noise.module, *terms, prior.discrete]
        for module in filter(None, modules):
            for name, parameter in module.named_parameters():
                at = objective.coordinates.slices.get(objective.problem.name(parameter))
                if at and name != "log_lengthscale":
                    singly = [slice(i, i + 1) for i in range(at.start, at.stop)]
                    yield from (
                        (module, part) for part in ([at] if module is prior.warp else singly)
                    )


def _central(count: int, both: Tensor, like: Tensor) -> Tensor:
    """The slopes from `count` steps up and as many down."""
    up, down = both.expand(2 * count, *like.shape).split(count)
    return (up - down) / (2 * STEP)


def _of_profile(changes: Changes, at: Shape, slope: Shape, direct: dict[str, Tensor]) -> Tensor:
    """For a change of the `Mixture`. A complex step differentiates it with no cancellation."""
    weights, ratios, alpha = (
        torch.complex(a, 1e-20 * b) for a, b in zip(at[-3:], slope[-3:], strict=True)
    )
    mixture = Mixture(lambda: (weights, ratios), changes.pairs.main.tail and (lambda: alpha))
    profile = [1e20 * term.imag for term in mixture.derivatives(changes.pairs.squares, 2)]
    found = changes.whole(changes.radial(profile))
    if changes.pairs.singles:
        found[:, 0] += (slope.weights / at.weights) @ direct["weights"].sum(-1)
        found[:, 0] += (slope.ratios / at.ratios) @ direct["lengths"].sum(-1)
    return found
