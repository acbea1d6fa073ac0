"""A study as `ask` and `tell`."""

import os
import warnings
from collections.abc import Mapping
from numbers import Real
from statistics import fmean
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from ..arguments.arrays import ArrayLike
from ..arguments.labels import in_column_order
from ..fitting import DistrustWarning, fit
from ..models import DerivativeGP, MultiOutputGP
from ..models.multi_output import outputs_of
from ..runs.asking import AskAndTell
from ..runs.evaluations import Evaluations, as_array, shaped, told_points
from ..runs.files import Schema
from ..uq import FailureProbability
from ..uq.inputs import Distribution, Elliptical, Inputs, Samples, Tabulated, normals
from ..uq.limits import check_system, limits_of
from .choice import Chooser, Costs, Request
from .goals import Accuracy, Failure, Shortfall
from .result import Learned

FIRST_RUNS = 4  # with values, before there is a model
CHECKS = 3  # the latest runs, whose surprise widens the expected error

ENTRIES = "inputs goal costs seed pending surprises trace modelled is_thorough probes"
PARTS: dict[type, str] = {
    Evaluations: "X values slopes",
    Distribution: "blocks columns",
    Tabulated: "axes values",
    Elliptical: "axes centre root freedom",
    Samples: "axes table",
    Accuracy: "target",
    Failure: "target above below parallel",
    Costs: "value gradient direction",
    Request: "point wanted",
}
SCHEMA = Schema("Learner", "gpytorch_degp.adaptive", 1, PARTS)


class Learner(AskAndTell):
    """Chooses runs that are made elsewhere: `ask` for points, and `tell` their results.

    With `above` or `below`, it is after a failure probability, and otherwise an accurate model.
    The arguments are those of `learn` and `learn_failure`.

    Attributes:
        history: Every run that was told.
    """

    _shortfall: Shortfall | None = None  # that of the model, once it is known
    _probability: tuple[Any, FailureProbability] | None = None  # with the model that gave it

    def __init__(
        self,
        inputs: Inputs,
        *,
        target: float | None = None,
        above: Any = None,
        below: Any = None,
        system: Literal["series", "parallel"] | None = None,
        costs: Mapping[str, float] | None = None,
        seed: int = 0,
    ) -> None:
        if target is not None and not (isinstance(target, Real) and target >= 0):
            raise ValueError(f"target is {target!r}; expected a share, such as 0.01.")
        check_system(system)
        self._goal: Accuracy | Failure = Accuracy(0.01 if target is None else float(target))
        if above is not None or below is not None or system:
            limits_of(above, below, max(map(_count, (above, below))))
            above, below = (
                list(x) if isinstance(x, np.ndarray) and x.ndim else x for x in (above, below)
            )
            self._goal = Failure(
                0.05 if target is None else float(target), above, below, system == "parallel"
            )
        self._inputs, self._seed = Distribution.of(inputs).tabulated(), int(seed)
        self._costs = Costs() if costs is None else Costs.of(costs)
        X = np.empty((0, self._inputs.dim))
        self.history, self._pending = Evaluations(X, np.empty((0, 1)), X[:, None]), []
        self._surprises: list[float] = []  # each later run's squared error over its variance
        self._trace: list[list[float]] = []
        self._model: Any = None
        self._probes: list[list[float]] = []  # points that were asked for whatever the model said
        self._modelled, self._is_thorough = 0, False  # the runs that it has, and how it was fitted

    @property
    def cost(self) -> float:
        """Of all the runs so far. One that failed counts as a value."""
        bought = self._given() | (
            self.history.failed[:, None] & (np.arange(1 + self._inputs.dim) == 0)
        )
        return (
            float(self._costs.of_results(bought).sum()) if self._costs != Costs() else len(bought)
        )

    @property
    def converged(self) -> bool:
        """Whether the target is met, by a quick fit and then by a whole one."""
        target = self._goal.target
        return self._error() <= target and self._error(True) <= target and self.result().success

    def wanted(self, x: ArrayLike) -> NDArray:
        """Whether the pending run at `x` is to give the value and each slope, `(1 + d,)`.

        Without `costs`, that is everything.
        """
        if (number := self._matching(self._points(x)[0], self._width)) is None:
            raise ValueError("x is no pending point; expected one that ask gave.")
        return np.array(self._pending[number].wanted)

    def tell(self, X: ArrayLike, y: ArrayLike, grad: ArrayLike = None) -> None:
        """Add results, at points that were asked for or at any others, in any order.

        Args:
            X: `(n, d)`, or one point, `(d,)`; then the others have no n either.
            y: `(n,)`, or `(n, m)` for m outputs. NaN marks a failed run. For more slopes at an
                earlier point, it may be `None`.
            grad: `(n, d)`, or `(n, m, d)`, with NaN for any that are missing.
        """
        old, points = self.history, self._points(X)
        (n, d), m = points.shape, old.values.shape[1]
        if old.failed.all() and y is not None:  # the first results give the number of outputs
            m = max(as_array(y, "y").size // max(n, 1), 1)
            old = Evaluations(old.X, *(np.full((len(old), m, *k), np.nan) for k in ((), (d,))))
        values, slopes = shaped(y, "y", (n, m), True), shaped(grad, "grad", (n, m, d), True)
        is_new = ~(points[:, None] == old.X).all(-1).any(-1)
        slopes[~np.isfinite(values) & is_new[:, None]] = (
            np.nan
        )  # those of a failed run mean nothing
        new = points, *(np.where(np.isfinite(each), each, np.nan) for each in (values, slopes))
        self.history = Evaluations(
            *map(np.vstack, zip((old.X, old.values, old.slopes), new, strict=True))
        )
        for x in points:
            self._answered(x, self._width)
        is_new &= ~np.isnan(new[1]).all(-1)
        if self._model is not None and is_new.any():
            mean, std = (
                a.reshape(-1, m) for a in self._model.predict(points[is_new], return_std=True)
            )
            self._surprises += np.nanmax(((new[1][is_new] - mean) / std) ** 2, -1).tolist()

    def result(self) -> Learned:
        """The study so far, with a whole fit of all the runs."""
        goal, error, probability = self._goal, self._error(True), None
        if isinstance(goal, Failure) and self._model is not None:
            if self._probability is None or self._probability[0] is not self._model:
                self._probability = (
                    self._model,
                    goal.probability(self._model, self._inputs, self._seed),
                )
            probability = self._probability[1]
            error = max(error, probability.std / probability.value if probability.value else np.inf)
        if self._model is None:
            message = "Too few runs have succeeded to make a model."
        elif len(self._surprises) < CHECKS:
            message = "Too few runs have tested the model's error bars."
        elif any(each.structure.trust.outliers for each in outputs_of(self._model)):
            error = np.inf  # beside a shock, correct results can look like faults
            message = "The fit set some results aside, so the model may be wrong near them."
        elif probability and not probability.observed:
            message = "No run has failed, so the probability is unchecked."
        elif not self._is_probed:
            message = "Other ways to fail have not been looked for yet."
        else:
            word = "within" if error <= goal.target else "above"
            message = f"The expected error is {error:.2g}, which is {word} the target."
        return self._result(bool(error <= goal.target), message, error, probability)

    def save(self, path: str | os.PathLike) -> None:
        """Write the whole state, pending points included, to a file that holds no code."""
        state = {name: getattr(self, f"_{name}") for name in ENTRIES.split()}
        SCHEMA.write(state | {"history": self.history}, self._model, path)

    @classmethod
    def load(cls, path: str | os.PathLike) -> Self:
        """The learner that was saved. It proposes what that one would have."""
        (state, model, _), learner = SCHEMA.read(path), cls.__new__(cls)
        vars(learner).update({f"_{name}": state[name] for name in ENTRIES.split()})
        learner.history, learner._model = state["history"], model
        return learner

    def _result(self, success: bool, message: str, error: float, probability: Any) -> Learned:
        runs, trace = self.history, np.reshape(self._trace, (-1, 3))
        message += f" {runs.failed.sum()} of the runs gave no result." if runs.failed.any() else ""
        parts = len(runs), self.cost, self._goal.target, self._model, runs, trace, self
        return Learned(success, message, float(error), probability, *parts)

    @property
    def _width(self) -> NDArray:
        width = np.ptp(
            self._inputs(normals(64, self._inputs.width, np.random.default_rng(0))), axis=0
        )
        return np.where(width > 0, width, np.inf)

    @property
    def _is_probed(self) -> bool:
        waiting = any(each.point in self._probes for each in self._pending)
        return len(self._probes) >= self._goal.PROBES and not waiting

    def _points(self, X: ArrayLike) -> NDArray:
        return told_points(in_column_order(X, "X", self._inputs.columns), self._inputs.dim)

    def _given(self) -> NDArray:
        """Whether each run gave the value and each slope, for any output, `(n, 1 + d)`."""
        return ~np.isnan(np.dstack([self.history.values, self.history.slopes])).all(1)

    def _error(self, thorough: bool = False) -> float:
        """That to expect, widened by as much as the latest runs have surprised the model."""
        if (shortfall := self._assessed(thorough)) is None or len(self._surprises) < CHECKS:
            return np.inf
        if shortfall.untried or not self._is_probed:
            return np.inf
        return shortfall.error * max(1.0, fmean(self._surprises[-CHECKS:])) ** 0.5

    def _assessed(self, thorough: bool = False) -> Shortfall | None:
        """Of a model of all the runs; `None` if they are too few."""
        runs, d = self.history, self._inputs.dim
        valued = ~np.isnan(runs.values).any(-1)
        if len(np.unique(runs.X[valued], axis=0)) < FIRST_RUNS or self._given().sum() < d + 2:
            return None
        if self._modelled < len(runs) or thorough > self._is_thorough:
            self._model, self._shortfall = self._fitted(None if thorough else self._model), None
            self._modelled, self._is_thorough = len(runs), thorough
        if self._shortfall is None:
            rng = np.random.default_rng([self._seed, len(runs), 1])
            self._shortfall = self._goal.shortfall(self._model, self._inputs, rng)
            self._trace = [step for step in self._trace if step[0] < self.cost]
            error = float(np.hypot(self._shortfall.error, self._shortfall.scatter))
            self._trace.append([self.cost, error, self._shortfall.estimate])
        return self._shortfall

    def _fitted(self, earlier: Any) -> Any:
        runs, model = self.history, None
        if runs.values.shape[1] == 1:
            model = DerivativeGP(runs.X, runs.y, grad=runs.grad)
        model = model or MultiOutputGP(runs.X, runs.values, grad=runs.slopes)
        for each in outputs_of(model):
            each.columns = self._inputs.columns
        # What a fit of few runs doubts, a later one often does not.
        with warnings.catch_warnings():
            if earlier or not self._model:
                warnings.simplefilter("ignore", DistrustWarning)
            fit(
                model,
                start_from=earlier,
                check_sign=not earlier and bool(self._model),
                doubt_runs=isinstance(self._goal, Accuracy),
                progress=False,
            )
        return model

    def _proposal(self) -> Request:
        runs, inputs, costs, given = self.history, self._inputs, self._costs, self._given()
        taken, offered = np.vstack([runs.X, self.pending]), np.ones(1 + inputs.dim, bool)
        offered[1:] = min(costs.gradient, costs.direction) < np.inf
        if (shortfall := self._assessed()) is None:
            Z = normals(
                1 << len(taken).bit_length(), inputs.width, np.random.default_rng(self._seed)
            )
            x = inputs(self._goal.first_spread(inputs.width) * Z[len(taken)])
            return Request(x.tolist(), offered.tolist())
        if (
            isinstance(goal := self._goal, Failure)
            and shortfall.error < 1
            and len(self._probes) < goal.PROBES
        ):
            x = inputs(goal.probe(len(self._probes), shortfall.estimate, inputs.width, self._seed))
            self._probes.append(x.tolist())
            return Request(x.tolist(), offered.tolist())
        offered &= given.any(0)  # the simulator may lack some slopes, or all
        rng = np.random.default_rng([self._seed, len(taken)])
        chooser = Chooser(
            list(outputs_of(self._model)), inputs, shortfall, self._pending, offered, costs, rng
        )
        asked = np.vstack([given, *(each.wanted for each in self._pending)])
        X, place = np.unique(taken, axis=0, return_inverse=True)
        known, failed = np.zeros((len(X), 1 + inputs.dim), bool), np.zeros(len(X), bool)
        np.logical_or.at(known, place, asked)
        failed[place[: len(runs)][runs.failed]] = True
        request = chooser.best(X, known, failed, latin=isinstance(goal, Accuracy))
        return request if costs != Costs() else Request(request.point, [True] * len(offered))


def _count(limits: Any) -> int:
    """How many outputs they are for, at the least."""
    if isinstance(limits, Mapping):
        return 1 + max((key for key in limits if isinstance(key, int)), default=0)
    return int(np.size(limits))
