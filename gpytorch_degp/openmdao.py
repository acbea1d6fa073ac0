"""A driver, a surrogate component and a simulator for OpenMDAO. They need the `openmdao` extra."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import openmdao.api as om
from numpy.typing import NDArray
from openmdao.core.driver import Driver, RecordingDebugging
from scipy.optimize import LinearConstraint, NonlinearConstraint

from .models import DerivativeGP, MultiOutputGP
from .operators.algebra import Partial, gradient
from .optimize import minimize
from .optimize.result import Result

SUPPORTED = (
    "optimization gradients inequality_constraints equality_constraints two_sided_constraints "
    "linear_constraints simultaneous_derivatives"
)
DEFAULTS = {
    "search": "local",
    "tol": None,
    "gtol": None,
    "constraint_tol": None,
    "x_scale": None,
    "max_step": None,
    "max_evaluations": None,
    "seed": 0,
}


class DerivativeGPDriver(Driver):
    """`minimize` as a driver, in the driver's units and scaling. The model ends at the best point.

    Its options are `minimize`'s `search`, which is `"local"` by default, `tol`, `gtol`,
    `constraint_tol`, `x_scale`, `max_step`, `max_evaluations` or `maxiter`, and `seed`; and `disp`,
    which prints how it ended. An `AnalysisError` is a failed run.

    Attributes:
        outcome: `minimize`'s result.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name in self.supports:
            self.supports[name] = name in SUPPORTED.split()
        self.supports._read_only = True
        self.outcome: Result | None = None

    def _declare_options(self) -> None:
        for name, default in (DEFAULTS | {"maxiter": None}).items():
            self.options.declare(name, default, desc="As for gpytorch_degp.optimize.minimize.")
        self.options.declare("disp", True, types=bool, desc="Whether to print how it ended.")

    def _get_name(self) -> str:
        return "DerivativeGP"

    def run(self) -> bool:
        """Whether it failed, as OpenMDAO expects."""
        self.result.reset()
        self.iter_count, self._total_jac, self._total_jac_linear = 0, None, None
        self._check_for_missing_objective()
        self._check_for_invalid_desvar_values()
        self._last: tuple[NDArray, NDArray, NDArray] | None = None
        self._states = _LastStates(self._problem())
        bounds = self._limits("design_var", self._designvars)
        x0 = _flat(self.get_design_var_values()).clip(*bounds)
        if len(self._objs) > 1 or _flat(self.get_objective_values()).size > 1:
            raise ValueError(f"{self.msginfo} has several objectives; expected one number.")
        options = {name: self.options[name] for name in (*DEFAULTS, "maxiter")}
        self.outcome = found = minimize(
            lambda x: tuple(part[0] for part in self._at(x)),
            x0,
            bounds=bounds.T,
            constraints=list(self._constraints(x0)),
            progress=self.options["disp"],
            **options,
        )
        if np.isfinite(found.x).all():
            self._at(found.x)
        if self.options["disp"]:
            print(f"{found.message} It took {found.nfev} evaluations.")
        return not found.success

    def _constraints(self, x0: NDArray) -> Iterator[LinearConstraint | NonlinearConstraint]:
        linear = {name: meta for name, meta in self._cons.items() if meta["linear"]}
        others = {name: meta for name, meta in self._cons.items() if not meta["linear"]}
        if linear:
            if np.isnan(self._at(x0)[0]).any():
                raise om.AnalysisError("The first run failed, but linear constraints need it.")
            offsets = _flat(self.get_constraint_values(lintype="linear"))
            A = self._problem().compute_totals(
                list(linear), list(self._designvars), "array", driver_scaling=True
            )
            yield LinearConstraint(A, *(self._limits("constraint", linear) - (offsets - A @ x0)))
        if others:
            lower, upper = self._limits("constraint", others)
            yield NonlinearConstraint(
                lambda x: self._at(x)[0][1:], lower, upper, lambda x: self._at(x)[1][1:]
            )

    def _limits(self, kind: str, variables: Mapping[str, Any]) -> NDArray:
        """The lower and the upper ones, `(2, k)`. A negative scaler has swapped them."""
        scaled, parts = self.autoscaler.get_bounds_scaling(kind), []
        for name, meta in variables.items():
            own = scaled[name]
            pair = (own.lower, own.upper) if own.equals is None else (own.equals, own.equals)
            ends = np.array([np.full(meta["size"], each, float) for each in pair])  # None is NaN
            is_swapped = np.less(1 if meta["total_scaler"] is None else meta["total_scaler"], 0)
            ends = np.where(np.ravel(is_swapped), ends[::-1], ends)
            parts.append(np.where(np.isfinite(ends), ends, [[-np.inf], [np.inf]]))
        return np.hstack(parts)

    def _at(self, x: NDArray) -> tuple[NDArray, NDArray]:
        """The objective and the nonlinear constraints, and their gradients, from one run."""
        if self._last is None or (self._last[0] != x).any():
            self._last = x, np.full(1, np.nan), np.full(1, np.nan)
            with suppress(om.AnalysisError), self._states:
                self._vectors["design_var"].set_data(x, driver_scaling=True)
                self._set_design_vars()
                with RecordingDebugging(self._get_name(), self.iter_count, self):
                    self.iter_count += 1
                    self._run_solve_nonlinear()
                found = self.get_objective_values() | self.get_constraint_values(
                    lintype="nonlinear"
                )
                slopes = self._compute_totals(list(found), list(self._designvars), "array")
                self._last = x, _flat(found), slopes.copy()
        return self._last[1:]


class SurrogateComp(om.ExplicitComponent):
    """A fitted model's mean as a component, with analytic partials.

    Args:
        model: A `DerivativeGP`, or a `MultiOutputGP`.
        inputs: The name of each input, or a dict of each name's size, in the model's order. By
            default they are the model's column names, or else one array `"x"`.
        outputs: The same for the outputs, or else `"y"`.
        units: For any of those names, the units of the model's data.
        vec_size: How many points to predict at once. Past one, each variable gains that first axis.
    """

    def __init__(
        self,
        model: DerivativeGP | MultiOutputGP,
        inputs: Sequence[str] | Mapping[str, int] | None = None,
        outputs: Sequence[str] | Mapping[str, int] | None = None,
        units: Mapping[str, str] | None = None,
        vec_size: int = 1,
    ) -> None:
        super().__init__()
        self.models = list(model) if isinstance(model, MultiOutputGP) else [model]
        first, self.units, self.count = self.models[0], units or {}, vec_size
        labels = model.outputs if isinstance(model, MultiOutputGP) else model.full.output
        self.columns = _parts(inputs or first.columns or "x", first.data.dim, "inputs")
        self.rows = _parts(outputs or labels or "y", len(self.models), "outputs")

    def setup(self) -> None:
        middle, n = self.models[0].data.points.median(0).values.numpy(force=True), self.count
        for add, parts in (self.add_input, self.columns), (self.add_output, self.rows):
            for name, own in parts.items():
                shape = tuple(size for size in (n, len(own)) if size > 1) or (1,)
                start = middle[own] if parts is self.columns else 0.0
                add(name, np.broadcast_to(start, shape).copy(), units=self.units.get(name))
        for of, rows in self.rows.items():
            for wrt, columns in self.columns.items():
                point, row, column = np.indices((n, len(rows), len(columns))).reshape(3, -1)
                self.declare_partials(
                    of, wrt, rows=point * len(rows) + row, cols=point * len(columns) + column
                )

    def compute(self, inputs: Any, outputs: Any) -> None:
        means = self._predicted(inputs, [Partial()])
        for name, rows in self.rows.items():
            outputs[name] = means[:, rows].reshape(outputs[name].shape)

    def compute_partials(self, inputs: Any, partials: Any) -> None:
        slopes = self._predicted(inputs, gradient(self.models[0].data.dim))
        for of, rows in self.rows.items():
            for wrt, columns in self.columns.items():
                partials[of, wrt] = slopes[:, rows][..., columns].ravel()

    def _predicted(self, inputs: Any, operators: Any) -> NDArray:
        """`(n, m, k)`."""
        X = np.hstack([inputs[name].reshape(self.count, -1) for name in self.columns])
        return np.stack([model.predict(X, operators) for model in self.models], 1)


def simulator(
    problem: om.Problem, of: str | Sequence[str], wrt: str | Sequence[str]
) -> Callable[[Any], tuple[Any, NDArray]]:
    """A function that runs `problem`'s model, and gives values and their total derivatives.

    It takes the d entries of `wrt` in a row, in the model's own units, as `(d,)` or `(n, d)`. It
    gives `(m,)` and `(m, d)` for each point, without the axis m if `of` is one name of one number.
    An `AnalysisError` gives NaN.
    """
    outputs, inputs = ([each] if isinstance(each, str) else list(each) for each in (of, wrt))
    problem.final_setup()
    shapes = {name: np.shape(problem.get_val(name)) for name in inputs}
    ends, states = np.cumsum([np.prod(s, dtype=int) for s in shapes.values()]), _LastStates(problem)
    m, d = sum(np.size(problem.get_val(name)) for name in outputs), int(ends[-1])

    def run(x: NDArray) -> NDArray:
        with suppress(om.AnalysisError), states:
            for name, part in zip(inputs, np.split(x, ends[:-1]), strict=True):
                problem.set_val(name, part.reshape(shapes[name]))
            problem.run_model(reset_iter_counts=False)
            values = _flat({name: problem.get_val(name) for name in outputs})
            return np.column_stack([values, problem.compute_totals(outputs, inputs, "array")])
        return np.full((m, 1 + d), np.nan)

    def simulate(X: Any) -> tuple[Any, NDArray]:
        if (points := np.atleast_1d(np.asarray(X, float))).shape[-1] != d:
            raise ValueError(f"X has shape {points.shape}; expected ({d},) or (n, {d}).")
        found = np.apply_along_axis(run, -1, points)
        found = found[..., 0, :] if isinstance(of, str) and m == 1 else found
        return found[..., 0][()], found[..., 1:]

    return simulate


class _LastStates:
    """Undoes a run that fails or gives NaN, since a solver would start the next one from there."""

    def __init__(self, problem: om.Problem) -> None:
        self.problem = problem

    def __enter__(self) -> None:
        self.outputs = self.problem.model.get_nonlinear_vectors()[1]
        self.before = self.outputs.asarray(copy=True)

    def __exit__(self, error: Any, *_: Any) -> None:
        if error or not np.isfinite(self.outputs.asarray()).all():
            self.outputs.set_val(self.before)


def _flat(values: Mapping[str, Any]) -> NDArray:
    return np.concatenate([np.ravel(each) for each in values.values()])


def _parts(names: Any, total: int, kind: str) -> dict[str, NDArray]:
    """The numbers of each name's entries."""
    sizes = {names: total} if isinstance(names, str) else names
    sizes = sizes if isinstance(sizes, Mapping) else dict.fromkeys(names, 1)
    if (given := sum(sizes.values())) != total:
        raise ValueError(f"{kind} has {given} entries; expected the model's {total}.")
    parts = np.split(np.arange(total), np.cumsum(list(sizes.values()))[:-1])
    legal = (name if isinstance(name, str) else f"{kind[:-1]}{name}" for name in sizes)
    return dict(zip(legal, parts, strict=True))
