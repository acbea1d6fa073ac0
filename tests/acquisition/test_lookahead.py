"""The acquisition functions that expect derivatives from the next evaluation."""

import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, qKnowledgeGradient
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler

from gpytorch_degp import DerivativeGP, Directional, Observed, Partial, gradient
from gpytorch_degp.acquisition import (
    most_uncertain_direction,
    qDerivativeKnowledgeGradient,
    qDerivativeVarianceReduction,
)

from ..helpers import (
    close,
    normal,
    plain_fit,
    raw_model,
    sample,
    tensor,
    uniform,
    well_conditioned,
)


@pytest.mark.parametrize(
    ("kind", "expected"), [(qDerivativeKnowledgeGradient, 0.48394), (qKnowledgeGradient, 0)]
)
def test_measuring_at_zero_to_choose_between_minus_one_and_one(kind, expected):
    model, count = raw_model([[100.0]], [0.0]), 4096
    sampler = SobolQMCNormalSampler(torch.Size([count]), seed=0)
    acquisition = kind(model, count, sampler)
    X = torch.cat([tensor([[0.0]]), torch.ones(count, 1)]).requires_grad_()
    # The slope of a fantasy's mean at the midpoint says which side is better.
    X.data[1:] = 0
    X.data[1:] = torch.where(torch.autograd.grad(acquisition(X).sum(), X)[0][1:] > 0, 1, -1)
    close(acquisition(X), [expected], atol=1e-3)


@pytest.mark.parametrize("operators", [None, [Partial(1)], [Directional([0.6, 0.8])]])
def test_variance_reduction_is_that_of_a_model_given_the_data(operators):
    model, targets, X = well_conditioned(), uniform(30, 2, seed=1), uniform(3, 2, 2, seed=2)
    reduction = qDerivativeVarianceReduction(model, targets, operators)(X)
    for points, actual in zip(X, reduction, strict=True):
        data = [Observed(operator, points, [0, 0]) for operator in operators or gradient(2)]
        after = model.condition_on_observations(points, [0, 0], derivatives=data)
        close(
            actual, (model.posterior(targets).variance - after.posterior(targets).variance).mean()
        )


def test_the_knowledge_gradient_has_stock_features():
    model, bounds = well_conditioned(), tensor([[0, 0], [1, 1]])
    acquisition = qDerivativeKnowledgeGradient(
        model, num_fantasies=4, current_value=tensor(1.0), operators=Partial(0)
    )
    options = {"num_restarts": 2, "raw_samples": 16}
    value = acquisition.evaluate(uniform(2, 1, 2), bounds=bounds, **options)
    assert value.shape == (2,) and (value + 1 > model.train_targets.max()).all()


@pytest.mark.parametrize("kind", ["full", "ensemble"])
def test_no_ray_is_less_certain_than_the_most_uncertain_one(kind):
    model, X = well_conditioned(kind, d=3), uniform(4, 3, seed=1)
    rays = most_uncertain_direction(model, X)
    close(rays.norm(dim=-1), [1] * 4)
    close(most_uncertain_direction(model, X[0]), rays[0])
    others = [Directional(ray / ray.norm()) for ray in normal(50, 3)]
    variance = model.posterior(X, operators=[Directional(rays), *others]).variance
    assert (variance.argmax(-1) == 0).all()


def test_a_loop_with_warm_starts_finds_the_optimum():
    def bowl(X):
        return -(X - 0.3).square().sum(-1) + 0.1 * torch.sin(5 * X[..., 0])

    X, model, bounds = sample(4, 2)[0], None, tensor([[0, 0], [1, 1]])
    for _ in range(5):
        X = X.requires_grad_()
        y = bowl(X)
        earlier, model = model, DerivativeGP(X, y, grad=torch.autograd.grad(y.sum(), X)[0])
        plain_fit(model, start_from=earlier)
        acquisition = LogExpectedImprovement(model, y.max().detach())
        X = torch.cat([X.detach(), optimize_acqf(acquisition, bounds, 1, 4, 128)[0]])
    assert bowl(X).max() > bowl(uniform(20000, 2)).max() - 1e-4
