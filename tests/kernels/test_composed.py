import math

import pytest
import torch
from gpytorch import kernels
from gpytorch.means import ConstantMean, LinearMean, ZeroMean

from gpytorch_degp import (
    AsinhWarp,
    DerivativeKernel,
    DerivativeMean,
    Directional,
    KumaraswamyWarp,
    Partial,
    SmoothKernel,
    WarpedKernel,
    gradient,
)

from ..helpers import (
    VALUE,
    autograd_covariance,
    close,
    differentiate,
    normal,
    rbf,
    scaled,
    tensor,
    uniform,
    with_lengthscale,
)

OPERATORS = [VALUE, Partial(1), Partial(0, 0), Directional(normal(2, 2), [0.3, -1.2])]


def stock_rbf(lengthscale=0.7, **options):
    return with_lengthscale(kernels.RBFKernel(**options), lengthscale)


def periodic():
    kernel = with_lengthscale(kernels.PeriodicKernel(ard_num_dims=2), [0.8, 1.3])
    kernel.period_length = tensor([1.1, 2.0])
    return kernel


def periodic_formula(a, b):
    squares = torch.sin(math.pi * (a - b) / tensor([1.1, 2.0])) ** 2
    return torch.exp(-2 * (squares / tensor([0.8, 1.3])).sum())


class Gibbs(SmoothKernel):
    def formula(self, x1, x2):
        l1, l2 = 1 + x1**2, 1 + x2**2
        total = l1**2 + l2**2
        return ((2 * l1 * l2 / total).sqrt() * torch.exp(-((x1 - x2) ** 2) / total)).prod(-1)


def through(feature_map):
    def formula(a, b):
        return rbf(0.7)(feature_map(a[None]), feature_map(b[None]))

    return WarpedKernel(stock_rbf(), feature_map), formula


def bent(warp):
    for i, parameter in enumerate(warp.parameters()):
        parameter.data = normal(2, seed=i)
    return warp


def network():
    layers = torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 3)
    return torch.nn.Sequential(*layers).double()


LOG2 = math.log(2)  # GPyTorch's initial value of a positive parameter
KERNELS = {
    "periodic": lambda: (periodic(), periodic_formula),
    "linear": lambda: (kernels.LinearKernel(), lambda a, b: LOG2 * a @ b),
    "polynomial": lambda: (kernels.PolynomialKernel(3), lambda a, b: (a @ b + LOG2) ** 3),
    "sum": lambda: (
        scaled(stock_rbf(), 2.0) + periodic(),
        lambda a, b: 2 * rbf(0.7)(a, b) + periodic_formula(a, b),
    ),
    "product": lambda: (
        kernels.LinearKernel() * periodic(),
        lambda a, b: LOG2 * a @ b * periodic_formula(a, b),
    ),
    "active dims": lambda: (
        scaled(stock_rbf(active_dims=[1]), 2.0) * stock_rbf(0.4, active_dims=[0]),
        lambda a, b: 2 * rbf([0.4, 0.7])(a, b),
    ),
    "own formula": lambda: (Gibbs(), Gibbs().formula),
    "network": lambda: through(network()),
    "function": lambda: through(lambda X: torch.stack([X[:, 0] * X[:, 1], X[:, 0].exp()], -1)),
    "asinh": lambda: through(bent(AsinhWarp([[0, 0], [1, 1]]))),
    "kumaraswamy": lambda: through(bent(KumaraswamyWarp([[0, 0], [1, 1]]))),
}


@pytest.mark.parametrize("name", KERNELS)
def test_matches_autograd_on_the_written_out_formula(name):
    base, formula = KERNELS[name]()
    kernel, X = DerivativeKernel(base.double(), OPERATORS), uniform(2, 2)
    expected = autograd_covariance(formula, X, OPERATORS, X, OPERATORS)
    close(kernel(X).to_dense(), expected)
    close(kernel(X, diag=True), expected.diag())
    close(base(X).to_dense(), expected[::4, ::4])
    batch = torch.stack([X.flip(-1), X])
    close(kernel(batch, X).to_dense()[1], expected)


def test_the_chain_rule_at_fourth_order():
    base, formula = through(network())
    X, operators = uniform(1, 2), [VALUE, Partial(0, 0, 1, 1)]
    expected = autograd_covariance(formula, X, operators, X + 0.2, operators)
    close(DerivativeKernel(base, operators)(X, X + 0.2).to_dense(), expected)


def test_known_slope_variances():
    doubled = WarpedKernel(stock_rbf(1), lambda X: 2 * X)
    for kernel, variance in (stock_rbf(1) * stock_rbf(1), 2), (doubled, 4):
        close(DerivativeKernel(kernel, gradient(1))(tensor([[0.3]])).to_dense(), [[variance]])


def test_a_feature_map_is_trainable():
    kernel, X = DerivativeKernel(through(network())[0], OPERATORS), uniform(2, 2)
    assert torch.autograd.gradcheck(lambda *_: kernel(X).to_dense(), tuple(kernel.parameters()))


@pytest.mark.parametrize("kind", [AsinhWarp, KumaraswamyWarp])
def test_warps_are_finite_and_rising_beyond_the_data(kind):
    warp = bent(kind([[0, 0], [1, 1]]))
    X = tensor([-1e3, -1, 0, 0.5, 1, 2, 1e3])[:, None].repeat(1, 2).requires_grad_()
    (slope,) = torch.autograd.grad(warp(X).sum(), X)
    assert warp(X).isfinite().all() and slope.isfinite().all() and (slope[1:-1] > 0).all()
    close(warp(X)[[2, 4]], [[0, 0], [1, 1]])


class Changed(kernels.RBFKernel):
    def forward(self, x1, x2, **params):
        return 2 * super().forward(x1, x2, **params)


class Kinked(SmoothKernel):
    def formula(self, x1, x2):
        return torch.exp(-(x1 - x2).abs().sum(-1))


@pytest.mark.parametrize("kind", [kernels.CosineKernel, Changed, Kinked])
def test_unsafe_kernels_are_refused_by_class_name(kind):
    with pytest.raises(ValueError, match=kind.__name__):
        DerivativeKernel((stock_rbf() + kind()).double(), gradient(2))(uniform(3, 2)).to_dense()


def sine_mean():
    return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))


@pytest.mark.parametrize("make", [ZeroMean, ConstantMean, lambda: LinearMean(2), sine_mean])
def test_means_have_the_right_derivatives(make):
    mean, X = make().double(), uniform(2, 2)
    for parameter in mean.parameters():
        parameter.data += 0.5
    points = [x.clone().requires_grad_() for x in X]
    expected = [
        [differentiate(mean(x[None]).sum(), x, operator, i).item() for operator in OPERATORS]
        for i, x in enumerate(points)
    ]
    close(DerivativeMean(mean, OPERATORS)(X), expected)
