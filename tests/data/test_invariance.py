"""The posterior depends on the data, and not on how it is written down."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_degp import Directional, Observed, Partial, gradient, hessian, observe

from ..helpers import KINDS, build, close, moments, sample, smooth, tensor, uniform

SEEDS = st.integers(0, 10**6)
OPERATORS = [Partial(), *gradient(2)]
TEST = uniform(4, 2, seed=1)


def predicted(kind, *args, test=TEST, **options):
    model = build(kind, *args, **options)
    model.covar_module.base_kernel.lengthscale = 0.15
    return moments(model, test, OPERATORS)


@KINDS
@given(SEEDS, st.permutations(range(7)))
def test_row_order(kind, seed, order):
    X, y, G = sample(7, 2, seed)
    G[0, 1] = torch.nan
    close(predicted(kind, X[order], y[order], grad=G[order]), predicted(kind, X, y, grad=G))


@KINDS
@given(SEEDS, st.lists(st.floats(-8, 8), min_size=3, max_size=3), st.floats(-100, 100))
def test_units(kind, seed, exponents, shift):
    X, y, G = sample(7, 2, seed)
    units, scale = (10 ** tensor(exponents)).split([2, 1])
    converted = predicted(
        kind,
        (X + shift) * units,
        (y + shift) * scale,
        0.01 * scale**2,
        grad=G * scale / units,
        test=(TEST + shift) * units,
    ) / (scale / torch.cat([tensor([1]), units]))
    converted[0, :, 0] -= shift
    close(converted, predicted(kind, X, y, 0.01, grad=G), atol=1e-6, rtol=1e-6)


@KINDS
@given(SEEDS, st.floats(0.1, 10), st.floats(0, 6))
def test_partials_or_rays(kind, seed, length, angle):
    X, y, G = sample(6, 2, seed)
    cos, sin = tensor(angle).cos(), tensor(angle).sin()
    spellings = [
        gradient(2),
        [Directional([0, -length]), Directional(tensor([[length, 0]]).expand(6, 2))],
        [Directional([cos, sin]), Directional([-length * sin, length * cos])],
    ]
    expected = predicted(kind, X, y, grad=G)
    for operators in spellings:
        actual = predicted(kind, X, y, derivatives=observe(smooth, X, operators))
        close(actual, expected, atol=1e-6, rtol=1e-6)


@KINDS
@given(SEEDS)
def test_a_hessian_or_its_entries_and_values_in_either_place(kind, seed):
    X, y, _ = sample(4, 2, seed)
    H = torch.stack([torch.autograd.functional.hessian(smooth, x) for x in X])
    entries = [Observed(Partial(), X, y), *observe(smooth, X, hessian(2))[::-1]]
    close(predicted(kind, X, None, derivatives=entries), predicted(kind, X, y, hess=H), 1e-6, 1e-6)
