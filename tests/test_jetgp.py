"""JetGP's data layout gives the model that our own arguments do."""

import numpy as np
import pytest
import torch
from gpytorch.kernels import PeriodicKernel, RBFKernel, RQKernel

from gpytorch_degp import (
    DerivativeGP,
    Directional,
    HalfIntegerMaternKernel,
    MultiSubmodel,
    Partial,
    observe,
)
from gpytorch_degp.jetgp import from_jetgp

from .fitting.cases import CASES
from .helpers import close, moments, normal, plain_fit, rmse, sample, smooth

FIRST = [[[[1, 1]], [[2, 1]]]]


def column(values):
    return values.numpy().reshape(-1, 1)


def same(model, other, X):
    assert type(model) is type(other)
    for each in model, other:
        each.covar_module.base_kernel.lengthscale = 0.15
    close(model.loss(), other.loss())
    close(moments(model, X), moments(other, X))


@pytest.mark.parametrize("name", "CFG")
def test_weighted_cases(name):
    case = CASES[name]
    y = column(case.f(case.X))
    y_train = [[y, *(column(o.values[group]) for o in case.derivatives)] for group in case.groups]
    indices = [[[[1, 1]]], [[[1, 2]]]] if name == "C" else FIRST
    rays = {}
    if name == "F":
        rays["rays"] = np.stack([o.operator.rays[0] for o in case.derivatives], 1)
    if name == "G":
        rays["rays_list"] = [
            [o.operator.rays[0][group].numpy().T for o in case.derivatives] for group in case.groups
        ]
    locations = [[group] * 2 for group in case.groups]
    model = from_jetgp(case.X.numpy(), y_train, [indices] * 2, locations, **rays)
    same(model, case.model(), case.test)


def test_submodels_with_different_derivatives():
    case = CASES["H"]
    (dx, dy), (corners, rest), y = case.derivatives, case.groups, column(case.f(case.X))
    y_train = [[y, column(dx.values[corners])], [y, column(dx.values[rest]), column(dy.values)]]
    model = from_jetgp(case.X, y_train, [[[[[1, 1]]]], FIRST], [[corners], [rest, rest]])
    same(model, case.model(), case.test)


X, Y, G = sample(6, 2)
RAYS = normal(2, 6, 2)
SOME = [4, 1, 3]


@pytest.mark.parametrize(
    ("options", "first", "mixed"),
    [
        ({}, Partial(0), Partial(0, 0, 1)),
        ({"rays": RAYS[:, 0].mT}, Directional(RAYS[0, 0]), Directional(*RAYS[[0, 0, 1], 0])),
        (
            {"rays_list": [RAYS[0].mT, RAYS[1, SOME].mT]},
            Directional(RAYS[0]),
            Directional(*RAYS[[0, 0, 1]][:, SOME]),
        ),
    ],
)
def test_a_mixed_derivative_at_some_points(options, first, mixed):
    data = observe(smooth, X, first) + observe(smooth, X[SOME], mixed)
    y_train = [column(Y).tolist(), *(column(o.values) for o in data)]
    model = from_jetgp(X, y_train, [[[[1, 1]]], [[[1, 2], [2, 1]]]], [None, SOME], **options)
    same(model, DerivativeGP(X, Y, derivatives=data), X + 0.1)


def test_a_submodel_with_no_derivatives_takes_the_other_points():
    model = from_jetgp(X, [[Y], [Y, *G[SOME].mT]], [[], FIRST], [[], [SOME] * 2])
    own = DerivativeGP(X, Y, derivatives=observe(smooth, X[SOME], [Partial(0), Partial(1)]))
    same(model, MultiSubmodel(own, [[0, 2, 5], SOME]), X + 0.1)


@pytest.mark.parametrize(
    ("name", "kind"),
    {
        "SE": RBFKernel,
        "RQ": RQKernel,
        "Matern": HalfIntegerMaternKernel,
        "SineExp": PeriodicKernel,
    }.items(),
)
@pytest.mark.parametrize(("kernel_type", "count"), [("anisotropic", 2), ("isotropic", 1)])
def test_kernel_names(name, kind, kernel_type, count):
    X, y, G = sample(12, 2)
    options = {"kernel": name, "kernel_type": kernel_type, "smoothness_parameter": 2}
    model = from_jetgp(X, [y, *G.mT], FIRST, warp=None, **options)
    plain_fit(model, starts=1)
    kernel = model.covar_module.base_kernel
    assert type(kernel) is kind and kernel.lengthscale.numel() == count
    test, truth, _ = sample(100, 2, seed=1)
    assert rmse(model, test, truth) < 0.1 * truth.std()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_train": [Y, G[:, 0]]}, "y_train, after the values, has 1 entries; expected 2"),
        ({"der_indices": [[[[0, 1]], [[1, 1]]]]}, "der_indices.*expected 1 to 2"),
        ({"der_indices": [[1, 1], [2, 1]]}, "der_indices.*expected groups"),
        ({"derivative_locations": [None]}, "derivative_locations has 1 entries"),
        ({"derivative_locations": [[6], [0]]}, "derivative_locations.*from 0 to 5"),
        ({"rays": np.ones((3, 2))}, r"rays has shape \(3, 2\); expected \(2, rays\)"),
        ({"rays_list": [np.ones((2, 4))] * 2}, r"rays_list\[0\] has 4 rays"),
        ({"kernel": "Cubic"}, "kernel is 'Cubic'; expected one of SE"),
    ],
)
def test_errors(changes, message):
    with pytest.raises(ValueError, match=message):
        from_jetgp(**{"x_train": X, "y_train": [Y, *G.mT], "der_indices": FIRST, **changes})


def test_noise_order_and_matern_are_taken_as_jetgp_takes_them():
    x = np.linspace(0, 3, 4)[:, None]
    data = x, [np.sin(x), np.cos(x[:2])], [[[[1, 1]]]], [[0, 1]]
    sigma = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6])
    model = from_jetgp(*data, n_order=1, n_bases=1, sigma_data=sigma, kernel="Matern")
    variances = [model.data.variances[model.data.orders == order] for order in (0, 1)]
    close(torch.cat(variances), sigma**2)
    close(from_jetgp(*data, sigma_data=0.1).data.variances, [0.01] * 6)
    assert model.covar_module.base_kernel.nu == 1.5
    with pytest.raises(ValueError, match="sigma_data has 4 entries; expected 1 or 6"):
        from_jetgp(*data, sigma_data=sigma[:4])
    with pytest.raises(ValueError, match="n_order is 0"):
        from_jetgp(*data, n_order=0)
