"""`fit`: chooses a model's structure and hyperparameters."""

import warnings
from collections.abc import Iterable
from inspect import signature
from typing import Any

from gpytorch.mlls import MarginalLogLikelihood

from ..models.base import DerivativeModel, check_marginal
from ..models.multi_output import MultiOutputGP, check_model, naming_output, outputs_of
from ..prior.terms import TERMS
from .bounding import within_bounds
from .calibration import variance_scale
from .optimisers import METHODS
from .outliers import with_unseen_outliers
from .problem import opened
from .refitting import adopted, still_serves
from .report import DistrustWarning, FitReport, report_on
from .score import Candidate
from .search import Search, is_negated
from .writing import write

__all__ = ["DistrustWarning", "FitReport", "fit"]


def fit(
    model: DerivativeModel | MultiOutputGP,
    method: str = "L-BFGS-B",
    *,
    starts: int | None = None,
    start_from: DerivativeModel | MultiOutputGP | None = None,
    consider: Iterable[str] | None = None,
    require: Iterable[str] = (),
    calibrate: bool | None = None,
    check_sign: bool = True,
    progress: bool = True,
    seed: int = 0,
) -> Any:
    """Choose the model's structure and hyperparameters, in place and repeatably.

    Each candidate structure gets the hyperparameters of least loss, and the one that best predicts
    held-out points wins. If data is rescaled or left out, one `DistrustWarning` says which. If the
    fit fails or is interrupted, the model gets the best candidate so far.

    Args:
        model: A `DerivativeGP`, `MultiSubmodel` or `MultiOutputGP`. Frozen parameters stay.
        method: `"differential_evolution"` for a global search, or a local method of
            `scipy.optimize.minimize` that needs no Hessian.
        starts: How many local searches to run for the plain structure; by default, two.
        start_from: A model with the same kernel and mean, such as the last one of an
            optimisation loop. Its structure is only refitted, unless the data has grown by 30%
            since it was chosen, the new data surprises it, or `starts` is above one.
        consider: Which of `"additive"`, `"subspace"`, `"rough"` and `"bowl"` the default kernel
            may gain. By default, all.
        require: Those that it must gain.
        calibrate: Whether to widen the variances to match the leave-one-point-out errors. By
            default, if the kernel is the default one and no variances are stated.
        check_sign: Whether to stop if the negated derivatives predict the values far better.
        progress: Whether to show a progress bar once the fit has taken five seconds, in a
            terminal or a notebook.
        seed: For any random starts. The global random state is neither used nor changed.

    Returns:
        A `FitReport`; for a `MultiOutputGP`, a list with one for each output.
    """
    check_model(model)
    if (known := {name.lower(): name for name in METHODS}.get(str(method).lower())) is None:
        raise ValueError(f"method is {method!r}; expected one of {', '.join(METHODS)}.")
    if starts is not None and starts < 1:
        raise ValueError(f"starts is {starts}; expected 1 or more.")
    required = _terms("require", require)
    considered = set(TERMS) if consider is None else _terms("consider", consider)

    def fitted(model: DerivativeModel, earlier: DerivativeModel | None, output: str) -> FitReport:
        with opened(model.eval(), known, starts or 2, seed, progress) as problem:
            search = Search(problem, considered, required, check_sign)
            report = _fitted(model, search, earlier, (starts or 1) > 1, calibrate)
        if report.distrusted:
            advice = 'To keep all the data as it is, pass noise="exact".'
            warnings.warn(output + " ".join([*report.distrusted, advice]), DistrustWarning, 3)
        return report

    outputs = [getattr(each, "num_outputs", None) for each in (model, start_from or model)]
    if outputs[0] != outputs[1]:
        raise ValueError(f"start_from must be a model like this one, with {outputs[0]} outputs.")
    if not isinstance(model, MultiOutputGP):
        return fitted(model, start_from and outputs_of(start_from)[0], "")
    reports = []
    for i, own in enumerate(model.eval()):
        with naming_output(model.outputs, i) as output:
            reports.append(fitted(own, start_from and outputs_of(start_from)[i], output))
    return reports


def _fitted(
    model: DerivativeModel,
    search: Search,
    earlier: DerivativeModel | None,
    afresh: bool,
    calibrate: bool | None,
) -> FitReport:
    problem = search.problem
    try:
        best, searched_points = _best(search, earlier, afresh)
    except BaseException:
        if problem.progress.best is not None:
            write(model, problem, problem.progress.best(), 1.0, searched_points=0)
        raise
    if is_negated(best.structure.trust):
        raise ValueError(
            "The sign of the derivatives seems to be wrong: negated, they predict the values "
            "far better. Forces are minus the gradient. If the sign is right, pass "
            "check_sign=False."
        )
    if calibrate is None:
        calibrate = model.has_default_kernel and not (problem.data.variances > 0).any()
    scale = variance_scale(best, search.tried) if calibrate else 1.0
    if (bounded := within_bounds(best, search.tried_with(best.structure.trust), scale)) is not best:
        best, scale = bounded, variance_scale(bounded, search.tried) if calibrate else 1.0
    write(model, problem, best.fit, scale, searched_points)
    if problem.learns_noise:
        model.record.trust = with_unseen_outliers(model)
    if model.measurements.bounds:
        model.process()  # refuses bounds that the data rules out
    return report_on(model, best, search.tried)


def _best(search: Search, earlier: DerivativeModel | None, afresh: bool) -> tuple[Candidate, int]:
    """The result, and how many points there were when its structure was chosen."""
    problem = search.problem
    if earlier is not None:
        start = adopted(problem, earlier)
        if not afresh and search.allows(start) and still_serves(problem, start, earlier):
            return search.refitted(start), earlier.record.searched_points
        search.hints.append(start.parameters)
    return search.run(), len(problem.model.data.points)


def _terms(argument: str, names: Iterable[str]) -> set[str]:
    given = {names} if isinstance(names, str) else set(names)
    if unknown := given - set(TERMS):
        raise ValueError(f"{argument} has {unknown.pop()!r}; expected some of {', '.join(TERMS)}.")
    return given


def _fit_for_botorch(
    model: DerivativeModel, mll: MarginalLogLikelihood, **options: Any
) -> MarginalLogLikelihood:
    """BoTorch's hook: `fit_gpytorch_mll(mll)` calls `fit(model)`, with any of its options."""
    check_marginal(mll)
    fit(model, **{name: options[name] for name in signature(fit).parameters.keys() & options})
    return mll.eval()


# Set from here, so that the models need not import their own fitting.
DerivativeModel.custom_fit = _fit_for_botorch
