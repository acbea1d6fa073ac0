"""A descent under watch: when it has ended, why, and what to run when it stalls."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .box import Box
from .checks import NOISIEST, Check, checks_of, suspects
from .history import CLEAR, EPSILON, History
from .local import Descent, Step
from .noise import Measured, Segment
from .optimality import GTOL, Conditions, off_plateau, off_symmetry

AIM = 1e-3  # of the default tolerance; near a minimum, those digits cost a run or two
PROBE = 1 / 30  # of a step that failed: close enough for a smooth function to look linear
SLUGGISH = 1e-6  # of what a descent has gained since it last stalled, or first met noise
# Of the widths. Until steps are this short, the models smooth over ripples, which is often right.
SHORT = 5e-3
RESOLVED = 1e-5  # of the widths; over less, a wrong slope may only be a ripple in the values
RANGE = 3.0  # standard deviations, by which a few noisy values differ at most
STALLS = 3  # in a row, with nothing gained between them

# How a search ends.
CONVERGED, SETTLED, ROUNDED, NOISY = "gtol", "tol", "rounding", "noise"
STALLED, CONTRADICTED = "stalled", "contradicted"


class Tolerances(NamedTuple):
    """As `Optimizer` takes them."""

    tol: float | None = None
    gtol: float | None = None
    max_step: float | None = None


@dataclass
class Pending:
    """A point that was asked for. If it is a step of the descent, it has that `centre`."""

    point: list[float]
    centre: int | None = None
    gain: float = 0.0


@dataclass
class Search:
    """Runs are numbers in the history. Neither that nor the box has any fixed inputs.

    When steps fail for no clear reason, it measures the noise on a short line from the centre.
    If it finds any, it checks each entry of the gradients before it reports a success.

    Attributes:
        tried: The runs that its steps led to since it last did that.
        gains: In merit, of each step since it last stalled, or first met noise.
        probes: The runs on that line so far, or none.
        stride: From one of those to the next, `(d,)`.
        surprises: For how many steps in a row the slopes have not explained the values.
        is_stalled: Whether it is measuring because it gets no further.
        bias: As just measured, `(1 + m,)`.
        stalls: How often it has stalled since it last gained anything.
        has_retreated: Whether it has checked that its end is no plateau or saddle.
        checks: Those that are still to be run.
        verdict: The `outcome` that awaits them.
        outcome: Why it has ended, or nothing.
    """

    descent: Descent
    tried: list[int] = field(default_factory=list)
    gains: list[float] = field(default_factory=list)
    probes: list[int] = field(default_factory=list)
    stride: NDArray | float = 0.0
    surprises: int = 0
    is_stalled: bool = False
    bias: NDArray | float = 0.0
    stalls: int = 0
    has_retreated: bool = False
    checks: list[Check] = field(default_factory=list)
    verdict: str = ""
    outcome: str = ""

    def step(self, history: History, box: Box, tolerances: Tolerances) -> Step | None:
        """The next point, or `None` with an `outcome`."""
        while not (self.outcome or self.verdict or self.probes):
            if step := self._decided(history, box, tolerances):
                return step
        if self.checks:
            return Step(self.checks[0].point, np.inf)
        self.outcome = self.ending
        if self.outcome:
            return None
        return Step(box.clipped(history.X[self.probes[0]] + len(self.probes) * self.stride), np.inf)

    def update(
        self, history: History, box: Box, origin: int, new: int, expected: float
    ) -> dict[str, Any]:
        """Take in the run of its last step. Gives any changes to the history's noise and doubts."""
        if self.checks:
            if history.failed[new]:
                self.checks[0] = self.checks[0].again(history, box)
            elif self.checks.pop(0).fails(history, new):
                self.checks, self.verdict = [], CONTRADICTED
            return {}
        if self.probes:
            self.probes = [] if history.failed[new] else [*self.probes, new]
            found = Measured.along(history, self.probes)
            return self._measured(history, found) if found else {}
        if expected:
            self.tried.append(new)
            self.gains.append(self.descent.update(history, box, origin, new, expected))
            if self.gains[-1] > self._negligible(history):
                self.stalls = 0
            return self._compared(history, origin, new)
        if self.descent.takes(history, new):  # a way off a plateau or a saddle
            self.descent, self.has_retreated = Descent.starting(history, box, new), False
        if Segment.between(history, origin, new).unexplained.any():  # a slope may be left at zero
            self._start_probing(history, origin + new - self.descent.centre, PROBE)
        return {}

    @property
    def ending(self) -> str:
        """The `outcome`, as soon as the last check is in."""
        return self.outcome or ("" if self.checks else self.verdict)

    @property
    def is_measuring(self) -> bool:
        """Whether its runs are to test the simulator, and are no steps."""
        return bool(self.probes or self.verdict)

    def _decided(self, history: History, box: Box, tolerances: Tolerances) -> Step | None:
        """A step; or else it changes its state."""
        centre, (tol, gtol, max_step) = self.descent.centre, tolerances
        found, is_feasible = Conditions.at(history, centre, box), history.feasible[centre]
        excess = found.excess(gtol) if is_feasible else np.inf
        if excess <= (AIM if gtol is None else 1) and not np.any(self.bias):
            return self._end(history, box, CONVERGED)
        if self.is_stalled or np.any(self.bias):
            self._judge(history, box, found, is_level=excess <= 1)
            return None
        is_puzzled = self._is_puzzled(history)
        if not (is_puzzled or self._is_sluggish(history)):
            step = self.descent.step(history, box, max_step or np.inf)
            if step and tol and is_feasible and self._is_settled(step, tol, 10 * tol):
                return self._end(history, box, SETTLED)
            if step and is_feasible and gtol is None and self._is_rounding(history, found, step):
                return self._end(history, box, ROUNDED)
            if step and not (step.point == history.X).all(-1).any():
                return step
        if excess <= 1:
            return self._end(history, box, CONVERGED)
        self.is_stalled, self.surprises = not is_puzzled, 0
        is_other = history.usable & (history.X[centre] != history.X).any(-1)
        if others := [run for run in self.tried[-4:] if is_other[run]]:
            # Only steps that went wrong tell on what scale to look for the noise.
            odd = [run for run in others if Segment.between(history, centre, run).unexplained.any()]
            is_smooth = self.gains[-1] and not (odd or history.is_noisy)
            share = PROBE**4 if is_smooth else PROBE ** (1 - self.stalls / 2)
            self._start_probing(history, [*odd, others[-1]][0], share)
        return None

    def _end(self, history: History, box: Box, outcome: str) -> Step | None:
        """Unless the centre's values are at odds with its last step's, or it may be no minimum."""
        centre = self.descent.centre
        doubts = off_plateau(history, centre), off_symmetry(history, box, centre)
        points = [point for point in doubts if point is not None]
        pairs = [pair for pair in self.descent.pairs if centre in pair]
        if pairs and self.tried and Segment.between(history, *pairs[-1]).unexplained.any():
            self._start_probing(history, sum(pairs[-1]) - centre, PROBE)
        elif not self.has_retreated and points:
            self.has_retreated = True
            return Step(points[0], 0.0)
        else:
            self._conclude(history, box, outcome)
        return None

    def _conclude(self, history: History, box: Box, success: str) -> None:
        inputs = suspects(history, bool(np.any(self.bias)))
        scale = np.minimum(history.width, self.descent.scale)
        self.verdict, self.checks = success, checks_of(history, box, inputs, scale)

    def _judge(self, history: History, box: Box, found: Conditions, is_level: bool) -> None:
        """Ends if the gradients' error explains the trouble, or if it is too large to go on."""
        weights, centre = np.append(1, np.abs(found.multipliers)), self.descent.centre
        bias, scatter = ((weights * each).sum() for each in (self.bias, history.slope_noise))
        left, steepest = np.linalg.norm(history.width * [found.residual, found.steepest], axis=-1)
        if bias:  # it is along one line, so inputs that are steep across that cannot excuse it
            steepest = np.linalg.norm(found.steepest * self.stride)
            steepest /= np.linalg.norm(self.stride / history.width)
        is_wrong = bias > NOISIEST * steepest and _is_resolved(history, self.stride)
        self.stalls += self.is_stalled or is_wrong
        if history.feasible[centre] and left / CLEAR <= bias + scatter <= NOISIEST * steepest:
            self._conclude(history, box, NOISY)
        elif self.stalls >= STALLS or (is_wrong and is_level):
            self.outcome = CONTRADICTED if is_wrong else STALLED
        elif is_wrong:  # noise can look like that once, by chance
            self.descent.radius = self.descent.distance(self.stride) / PROBE
        elif self.is_stalled:
            self.descent, self.gains = self.descent.afresh(history, centre), []
        self.is_stalled, self.bias, self.tried = False, 0.0, []

    def _start_probing(self, history: History, towards: int, share: float) -> None:
        x, self.tried = history.X[self.descent.centre], []
        self.probes, self.stride = [self.descent.centre], share * (history.X[towards] - x)
        least = 16 * EPSILON * self.descent.distance(x)  # or else the runs would round to one point
        self.stride *= max(1, least / self.descent.distance(self.stride))

    def _compared(self, history: History, origin: int, new: int) -> dict[str, Any]:
        """Counts surprises. A step too short to change anything adds to a measure of the noise."""
        step = Segment.between(history, origin, new)
        self.surprises = self.surprises + 1 if step.unexplained.any() else 0
        shown = np.abs(step.discrepancy) / RANGE
        expected = np.abs(step.integral) + np.abs(step.bend) + step.leeway
        is_telling = (expected < shown) & (shown < history.noise / PROBE)
        return {"noise": np.maximum(history.noise, np.where(is_telling, shown, 0))}

    def _measured(self, history: History, found: Measured) -> dict[str, Any]:
        (first, second, *_), self.probes = self.probes, []
        if found.doubts_first:
            self.descent, self.is_stalled = self.descent.afresh(history, second), False
            return {"doubted": (*history.doubted, first)}
        self.bias = found.bias
        if found.scatter.any() and not (history.is_noisy or self.is_stalled):
            self.gains = []
        # Over a very short way, a wrong slope is a ripple, which spoiled the whole of the step.
        ripples = 0 if _is_resolved(history, self.stride) else found.values / PROBE
        noise = np.maximum(history.noise, np.where(found.bias, ripples, found.values))
        if (noise > history.noise).any():  # so that step was not too long
            self.descent.radius = max(
                self.descent.radius, 2 * self.descent.distance(self.stride) / PROBE
            )
        earlier = history.slope_noise if self.stalls else 0  # or else the gradient has moved on
        return {"noise": noise, "slope_noise": np.maximum(earlier, found.scatter)}

    def _is_settled(self, step: Step, remaining: float, last_gain: float) -> bool:
        """Only a small last gain has tested the curvature on which `step.remaining` rests."""
        return bool(self.gains and 0 < self.gains[-1] <= last_gain and step.remaining <= remaining)

    def _is_rounding(self, history: History, found: Conditions, step: Step) -> bool:
        """Whether that is all that is left. In large units, no slope ever gets under `GTOL`."""
        size = abs(history.y[self.descent.centre])
        is_known = self._is_settled(step, EPSILON * size, GTOL**2 * size)
        return bool(is_known and (np.abs(found.residual) <= GTOL * found.steepest).all())

    def _is_sluggish(self, history: History) -> bool:
        """Whether the last steps gained next to nothing, and were no steady way along a valley."""
        patience = min(history.X.shape[1], 10) + 6
        recent = np.array(self.gains[-patience:])
        is_blind = history.is_noisy or not history.feasible[self.descent.centre]
        if len(self.tried) < patience or not (is_blind or (recent == 0).mean() > 1 / 3):
            return False
        return bool(recent.sum() <= self._negligible(history))

    def _is_puzzled(self, history: History) -> bool:
        """Whether two short steps in a row were surprises, or three simply failed."""
        runs, x = self.tried[-3:], history.X[self.descent.centre]
        if not runs or np.linalg.norm((history.X[runs[-2:]] - x) / history.width) > SHORT:
            return False
        if self.surprises > 1 or len(runs) < 3 or any(self.gains[-3:]) or history.is_noisy:
            return self.surprises > 1
        is_new = history.usable[runs] & (history.X[runs] != x).any(-1)
        return bool(is_new.all()) and not set(runs) & set(self.descent.wild)

    def _negligible(self, history: History) -> float:
        """A gain. Exact gradients can still tell one that the values' noise hides."""
        errors = history.errors[self.descent.centre]
        hidden = errors[0] + (np.abs(self.descent.merit.multipliers) * errors[1:]).sum()
        return max(SLUGGISH * sum(self.gains), hidden * (CLEAR if history.is_noisy else 0.01))


def _is_resolved(history: History, stride: NDArray | float) -> bool:
    return bool(np.linalg.norm(stride / history.width) > RESOLVED)
