"""Run by each rank of `test_ranks`, and by the test itself in one process."""

import sys

import pytest
import torch

from gpytorch_degp import DerivativeGP, MultiSubmodel, Partial, Trend, leave_one_out
from gpytorch_degp.inference.vecchia import method as vecchia
from gpytorch_degp.solvers import cholesky
from tests.helpers import VALUE, moments, plain_fit, sample, uniform


def results(distributed):
    X, y, G = sample(12, 2, f=lambda X: torch.sin(7 * X).prod(-1))
    model = DerivativeGP(X, y, grad=G, mean_module=Trend(0), warp=None)
    model.covar_module.base_kernel.lengthscale = 0.15  # well conditioned, so rounding is small
    found = {}
    for groups in 1, 3:  # one group leaves a rank with nothing
        ensemble, X = MultiSubmodel(model, groups, distributed=distributed), uniform(4, 2, seed=1)
        loss = ensemble.loss()
        posterior = ensemble.posterior(X.requires_grad_(), operators=[VALUE, Partial(1)])
        found[groups] = [
            loss,
            *torch.autograd.grad(loss, list(model.covar_module.parameters())),
            posterior.mean,
            posterior.distribution.covariance_matrix,
            *torch.autograd.grad(posterior.variance.sum(), X),
        ]
    found |= neighbour_results(distributed)
    plain_fit(ensemble, starts=1)
    found["fitted"] = [ensemble.posterior(X).mean, ensemble.posterior(X).variance]
    return found, len(ensemble.given_likelihood.partition.groups)


def neighbour_results(distributed):
    found, X = {}, uniform(3, 2, seed=1).requires_grad_()
    for patches in 1, 5:  # one patch leaves a rank with nothing, as does one point
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(vecchia, "PATCHES", (patches, patches))
            points, y, G = sample(1200, 2, f=lambda X: torch.sin(70 * X).prod(-1))
            options = {"solver": "vecchia", "neighbours": 6, "distributed": distributed}
            model = DerivativeGP(points, y, grad=G, mean_module=Trend(0), warp=None, **options)
        model.covar_module.base_kernel.lengthscale = 0.02
        loss, posterior = model.loss(), model.posterior(X[:patches])
        found[f"{patches} patches"] = [
            loss,
            *torch.autograd.grad(loss, list(model.covar_module.parameters())),
            posterior.mean,
            posterior.distribution.covariance_matrix,
            *torch.autograd.grad(posterior.variance.sum(), X),
            leave_one_out(model).mean,
        ]
    plain_fit(model, starts=1)
    return found | {"fitted patches": [moments(model, X.detach())]}


def fail_together():
    """Only the second rank's factorisation fails, and the first must hear of it."""
    X, y, G = sample(8, 2)
    ensemble = MultiSubmodel(DerivativeGP(X, y, grad=G), 2, distributed=True)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(torch.linalg.LinAlgError):
        if torch.distributed.get_rank():
            patch.setattr(cholesky, "MAX_NUGGET", 0)
        ensemble.loss()


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    fail_together()
    torch.save(results(distributed=True), f"{sys.argv[1]}/{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()
