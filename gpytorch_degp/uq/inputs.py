"""The distribution of the inputs, as a map from independent standard normals."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from scipy.optimize import Bounds
from scipy.sparse.csgraph import connected_components
from scipy.special import ndtr, ndtri

from ..arguments.arrays import as_points
from ..arguments.categories import CategoryNames, with_codes
from ..arguments.labels import Names, in_column_order, labels_of

Inputs = Any
"""As `uq.moments` describes them."""

EDGE = 2.0**-32  # a Sobol point may be exactly 0, where a quantile is infinite
FURTHEST, KNOTS = 8.0, 4097  # standard deviations, and the entries of a table that reaches so far
DRAWN = 2**17  # samples that stand for a distribution that can only be sampled
LEAST_SAMPLES = 64  # an array with fewer rows, and two columns, may be bounds
NORMAL, STUDENT = type(stats.multivariate_normal()), type(stats.multivariate_t())


@dataclass(frozen=True, eq=False)
class Block:
    """Inputs that are independent of all others. It maps `(..., width)` to `(..., len(axes))`."""

    axes: list[int]
    width = 1

    def __call__(self, Z: NDArray) -> NDArray:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Marginal(Block):
    """One input, by its quantiles from below and from above; each keeps its own tail's digits."""

    from_below: Callable[[NDArray], NDArray]
    from_above: Callable[[NDArray], NDArray]

    def __call__(self, Z: NDArray) -> NDArray:
        X, tails, low = np.empty_like(Z), ndtr(-np.abs(Z).clip(0, FURTHEST)), Z < 0
        X[low], X[~low] = self.from_below(tails[low]), self.from_above(tails[~low])
        return X


@dataclass(frozen=True, eq=False)
class Tabulated(Block):
    """One input, by its values at `KNOTS` even steps of a normal."""

    values: NDArray

    def __call__(self, Z: NDArray) -> NDArray:
        places = (Z / FURTHEST + 1) / 2 * (KNOTS - 1)
        is_discrete = 2 * np.count_nonzero(np.diff(self.values)) < KNOTS
        return np.interp(places.round() if is_discrete else places, np.arange(KNOTS), self.values)


@dataclass(frozen=True, eq=False)
class Elliptical(Block):
    """A multivariate normal, or Student's t if its degrees of `freedom` are finite."""

    centre: NDArray
    root: NDArray
    freedom: float = np.inf

    @property
    def width(self) -> int:  # type: ignore[override]
        return len(self.axes) + (self.freedom < np.inf)

    def __call__(self, Z: NDArray) -> NDArray:
        offsets = Z[..., : len(self.axes)] @ self.root
        if self.freedom < np.inf:
            squares = stats.chi2.ppf(ndtr(Z[..., -1:].clip(-FURTHEST, FURTHEST)), self.freedom)
            offsets = offsets * np.sqrt(self.freedom / squares)
        return self.centre + offsets


@dataclass(frozen=True, eq=False)
class Samples(Block):
    """The rows of a `table`, which are equally likely."""

    table: NDArray

    def __call__(self, Z: NDArray) -> NDArray:
        return self.table[
            (ndtr(Z[..., 0]) * len(self.table)).astype(int).clip(0, len(self.table) - 1)
        ]


@dataclass(frozen=True, eq=False)
class Distribution:
    """Called on standard normals, `(..., width)`, it gives inputs, `(..., d)`."""

    blocks: list[Block]
    columns: Names

    @staticmethod
    def of(
        inputs: Inputs, d: int | None = None, columns: Names = None, categories: Any = None
    ) -> Distribution:
        """For a model's d inputs, with those names and categories; or for as many as are given."""
        if isinstance(inputs, Distribution):
            return inputs
        if isinstance(inputs, Bounds):
            inputs = list(zip(*np.broadcast_arrays(inputs.lb, inputs.ub), strict=True))
        if _is_table(inputs, d):
            coded = with_codes(in_column_order(inputs, "inputs", columns), categories or {})
            table = as_points(coded, "inputs", d).numpy(force=True).copy()
            names = columns or labels_of(inputs).columns
            return Distribution([Samples(list(range(table.shape[1])), table)], names)
        entries, columns = (_named if hasattr(inputs, "keys") else _listed)(inputs, d, columns)
        blocks = [
            block
            for axes, given in entries
            for block in _blocks(axes, given, _label(axes[0], columns), categories or {})
        ]
        return Distribution(sorted(blocks, key=lambda block: min(block.axes)), columns)

    @property
    def dim(self) -> int:
        return sum(len(block.axes) for block in self.blocks)

    @property
    def width(self) -> int:
        return sum(block.width for block in self.blocks)

    @property
    def labels(self) -> list[Any]:
        return [_label(axis, self.columns) for axis in range(self.dim)]

    @property
    def rows(self) -> float:
        """How many different points it has, if it is only a table of samples; else infinity."""
        tables = [len(each.table) if isinstance(each, Samples) else np.inf for each in self.blocks]
        return float(np.prod(tables, dtype=float))

    def __call__(self, Z: NDArray) -> NDArray:
        X, start = np.empty((*Z.shape[:-1], self.dim)), 0
        for block in self.blocks:
            X[..., block.axes] = own = block(Z[..., start : (start := start + block.width)])
            if not np.isfinite(own).all():
                name = self.labels[block.axes[0]]
                raise ValueError(f"The distribution of {name} gives NaN; check its parameters.")
        return X

    def tabulated(self) -> Distribution:
        """The same to about six digits, as plain numbers that a file can hold."""
        steps = np.linspace(-FURTHEST, FURTHEST, KNOTS)[:, None]
        self(np.zeros(self.width))  # refuses one that gives NaN
        blocks = [
            Tabulated(each.axes, each(steps)[:, 0]) if isinstance(each, Marginal) else each
            for each in self.blocks
        ]
        return replace(self, blocks=blocks)


def normals(count: int, width: int, rng: np.random.Generator) -> NDArray:
    """Scrambled Sobol points as standard normals, `(count, width)`, for a power of two."""
    return ndtri(stats.qmc.Sobol(width, rng=rng).random(count).clip(EDGE))


def _label(axis: int, columns: Names) -> Any:
    return columns[axis] if columns else f"x{axis}"


def _is_table(inputs: Inputs, d: int | None) -> bool:
    """Whether it is an array or a frame of samples, and not an array of bounds."""
    if getattr(inputs, "ndim", 0) != 2:
        return False
    if labels_of(inputs).rows or inputs.shape[1] != 2 or not (inputs[:, 0] <= inputs[:, 1]).all():
        return True
    if d is None and len(inputs) >= LEAST_SAMPLES:
        raise ValueError(
            f"inputs has shape {tuple(inputs.shape)}, and could be bounds or samples; expected "
            "bounds as a list of pairs, or samples as a frame."
        )
    return d not in (None, len(inputs))


def _named(inputs: Any, d: int | None, columns: Names) -> tuple[list[tuple[list, Any]], Names]:
    """Each entry of a dict with its axes. A tuple of names has one distribution for them all."""
    given, known = dict(inputs), columns or ()
    keys = [list(k) if isinstance(k, tuple) and k not in known else [k] for k in given]
    listed = [name for key in keys for name in key]
    names = columns or (listed if d is None else list(range(d)))
    if missing := [name for name in names if name not in listed]:
        raise ValueError(f"inputs lacks the columns {missing}; it has {listed}.")
    if unknown := [name for name in listed if name not in names]:
        raise ValueError(f"inputs has {unknown}, which are not among the columns {names}.")
    if repeated := [name for name in names if listed.count(name) > 1]:
        raise ValueError(f"inputs gives {repeated[0]!r} more than one distribution.")
    axes = [[names.index(name) for name in key] for key in keys]
    return list(zip(axes, given.values(), strict=True)), names if d is None else columns


def _listed(inputs: Any, d: int | None, columns: Names) -> tuple[list[tuple[list, Any]], Names]:
    """Each entry of a list with its axes. A multivariate one takes the next few."""
    entries, count = [], 0
    for given in inputs if np.iterable(inputs) and not isinstance(inputs, str) else [inputs]:
        width = _joint_samples(given, 2).shape[1] if _is_joint(given) else 1
        entries.append((list(range(count, count := count + width)), given))
    if not count or d not in (None, count):
        raise ValueError(
            f"inputs holds {count} distributions; expected {d or 'some'}, one per column."
        )
    return entries, columns


def _is_joint(given: Any) -> bool:
    is_multivariate = hasattr(given, "rvs") and not hasattr(given, "ppf")
    return getattr(given, "ndim", 0) == 2 or (is_multivariate and not _is_family(given))


def _is_family(given: Any) -> bool:
    """Whether it is one of SciPy's named distributions, which is yet to be given parameters."""
    return any(given is each for each in vars(stats).values())


def _joint_samples(given: Any, count: int) -> NDArray:
    if hasattr(given, "rvs"):
        return np.reshape(given.rvs(count, random_state=np.random.default_rng(0)), (count, -1))
    return as_points(given, "inputs").numpy(force=True).copy()


def _blocks(axes: list[int], given: Any, name: Any, categories: CategoryNames) -> Iterator[Block]:
    if (width := _joint_samples(given, 2).shape[1] if _is_joint(given) else 1) != len(axes):
        raise ValueError(f"The distribution of {name} has {width} variables; expected {len(axes)}.")
    if isinstance(given, STUDENT):
        yield Elliptical(axes, given.loc, _root(given.shape), float(given.df))
    elif isinstance(given, NORMAL):
        covariance = np.atleast_2d(given.cov)
        count, labels = connected_components(covariance != 0)
        for own in (np.flatnonzero(labels == label) for label in range(count)):
            root = _root(covariance[np.ix_(own, own)])
            yield Elliptical([axes[i] for i in own], given.mean[own], root)
    elif _is_joint(given):
        yield Samples(axes, _joint_samples(given, DRAWN))
    else:
        yield Marginal(axes, *_quantiles(given, name, categories))


def _root(covariance: NDArray) -> NDArray:
    """R with RᵀR = `covariance`, which may be singular, and in very different units."""
    spreads = np.sqrt(covariance.diagonal())
    units = np.where(spreads > 0, spreads, 1)
    values, vectors = np.linalg.eigh(covariance / units / units[:, None])
    return vectors * np.sqrt(values.clip(0)) @ vectors.T * spreads


def _quantiles(given: Any, name: Any, categories: CategoryNames) -> list[Callable]:
    """The inverses of the distribution function and of its complement. SciPy has two spellings."""
    if isinstance(given, str) and given in categories.get(name, ()):
        given = categories[name].index(given)
    if isinstance(given, Real):
        given = given, given
    if not isinstance(given, str) and np.shape(given) == (2,):
        lower, upper = (np.nan if each is None else float(each) for each in given)
        if not 0 <= upper - lower < np.inf:
            raise ValueError(f"The bounds of {name} are {given}; expected finite ones, in order.")
        return [lambda p: lower + p * (upper - lower), lambda p: upper - p * (upper - lower)]
    rising = getattr(given, "ppf", getattr(given, "icdf", None))
    # Without its parameters, one such as `norm` would pass for the standard one.
    if rising is None or _is_family(given):
        raise ValueError(
            f"The input {name} is {given!r}; expected a SciPy distribution with its parameters, "
            "such as norm(5, 0.1), a pair of bounds, or a number to hold it at."
        )
    return [rising, getattr(given, "isf", getattr(given, "iccdf", lambda p: rising(1 - p)))]
