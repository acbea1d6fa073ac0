"""The terms that `fit` can add to the default kernel, and the output warp, against autograd."""

import itertools
from dataclasses import replace

import pytest
import torch
from botorch.sampling.pathwise import draw_matheron_paths

from gpytorch_degp import DerivativeGP, Directional, Partial, gradient, hessian, observe
from gpytorch_degp.operators.rows import rows_for
from gpytorch_degp.prior.structure import Structure
from gpytorch_degp.prior.terms import Form

from ..helpers import (
    VALUE,
    autograd_covariance,
    close,
    mean_derivative,
    normal,
    sample,
    smooth,
    uniform,
)

OPERATORS = [VALUE, Partial(1), Partial(0, 0), Directional(normal(2, 3), [0.3, -1.2, 0.5])]
FORMS = [
    Form(additive=a, subspace=s, rough=r) for a, s, r in itertools.product([0, 1], [0, 2], [0, 1])
][1:]
FORMS += [Form(product=1), Form(tail=1, metric=2, product=1), Form(tail=1, product=1, additive=1)]


def with_form(form, warp=None, n=4):
    X, y, G = sample(n, 3)
    model = DerivativeGP(X, y, grad=G, warp=warp, normalize=False)
    for i, tensor in enumerate(
        [*model.parameters(), model.terms.subspace.directions, model.terms.bowl.coefficients]
    ):
        tensor.data += 0.3 * normal(*tensor.shape, seed=i)
    model.structure = replace(model.structure, form=form)
    return model


def written_out(model, form):
    terms, warp = model.terms, model.warp.map if model.warp.enabled else lambda x: x
    ratio = terms.rough.log_ratio.exp()[0]
    weight = form.rough * (terms.rough.log_slope.exp()[0] * ratio) ** 2
    rates, shear = terms.subspace.log_rate.exp(), terms.subspace.shear[0]
    first, second = (terms.subspace.directions * rates).mT[:2]

    def profile(s):
        return (torch.exp(-s / 2) + weight * torch.exp(-s / 2 / ratio**2)) / (1 + weight)

    def formula(a, b):
        gap = warp(a) - warp(b)
        s = (gap / model.covar_module.base_kernel.lengthscale[0]).square().sum()
        if form.subspace:
            s = s + ((a - b) @ (first + shear * second)) ** 2 + ((a - b) @ second) ** 2
        if form.metric:
            V = terms.metric.entries[:6].view(2, 3) / terms.metric.unit
            s = s + (V @ gap).square().sum()
        alpha = terms.tail.log_alpha.exp()[0]
        main = (1 + s / 2 / alpha) ** -alpha if form.tail else profile(s)
        if form.product:
            shares, lengths = terms.product.logit.sigmoid(), terms.product.log_lengthscale.exp()
            bells = (-((gap / terms.product.unit / lengths) ** 2) / 2).exp()
            main = main * (1 - shares + shares * bells).prod()
        weights = form.additive * terms.additive.logit.exp()
        singles = profile((gap / terms.additive.unit / terms.additive.log_lengthscale.exp()) ** 2)
        total = (main + weights @ singles) / (1 + weights.sum())
        return model.covar_module.outputscale * total

    return formula


@pytest.mark.parametrize("warp", [None, "asinh"])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_covariances_through_second_order(form, warp):
    model, A, B = with_form(form, warp), uniform(2, 3, seed=1), uniform(2, 3, seed=2)
    B[0] = A[0]
    covariance, a, b = model.prior.covariance, rows_for(A, OPERATORS), rows_for(B, OPERATORS)
    expected = autograd_covariance(written_out(model, form), A, OPERATORS, B, OPERATORS)
    close(covariance.matrix(a, b), expected, atol=1e-8)
    close(covariance.diagonal(a, b), expected.diagonal(), atol=1e-8)
    batch = rows_for(torch.stack([B, A]), OPERATORS)
    close(covariance.matrix(batch, b)[1], expected, atol=1e-8)


@pytest.mark.parametrize(
    "form", [Form(additive=1, subspace=2, rough=1, bowl=1), Form(bowl=1), FORMS[-2]], ids=str
)
def test_predicted_derivatives_are_those_of_the_mean(form):
    model, X = with_form(form, "asinh"), uniform(2, 3, seed=1)
    for operator in [*OPERATORS, Partial(0, 1, 1)]:
        close(
            model.posterior(X, operators=operator).mean[:, 0], mean_derivative(model, X, operator)
        )


@pytest.mark.parametrize(
    "form", [Form(additive=1), Form(additive=1, subspace=2, rough=1, bowl=1), FORMS[-2]], ids=str
)
def test_paths_have_the_posteriors_moments(form):
    model, X = with_form(form, n=3), 2 * uniform(5, 3, seed=1)
    draws = torch.cat([draw_matheron_paths(model, torch.Size([200]))(X) for _ in range(5)])
    z = (draws - model.posterior(X).mean[:, 0]) / model.posterior(X).variance[:, 0].sqrt()
    assert z.mean(0).abs().max() < 0.15 and (z.std(0) - 1).abs().max() < 0.25


def positive(X):
    return smooth(X).exp()


def test_the_output_warp_follows_the_chain_rule():
    X, operators = uniform(4, 2), [*gradient(2), *hessian(2), Partial(0, 0, 1)]
    model = DerivativeGP(
        X, positive(X), derivatives=observe(positive, X, operators), normalize=False
    )
    warp = model.output_warp
    warp.log_strength.data += 1.5
    warp.tilt.data += 0.4
    model.structure = Structure(output_warp=True)

    def warped(X):
        return warp(positive(X)[:, None])[:, 0]

    by_autograd = DerivativeGP(X, warped(X), derivatives=observe(warped, X, operators))
    latent, data = model.prior.output.forward(model.data)[0], by_autograd.data
    assert data.directions.equal(model.data.directions)
    close(latent, data.values)
    close(model.prior.output.inverse(warped(X)), positive(X))
