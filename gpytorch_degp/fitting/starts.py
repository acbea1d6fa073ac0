"""Guesses at the hyperparameters, from which searches start."""

import math
from dataclasses import replace

import torch
from gpytorch.kernels import ScaleKernel
from torch import Tensor

from ..data.trust import Trust
from ..kernels.lengthscales import lengthscales_in
from ..kernels.warps import AsinhWarp
from ..operators import SUMS
from ..prior.hyperpriors import typical_lengthscale
from ..prior.noise import ROUNDING
from ..prior.terms import Form
from .problem import Fit, Parameters, Problem
from .slopes import steepness_of

STRETCHES = [1.2, 0.45, 0.16, 0.06]  # of the typical lengthscales
QUIET, LOUD = 0.007, 0.3  # noise levels, as shares of each order's size
STRENGTHS = range(1, 25)  # of a logarithm: the nats by which its slope falls
UNEVEN = 6.0  # nats by which a logarithm must even out an input's points; chance rarely gives that


def simplest(problem: Problem, trust: Trust) -> Fit:
    """The model as it was passed, without any feature that the fit is free to choose."""
    model, view = problem.model, problem.view(trust)
    steepness = steepness_of(view.data, view.scaling.span)
    fit = exact(problem, problem.initial.having(trust=trust))
    fit = fit.having(varying=fit.structure.varying and not problem.learns_noise)
    fit = fit.starting_at(problem.values_for(model.likelihood, steepness=steepness))
    if problem.chooses_warp:
        fit = fit.having(warp=False)
    elif fit.structure.warp:
        fit = with_input_warp(problem, fit)
    if problem.chooses_kernel:
        fit = fit.having(form=Form())
        if problem.learns_noise or not fit.structure.noisy:  # frozen noise is in the warp's units
            fit = fit.having(output_warp=False)
    return fit


def typical(problem: Problem, fit: Fit, lengths: Tensor | None = None) -> Fit:
    """`fit` with the data's variance, and with `lengths`; by default, as their prior has them."""
    model, view, changes = problem.model, problem.view(fit.structure.trust), Parameters()
    kernel, steepness = model.covar_module, fit.parameters[problem.name(model.likelihood.steepness)]
    if type(kernel) is ScaleKernel and kernel.raw_outputscale.requires_grad:
        changes |= _constrained(problem, kernel, "raw_outputscale", view.relative_size[0] ** 2)
    lengths = typical_lengthscale(view.scaling, steepness) if lengths is None else lengths
    for part, span, axes in lengthscales_in(kernel, view.data.points):
        if part.raw_lengthscale.requires_grad:
            per_input = axes is not None and len(axes) == span.numel()
            value = lengths[axes] if per_input else math.sqrt(span.numel()) * span / 2
            changes |= _constrained(problem, part, "raw_lengthscale", value)
    return fit.starting_at(changes)


def with_input_warp(problem: Problem, fit: Fit) -> Fit:
    """Nearly linear, but logarithmic where points crowd to one end, which a search would miss."""
    warp, start = problem.model.warp.map, fit.having(warp=True)
    if not isinstance(warp, AsinhWarp) or not all(p.requires_grad for p in warp.parameters()):
        return start
    points = problem.model.scaling.unit_points(problem.data.points)
    return start.starting_at(problem.values_for(warp, **_evening(points)))


def with_output_warp(problem: Problem, fit: Fit) -> Fit:
    """The same for the values."""
    data, warp = problem.view(fit.structure.trust).data, problem.model.output_warp
    values = data.values[data.orders == 0, None]
    lower, width = values.amin(0), values.amax(0) - values.amin(0)
    start = problem.values_for(warp, lower=lower, width=width, **_evening((values - lower) / width))
    return fit.having(output_warp=True).starting_at(start)


def with_any_noise(problem: Problem, fit: Fit, on_values: float, on_others: float) -> Fit:
    """`fit` with noise at every order that may have it."""
    orders = optional_noise(problem, fit.structure.trust)
    return with_noise(problem, fit, {order: on_others if order else on_values for order in orders})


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
    if problem.hides_wave:
        return []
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


def _constrained(
    problem: Problem, module: torch.nn.Module, name: str, value: Tensor
) -> dict[str, Tensor]:
    """The raw parameter that gives `value`, or comes just within its constraint."""
    limits = getattr(module, f"{name}_constraint")
    inside = value.clamp(1.01 * limits.lower_bound, 0.99 * limits.upper_bound)
    return {problem.name(getattr(module, name)): limits.inverse_transform(inside)}


def crowding(u: Tensor) -> Tensor:
    """The nats by which logarithms even out points `(n, d)` in the unit cube, `(2, strengths, d)`.

    The first ones are from each input's lower end, and the second from its upper.
    """
    from_end = torch.stack([u, 1 - u])[:, None].clamp(0, 1)
    strengths = u.new_tensor(STRENGTHS)[:, None, None]
    slopes = strengths.expm1() / (1 + strengths.expm1() * from_end) / strengths
    # The extreme points lie at the end by construction, so their slopes are no evidence.
    return slopes.log().where(from_end > ROUNDING**2, 0).sum(-2)


def _evening(u: Tensor) -> dict[str, Tensor]:
    """The parameters of an `AsinhWarp` that evens out points in the unit cube, if they crowd."""
    strengths, (gain, best) = u.new_tensor(STRENGTHS), crowding(u).flatten(0, 1).max(0)
    uneven = (gain > UNEVEN) & (u.amax(0) > u.amin(0))
    signed = torch.cat([strengths, -strengths])[best] * uneven
    return {
        "log_strength": signed.abs().log().clamp_min(AsinhWarp.NEARLY_LINEAR),
        "tilt": signed.sign(),
    }
