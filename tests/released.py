"""The models whose stored states are in `saved`: every kernel, warp and solver of release 0.1."""

import torch
from gpytorch import kernels
from gpytorch.kernels import ScaleKernel
from gpytorch.means import LinearMean, ZeroMean

from gpytorch_degp import (
    DerivativeGP,
    HalfIntegerMaternKernel,
    KumaraswamyWarp,
    MultiSubmodel,
    RadialKernel,
    SmoothKernel,
    Trend,
    WarpedKernel,
    hessian,
    observe,
)

from .helpers import normal, sample, uniform


class Cauchy(RadialKernel):
    def profile(self, s):
        return 1 / (1 + s)


class Gaussian(SmoothKernel):
    has_lengthscale = True

    def formula(self, x1, x2):
        return (-((x1 - x2) / self.lengthscale[0]).square().sum(-1)).exp()


def steep(X):
    return (X[:, 0] + 0.05).log() * (1 + X[:, 1]) + torch.sin(7 * X[:, 1])


def model(n=10, d=2, noise_level=0.05, **options):
    X, y, G = sample(n, d, f=steep)
    return DerivativeGP(X, y, grad=G + noise_level * normal(n, d), **options)


def with_kernel(kernel, **options):
    return model(covar_module=ScaleKernel(kernel), **options)


def points_for(model):
    return uniform(4, model.data.dim, seed=1)


MODELS = {
    "default": model,
    "exact": lambda: model(noise_level=0, noise="exact", warp=None),
    "stated": lambda: model(train_Yvar=1e-3, grad_var=1e-3),
    "asinh": lambda: model(warp="asinh", normalize="outputs"),
    "kumaraswamy": lambda: model(warp="kumaraswamy", normalize=False),
    "hessians": lambda: model(derivatives=observe(steep, uniform(2, 2, seed=2), hessian(2))),
    "iterative": lambda: model(solver="iterative"),
    "span": lambda: model(4, 7, noise_level=0),
    "wide": lambda: model(5, 700),
    "ensemble": lambda: MultiSubmodel(model(), 3),
    "trend": lambda: model(mean_module=Trend(1)),
    "rq": lambda: with_kernel(kernels.RQKernel(), mean_module=LinearMean(2)),
    "matern": lambda: with_kernel(kernels.MaternKernel(ard_num_dims=2), mean_module=ZeroMean()),
    "half-integer": lambda: with_kernel(HalfIntegerMaternKernel(3.5), warp="asinh"),
    "composed": lambda: with_kernel(
        kernels.PeriodicKernel() * kernels.RBFKernel(active_dims=[0])
        + kernels.LinearKernel()
        + kernels.PolynomialKernel(2) * kernels.ConstantKernel()
    ),
    "radial": lambda: with_kernel(Cauchy()),
    "smooth": lambda: with_kernel(Gaussian()),
    "warped": lambda: with_kernel(
        WarpedKernel(kernels.RBFKernel(), KumaraswamyWarp(uniform(9, 2)))
    ),
}
