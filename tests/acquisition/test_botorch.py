"""One conformance suite: stock BoTorch on each model, with no adapters."""

import pytest
import torch
from botorch import acquisition as stock
from botorch.acquisition.max_value_entropy_search import qLowerBoundMaxValueEntropy
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.acquisition.objective import GenericMCObjective, ScalarizedPosteriorTransform
from botorch.fit import fit_gpytorch_mll
from botorch.generation import MaxPosteriorSampling
from botorch.models import ModelListGP
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood, SumMarginalLogLikelihood
from scipy import stats

from gpytorch_degp.acquisition import qDerivativeKnowledgeGradient, qDerivativeVarianceReduction

from ..helpers import KINDS, build, close, quiet_fit, sample, tensor, uniform, well_conditioned

pytestmark = pytest.mark.filterwarnings("ignore::botorch.exceptions.OptimizationWarning")

BOUNDS = tensor([[0, 0], [1, 1]])


def sampler(count=32):
    return SobolQMCNormalSampler(torch.Size([count]), seed=0)


def best(model):
    return model.train_targets.max()


ANALYTIC = {
    "LogEI": lambda m: stock.LogExpectedImprovement(m, best(m)),
    "UCB": lambda m: stock.UpperConfidenceBound(m, 4.0),
    "PI": lambda m: stock.ProbabilityOfImprovement(m, best(m) - 0.5),
}
BATCHED = {
    "qLogEI": lambda m, **k: stock.qLogExpectedImprovement(m, best(m), sampler(), **k),
    "qLogNEI": lambda m, **k: stock.qLogNoisyExpectedImprovement(
        m, m.train_inputs[0], sampler(), prune_baseline=True, cache_root=True, **k
    ),
    "GIBBON": lambda m, **k: qLowerBoundMaxValueEntropy(m, uniform(50, 2, seed=5), **k),
}
LOOKAHEAD = {
    "qKG": lambda m, **k: stock.qKnowledgeGradient(m, 4, sampler(4), **k),
    "qMES": lambda m, **k: stock.qMaxValueEntropy(m, uniform(50, 2, seed=5), 4, 4, 16, **k),
    "qNIPV": lambda m, **k: stock.qNegIntegratedPosteriorVariance(m, uniform(20, 2, seed=5), **k),
    "d-KG": lambda m, **k: qDerivativeKnowledgeGradient(m, 4, sampler(4), **k),
    "d-variance": lambda m, **k: qDerivativeVarianceReduction(m, uniform(20, 2, seed=5), **k),
}
ALL = ANALYTIC | BATCHED | LOOKAHEAD
SUPPORTED = [(kind, name) for kind in ("full", "ensemble") for name in ALL]


def optimise(acquisition, q=1, **options):
    X, value = optimize_acqf(acquisition, BOUNDS, q, 2, 16, {"maxiter": 8}, **options)
    assert X.shape == (q, 2) and (X >= 0).all() and (X <= 1).all() and value.isfinite().all()
    return X


@pytest.mark.parametrize(("kind", "name"), SUPPORTED)
def test_optimises_with_batches_and_pending_points(kind, name):
    model = well_conditioned(kind)
    if name in ANALYTIC:
        optimise(ALL[name](model))
    else:
        acquisition = ALL[name](model, X_pending=uniform(2, 2, seed=7))
        X = optimise(acquisition, 2, sequential=name in ("GIBBON", "qMES"))
        assert X[0].dist(X[1]) > 0


@pytest.mark.parametrize(("kind", "name"), SUPPORTED)
def test_gradients_agree_with_finite_differences(kind, name):
    acquisition = ALL[name](well_conditioned(kind))
    q = 6 if "KG" in name else 1 if name in (*ANALYTIC, "GIBBON", "qMES") else 2
    X = uniform(2, q, 2, seed=3).requires_grad_()
    assert torch.autograd.gradcheck(acquisition, X, eps=1e-5, atol=1e-5, rtol=1e-3)


@KINDS
def test_log_ei_is_the_closed_form(kind):
    model, X = well_conditioned(kind), uniform(5, 2, seed=3)
    posterior = model.posterior(X)
    std = posterior.variance[:, 0].sqrt()
    z = ((posterior.mean[:, 0] - best(model)) / std).numpy()
    expected = std * tensor(z * stats.norm.cdf(z) + stats.norm.pdf(z))
    close(ANALYTIC["LogEI"](model)(X[:, None]).exp(), expected, rtol=1e-6)


@KINDS
def test_noisy_ei_is_the_same_with_a_cached_root(kind):
    X, y, G = sample(9, 2)
    model, candidates = build(kind, X, y, 0.05, grad=G), uniform(4, 2, 2, seed=3)
    cached, plain = (
        stock.qLogNoisyExpectedImprovement(model, X, sampler(4096), cache_root=cache)(candidates)
        for cache in (True, False)
    )
    close(cached.exp(), plain.exp(), atol=2e-3, rtol=0.05)


@KINDS
def test_thompson_sampling_picks_likely_maxima(kind):
    model, X = well_conditioned(kind, n=30), uniform(100, 2, seed=3)
    chosen = MaxPosteriorSampling(model, replacement=False)(X, num_samples=3)
    assert model.posterior(chosen).mean.min() > model.posterior(X).mean.quantile(0.7)


@KINDS
def test_posterior_transforms(kind):
    model, X = well_conditioned(kind), uniform(4, 1, 2, seed=3)
    transform = ScalarizedPosteriorTransform(tensor([-2.0]), offset=1.0)
    plain, changed = model.posterior(X), model.posterior(X, posterior_transform=transform)
    close(changed.mean, 1 - 2 * plain.mean)
    close(changed.variance, 4 * plain.variance)
    optimise(stock.LogExpectedImprovement(model, 0.0, posterior_transform=transform))


@KINDS
def test_fit_gpytorch_mll_is_fit(kind):
    X, y, G = sample(6, 2)
    alone, in_list, ours = (
        build(kind, X, y, grad=G, warp=None, covar_module=ScaleKernel(RBFKernel()))
        for _ in range(3)
    )
    fit_gpytorch_mll(ExactMarginalLogLikelihood(alone.likelihood, alone))
    models = ModelListGP(in_list)
    fit_gpytorch_mll(SumMarginalLogLikelihood(models.likelihood, models))
    quiet_fit(ours)
    close(alone.loss(), ours.loss())
    close(in_list.loss(), ours.loss())


@KINDS
def test_the_stock_loss_does_not_train_on_values_alone(kind):
    model = well_conditioned(kind).train()
    with pytest.raises(RuntimeError, match=r"model\.loss"):
        model(*model.train_inputs)


def two_outputs(kind):
    X, y, G = sample(9, 2, f=lambda X: X[:, 0] - 0.3)
    return ModelListGP(well_conditioned(kind), build(kind, X, y, grad=G)), X


@KINDS
def test_outcome_constraints(kind):
    models, X = two_outputs(kind)
    first = GenericMCObjective(lambda Y, X=None: Y[..., 0])
    acquisition = stock.qLogNoisyExpectedImprovement(
        models, X, sampler(), first, constraints=[lambda Y: Y[..., 1]]
    )
    assert optimise(acquisition)[0, 0] < 0.35


@KINDS
def test_hypervolume_improvement(kind):
    models, X = two_outputs(kind)
    acquisition = qLogNoisyExpectedHypervolumeImprovement(models, [-1.0, -1.0], X, sampler(8))
    assert acquisition(optimise(acquisition, 2)) > acquisition(X[:2])


@KINDS
def test_float32_candidates(kind):
    X, y, G = (part.float() for part in sample(9, 2))
    model = build(kind, X, y, grad=G)
    for name in "LogEI", "qLogEI", "qLogNEI":
        x, value = optimize_acqf(ALL[name](model), BOUNDS.float(), 1, 2, 16, {"maxiter": 5})
        assert x.dtype == torch.float32 and value.isfinite()
