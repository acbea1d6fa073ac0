import gpytorch
import mpmath
import pytest
import sympy
import torch
from gpytorch.kernels import (
    Matern52KernelGrad,
    MaternKernel,
    RBFKernel,
    RBFKernelGrad,
    RQKernel,
    ScaleKernel,
)
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_degp import (
    DerivativeKernel,
    DerivativeMean,
    Directional,
    HalfIntegerMaternKernel,
    Partial,
    RadialKernel,
    gradient,
)

from ..helpers import VALUE, close, normal, sample, scaled, tensor, uniform, with_lengthscale


class InverseMultiquadric(RadialKernel):
    def profile(self, s):
        return (1 + s).rsqrt()


def matrix(kernel, operators, *points):
    return DerivativeKernel(kernel, operators)(*points).to_dense()


def rq():
    kernel = RQKernel(ard_num_dims=2).double()
    kernel.alpha = tensor(1.5)
    return kernel


def matern_nine_halves(s):
    r = sympy.sqrt(9 * s)
    return (1 + r + 3 * r**2 / 7 + 2 * r**3 / 21 + r**4 / 105) * sympy.exp(-r)


PROFILES = {
    "rbf": (lambda: RBFKernel(ard_num_dims=2), lambda s: sympy.exp(-s / 2)),
    "rq": (rq, lambda s: (1 + s / 3) ** sympy.Rational(-3, 2)),
    "own": (lambda: InverseMultiquadric(ard_num_dims=2), lambda s: 1 / sympy.sqrt(1 + s)),
    "matern": (lambda: HalfIntegerMaternKernel(4.5, ard_num_dims=2), matern_nine_halves),
}
TO_FOURTH = [VALUE, Partial(1), Partial(0, 1), Partial(0, 0, 1), Partial(0, 0, 1, 1)]


@pytest.mark.parametrize("name", PROFILES)
def test_orders_to_four_match_high_precision_differences(name):
    make, profile = PROFILES[name]
    u, v = sympy.symbols("u v")
    k = sympy.lambdify((u, v), profile((u * 5 / 4) ** 2 + (v * 2 / 3) ** 2), "mpmath")
    kernel = scaled(with_lengthscale(make(), [0.8, 1.5]), 1.7)
    for offset in (0.3, -0.7), (1e-7, 2e-7), (0.0, 0.0):
        with mpmath.workdps(50):
            at = [mpmath.mpf(x) + mpmath.mpf(10) ** -15 for x in offset]
            expected = [
                [
                    1.7 * (-1) ** b.order * float(mpmath.diff(k, at, orders))
                    for b in TO_FOURTH
                    for orders in [[(a.axes + b.axes).count(i) for i in (0, 1)]]
                ]
                for a in TO_FOURTH
            ]
        close(matrix(kernel, TO_FOURTH, tensor([offset]), tensor([[0, 0]])), expected)


def test_known_variances():
    x, orders = tensor([[0.0]]), [Partial(*[0] * p) for p in range(5)]
    close(matrix(with_lengthscale(RBFKernel(), 1), orders, x).diag(), [1, 1, 3, 15, 105])
    matern = with_lengthscale(MaternKernel(2.5), 1)
    close(matrix(matern, orders[:3], x).diag(), [1, 5 / 3, 25])
    close(matrix(matern, orders[:2], x + 1, x)[0, 1], 0.57644, atol=1e-5)
    ard = with_lengthscale(RBFKernel(ard_num_dims=2), [0.4, 0.9])
    close(matrix(ard, [Directional([0.6, 0.8])], tensor([[1, 2]])), [[3.04012]], atol=1e-5)


@pytest.mark.parametrize(("nu", "order"), [(0.5, 1), (1.5, 2), (2.5, 3)])
def test_an_order_that_matern_lacks_is_refused_by_name(nu, order):
    with pytest.raises(ValueError, match=f"MaternKernel.*order {order}"):
        DerivativeKernel(ScaleKernel(MaternKernel(nu)), [Partial(*[0] * order)])


def test_a_profile_with_a_kink_is_refused_by_name():
    class Exponential(RadialKernel):
        def profile(self, s):
            return torch.exp(-(s + 1e-12).sqrt())

    with pytest.raises(ValueError, match="Exponential"):
        DerivativeKernel(Exponential(), gradient(1))


@pytest.mark.parametrize(
    ("plain", "stock"), [(RBFKernel, RBFKernelGrad), (MaternKernel, Matern52KernelGrad)]
)
def test_matches_gpytorchs_gradient_kernels(plain, stock):
    ours, theirs = (with_lengthscale(k(ard_num_dims=3), [0.5, 1, 2]) for k in (plain, stock))
    X1, X2 = uniform(4, 3), uniform(5, 3, seed=1)
    close(matrix(ours, [VALUE, *gradient(3)], X1, X2), theirs(X1, X2).to_dense())


def test_batches_and_diag():
    operators = [VALUE, *gradient(2)]
    assert matrix(RBFKernel().double(), operators, uniform(5, 3, 2), uniform(4, 2)).shape == (
        5,
        9,
        12,
    )
    batch = torch.Size([2])
    base = with_lengthscale(RBFKernel(batch_shape=batch), [[[0.5]], [[2.0]]])
    kernel, X = (
        DerivativeKernel(ScaleKernel(base, batch_shape=batch).double(), operators),
        uniform(3, 2),
    )
    full = kernel(X).to_dense()
    close(kernel(X, diag=True), full.diagonal(dim1=-2, dim2=-1))
    for i, lengthscale in enumerate([0.5, 2.0]):
        single = ScaleKernel(with_lengthscale(RBFKernel(), lengthscale)).double()
        close(full[i], matrix(single, operators, X))


@pytest.mark.parametrize("make", [RBFKernel, RQKernel, HalfIntegerMaternKernel])
def test_gradients_to_inputs_and_hyperparameters(make):
    kernel = DerivativeKernel(make().double(), [VALUE, Partial(0), Partial(0, 1)])
    X = uniform(3, 2).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda X, *_: kernel(X).to_dense(), (X, *kernel.parameters()), atol=1e-4
    )


@given(st.integers(0, 10**6), st.sampled_from(list(PROFILES)), st.integers(1, 4))
def test_symmetric_and_positive_definite(seed, name, order):
    rays = normal(order, 4, 2, seed=seed)
    operators = [Directional(*rays[:p]) for p in range(order + 1)]
    K = matrix(PROFILES[name][0]().double(), operators, uniform(4, 2, seed=seed))
    scale = K.diag().rsqrt()
    close(K * scale * scale[:, None], K.mT * scale * scale[:, None])
    assert torch.linalg.eigvalsh(K * scale * scale[:, None]).min() > -1e-12


@given(st.integers(0, 10**6), st.sampled_from(list(PROFILES)), st.floats(0.1, 3))
def test_linear_in_each_ray(seed, name, weight):
    u, v, w = normal(3, 2, seed=seed)
    operators = [Directional(ray, w) for ray in (u + weight * v, u, v)]
    K = matrix(PROFILES[name][0]().double(), operators, uniform(3, 2, seed=seed)).view(3, 3, 9)
    close(K[:, 0], K[:, 1] + weight * K[:, 2])


class UsersGP(gpytorch.models.ExactGP):
    def __init__(self, X, Y, mean, kernel):
        super().__init__(X, Y, gpytorch.likelihoods.MultitaskGaussianLikelihood(num_tasks=3))
        self.mean, self.kernel = mean, ScaleKernel(kernel)

    def forward(self, x):
        return gpytorch.distributions.MultitaskMultivariateNormal(self.mean(x), self.kernel(x))


def test_replaces_the_stock_kernel_in_an_exact_gp():
    X, y, G = sample(6, 2)
    Y, operators, results = torch.cat([y[:, None], G], -1), [VALUE, *gradient(2)], []
    for mean, kernel in [
        (gpytorch.means.ConstantMeanGrad(), RBFKernelGrad()),
        (
            DerivativeMean(gpytorch.means.ConstantMean(), operators),
            DerivativeKernel(RBFKernel(), operators),
        ),
    ]:
        model = UsersGP(X, Y, mean, kernel).double()
        loss = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(model(X), Y)
        slopes = torch.autograd.grad(loss, list(model.kernel.parameters()))
        posterior = model.eval()(uniform(4, 2, seed=1))
        results.append([loss, *slopes, posterior.mean, posterior.variance])
    for theirs, ours in zip(*results, strict=True):
        close(ours, theirs)
