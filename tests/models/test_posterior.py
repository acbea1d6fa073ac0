"""What both models promise about their posteriors."""

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel
from gpytorch.means import LinearMean

from gpytorch_degp import (
    DerivativeGP,
    Directional,
    Observed,
    Partial,
    Trend,
    WarpedKernel,
    gradient,
)
from gpytorch_degp.inference.gaussian import Gaussian

from ..helpers import (
    KINDS,
    VALUE,
    autograd_covariance,
    build,
    close,
    mean_derivative,
    normal,
    plain_fit,
    raw_model,
    rbf,
    rmse,
    sample,
    scaled,
    tensor,
    uniform,
    well_conditioned,
    with_lengthscale,
)

OPERATORS = [VALUE, Partial(1), Directional(normal(3, 2), [1.0, 2.0])]
X_TEST = uniform(3, 2, seed=5)


def test_any_mix_of_data_matches_the_textbook_formula():
    sets = [
        (uniform(3, 2), VALUE, 0.01),
        (uniform(3, 2), Partial(0), 0.0),
        (uniform(2, 2, seed=1), Directional(normal(2, 2)), 0.2),
        (uniform(2, 2, seed=2), Directional([2.0, 0.0], [1.0, -1.0]), 0.3),
        (uniform(1, 2, seed=3), Partial(0, 1, 1), 0.0),
    ]
    data = [Observed(op, X, normal(len(X), seed=i), var) for i, (X, op, var) in enumerate(sets)]
    model = raw_model(data[0].X, data[0].values, 0.01, derivatives=data[1:], lengthscale=0.6)

    def against_data(X, operators):
        parts = [autograd_covariance(rbf(0.6), X, operators, o.X, [o.operator]) for o in data]
        return torch.cat(parts, -1)

    K = torch.cat([against_data(o.X, [o.operator]) for o in data])
    K = K + torch.cat([o.var for o in data]).diag()
    cross, y = against_data(X_TEST, OPERATORS), torch.cat([o.values for o in data])
    prior = autograd_covariance(rbf(0.6), X_TEST, OPERATORS, X_TEST, OPERATORS)
    posterior = model.posterior(X_TEST, operators=OPERATORS)
    close(posterior.mean.flatten(), cross @ K.inverse() @ y, 1e-8)
    close(posterior.distribution.covariance_matrix, prior - cross @ K.inverse() @ cross.mT, 1e-8)
    # The loss is that of unit rays, so a ray's length enters as a change of variables.
    lengths = normal(2, 2).norm(dim=-1).log().sum() + 2 * tensor(8**0.5).log()
    density = torch.distributions.MultivariateNormal(0 * y, K).log_prob(y)
    close(model.loss(), -density - lengths, 1e-7)


def test_scaling_follows_the_chain_rule():
    X, y, G = sample(6, 2)
    X = X * tensor([100, 0.01]) + 7
    data = [Observed(Directional(normal(6, 2), [1, 2]), X, normal(6, seed=1), var=3.0)]
    options = {"grad": G, "grad_var": [[0.1, 20]], "derivatives": data}
    model = build("full", X, y, 0.02, **options)
    model.covar_module.base_kernel.lengthscale = tensor(0.4)
    kernel = scaled(
        with_lengthscale(RBFKernel(ard_num_dims=2), (X.amax(0) - X.amin(0)).mul(0.4).tolist()),
        y.var().item(),
    )
    raw = raw_model(X, y - y.mean(), 0.02, covar_module=kernel, **options)
    ours, plain = (m.posterior(X[:3] + 1e-3, operators=OPERATORS) for m in (model, raw))
    close(ours.mean, plain.mean + tensor([1, 0, 0]) * y.mean(), rtol=1e-7)
    close(ours.variance, plain.variance, rtol=1e-7)


@KINDS
@pytest.mark.parametrize(
    "options", [{}, {"warp": "asinh"}, {"warp": "kumaraswamy"}, {"mean_module": Trend(1)}]
)
def test_predicted_derivatives_are_those_of_the_surface(kind, options):
    model = well_conditioned(kind, **options)
    for parameter in model.warp.parameters():
        parameter.data += 0.7
    for operator in [*OPERATORS, Partial(0, 0, 1)]:
        predicted = model.posterior(X_TEST, operators=operator).mean[:, 0]
        close(predicted, mean_derivative(model, X_TEST, operator), 1e-7, 1e-7)

    def moments(X):
        posterior = model.posterior(X, operators=[VALUE, Partial(0)])
        return posterior.mean, posterior.variance.sqrt()

    assert torch.autograd.gradcheck(moments, X_TEST.clone().requires_grad_(), atol=1e-4)
    step = tensor([[1e-4, 0], [-1e-4, 0]])
    joint = model.posterior(X_TEST[0] + step).distribution.covariance_matrix
    difference = tensor([1, -1]) / 2e-4
    slope = model.posterior(X_TEST[:1], operators=Partial(0)).variance[0, 0]
    close(difference @ joint @ difference, slope, 1e-5, 1e-3)


@KINDS
def test_shapes_samples_and_quantiles(kind):
    model, X = well_conditioned(kind), 2 * uniform(2, 4, 3, 2, seed=1)
    posterior = model.posterior(X, operators=OPERATORS)
    assert posterior.mean.shape == posterior.variance.shape == (2, 4, 3, 3)
    single = model.posterior(X[1, 2], operators=OPERATORS)
    close(posterior.mean[1, 2], single.mean)
    close(posterior.distribution.covariance_matrix[1, 2], single.distribution.covariance_matrix)
    close(posterior.distribution.variance, posterior.variance)
    z = (single.rsample(torch.Size([4000])) - single.mean) / single.variance.sqrt()
    assert z.mean(0).abs().max() < 0.1 and (z.std(0) - 1).abs().max() < 0.1
    upper = single.mean + 1.959964 * single.variance.sqrt()
    close(single.quantile(torch.tensor(0.975)), upper, rtol=1e-5)
    assert single.quantile(tensor([0.1, 0.5])).shape == (2, 3, 3)
    assert model.posterior(X[0, 0, :0]).variance.shape == (0, 1)
    assert not posterior.mean.requires_grad


@KINDS
def test_pieces_give_the_result_of_one_pass(kind, monkeypatch):
    model = well_conditioned(kind)
    whole = model.posterior(X_TEST, operators=OPERATORS).distribution
    monkeypatch.setattr("gpytorch_degp.inference.kriging.piece_size", lambda *_: 2)
    pieces = model.posterior(X_TEST, operators=OPERATORS)
    close(pieces.mean, whole.mean)
    close(pieces.variance, whole.variance)


@pytest.mark.parametrize("size", ["gaussian.Gaussian._rows_at_once", "written_out.piece_size"])
def test_values_in_pieces_are_those_of_one_pass(size, monkeypatch):
    X, y, G = sample(12, 2)
    plain_fit(model := DerivativeGP(X, y, grad=G))
    assert model.process().rounding  # so that the mean is smoothed
    whole = model.predict(X_TEST, return_std=True)
    monkeypatch.setattr(f"gpytorch_degp.inference.{size}", lambda *_: 2)
    pieces = model.predict(X_TEST, return_std=True)
    close(torch.tensor(np.stack(pieces)), torch.tensor(np.stack(whole)), atol=1e-6)


@KINDS
def test_only_what_is_asked_for_is_computed(kind, monkeypatch):
    model = well_conditioned(kind)
    monkeypatch.delattr(Gaussian, "covariance")
    assert (model.posterior(X_TEST).variance > 0).all()
    monkeypatch.setattr(type(model.process().base), "explained", None)
    assert model.posterior(X_TEST).mean.isfinite().all()


def test_a_joint_sample_past_the_memory_is_refused_with_advice(monkeypatch):
    monkeypatch.setattr("gpytorch_degp.solvers.memory.free_bytes", lambda device: 2**34)
    with pytest.raises(MemoryError, match=r"40,000 rows.*draw_matheron_paths"):
        well_conditioned().posterior(uniform(40_000, 2)).rsample()


def test_a_joint_covariance_in_pieces_is_the_whole_one(monkeypatch):
    model, operators = well_conditioned(), [*OPERATORS, Partial(0) - Partial(1)]
    whole = model.posterior(X_TEST, operators=operators).distribution.covariance_matrix
    monkeypatch.setattr("gpytorch_degp.inference.gaussian.piece_size", lambda *_: 3)
    close(model.posterior(X_TEST, operators=operators).distribution.covariance_matrix, whole)


@KINDS
def test_tiny_variances_have_no_floor(kind):
    X, y, G = sample(8, 2)
    plain, tiny = (build(kind, X, s * y, grad=s * G).posterior(X_TEST) for s in (1, 1e-12))
    close(tiny.distribution.variance * 1e24, plain.variance[:, 0], atol=0, rtol=1e-3)


@KINDS
def test_observation_noise_follows_order_and_ray_length(kind):
    X, y, G = sample(8, 1)
    model = build(kind, X, y, 0.01, grad=G, grad_var=0.5)
    operators = [VALUE, Partial(0), Directional([2.0]), Partial(0, 0)]
    clean, noisy = (model.posterior(X, None, flag, operators=operators) for flag in (False, True))
    close(noisy.variance - clean.variance, tensor([0.01, 0.5, 2, 0]).expand(8, 4))
    close(noisy.distribution.variance, noisy.variance, 1e-8)


@KINDS
@pytest.mark.parametrize(
    "make",
    [
        lambda: {"covar_module": ScaleKernel(MaternKernel(2.5)) + ScaleKernel(PeriodicKernel())},
        lambda: {"covar_module": ScaleKernel(WarpedKernel(RBFKernel(), torch.nn.Linear(2, 2)))},
        lambda: {"mean_module": LinearMean(2), "warp": "kumaraswamy"},
        lambda: {"mean_module": Trend(2), "normalize": False, "warp": None},
    ],
)
def test_any_kernel_and_mean_fits(kind, make):
    X, y, G = sample(12, 2)
    model = build(kind, X, y, grad=G, **make())
    plain_fit(model, starts=1)
    X_test, y_test, _ = sample(100, 2, seed=1)
    assert rmse(model, X_test, y_test) < 0.15 * y_test.std()


@KINDS
def test_a_trend_recovers_a_polynomial_far_from_the_data(kind):
    def f(X):
        return 2 + X[..., 0] * X[..., 1] - 3 * X[..., 1] ** 2

    X, y, G = sample(6, 2, f=f)
    model = build(kind, X, y, grad=G, mean_module=Trend(2))
    plain_fit(model)
    close(model.posterior([[10, -5]], operators=[VALUE, *gradient(2)]).mean, [[-123, -5, 40]], 1e-4)
