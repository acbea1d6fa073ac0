"""The unfitted models whose fitted states, from each release, are in `saved`."""

import pandas as pd
import torch
from botorch.models.transforms import Log, Warp
from gpytorch import kernels
from gpytorch.kernels import ScaleKernel
from gpytorch.means import LinearMean, ZeroMean

from gpytorch_degp import (
    DerivativeGP,
    FieldGP,
    GeneralMaternKernel,
    HalfIntegerMaternKernel,
    KumaraswamyWarp,
    MultiOutputGP,
    MultiSubmodel,
    RadialKernel,
    SmoothKernel,
    Trend,
    VariationalDerivativeGP,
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


def of(f, n, d, spoil=lambda y, G: (y, G), **options):
    X, y, G = sample(n, d, f=f)
    y, G = spoil(y, G)
    return DerivativeGP(X, y, grad=G, **options)


def exponential(X):
    return torch.exp(5 * X[:, 0] * X[:, 1] - 4 * X[:, 2] + 2 * X[:, 1])


def separable(X):
    return torch.sin(9 * X + torch.arange(X.shape[-1])).sum(-1)


def ridge(X):
    a, b = ((X - 0.5) @ normal(X.shape[-1], 2) / 2).unbind(-1)
    return torch.sin(2 * a) * torch.cos(b) + b


def rippled(X):
    return 5 * (X - 0.4).square().sum(-1) + 0.02 * torch.sin(300 * X).prod(-1)


def wave(X):
    return torch.sin(3 * X[:, 0]) * torch.exp(X[:, 1]) + X[:, 2] ** 2


def with_faults(y, G):
    return y.index_fill(0, torch.tensor(3), -999), G * torch.tensor([1, 3, 1])


def metals():
    X, y, G = sample(12, 2)
    frame, size = pd.DataFrame(X.numpy(), columns=["a", "b"]), 1 + torch.arange(12) % 3
    frame["metal"] = pd.Categorical(["zinc", "iron", "tin"] * 4)
    return DerivativeGP(frame, pd.Series((size * y).numpy(), name="mass"), grad=size[:, None] * G)


MODELS_0_2 = {
    "output warp": lambda: of(exponential, 16, 3),
    "logarithm": lambda: of(exponential, 8, 3, output_warp="log"),
    "additive": lambda: of(separable, 14, 5),
    "subspace": lambda: of(ridge, 12, 6),
    "rough": lambda: of(rippled, 25, 2),
    "bowl": lambda: of(lambda X: X.square().sum(-1) + X[:, 0].sin(), 6, 20),
    "rescaled and dropped": lambda: of(wave, 22, 3, with_faults),
    "ignored": lambda: of(wave, 22, 3, lambda y, G: (y, G * torch.tensor([1, 0, 1]))),
    "categories": metals,
    "ensemble": lambda: MultiSubmodel(of(exponential, 16, 3), 3),
}


def curves(kind, count):
    X, y, G = sample(9, 2)
    rates = torch.linspace(0.2, 1, count, dtype=X.dtype)
    angles = y[:, None] * rates
    return kind(X, angles.sin(), grad=(angles.cos() * rates)[..., None] * G[:, None])


def with_growing_noise():
    X, y, G = sample(60, 2)
    size = 0.003 * (5 * X[:, :1]).exp()
    return DerivativeGP(X, y + size[:, 0] * normal(60), grad=G + 3 * size * normal(60, 2))


def with_odd_run(y, G):
    return y + 9 * (torch.arange(22) == 3), G + 40 * (torch.arange(22) == 3)[:, None]


MODELS_0_3 = {
    "average": lambda: of(steep, 12, 2),
    "varying noise": with_growing_noise,
    "odd run": lambda: of(wave, 22, 3, with_odd_run),
    "any nu": lambda: with_kernel(GeneralMaternKernel(3.2)),
    "transforms": lambda: of(
        exponential, 8, 3, input_transform=Warp(3, [0]), outcome_transform=Log()
    ),
    "outputs": lambda: curves(MultiOutputGP, 2),
    "field": lambda: curves(FieldGP, 20),
    "variational": lambda: VariationalDerivativeGP(inducing_points=uniform(4, 2)),
}
