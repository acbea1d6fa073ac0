"""GPyTorch's own gradient model, set up to be exact and as fast as it can be."""

from contextlib import ExitStack

import gpytorch
import torch
from torch import Tensor


class PeerGP(gpytorch.models.ExactGP):
    """`RBFKernelGrad` with one lengthscale per input, in float64, on standardised data."""

    def __init__(self, X: Tensor, y: Tensor, G: Tensor) -> None:
        d = X.shape[-1]
        likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(num_tasks=d + 1)
        super().__init__(X, torch.cat([(y - y.mean())[:, None], G], -1) / y.std(), likelihood)
        self.mean_module = gpytorch.means.ConstantMeanGrad()
        self.covar_module = gpytorch.kernels.ScaleKernel(
            gpytorch.kernels.RBFKernelGrad(ard_num_dims=d)
        )
        self.to(X)
        self.covar_module.base_kernel.lengthscale = 0.5 * d**0.5

    def forward(self, X: Tensor) -> gpytorch.distributions.MultitaskMultivariateNormal:
        return gpytorch.distributions.MultitaskMultivariateNormal(
            self.mean_module(X), self.covar_module(X)
        )

    def step(self) -> None:
        """One loss and gradient."""
        self.train().zero_grad()
        mll = gpytorch.mlls.ExactMarginalLogLikelihood(self.likelihood, self)
        with _cholesky():
            (-mll(self(*self.train_inputs), self.train_targets)).backward()

    @torch.no_grad()
    def predict(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The values' means and variances. The first call fills GPyTorch's caches."""
        with _cholesky(), gpytorch.settings.fast_pred_var():
            posterior = self.eval()(X)
            return posterior.mean[:, 0], posterior.variance[:, 0]


def _cholesky() -> ExitStack:
    stack = ExitStack()
    stack.enter_context(gpytorch.settings.max_cholesky_size(10**6))
    stack.enter_context(gpytorch.settings.fast_computations(False, False, False))
    return stack
