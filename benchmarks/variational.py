"""Minibatch training on SMT's 42,039 airfoils, beside GPyTorch's SVGP on the values alone.

Both have the same optimiser and time, in float32.
"""

import itertools
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

import torch
from gpytorch import kernels, likelihoods, means, mlls, models, optim, variational
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from gpytorch_degp import VariationalDerivativeGP

from .data_files import airfoils, split

TESTED = 2000
Result = tuple[Tensor, Tensor, Tensor, int]  # the mean, its variance, the noise's, and the steps


class SVGP(models.ApproximateGP):
    def __init__(self, Z: Tensor, natural: bool) -> None:
        kinds = (
            variational.CholeskyVariationalDistribution,
            variational.NaturalVariationalDistribution,
        )
        super().__init__(variational.VariationalStrategy(self, Z, kinds[natural](len(Z))))
        self.mean_module = means.ConstantMean()
        self.covar_module = kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=Z.shape[-1]))

    def forward(self, X: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(X), self.covar_module(X))


def train(
    mll: mlls.VariationalELBO,
    loss: Callable[[Tensor], Tensor],
    n: int,
    batch: int,
    arguments: Namespace,
) -> int:
    """With rates that fall to zero over the time. Gives the number of steps."""
    model, start = mll.model, time.perf_counter()
    own = [*model.hyperparameters(), *mll.likelihood.parameters()]
    rates = arguments.rate, 0.1 if arguments.natural else arguments.rate
    kind = (lambda p: optim.NGD(p, mll.num_data)) if arguments.natural else torch.optim.Adam
    optimisers = torch.optim.Adam(own), kind(model.variational_parameters())
    for step in itertools.count():
        if (left := 1 - (time.perf_counter() - start) / arguments.seconds) <= 0:
            return step
        mll.zero_grad()
        loss(torch.randint(n, (batch,))).backward()
        for optimiser, rate in zip(optimisers, rates, strict=True):
            optimiser.param_groups[0]["lr"] = rate * left
            optimiser.step()


def ours(X: Tensor, y: Tensor, G: Tensor, test: Tensor, arguments: Namespace) -> Result:
    model = VariationalDerivativeGP(X[: (arguments.inducing or 96) // 3], natural=arguments.natural)
    mll = mlls.VariationalELBO(likelihoods.GaussianLikelihood(), model, y.numel() + G.numel()).to(X)
    steps = train(mll, lambda i: -mll(*model.minibatch(X[i], y[i], G[i])), len(X), 64, arguments)
    found = model.posterior(test)
    return found.mean[:, 0], found.variance[:, 0], mll.likelihood.noise * model.y_std**2, steps


def peer(X: Tensor, y: Tensor, G: Tensor, test: Tensor, arguments: Namespace) -> Result:
    (lower, upper), (std, mean) = X.aminmax(dim=0), torch.std_mean(y)
    X, y, test = (X - lower) / (upper - lower), (y - mean) / std, (test - lower) / (upper - lower)
    model = SVGP(X[: arguments.inducing or 384], arguments.natural)
    mll = mlls.VariationalELBO(likelihoods.GaussianLikelihood(), model, len(y)).to(X)
    steps = train(mll, lambda i: -mll(model(X[i]), y[i]), len(X), 1024, arguments)
    with torch.no_grad():
        found = model.eval()(test)
        return (
            mean + std * found.mean,
            std**2 * found.variance,
            std**2 * mll.likelihood.noise,
            steps,
        )


def main() -> None:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["ours", "peer"])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rate", type=float, default=0.02)
    parser.add_argument("--inducing", type=int, help="the number of inducing variables")
    parser.add_argument("--natural", action="store_true")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    data = split(airfoils(), 42_039 - TESTED, arguments.seed, TESTED)
    *given, truth = (part.float().to(arguments.device) for part in data)
    print("| Model | RMSE/std | Coverage | Without the noise | Steps |")
    for name in arguments.models:
        torch.manual_seed(arguments.seed)
        mean, variance, noise, steps = {"ours": ours, "peer": peer}[name](*given, arguments)
        squares = (mean - truth).square()
        error = squares.mean().sqrt() / truth.std()
        shares = [(squares < 1.96**2 * v).float().mean() for v in (variance + noise, variance)]
        print(f"| {name} | {error:.3f} | {shares[0]:.0%} | {shares[1]:.0%} | {steps} |", flush=True)


if __name__ == "__main__":
    main()
