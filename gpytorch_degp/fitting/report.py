"""What `fit` tells the user."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..data.trust import group_name
from ..models.base import DerivativeModel
from ..operators import SUMS
from ..prior.description import description, row_of
from ..prior.structure import Structure
from .held_out import Candidate, scores, weights


class DistrustWarning(UserWarning):
    """`fit` rescaled or left out some of the data, or found it odd."""


@dataclass(frozen=True)
class FitReport:
    """What `fit` did.

    Attributes:
        loss: `model.loss()` at the result.
        evaluations: How many losses were computed, cheap stand-ins included.
        converged: Whether the search that gave the result ran until it stopped gaining.
        noise: For each order with learned noise, its standard deviation as a share of that
            order's size. Sums of operators have the key `"sums"`. Empty if the data is exact.
        warp: The name of the input warp in use, if any.
        variance_scale: The factor on predicted variances, from leave-one-point-out errors.
        structure: That of the heaviest member, in plain words. `model.structure` has it as a value.
            The fields above are also that member's.
        weights: Each member of the average, in words, with its weight; the heaviest first.
        candidates: Each structure that was tried, in words, with its score: the log of the weight
            that its held-out errors earn, over that of the heaviest. Most are negative.
        distrusted: One sentence for each part of the data that was doubted.
        distrusted_rows: The rows of `train_X` at which a result was left out, or is odd.
        distrusted_inputs: The inputs whose first derivatives were all rescaled or left out.
    """

    loss: float
    evaluations: int
    converged: bool
    noise: dict[int | str, float]
    warp: str | None
    variance_scale: float
    structure: str
    candidates: list[tuple[str, float]]
    distrusted: list[str]
    distrusted_rows: list[int]
    distrusted_inputs: list[int]
    weights: Sequence[tuple[str, float]] = ()


def report_on(
    model: DerivativeModel, members: list[Candidate], tried: list[Candidate]
) -> FitReport:
    """For `model`, which has become the average of `members`."""
    trust, levels = model.structure.trust, model.likelihood.levels.tolist()
    best, names = members[0], list(map(_named, members))
    forms, noisy = (
        {replace(each.structure, noisy=()) for each in members},
        set(best.structure.noisy),
    )
    pairs = zip(tried, scores(tried), strict=True)
    rest = [
        (_named(c), score)
        for c, score in pairs
        if replace(c.structure, noisy=()) not in forms or noisy - set(c.structure.noisy)
    ]
    sources = [*trust.ignored, *dict(trust.rescaled)]
    rows = {row_of(outlier, model.train_X) for outlier in trust.runs}
    inputs = [
        axis
        for axis in range(model.data.dim)
        if any(source.order == 1 and source.axis in (None, axis) for source in sources)
    ]
    return FitReport(
        float(model.loss()),
        best.problem.progress.evaluations,
        best.fit.converged,
        {"sums" if order == SUMS else order: level for order, level in enumerate(levels) if level},
        model.warp.chosen,
        float(model.variance_scale),
        model.described(),
        sorted([*zip(names, scores(members), strict=True), *rest], key=lambda pair: -pair[1]),
        model.distrusted(),
        sorted(rows - {-1}),
        inputs,
        list(zip(names, weights(members), strict=True)),
    )


def _named(candidate: Candidate) -> str:
    problem, structure = candidate.problem, candidate.structure
    words = partial(description, columns=problem.model.columns)
    return "; ".join([problem.using(candidate.fit, words), *_doubts(structure)])


def _doubts(structure: Structure) -> list[str]:
    trust = structure.trust
    return [
        *(f"noise at {group_name(order)}" for order in structure.noisy),
        *(f"without {source}" for source in trust.ignored),
        *(f"{source} rescaled" for source, _ in trust.rescaled),
        *([f"{len(trust.outliers)} results left out"] if trust.outliers else []),
    ]
