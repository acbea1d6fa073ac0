"""The worked examples of JetGP's tutorials, with the errors that it reports for them."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from gpytorch_degp import DerivativeGP, Directional, MultiSubmodel, Partial, observe


def grid(bounds, count):
    axes = [torch.linspace(low, high, count, dtype=torch.float64) for low, high in bounds]
    return torch.cartesian_prod(*axes).reshape(-1, len(bounds))


@dataclass
class Case:
    f: object
    X: torch.Tensor
    derivatives: list
    groups: list | None
    test: torch.Tensor
    figure: float
    relative: bool = True

    def model(self, **options):
        model = DerivativeGP(self.X, self.f(self.X), derivatives=self.derivatives, **options)
        return model if self.groups is None else MultiSubmodel(model, self.groups)

    def error(self, model, operator=None):
        (truth,) = observe(self.f, self.test, operator or Partial())
        mean = model.posterior(self.test, operators=truth.operator).mean[:, 0]
        rmse = (mean - truth.values).square().mean().sqrt()
        return float(rmse / (truth.values.max() - truth.values.min()) if self.relative else rmse)


def wiggle(X):
    return torch.sin(10 * math.pi * X[:, 0]) / (2 * X[:, 0]) + (X[:, 0] - 1) ** 4


def _wiggle_case(first, second, groups, figure):
    X = grid([(0.5, 2.5)], 10)
    data = observe(wiggle, X[first], Partial(0)) + observe(wiggle, X[second], Partial(0, 0))
    return Case(wiggle, X, data, groups, grid([(0.5, 2.5)], 250), figure)


def _halves(score):
    low = score <= np.median(score.numpy())
    return [low.nonzero()[:, 0].tolist(), (~low).nonzero()[:, 0].tolist()]


def _f():
    def f(X):
        x, y = X.unbind(-1)
        return torch.sin(math.pi * x) * torch.cos(math.pi * y) + x * y / 2

    X, s = grid([(-1, 1)] * 2, 5), math.sqrt(0.5)
    data = observe(f, X, [Directional([s, s]), Directional([s, -s])])
    return Case(f, X, data, _halves(X.norm(dim=-1)), grid([(-1, 1)] * 2, 25), 0.001031)


def _g():
    def f(X):
        x, y = X.unbind(-1)
        return (1 - x) ** 2 + 10 * (y - x**2) ** 2

    bounds = [(-1.5, 1.5), (-0.5, 2)]
    X = grid(bounds, 5)
    uphill = torch.stack([o.values for o in observe(f, X, [Partial(0), Partial(1)])], -1)
    uphill = uphill / uphill.norm(dim=-1, keepdim=True)
    across = torch.stack([-uphill[:, 1], uphill[:, 0]], -1)
    data = observe(f, X, [Directional(uphill), Directional(across)])
    return Case(f, X, data, _halves(f(X)), grid(bounds, 25), 0.0008)


def _h():
    def f(X):
        return torch.sin(X[:, 0]) + X[:, 1] ** 2

    X, corners, rest = grid([(0, 1)] * 2, 3), [0, 2, 6, 8], [1, 3, 4, 5, 7]
    data = observe(f, X, Partial(0)) + observe(f, X[rest], Partial(1))
    test = torch.from_numpy(np.random.RandomState(99).uniform(0, 1, (40, 2)))
    return Case(f, X, data, [corners, rest], test, 3.83e-4, relative=False)


def _i():
    def f(X):
        return torch.sin(X[:, 0]) * torch.cos(X[:, 1])

    bounds = [(0, 2 * math.pi)] * 2
    return Case(f, grid(bounds, 6), [], None, grid(bounds, 20), 8.83e-3, relative=False)


def _j():
    def f(X):
        x, y = X.unbind(-1)
        return (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + (4 * y**2 - 4) * y**2

    X = grid([(-1, 1)] * 2, 4)
    data = observe(f, X[[5, 6, 9, 10]], [Partial(0), Partial(1), Partial(0, 0), Partial(1, 1)])
    return Case(f, X, data, None, grid([(-1, 1)] * 2, 50), 0.012538)


ALL, EVEN, ODD, FOUR = list(range(10)), [0, 2, 4, 6, 8], [1, 3, 5, 7, 9], [2, 3, 4, 5]
CASES = {
    "A": _wiggle_case(ALL, ALL, [[i] for i in ALL], 0.010705),
    "B": _wiggle_case(FOUR, FOUR, [FOUR], 0.055107),
    "C": _wiggle_case(ALL, ALL, [EVEN, ODD], 0.009691),
    "D": _wiggle_case(ALL, [2, 3, 4, 6, 7, 9], [EVEN, ODD], 0.043772),
    "E": _wiggle_case(EVEN, ODD, [EVEN, ODD], 0.0467),
    "F": _f(),
    "G": _g(),
    "H": _h(),
    "I": _i(),
    "J": _j(),
}
