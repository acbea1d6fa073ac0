"""The one place where a fit changes the user's model."""

from dataclasses import replace
from typing import NamedTuple

import torch

from ..data.trust import Trust
from ..models.base import DerivativeModel
from ..prior.structure import Member
from .problem import Fit, Problem, fitted_tensors


class Weighted(NamedTuple):
    fit: Fit
    weight: float = 1.0
    variance_scale: float = 1.0


@torch.no_grad()
def write(
    model: DerivativeModel, problem: Problem, members: list[Weighted], searched_points: int
) -> None:
    """Make `model`, of which `problem` has a copy, the average of `members`; the heaviest first."""
    (fit, _, variance_scale), *others = members
    structure, view = fit.structure, problem.view(fit.structure.trust)
    for name, tensor in fitted_tensors(model).items():
        tensor.copy_(fit.parameters[name])
    model.scaling.y_mean.copy_(view.y_mean)
    model.scaling.y_std.copy_(view.y_std)
    model.likelihood.size.copy_(view.size)
    model.variance_scale.fill_(variance_scale)
    model.record.others = tuple(_member(each, fit) for each in others)
    model.record.searched_points = searched_points
    model.structure, model.record.scales_stated, model.record.is_unbiased = structure, True, True


def _member(other: Weighted, heaviest: Fit) -> Member:
    tensors = {
        name: value.tolist()
        for name, value in other.fit.parameters.items()
        if value is not heaviest.parameters[name]
    }
    structure = replace(other.fit.structure, trust=Trust())
    return Member(other.weight, structure, tensors | {"variance_scale": other.variance_scale})
