"""The parameters in the data's operators, such as a diffusivity, which a fit learns first."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from botorch.optim.utils import get_parameters_and_bounds
from numpy.typing import NDArray
from scipy.optimize import Bounds, least_squares, minimize
from torch import Tensor
from torch.nn import Parameter
from torch.nn.utils import parameters_to_vector

from ..data.trust import Source, Trust
from ..models.base import DerivativeModel
from ..operators import SUMS
from .optimisers import FAILED
from .progress import one_blas_thread

# As shares of the data's size. Under quieter noise, the loss is too rough to descend.
QUIETEST, FIRST, LOUDEST = 1e-4, 0.1, 1.0
MOST_STEPS = 200


@torch.inference_mode(False)
def learn_coefficients(model: DerivativeModel) -> None:
    """Together with the hyperparameters of a copy, which has noise on every kind of row.

    The loss has false minima, at which the equations are all noise. So one search starts from the
    coefficients that best suit a model of the other data, and another from the given ones.
    """
    model.measurements.check_learnable()
    if not (learned := [each for each in model.measurements.coefficients if each.requires_grad]):
        return
    given, found = [each.item() for each in learned], []
    with one_blas_thread, torch.enable_grad():
        for regresses in (False, True) if (model.data.orders != SUMS).any() else (False,):
            _assign(learned, given)
            found.append((_searched(model, learned, regresses), [each.item() for each in learned]))
    _assign(learned, min(found)[1])


def _searched(model: DerivativeModel, learned: list[Parameter], regresses: bool) -> float:
    """The loss at the end of one search."""
    trial, data = model.full.clone(), model.data
    noisy = tuple(data.orders[data.variances.isnan()].unique().tolist())
    trial.structure = structure = replace(trial.structure, noisy=noisy)
    trial.likelihood.log_level.requires_grad_().data.fill_(math.log(FIRST))

    def residuals(numbers: NDArray) -> NDArray:
        _assign(learned, numbers)
        sums = (trial.data.orders == SUMS).nonzero()
        misses = process.mean(trial.data.rows(sums)) - trial.data.values[sums[:, 0]]
        return misses.numpy(force=True)

    if regresses:
        trial.structure = replace(structure, trust=Trust(ignored=(Source(SUMS),)))
        _minimise(trial)
        process, trial.structure = trial.process(), structure
        first = [each.item() for each in learned]
        _assign(learned, least_squares(residuals, first, x_scale="jac", gtol=None, diff_step=0.1).x)
    return _minimise(trial)


def _assign(parameters: Sequence[Tensor], numbers: Sequence[float] | NDArray) -> None:
    parts = torch.tensor(numbers, dtype=torch.float64).split([p.numel() for p in parameters])
    for parameter, part in zip(parameters, parts, strict=True):
        parameter.data.copy_(part.view_as(parameter))


def _minimise(model: DerivativeModel) -> float:
    """By L-BFGS-B, which measures each coefficient in its own size. Gives the loss per row."""
    named, limits = get_parameters_and_bounds(model, requires_grad=True)
    limits["likelihood.log_level"] = math.log(QUIETEST), math.log(LOUDEST)
    parameters, coefficients = list(named.values()), set(model.measurements.coefficients)

    def flat(parts: list) -> NDArray:
        whole = (torch.zeros_like(p) + part for p, part in zip(parameters, parts, strict=True))
        return parameters_to_vector(whole).double().numpy(force=True)

    def fun(theta: NDArray) -> tuple[float, NDArray]:
        _assign(parameters, theta * scale)
        try:
            value = model.loss() / len(model.data)
        except torch.linalg.LinAlgError:
            return FAILED, 0 * theta
        slopes = torch.autograd.grad(value, parameters, materialize_grads=True)
        return value.item(), flat(list(slopes)) * scale

    scale = flat([(abs(p.item()) or 1) if p in coefficients else 1 for p in parameters])
    sides = zip(*(limits.get(name, (-math.inf, math.inf)) for name in named), strict=True)
    theta, bounds = flat(parameters) / scale, Bounds(*(flat(list(side)) / scale for side in sides))
    options = {"maxfun": MOST_STEPS, "maxcor": 30, "ftol": 1e-7}
    found = minimize(fun, theta, (), "L-BFGS-B", True, bounds=bounds, options=options)
    return fun(found.x)[0]
