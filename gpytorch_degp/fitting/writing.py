"""The one place where a fit changes the user's model."""

import torch

from ..models.base import DerivativeModel
from .problem import Fit, Problem, fitted_tensors


@torch.no_grad()
def write(
    model: DerivativeModel, problem: Problem, fit: Fit, variance_scale: float, searched_points: int
) -> None:
    """Give `model`, of which `problem` has a copy, the structure and parameters of `fit`."""
    structure, view = fit.structure, problem.view(fit.structure.trust)
    for name, tensor in fitted_tensors(model).items():
        tensor.copy_(fit.parameters[name])
    model.scaling.y_mean.copy_(view.y_mean)
    model.scaling.y_std.copy_(view.y_std)
    model.likelihood.size.copy_(view.size)
    model.variance_scale.fill_(variance_scale)
    model.record.searched_points = searched_points
    model.structure, model.record.scales_stated = structure, True
