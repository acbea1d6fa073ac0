"""A model's structure, in plain words."""

from itertools import groupby

import torch
from torch import Tensor

from ..arguments.labels import Names
from ..data.trust import Oddity, Outlier, Source, Trust
from ..operators import SUMS
from .prior import Prior

MAX_OUTLIERS = 20  # sentences; the report has all their rows
MAX_LISTED = 10
BENT = 0.5  # a warp whose slope changes by e to less than this is not worth a mention


def noun(order: int) -> str:
    return {0: "values", SUMS: "sums of operators"}.get(order, f"derivatives of order {order}")


@torch.no_grad()
def description(prior: Prior, columns: Names) -> str:
    """For example, "logarithmic output; additive in x0 to x3"."""
    continuous, found = torch.ones_like(prior.scaling.span), []
    continuous[[] if prior.discrete is None else prior.discrete.axes] = 0

    def naming(sizes: Tensor, least: float) -> str:
        return _inputs(sizes * continuous, least, columns)

    if prior.scaling.logarithmic:
        found.append("logarithmic output")
    if (output := prior.output_warp) is not None and output.strength > BENT:
        found.append("logarithmic output" if output.tilt.abs() > 0.5 else "output with long tails")
    if (warp := prior.warp) is not None:
        ends = warp.lower + warp.width * continuous.new_tensor([[0], [0.5], [1]])
        slopes = warp.derivatives(ends, 1)[1].log()
        if ((bends := slopes.amax(0) - slopes.amin(0)) * continuous).max() > BENT:
            found.append(f"warped in {naming(bends, BENT)}")
    for term, size in prior.terms.used(prior.form):
        found.append(term.described(prior.kernel.base_kernel, size, naming))
    if prior.noise.varying is not None:
        drifts = prior.noise.module.drift.view(2, -1).abs().sum(0)
        found.append(f"noise that varies with {naming(drifts, BENT)}")
    return "; ".join(found) or "plain"


def distrust(trust: Trust, train_X: Tensor, columns: Names) -> list[str]:
    """One sentence for each exception in `trust`: which rows or inputs, and why."""

    def named(source: Source) -> str:
        if source.order == SUMS:
            return f"The {noun(SUMS)}"
        if source.axis is None:
            return f"The {noun(source.order)} for all inputs ({_listed(range(train_X.shape[-1]))})"
        label = f" ({columns[source.axis]})" if columns else ""
        return f"The derivatives for input {source.axis}{label}"

    def placed(outlier: Outlier) -> str:
        row = row_of(outlier, train_X)
        place = f"row {row}" if row >= 0 else f"the point {list(outlier.point)}"
        return f"{noun(outlier.order)} at {place} are" if outlier.order else f"value at {place} is"

    unlisted = len(trust.outliers) - MAX_OUTLIERS
    return [
        *(
            f"{named(source)} are left out: the other data is predicted better without them."
            for source in trust.ignored
        ),
        *(
            f"{named(source)} are rescaled: they are {factor:.4g} times the function's own."
            for source, factor in trust.rescaled
        ),
        *(
            f"The {placed(o)} left out, being far from what the rest predicts."
            for o in trust.outliers[:MAX_OUTLIERS]
        ),
        *([f"So are {unlisted} more results."] if unlisted > 0 else []),
        *([_odd_runs(trust, train_X)] if trust.odd else []),
    ]


def _odd_runs(trust: Trust, train_X: Tensor) -> str:
    rows = sorted(row_of(each, train_X) for each in trust.odd)
    places = [f"row {row}" for row in rows if row >= 0][:MAX_OUTLIERS]
    more = [f"{len(rows) - len(places)} more"] if len(rows) > len(places) else []
    return (
        f"The results at {', '.join(places + more)} are far from what the rest predicts. They are "
        "matched, but only have a say near themselves; if a run failed, set it to NaN."
    )


def row_of(outlier: Outlier | Oddity, train_X: Tensor) -> int:
    """The first row of `train_X` at its point, or −1."""
    rows = (train_X == train_X.new_tensor(outlier.point)).all(-1).nonzero()
    return int(rows[0]) if len(rows) else -1


def _listed(axes: range) -> str:
    return ", ".join(map(str, axes)) if len(axes) <= MAX_LISTED else f"0 to {axes[-1]}"


def _inputs(sizes: Tensor, least: float, columns: Names) -> str:
    """The inputs whose `sizes` reach `least`, or else the largest; in runs such as "x0 to x3"."""
    axes = (sizes >= sizes.max().clamp_max(least)).nonzero()[:, 0].tolist()
    if columns:
        return ", ".join(str(columns[axis]) for axis in axes)
    runs = [[axis for _, axis in run] for _, run in groupby(enumerate(axes), lambda p: p[1] - p[0])]
    return ", ".join(
        f"x{run[0]} to x{run[-1]}" if len(run) > 2 else ", ".join(f"x{axis}" for axis in run)
        for run in runs
    )
