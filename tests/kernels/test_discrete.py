"""Categories, fidelities, and stock kernels on columns that are never differentiated."""

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, qMultiFidelityKnowledgeGradient
from botorch.acquisition.cost_aware import InverseCostWeightedUtility
from botorch.acquisition.utils import project_to_target_fidelity
from botorch.models.cost import AffineFidelityCostModel
from botorch.models.kernels import CategoricalKernel
from botorch.optim import optimize_acqf_mixed
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch import kernels

from benchmarks import knowledge
from gpytorch_degp import DerivativeGP, Directional, Observed, Partial, check_gradients
from gpytorch_degp.operators.rows import rows_for

from ..helpers import (
    VALUE,
    autograd_covariance,
    close,
    moments,
    normal,
    plain_fit,
    quiet_fit,
    rbf,
    sample,
    tensor,
    uniform,
)

OPERATORS = [VALUE, Partial(0), Partial(0, 1)]
BOUNDS = tensor([[0, 0, 0], [1, 1, 2]])


def data(n=9, levels=3):
    X, y, G = sample(n, 2)
    codes = torch.arange(n) % levels
    return knowledge.beside(X, codes), (1 + codes) * y, (1 + codes)[:, None] * G


def test_the_covariance_agrees_with_its_formula():
    X = knowledge.beside(data(6)[0], tensor([0, 0, 1, 1, 5, 5]))
    model = DerivativeGP(X, X[:, 0], cat_dims=[2], fidelity_dim=3, normalize=False)
    for seed, parameter in enumerate(model.parameters()):
        parameter.data += 0.3 * normal(*parameter.shape, seed=seed)
    discrete, kernel = model.discrete.requires_grad_(False), model.covar_module
    category, fidelity = discrete.columns
    W = category.loadings.sinh()
    S = W @ W.mT + category.log_private.exp() ** 2 * torch.eye(3)
    S, own = S / S.diagonal().mean(), category.log_own.exp() ** 2 * torch.eye(3)
    (r1, r2), (v1, v2) = fidelity.ratios.sinh(), fidelity.log_own.exp()
    main, steps = tensor([1, r1, r1 * r2]), tensor([[0, 0], [v1, 0], [r2 * v1, v2]])
    lengths, span = kernel.base_kernel.lengthscale[0, :2].tolist(), model.scaling.span[:2]

    def formula(a, b):
        (i, j), (k, m) = ((int(x[2].item()), [0, 1, 5].index(x[3].item())) for x in (a, b))
        a, b, share = a[:2], b[:2], discrete.logit[0].sigmoid()
        u, v = ((x - X[:, :2].amin(0)) / span - 0.5 for x in (a, b))
        rest = rbf((discrete.log_lengthscale.exp() * span).tolist())(a, b)
        rest = share * rest + (1 - share) * (1 + u @ v) ** 2
        weight = own[i, k] * main[j] * main[m] + S[i, k] * (steps[j] @ steps[m])
        return kernel.outputscale * (
            S[i, k] * main[j] * main[m] * rbf(lengths)(a, b) + weight * rest
        )

    points, covariance = X[[0, 2, 4]], model.prior.covariance
    expected, rows = (
        autograd_covariance(formula, *(points, OPERATORS) * 2),
        rows_for(points, OPERATORS),
    )
    close(covariance.matrix(rows, rows), expected)
    close(covariance.diagonal(rows), expected.diagonal())


@pytest.mark.parametrize(
    ("problem", "seed", "gain"),
    [
        (knowledge.categories, 0, 2),
        (knowledge.fidelities, 0, 30),
        (knowledge.fidelities, 4, 30),  # the values alone match its four held-out runs, by chance
    ],
)
def test_levels_learn_from_each_other(problem, seed, gain):
    error, coverage, without = problem(seed)
    assert error < without / gain and coverage >= 0.8


def test_gradients_along_a_code_are_ignored_and_codes_have_no_order():
    X, y, G = data()
    expected = moments(DerivativeGP(X, y, grad=G, cat_dims=[2]), X / tensor([2, 2, 1]), OPERATORS)
    X[:, 2] = tensor([-7, 1000, 2000])[X[:, 2].long()]
    model = DerivativeGP(X, y, grad=knowledge.beside(G, 99), cat_dims=-1)
    close(moments(model, X / tensor([2, 2, 1]), OPERATORS), expected, 1e-7)
    assert not model.predict(X, Partial(2)).any() and "categories: x2 (3 levels)" in repr(model)


def test_a_frame_with_names():
    X, y, G = data()
    frame = pd.DataFrame(X[:, :2].numpy(), columns=["a", "b"])
    frame.insert(1, "metal", pd.Categorical(["zinc", "iron", "tin"] * 3))
    slope = Observed(Partial(0), frame.iloc[[2]].astype({"metal": str}).assign(a=0.5), [3.0])
    slopes = pd.DataFrame(G.numpy(), columns=["dy/da", "dy/db"]).iloc[:, ::-1]
    model = DerivativeGP(frame, y, grad=slopes, derivatives=[slope])
    shuffled = frame.astype({"metal": object})[["metal", "b", "a"]]
    found = model.predict(shuffled, [VALUE, Partial(0), Partial(2)])
    np.testing.assert_allclose(found, torch.column_stack([y, G]), atol=1e-5)
    assert model.predict(frame.iloc[2].replace(frame.a[2], 0.5), Partial(0)) == pytest.approx(3)
    with pytest.raises(ValueError, match="'gold', which is no category"):
        model.predict(shuffled.assign(metal="gold"))


def test_errors():
    X, y, G = data()
    model = DerivativeGP(X, y, grad=G, cat_dims=[2])
    with pytest.raises(ValueError, match="code 3, which is no category"):
        model.predict([0.5, 0.5, 3])
    with pytest.raises(ValueError, match="code 3, which is no category"):
        model.condition_on_observations([[0.5, 0.5, 3]], [1])
    with pytest.raises(ValueError, match="differentiates along one of the columns"):
        DerivativeGP(X, y, cat_dims=[2], derivatives=[Observed(Directional([1, 0, 1]), X, y)])
    with pytest.raises(ValueError, match="cat_dims has 3; expected a column number below 3"):
        DerivativeGP(X, y, cat_dims=[3])
    with pytest.raises(ValueError, match="one level"):
        DerivativeGP(*data(levels=1)[:2], fidelity_dim=2)


def test_a_refit_takes_a_new_category():
    X, y, G = data()
    old = X[:, 2] < 2
    earlier = DerivativeGP(X[old], y[old], grad=G[old], cat_dims=[2], warp=None, output_warp=None)
    model = DerivativeGP(X, y, grad=G, cat_dims=[2], warp=None, output_warp=None)
    assert not plain_fit(model, start_from=earlier).noise


def test_a_wrong_gradient_is_found_among_categories():
    X, y, G = data(16, 2)
    G[:, 0] *= -1
    assert check_gradients(DerivativeGP(X, y, grad=G, cat_dims=[2])).inputs == [0]


def test_pathwise_samples():
    X, y, G = data()
    model, test = DerivativeGP(X, y, grad=G, cat_dims=[2]), X[:3] + tensor([0.2, -0.3, 0])
    model.covar_module.base_kernel.lengthscale = 0.3
    paths, (mean, std) = draw_matheron_paths(model, torch.Size([1000]))(test), moments(model, test)
    close((paths.mean(0) - mean[:, 0]) / std[:, 0], [0, 0, 0], 0.15)
    close(paths.std(0) / std[:, 0], [1, 1, 1], 0.2)


@pytest.mark.filterwarnings("ignore::botorch.exceptions.OptimizationWarning")
def test_botorch_chooses_a_category_and_a_fidelity():
    X, y, G = data()
    model, levels = DerivativeGP(X, y, grad=G, fidelity_dim=2), [{2: 0.0}, {2: 2.0}]
    cost = InverseCostWeightedUtility(AffineFidelityCostModel({2: 1.0}, fixed_cost=1.0))
    acquisitions = [
        LogExpectedImprovement(DerivativeGP(X, y, grad=G, cat_dims=[2]), y.max()),
        qMultiFidelityKnowledgeGradient(
            model,
            num_fantasies=4,
            current_value=y.max(),
            cost_aware_utility=cost,
            project=lambda X: project_to_target_fidelity(X, {2: 2.0}, d=3),
        ),
    ]
    options = {"maxiter": 3, "num_inner_restarts": 1, "raw_inner_samples": 4}
    for acquisition in acquisitions:
        x, value = optimize_acqf_mixed(acquisition, BOUNDS, 1, 2, levels, 8, options)
        assert x[0, 2] in (0, 2) and value.isfinite()


@pytest.mark.parametrize(
    "on_codes",
    [
        lambda: kernels.IndexKernel(3, active_dims=[2]),
        lambda: kernels.MaternKernel(0.5, active_dims=[2]),
        lambda: kernels.ScaleKernel(CategoricalKernel(active_dims=[2])),
    ],
)
def test_any_stock_kernel_where_nothing_is_differentiated(on_codes):
    (X, y, G), other = data(), on_codes().double()
    kernel = kernels.RBFKernel(active_dims=[0, 1]) * other
    model = DerivativeGP(X, y, grad=knowledge.beside(G, torch.nan), covar_module=kernel)
    points = knowledge.beside(uniform(3, 2), tensor([0, 1, 2]))
    scaled, rows = model.scaling(rows_for(points, [VALUE])).X, rows_for(points, OPERATORS)
    lengths = (kernel.kernels[0].lengthscale[0] * model.scaling.span[:2]).tolist()
    plain = autograd_covariance(rbf(lengths), *(points[:, :2], OPERATORS) * 2)
    expected = plain * other(scaled).to_dense().kron(torch.ones(3, 3))
    close(model.prior.covariance.matrix(rows, rows), expected)
    close(model.prior.covariance.diagonal(rows), expected.diagonal())
    quiet_fit(model)
    close(tensor(model.predict(X, Partial(1)))[:, 0], G[:, 1], 1e-2)
    with pytest.raises(ValueError, match=r"cannot be differentiated|no derivative"):
        model.predict(X, Partial(2))
