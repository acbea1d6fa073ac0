"""Guesses at the hyperparameters, from which searches start."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from gpytorch.kernels import ScaleKernel
from torch import Tensor

from ..data.trust import Trust
from ..kernels.lengthscales import lengthscales_in
from ..operators import SUMS
from ..prior.terms import Form
from .optimisers import GLOBAL
from .problem import Fit, Parameters, Problem
from .slopes import slope_shape
from .training import evolved, screened
from .warping import warp_starts

LENGTHSCALES = [0.03, 0.06, 0.12, 0.25, 0.5, 1.0, 2.0]  # times √d, as shares of the data's range
LOUD, QUIET = 0.1, 1e-3  # noise levels, as shares of each order's size


def first_starts(
    problem: Problem, trust: Trust, count: int, hints: Sequence[Parameters] = ()
) -> list[Fit]:
    """For the simplest form: `count` starts for exact data, and some for noisy data.

    `hints` are parameters that may be better than any guess.
    """
    view, base = problem.view(trust), simplest(problem, trust)
    guesses = warp_starts(problem, base) if base.structure.warp else [base]
    guesses = [_with_unit_variance(problem, guess) for guess in guesses]
    shape = slope_shape(view.data, view.scaling.span)
    shapes = [None] if shape is None or view.data.dim == 1 else [None, shape]

    def pool(fits: list[Fit]) -> list[Fit]:
        return [
            s for fit in fits for each in shapes for s in lengthscale_starts(problem, fit, each)
        ]

    starts = screened(
        problem, [base, *map(base.starting_at, hints), *guesses, *pool(guesses)], min(count, 2)
    )
    for _ in range(count - 2):
        random = view.data.points.new_tensor(problem.rng.lognormal(size=view.data.dim))
        starts += screened(problem, lengthscale_starts(problem, starts[0], random))
    if problem.method == GLOBAL:
        starts += evolved(problem, starts[0])
    orders = optional_noise(problem, trust)
    # Noise on the values and noise on the derivatives are rival explanations, with a ridge between.
    # With no slopes to say otherwise, a short lengthscale is the rival of louder noise.
    rivals = [LOUD] if 0 not in orders else [LOUD, QUIET] if len(orders) > 1 else [LOUD, 5 * LOUD]
    for on_values in rivals if orders else []:
        levels = {order: LOUD if order else on_values for order in orders}
        noisy = [with_noise(problem, guess, levels) for guess in guesses]
        starts += screened(problem, pool(noisy) or noisy)
    if problem.chooses_kernel and shape is not None and len(view.data.points) < view.data.dim:
        # With fewer points than inputs, free lengthscales can overfit the slopes.
        kinds = {start.structure: start.having(tied=True) for start in starts}.values()
        starts += screened(
            problem, [s for k in kinds for s in lengthscale_starts(problem, k, shape)]
        )
    return starts


def lengthscale_starts(problem: Problem, fit: Fit, shape: Tensor | None = None) -> list[Fit]:
    """`fit` with each of a range of lengthscales, in the proportions `shape`, `(d,)`, if given."""
    view = problem.view(fit.structure.trust)
    if fit.structure.tied:
        shape = slope_shape(view.data, view.scaling.span)
    parts = lengthscales_in(problem.model.covar_module, view.data.points)
    parts = [part for part in parts if part.kernel.raw_lengthscale.requires_grad]
    starts = []
    for share in LENGTHSCALES if parts else []:
        changes: Parameters = {}
        for kernel, span, axes in parts:
            value = share * math.sqrt(span.numel()) * span
            if shape is not None and axes is not None and len(axes) == span.numel():
                value = value * shape[axes] * shape[axes].pow(-2).mean().sqrt()
            changes |= _constrained(problem, kernel, "raw_lengthscale", value)
        starts.append(fit.starting_at(changes))
    return starts


def stretched(problem: Problem, fit: Fit, factor: float) -> Fit:
    """`fit` with its kernel's lengthscales times `factor`."""
    changes: Parameters = {}
    for kernel in problem.model.covar_module.modules():
        if getattr(kernel, "has_lengthscale", False) and kernel.raw_lengthscale.requires_grad:
            raw = fit.parameters[problem.name(kernel.raw_lengthscale)]
            value = factor * kernel.raw_lengthscale_constraint.transform(raw)
            changes |= _constrained(problem, kernel, "raw_lengthscale", value)
    return fit.starting_at(changes)


def with_term(problem: Problem, fit: Fit, name: str, size: int, **values: Tensor | float) -> Fit:
    """`fit` with that `size` of a term, and these `values` for the term's tensors."""
    changed = fit.having(form=replace(fit.structure.form, **{name: size}))
    return changed.starting_at(problem.values_for(problem.model.terms[name], **values))


def optional_noise(problem: Problem, trust: Trust) -> list[int]:
    """The orders that may have learned noise, or not."""
    view = problem.view(trust)
    unstated = view.data.variances.isnan() & (view.informative | view.homogeneous_equations)
    if view.mostly_equations:  # noise on the few conditions would let f be zero
        unstated &= (view.data.orders == SUMS) & ~view.homogeneous_equations
    orders = view.data.orders[unstated].unique().tolist()
    return [order for order in orders if order not in view.contradicted and problem.learns_noise]


def exact(problem: Problem, fit: Fit) -> Fit:
    """`fit` with only the noise that it must have."""
    contradicted = problem.view(fit.structure.trust).contradicted
    return fit.having(
        noisy=contradicted if problem.learns_noise else problem.initial.structure.noisy
    )


def with_noise(problem: Problem, fit: Fit, levels: dict[int, float]) -> Fit:
    """`fit` with noise at the orders of `levels`, each as a share of that order's size."""
    name = problem.name(problem.model.likelihood.log_level)
    logs = fit.parameters[name].clone()
    logs[list(levels)] = logs.new_tensor(list(levels.values())).log()
    noisy = tuple(sorted({*fit.structure.noisy, *levels}))
    return fit.having(noisy=noisy).starting_at({name: logs})


def noise_levels(problem: Problem, fit: Fit) -> dict[int, float]:
    """The inverse of `with_noise`."""
    logs = fit.parameters[problem.name(problem.model.likelihood.log_level)].tolist()
    return {order: math.exp(logs[order]) for order in fit.structure.noisy}


def simplest(problem: Problem, trust: Trust) -> Fit:
    """The model as it was passed, without any feature that the fit is free to choose."""
    fit = exact(problem, problem.initial.having(trust=trust))
    if problem.chooses_warp:
        fit = fit.having(warp=False)
    if problem.chooses_kernel:
        fit = fit.having(form=Form(), tied=False)
        if problem.learns_noise or not fit.structure.noisy:  # frozen noise is in the warp's units
            fit = fit.having(output_warp=False)
    return fit


def _with_unit_variance(problem: Problem, fit: Fit) -> Fit:
    """`fit` with the data's variance, if its kernel has an output scale to train."""
    kernel = problem.model.covar_module
    if type(kernel) is not ScaleKernel or not kernel.raw_outputscale.requires_grad:
        return fit
    variance = problem.view(fit.structure.trust).relative_size[0] ** 2
    return fit.starting_at(_constrained(problem, kernel, "raw_outputscale", variance))


def _constrained(
    problem: Problem, module: torch.nn.Module, name: str, value: Tensor
) -> dict[str, Tensor]:
    """The raw parameter that gives `value`, or comes just within its constraint."""
    limits = getattr(module, f"{name}_constraint")
    inside = value.clamp(1.01 * limits.lower_bound, 0.99 * limits.upper_bound)
    return {problem.name(getattr(module, name)): limits.inverse_transform(inside)}
