"""A fit that starts from an earlier model, and keeps its structure while the data allows."""

from dataclasses import replace

import torch

from ..models.base import DerivativeModel
from ..prior.prior import Prior
from ..prior.terms.subspace import MAX_RANK
from .held_out import Candidate, ranked
from .members import may_have, may_warp_output
from .problem import Fit, Parameters, Problem, fitted_tensors
from .slopes import bowl_of
from .starts import exact, optional_noise, simplest, with_term
from .training import REFIT, trained
from .unseen import may_overfit

GROWTH = 1.5  # with this many times the points, forms that were out of reach may now show
SURPRISE = 10.0  # standard deviations of the new rows; sound ones stay well within that


def adopted(problem: Problem, earlier: DerivativeModel) -> Fit:
    """`earlier`'s structure and hyperparameters, in the units of the problem's own data."""
    model = problem.model
    own, other = (fitted_tensors(m.full) for m in (model, earlier))
    own_warp = {name for name in own if name.startswith("warp.")}
    same_warp = model.warp.name == earlier.warp.name
    names = [name for name in own if same_warp or name not in own_warp]
    if not _has_same_levels(model, earlier):
        names = [name for name in names if not name.startswith("discrete.columns.")]
    pairs = [(own[name], other[name]) for name in names if name in other]
    if len(own) != len(other) or sum(a.shape == b.shape for a, b in pairs) < len(names):
        raise ValueError("start_from has other parameters; expected the same kernel, mean and d.")
    frozen = {id(p) for p in model.parameters() if not p.requires_grad} | {
        id(term.unit) for term in model.terms.values() if hasattr(term, "unit")
    }
    values = {problem.name(a): b.detach().to(a) for a, b in pairs if id(a) not in frozen}
    structure = replace(earlier.structure, warp=earlier.structure.warp and same_warp)
    fit = Fit(structure, problem.initial.parameters | values)
    if problem.chooses_kernel and earlier.has_default_kernel:
        fit = fit.starting_at(_converted(problem, fit, earlier))
    if structure.form.bowl and (bowl := bowl_of(problem.view(structure.trust).data)) is not None:
        fit = with_term(problem, fit, "bowl", 1, coefficients=bowl)
    return fit


def refitted(
    problem: Problem, starts: list[Fit], earlier: list[DerivativeModel]
) -> list[Candidate]:
    """The `starts` that were `adopted` from `earlier` members, after a few steps; or none."""
    possible = problem.starts == 1 and all(_is_possible(problem, start) for start in starts)
    if not (possible and _still_serves(problem, starts[0], earlier[0])):
        return []
    problem.progress.best = lambda: starts[0]
    members = []
    for start, member in zip(starts, earlier, strict=True):
        fit = trained(problem, [start], REFIT, cheap=False)
        # Its hyperparameters have now seen every point, so only the earlier test can tell.
        least = float(member.variance_scale) if may_overfit(problem, fit) else 0.0
        members.append(Candidate(problem, fit, least_scale=least))
    return ranked(members)


def _still_serves(problem: Problem, fit: Fit, earlier: DerivativeModel) -> bool:
    """Whether the heaviest member suits the new data."""
    data, structure = problem.data, fit.structure
    if not 0 < len(problem.model.data.points) < GROWTH * earlier.record.searched_points:
        return False
    if structure.trust and not (
        problem.learns_noise and torch.isin(earlier.data.values.to(data.values), data.values).all()
    ):  # the data at fault may have been mended
        return False
    if not _has_same_levels(problem.model, earlier) or (
        structure.trust.runs and not problem.doubts_runs
    ):
        return False
    training = problem.view(structure.trust).unsampled(structure)
    new_rows = max(len(problem.model.data) - len(earlier.data), 1)
    allowed = (len(training.data) + SURPRISE**2 * new_rows) * float(earlier.variance_scale)

    def misfit(prior: Prior) -> float:
        return training.solver(prior.system(training.data)).misfit(prior.vectors(training.data))

    return problem.using(fit, misfit) < allowed


def _has_same_levels(model: DerivativeModel, earlier: DerivativeModel) -> bool:
    counts = [
        [] if m.discrete is None else [len(column.levels) for column in m.discrete.columns]
        for m in (model, earlier)
    ]
    return counts[0] == counts[1]


def _is_possible(problem: Problem, fit: Fit) -> bool:
    structure = fit.structure
    base, trust = simplest(problem, structure.trust).structure, structure.trust
    must, may = set(exact(problem, fit).structure.noisy), optional_noise(problem, structure.trust)
    form = structure.form
    return (
        must <= set(structure.noisy) <= must | set(may)
        and (problem.chooses_warp or structure.warp == base.warp)
        and (
            all(may_have(problem, name, trust) for name in form.used)
            if problem.chooses_kernel
            else form == base.form
        )
        and problem.required <= form.used.keys()
        and (not structure.output_warp or may_warp_output(problem, trust))
    )


def _converted(problem: Problem, fit: Fit, earlier: DerivativeModel) -> Parameters:
    """The default kernel's parameters for the same f, though the data's ranges have changed."""
    model, old, view = problem.model, earlier.scaling, problem.view(fit.structure.trust)
    stretch = old.width.to(view.y_std) / model.scaling.width
    gain, shift = (
        old.y_std.to(stretch) / view.y_std,
        (old.y_mean.to(stretch) - view.y_mean) / view.y_std,
    )

    def value(tensor: torch.Tensor) -> torch.Tensor:
        return fit.parameters[problem.name(tensor)]

    kernel, terms, output = model.covar_module, model.terms, model.output_warp
    rbf, noise, spans = (
        kernel.base_kernel,
        model.likelihood,
        old.span.to(stretch) / model.scaling.span,
    )
    found = {
        rbf.raw_lengthscale: value(rbf.raw_lengthscale) + stretch.log(),
        kernel.raw_outputscale: value(kernel.raw_outputscale) + 2 * gain.log(),
        terms.additive.log_lengthscale: value(terms.additive.log_lengthscale) + spans.log(),
        terms.product.log_lengthscale: value(terms.product.log_lengthscale) + spans.log(),
        terms.metric.entries: value(terms.metric.entries) / spans.repeat(MAX_RANK),
        terms.subspace.directions: value(terms.subspace.directions) / stretch[:, None],
        output.lower: value(output.lower) * gain + shift,
        output.width: value(output.width) * gain,
    }
    if noise.log_level.requires_grad:
        sizes = earlier.likelihood.size.to(stretch) / view.size
        found[noise.log_level] = value(noise.log_level) + sizes.log()
    return {problem.name(tensor): changed for tensor, changed in found.items()}
