"""`fit`: makes a model the average of a few fitted ones."""

import warnings
from collections.abc import Iterable
from inspect import signature
from typing import Any

from gpytorch.mlls import MarginalLogLikelihood

from ..inference.likelihood import Likelihood
from ..models.base import DerivativeModel, check_marginal
from ..models.field import FieldGP
from ..models.multi_output import MultiOutputGP, check_model, naming_output, outputs_of
from ..prior.terms import TERMS
from .averaging import finished
from .bounding import within_bounds
from .coefficients import learn_coefficients
from .faults import WRONG_SIGN, check_jacobians, on_trusted_data
from .held_out import Candidate, ranked, weights
from .optimisers import METHODS, NEWTON
from .outliers import with_unseen_outliers
from .problem import Problem, opened
from .refitting import adopted, refitted
from .report import DistrustWarning, FitReport, report_on
from .sources import is_negated
from .writing import Weighted, write

__all__ = ["DistrustWarning", "FitReport", "fit"]

OF_ONE_FUNCTION = {"subspace", "bowl"}  # terms that take their shape from its gradients
IN_A_LOOP = 2  # members, of all the outputs; an acquisition function pays for each in every call


def fit(
    model: DerivativeModel | MultiOutputGP | FieldGP,
    method: str = NEWTON,
    *,
    starts: int | None = None,
    start_from: Any = None,
    consider: Iterable[str] | None = None,
    require: Iterable[str] = (),
    calibrate: bool | None = None,
    check_sign: bool = True,
    doubt_runs: bool = True,
    progress: bool = True,
    seed: int = 0,
) -> Any:
    """Make the model a weighted average of a few fitted ones, in place and repeatably.

    Each member gets the hyperparameters of least loss, and a weight by how well it predicts
    held-out points. The model's own modules become the heaviest. If any data is doubted, one
    `DistrustWarning` says which. If the fit fails or is interrupted, the model gets the best single
    fit so far.

    Args:
        model: A `DerivativeGP`, `MultiSubmodel`, `MultiOutputGP` or `FieldGP`. Frozen parameters
            stay. Any parameters that are coefficients of its operators are learned first.
        method: `"Newton"` takes second-order steps where it can, and otherwise runs L-BFGS-B.
            `"differential_evolution"` starts that from a global search. Or name a local method of
            `scipy.optimize.minimize` that needs no Hessian.
        starts: How many local searches to run for the plain kernel; by default, one or two.
        start_from: A model with the same kernel and mean, such as the last one of an optimisation
            loop. There are then at most two members, or one for each of several outputs. They are
            only refitted, unless the data has grown by half since they were chosen, the new data
            surprises it, or `starts` is above one.
        consider: Which of `"additive"`, `"product"`, `"subspace"`, `"metric"`, `"rough"`, `"tail"`
            and `"bowl"` the members may add to the default kernel. By default, all.
        require: Those that every member must have.
        calibrate: Whether to widen the variances to match the leave-one-point-out errors. By
            default, if the kernel is the default one.
        check_sign: Whether to stop if the negated derivatives predict the values far better.
        doubt_runs: Whether a run that the others do not predict may be set aside, or only heeded
            nearby. Turn it off where such a run is what you are looking for.
        progress: Whether to show a progress bar once the fit has taken five seconds, in a
            terminal or a notebook.
        seed: For any random starts. The global random state is neither used nor changed.

    Returns:
        A `FitReport`; for a `MultiOutputGP`, a list with one for each output.
    """
    check_model(model, FieldGP)
    if (known := {name.lower(): name for name in METHODS}.get(str(method).lower())) is None:
        raise ValueError(f"method is {method!r}; expected one of {', '.join(METHODS)}.")
    if starts is not None and starts < 1:
        raise ValueError(f"starts is {starts}; expected 1 or more.")
    required = _terms("require", require)
    considered = set(TERMS) if consider is None else _terms("consider", consider)

    most = max(IN_A_LOOP // (model.num_outputs if isinstance(model, MultiOutputGP) else 1), 1)

    def fitted(
        model: DerivativeModel, earlier: Any, output: str = "", given: Likelihood | None = None
    ) -> FitReport:
        learn_coefficients(model)
        options = known, starts or 1, seed, progress, considered, required
        with opened(model.eval(), *options, given) as problem:
            problem.doubts_runs = doubt_runs
            if required and not problem.chooses_kernel:
                raise ValueError("require needs the default kernel, with nothing in it frozen.")
            report = _fitted(model, problem, earlier, most, check_sign, calibrate)
        if report.distrusted:
            advice = 'To keep all the data as it is, pass noise="exact".'
            warnings.warn(output + " ".join([*report.distrusted, advice]), DistrustWarning, 3)
        return report

    outputs = [getattr(each, "num_outputs", None) for each in (model, start_from or model)]
    if outputs[0] != outputs[1] or isinstance(model, FieldGP) != isinstance(
        start_from or model, FieldGP
    ):
        raise ValueError(f"start_from must be a model like this one, with {outputs[0]} outputs.")
    if isinstance(model, FieldGP):
        if own := required & OF_ONE_FUNCTION:
            raise ValueError(
                f"require has {own.pop()!r}, which the outputs of a field cannot share."
            )
        considered -= OF_ONE_FUNCTION
        field: FieldGP = model.eval()
        if check_sign and start_from is None:
            check_jacobians(field.guide)
        return fitted(field.guide, start_from and start_from.guide, given=field.pooled())
    if not isinstance(model, MultiOutputGP):
        return fitted(model, start_from and outputs_of(start_from)[0])
    reports = []
    for i, own in enumerate(model.eval()):
        with naming_output(model.outputs, i) as output:
            reports.append(fitted(own, start_from and outputs_of(start_from)[i], output))
    return reports


def _fitted(
    model: DerivativeModel,
    problem: Problem,
    earlier: DerivativeModel | None,
    most: int,
    check_sign: bool,
    calibrate: bool | None,
) -> FitReport:
    try:
        members, tried, searched_points = _members(problem, earlier, most, check_sign)
    except BaseException:
        if problem.progress.best is not None:
            write(model, problem, [Weighted(problem.progress.best())], searched_points=0)
        raise
    calibrate = model.has_default_kernel if calibrate is None else calibrate
    members = within_bounds(members, tried, calibrate)
    pairs = zip(members, weights(members), strict=True)
    found = [Weighted(each.fit, w, each.variance_scale if calibrate else 1.0) for each, w in pairs]
    write(model, problem, found, searched_points)
    if problem.learns_noise and problem.doubts_runs:
        model.record.trust = with_unseen_outliers(model)
    if model.measurements.bounds:
        model.process()  # refuses bounds that the data rules out
    return report_on(model, members, tried)


def _members(
    problem: Problem, earlier: DerivativeModel | None, most: int, check_sign: bool
) -> tuple[list[Candidate], list[Candidate], int]:
    """Those to average; all that were tried; and how many points there were when they were."""
    previous = [each for _, each in earlier.members()[:most]] if earlier else []
    starts = [adopted(problem, each) for each in previous]
    if earlier is not None and (members := refitted(problem, starts, previous)):
        return members, members, earlier.record.searched_points
    tried = on_trusted_data(problem, check_sign, [start.parameters for start in starts[:1]])
    if is_negated(ranked(tried)[0].structure.trust):
        problem.progress.best = None
        raise ValueError(WRONG_SIGN)
    return (
        finished(problem, tried, most if earlier else None),
        tried,
        len(problem.model.data.points),
    )


def _terms(argument: str, names: Iterable[str]) -> set[str]:
    given = {names} if isinstance(names, str) else set(names)
    if unknown := given - set(TERMS):
        raise ValueError(
            f"{argument} has {unknown.pop()!r}; expected some of {', '.join(sorted(TERMS))}."
        )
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
