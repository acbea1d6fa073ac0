"""Quasi-random samples of the inputs, and the model's results at them."""

from numbers import Real
from typing import Any

import numpy as np
import torch
from botorch.sampling.pathwise import draw_matheron_paths
from numpy.typing import NDArray

from ..kernels.features import NoSpectrumError
from ..models.base import DerivativeModel
from ..operators import Operators
from .inputs import Distribution, Inputs, normals

DESIGNS = 16  # independent ones, whose scatter gives the error of the sampling
DRAWS = 64  # functions from the posterior; they give its spread to about a tenth
DRAWN_POINTS = 2**12  # at most, as each costs thousands of random features


class Study:
    """A model under random inputs. The arguments are those of `moments`."""

    model: DerivativeModel
    rng: np.random.Generator
    labels: list[Any]
    output: str
    inputs: Distribution
    _count: int  # of points in each design

    def __init__(self, model: DerivativeModel, inputs: Inputs, samples: int, seed: int) -> None:
        if model.batch_shape:
            raise NotImplementedError("A model with batches of new data cannot be studied.")
        if not (isinstance(samples, Real) and 4 * DESIGNS <= samples < np.inf):
            raise ValueError(f"samples is {samples!r}; expected {4 * DESIGNS} or more.")
        self.model, self.rng = model, np.random.default_rng(seed)
        self.inputs = Distribution.of(inputs, model.data.dim, model.columns, model.roles.names)
        self.labels, self.output = (
            self.inputs.labels,
            "f" if model.output is None else str(model.output),
        )
        self._count = 2 ** int(np.ceil(np.log2(samples / DESIGNS)))

    def normals(self, sets: int = 1) -> NDArray:
        """Scrambled Sobol points, `(DESIGNS, sets, n, width)`. The sets are independent."""
        width = self.inputs.width
        Z = np.stack([normals(self._count, sets * width, self.rng) for _ in range(DESIGNS)])
        return Z.reshape(DESIGNS, -1, sets, width).swapaxes(1, 2)

    def designs(self, sets: int = 1) -> NDArray:
        """The same as inputs, `(DESIGNS, sets, n, d)`."""
        return self.inputs(self.normals(sets))

    def mean(self, X: NDArray, operators: Operators = None) -> NDArray:
        """At `X`, `(..., d)` → `(...)`, or `(..., k)` with k `operators`."""
        found = means_of(self.model, X.reshape(-1, X.shape[-1]), operators)
        return found.reshape(*X.shape[:-1], *found.shape[1:])

    @torch.no_grad()
    def draws(self, X: NDArray, operators: Operators = None, model: Any = None) -> NDArray:
        """As `mean`, for functions drawn from the posterior, along a new first axis."""
        model = model or self.model
        device, shape = model.data.points.device, torch.Size([DRAWS])
        points = torch.tensor(X, device=device).flatten(0, -2)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            _seed(device, int(self.rng.integers(2**31)))
            try:
                found = draw_matheron_paths(model, shape)(points, operators=operators)
            except NoSpectrumError:  # exact, but at the cube of the points
                found = model.posterior(points, operators=operators).rsample(shape)
        return found.numpy(force=True).reshape(DRAWS, *X.shape[:-1], *([-1] if operators else []))


@torch.no_grad()
def means_of(model: DerivativeModel, X: NDArray, operators: Operators = None) -> NDArray:
    """As `predict`, whose smoothing of the rounding error would double the time."""
    model.warn_if_untrained()
    found = model.posterior(X, operators=operators).plain_mean.numpy(force=True)
    return found[:, 0] if operators is None else found


def drawn_count(cost: int) -> int:
    """How many of a design's points to draw functions at, if each needs `cost` results."""
    return 2 ** int(np.log2(max(DRAWN_POINTS // cost, 64)))


def _seed(device: torch.device, seed: int) -> None:
    """Only that device's generator, since `torch.manual_seed` would change them all."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)
