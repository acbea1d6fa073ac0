"""Under an output warp, every result is in the user's units."""

import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, qKnowledgeGradient
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths

from gpytorch_degp import (
    DerivativeGP,
    Directional,
    Observed,
    Partial,
    gradient,
    leave_one_out,
    observe,
)
from gpytorch_degp.prior.structure import Structure

from ..helpers import (
    KINDS,
    VALUE,
    build,
    close,
    mean_derivative,
    moments,
    normal,
    quiet_fit,
    sample,
    smooth,
    tensor,
    uniform,
)

TEST, OPERATORS = uniform(3, 2, seed=5), [VALUE, *gradient(2)]


def decades(X):
    return (4 * smooth(X)).exp()


def model_of(kind="full", warp="log", n=7, f=decades):
    X, y, G = sample(n, 2, f=f)
    model = build(kind, X, y, grad=G, output_warp=warp)
    model.covar_module.base_kernel.lengthscale = 0.4
    if warp == "auto":
        model.output_warp.log_strength.data += 1.5
        model.output_warp.tilt.data += 1
        model.structure = Structure(output_warp=True)
    return model


@KINDS
def test_log_is_the_exponential_of_a_model_of_the_logarithm(kind):
    model, latent = model_of(kind), model_of(kind, None, f=lambda X: decades(X).log())
    ours, theirs = (m.posterior(TEST, operators=OPERATORS) for m in (model, latent))
    value, slopes = theirs.mean[:, :1].exp(), theirs.mean[:, 1:]
    close(ours.mean, torch.cat([value, value * slopes], -1))
    blocks = torch.eye(3).double().repeat(3, 1, 1)
    blocks[:, 1:, 0] = slopes
    jacobian = torch.block_diag(*(value[..., None] * blocks))
    expected = jacobian @ theirs.distribution.covariance_matrix @ jacobian.mT
    close(ours.distribution.covariance_matrix, expected, atol=1e-7, rtol=1e-6)
    close(ours.variance.flatten(), expected.diagonal(), rtol=1e-6)
    tails = tensor([1e-6, 0.975])
    close(ours.quantile(tails)[..., 0], theirs.quantile(tails)[..., 0].exp())
    close(leave_one_out(model).mean, leave_one_out(latent).mean.exp(), rtol=1e-6)


@KINDS
@pytest.mark.parametrize("warp", ["log", "auto"])
def test_derivatives_are_those_of_the_mean_and_match_the_data(kind, warp):
    model, (X, y, G) = model_of(kind, warp), sample(7, 2, f=decades)
    close(model.posterior(X, operators=OPERATORS).mean, torch.column_stack([y, G]), rtol=1e-5)
    for operator in Partial(0), Directional(normal(3, 2), [1.0, 2.0]), Partial(0, 0, 1):
        predicted = model.posterior(TEST, operators=operator).mean[:, 0]
        close(predicted, mean_derivative(model, TEST, operator), rtol=1e-7)
    assert torch.autograd.gradcheck(
        lambda X: moments(model, X, OPERATORS[:2]), TEST.clone().requires_grad_(), rtol=1e-2
    )


@pytest.mark.parametrize("warp", ["log", "auto"])
def test_conditioning_equals_a_rebuild_and_takes_lone_derivatives(warp):
    model, rebuilt, (X, y, G) = (
        model_of(warp=warp),
        model_of(warp=warp, n=9),
        sample(9, 2, f=decades),
    )
    rebuilt.load_state_dict(model.state_dict())
    model.posterior(TEST)
    close(
        moments(model.condition_on_observations(X[7:], y[7:], G[7:]), TEST), moments(rebuilt, TEST)
    )
    lone = model.condition_on_observations(X[7:], None, G[7:])
    close(lone.posterior(X[7:], operators=gradient(2)).mean, G[7:], rtol=1e-5)
    assert quiet_fit(lone, consider=()).converged


@pytest.mark.parametrize("warp", ["log", "auto"])
def test_fantasies_paths_and_acquisition(warp):
    model, (X, y, _) = model_of(warp=warp), sample(7, 2, f=decades)
    sampler = SobolQMCNormalSampler(torch.Size([4]), seed=0)
    drawn = sampler(model.posterior(TEST, operators=OPERATORS))
    fantasy = model.fantasize(TEST, sampler, operators=OPERATORS)
    close(fantasy.posterior(TEST, operators=OPERATORS).mean, drawn, rtol=1e-5)
    close(draw_matheron_paths(model, torch.Size([2]))(X), y.expand(2, -1), rtol=1e-4)
    candidates = uniform(2, 5, 2, seed=3).requires_grad_()
    values = qKnowledgeGradient(model, 4)(candidates) + LogExpectedImprovement(model, y.max())(
        candidates[:, :1]
    )
    assert torch.autograd.grad(values.sum(), candidates)[0].isfinite().all()


def test_a_fitted_log_stays_positive_over_twenty_decades():
    X, y, G = sample(20, 2, f=lambda X: (-25 * smooth(X)).exp())
    model, test = DerivativeGP(X, y, grad=G, output_warp="log"), uniform(50, 2, seed=1)
    assert quiet_fit(model).structure.startswith("logarithmic output")
    close(model.posterior(test).mean[:, 0].log(), -25 * smooth(test), atol=0.05)
    assert model.posterior(3 * test).quantile(tensor(1e-3)).min() >= 0


def test_what_a_logarithm_cannot_take_is_refused_by_name():
    X, y, G = sample(5, 2, f=decades)
    for options, message in [
        ({"train_Y": y - y.mean()}, "needs positive values"),
        ({"derivatives": [Observed(Partial(0), TEST, [1, 2, 3])]}, "needs the value beside"),
        ({"grad": None, "derivatives": observe(decades, X, Partial(0, 1))}, "lower derivatives"),
    ]:
        with pytest.raises(ValueError, match=f'output_warp="log".*{message}'):
            DerivativeGP(**{"train_X": X, "train_Y": y, "grad": G, **options}, output_warp="log")
