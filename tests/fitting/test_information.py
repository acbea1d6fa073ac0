"""The written-out loss, gradient and information, against autograd on the general path."""

import numpy as np
import pytest
import torch

from benchmarks.functions import FUNCTIONS
from gpytorch_degp import DerivativeGP, hessian, observe
from gpytorch_degp.data.trust import Trust
from gpytorch_degp.fitting.information import FLATTEST, Informed
from gpytorch_degp.fitting.objective import Objective
from gpytorch_degp.fitting.plain import pilot
from gpytorch_degp.fitting.problem import opened
from gpytorch_degp.fitting.starts import with_term
from gpytorch_degp.prior.terms import Form

from ..helpers import close, normal, plain_fit, sample, tensor, uniform

FORMS = {
    "plain": (Form(), None),
    "product": (Form(tail=1, metric=2, product=1), "asinh"),
    "additive": (Form(additive=1, rough=1, product=1), "kumaraswamy"),
    "subspace": (Form(subspace=2, tail=1), None),
}


def modelled(n, variance, warp, discrete):
    """With one slope missing; or else with three categories and three fidelities."""
    X, y, G = sample(n, 3)
    if not discrete:
        G[2, 1] = torch.nan
        return DerivativeGP(X, y, variance, grad=G, warp=warp)
    X = torch.column_stack([1000 + torch.arange(n) % 3, X[:, :2], torch.arange(n) // 3])
    options = {"cat_dims": [0], "fidelity_dim": 3, "normalize": "outputs"}  # codes far from zero
    return DerivativeGP(X, y, variance, grad=G[:, :2], warp=warp, **options)


def objectives(problem, form, output_warp):
    start = problem.initial.having(output_warp=output_warp, noisy=(0, 1), varying=True)
    directions = uniform(*problem.model.terms.subspace.directions.shape)
    start = with_term(problem, start, "subspace", 0, directions=directions).having(form=form)
    both = [
        kind(problem, problem.view(Trust()).likelihood, [start]) for kind in (Objective, Informed)
    ]
    assert both[1].applies()
    return *both, both[0].theta[0] + 0.2 * normal(both[0].theta.size).numpy()


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("variance", [None, 1e-3])
@pytest.mark.parametrize("name", FORMS)
def test_the_loss_and_its_gradient(name, variance, discrete):
    form, warp = FORMS[name]
    with opened(modelled(9, variance, warp, discrete)) as problem:
        general, informed, theta = objectives(problem, form, output_warp=True)
        (expected,), (slopes,) = general(theta[None], np.array([0]))
        loss, derive = informed.at(theta, 0)
        close(tensor(loss), expected, 1e-8)
        close(tensor(derive()[0]), slopes, 1e-5, 1e-5)


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_the_information_is_that_of_the_dense_matrix(name, discrete):
    form, warp = FORMS[name]
    model = modelled(7, 1e-3, warp, discrete)  # so that the scale is a coordinate too
    with opened(model) as problem:
        general, informed, theta = objectives(problem, form, output_warp=False)
        data, point = general.likelihood.data, tensor(theta)

        def matrix():
            system = general.prior.system(data)
            return system.covariance.among(data.blocks) + system.noise.diag()

        P = general.using(point, matrix).inverse()
        level = P @ data.value_part
        P = P - level.outer(level) / (level @ data.value_part)
        steps = 1e-5 * torch.eye(len(point)).double()
        changes = [
            general.using(point + h, matrix) - general.using(point - h, matrix) for h in steps
        ]
        U = torch.stack(changes) @ P @ data.values / 2e-5
        found = tensor(informed.at(theta, 0)[1]()[1]) - informed._prior_hessian(point)
        expected = U @ P @ U.mT / 2
        if discrete:  # and the convex part of tr(Q ∂²K)/2, among the loadings and ratios
            alpha, slices = P @ data.values, general.coordinates.slices
            Q, moving = general.using(point, matrix).inverse() - alpha.outer(alpha), 0 * point
            for name in "discrete.columns.0.loadings", "discrete.columns.1.ratios":
                moving[slices[name]] = 1
            second = torch.autograd.functional.hessian(
                lambda at: (Q * general.using(at, matrix)).sum() / 2, point
            )
            curvatures, axes = torch.linalg.eigh(second * moving.outer(moving))
            expected += axes * curvatures.clamp_min(0) @ axes.mT
        close(found, expected, 1e-5, 1e-4)

        moves, hessian = U @ P, tensor(informed.at(theta, 0)[1]()[1])
        curvatures, axes = torch.linalg.eigh(hessian)
        covariance = axes / curvatures.abs().clamp_min(FLATTEST) @ axes.mT
        shares = (moves.mT @ covariance @ moves / 2).diagonal() / P.diagonal()
        close(tensor(informed.result(0).leverage), shares[data.orders == 0].mean(), 1e-4, 1e-4)


def test_it_needs_fewer_losses_than_l_bfgs_b():
    X, y, G = sample(15, 6)
    newton, other = (
        plain_fit(DerivativeGP(X, y, grad=G, noise="exact"), method, check_sign=False)
        for method in ("Newton", "L-BFGS-B")
    )
    assert newton.evaluations < 0.8 * other.evaluations and newton.loss < other.loss + 0.01


def test_the_values_and_slopes_guide_a_fit_that_also_has_hessians():
    f = FUNCTIONS["Borehole"]
    X, y, G = f.sample(10, 0)
    model, losses = DerivativeGP(X, y, grad=G, derivatives=observe(f, X[:3], hessian(8))), []
    for method in "Newton", "L-BFGS-B":
        with opened(model, method) as problem:
            losses.append(pilot(problem, Trust()).loss)
    assert losses[0] < losses[1] - 50
