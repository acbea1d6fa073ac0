"""Quasi-random samples of the inputs, and the model's results at them."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from botorch.sampling.pathwise import draw_matheron_paths
from numpy.typing import NDArray
from scipy import stats
from scipy.stats import qmc

from ..kernels.features import NoSpectrumError
from ..models.base import DerivativeModel
from ..operators import Operators

Inputs = Sequence[Any] | Mapping[Any, Any]

DESIGNS = 16  # independent ones, whose scatter gives the error of the sampling
DRAWS = 64  # functions from the posterior; they give its spread to about a tenth
DRAWN_POINTS = 2**12  # at most, as each costs thousands of random features
EDGE = 2.0**-32  # a Sobol point may be exactly 0, where a quantile can be infinite


class Study:
    """A model under random inputs. The arguments are those of `moments`."""

    model: DerivativeModel
    rng: np.random.Generator
    labels: list[Any]
    output: str
    _quantiles: list[Callable[[NDArray], NDArray]]
    _doublings: int

    def __init__(self, model: DerivativeModel, inputs: Inputs, samples: int, seed: int) -> None:
        if model.batch_shape:
            raise NotImplementedError("A model with batches of new data cannot be studied.")
        if not (isinstance(samples, Real) and 4 * DESIGNS <= samples < np.inf):
            raise ValueError(f"samples is {samples!r}; expected {4 * DESIGNS} or more.")
        self.model, self.rng = model, np.random.default_rng(seed)
        self.labels = model.columns or [f"x{axis}" for axis in range(model.data.dim)]
        self.output = "f" if model.output is None else str(model.output)
        pairs = zip(self.labels, _in_column_order(inputs, model), strict=True)
        self._quantiles = [_quantiles(each, name, model.roles.names) for name, each in pairs]
        self._doublings = int(np.ceil(np.log2(samples / DESIGNS)))

    def designs(self, sets: int = 1) -> NDArray:
        """Scrambled Sobol points, `(DESIGNS, sets, n, d)`. The sets are independent."""
        d = len(self.labels)
        engines = (qmc.Sobol(sets * d, rng=self.rng) for _ in range(DESIGNS))
        unit = np.stack([engine.random_base2(self._doublings) for engine in engines])
        unit = unit.reshape(DESIGNS, -1, sets, d).swapaxes(1, 2).clip(EDGE)
        X = np.stack([each(unit[..., axis]) for axis, each in enumerate(self._quantiles)], -1)
        if not (finite := np.isfinite(X).all((0, 1, 2))).all():
            name = self.labels[int(finite.argmin())]
            raise ValueError(f"The distribution of {name} gives NaN; check its parameters.")
        return X

    def mean(self, X: NDArray, operators: Operators = None) -> NDArray:
        """At `X`, `(..., d)` → `(...)`, or `(..., k)` with k `operators`."""
        found = np.asarray(self.model.predict(X.reshape(-1, X.shape[-1]), operators))
        return found.reshape(*X.shape[:-1], *found.shape[1:])

    @torch.no_grad()
    def draws(self, X: NDArray, operators: Operators = None) -> NDArray:
        """As `mean`, for functions drawn from the posterior, along a new first axis."""
        device, shape = self.model.data.points.device, torch.Size([DRAWS])
        points = torch.tensor(X, device=device).flatten(0, -2)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            _seed(device, int(self.rng.integers(2**31)))
            try:
                found = draw_matheron_paths(self.model, shape)(points, operators=operators)
            except NoSpectrumError:  # exact, but at the cube of the points
                found = self.model.posterior(points, operators=operators).rsample(shape)
        return found.numpy(force=True).reshape(DRAWS, *X.shape[:-1], *([-1] if operators else []))


def drawn_count(cost: int) -> int:
    """How many of a design's points to draw functions at, if each needs `cost` results."""
    return 2 ** int(np.log2(max(DRAWN_POINTS // cost, 64)))


def _seed(device: torch.device, seed: int) -> None:
    """Only that device's generator, since `torch.manual_seed` would change them all."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def _in_column_order(inputs: Inputs, model: DerivativeModel) -> list[Any]:
    d = model.data.dim
    if hasattr(inputs, "keys"):
        given, names = dict(inputs), model.columns or list(range(d))
        if missing := [name for name in names if name not in given]:
            raise ValueError(f"inputs lacks the columns {missing}; it has {list(given)}.")
        if unknown := [name for name in given if name not in names]:
            raise ValueError(f"inputs has {unknown}, which are not among the columns {names}.")
        return [given[name] for name in names]
    listed = list(inputs) if np.iterable(inputs) else [inputs]
    if len(listed) != d:
        raise ValueError(f"inputs holds {len(listed)} distributions; expected {d}, one per column.")
    return listed


def _is_family(given: Any) -> bool:
    """Whether it is one of SciPy's named distributions, which is yet to be given parameters."""
    return any(given is each for each in vars(stats).values())


def _quantiles(given: Any, name: Any, categories: dict) -> Callable[[NDArray], NDArray]:
    """The inverse distribution function. SciPy has two names for it."""
    if isinstance(given, str) and given in categories.get(name, ()):
        given = categories[name].index(given)
    if isinstance(given, Real):
        return lambda unit: np.full_like(unit, given)
    function = getattr(given, "ppf", getattr(given, "icdf", None))
    # Without its parameters, one such as `norm` would pass for the standard one.
    if function is None or _is_family(given):
        raise ValueError(
            f"The input {name} is {given!r}; expected a SciPy distribution of one variable, such "
            "as norm(5, 0.1), or a number to hold it at."
        )
    return function
