"""Every method under every wrapper, against the oracle. A pair passes, or is refused by name."""

import pickle
from dataclasses import replace
from functools import cached_property
from itertools import product

import pytest
import torch
from botorch.sampling.pathwise import draw_matheron_paths

from gpytorch_degp import (
    Bounded,
    DerivativeGP,
    MultiOutputGP,
    MultiSubmodel,
    Partial,
    export,
    gradient,
    leave_one_out,
    load,
    save,
)
from gpytorch_degp.inference.methods import SOLVERS
from gpytorch_degp.models.multi_output import outputs_of
from gpytorch_degp.prior.structure import Member, Structure
from gpytorch_degp.solvers.span import Span

from ..helpers import close, moments, normal, smooth, tensor, uniform, with_gradient
from .oracle import Mixture, Oracle

METHODS = {name: {"solver": name} for name in SOLVERS} | {
    "span": {},  # by the shape of its data
    "ensemble": {},
    "vecchia": {"solver": "vecchia", "neighbours": 4},
}
WRAPPERS = ["plain", "logarithm", "output warp", "bounds", "categories", "fidelities", "outputs"]
WRAPPERS += ["average"]
FUNCTIONS = [lambda X: 20 * (smooth(X / 4) / 2).exp(), lambda X: 1e-3 * X.sin().sum(-1)]
REFUSED = {
    ("vecchia", "bounds"): 'solver="vecchia" cannot take Bounded',
    ("vecchia", "fidelities"): 'solver="vecchia" cannot take fidelity_dim',
    ("ensemble", "outputs"): "MultiSubmodel cannot take MultiOutputGP",
}


class Case:
    """A model of the first n points. One more point is kept for conditioning."""

    def __init__(self, method, wrapper):
        self.method, self.wrapper = method, wrapper
        self.n, d = (4, 6) if method == "span" else (8, 2)
        design = torch.quasirandom.SobolEngine(d, scramble=True, seed=0)
        X, self.test = 3 * design.draw(self.n + 1, dtype=torch.float64) + 1, 3 * uniform(4, d) + 1
        outputs = [with_gradient(f, X) for f in FUNCTIONS[: 2 if wrapper == "outputs" else 1]]
        self.X, self.Y, self.G = X, *(torch.stack([o[i] for o in outputs], 1) for i in (1, 2))
        self.operators, self.bound, options = (
            [Partial(), *gradient(d)],
            None,
            METHODS[method].copy(),
        )
        if wrapper in ("categories", "fidelities"):
            self.X, self.test = (
                torch.column_stack([X, torch.arange(len(X)) % 2]) for X in (self.X, self.test)
            )
            self.X[-1, -1] = 1 if wrapper == "categories" else 0.5  # between the fitted levels
            self.Y = self.Y + self.X[:, -1:]
            options["cat_dims" if wrapper == "categories" else "fidelity_dim"] = d
        if wrapper == "bounds":  # it cuts off more than half of the free posterior
            place = self.test[:1] + 0.1
            mean, std = moments(Case(method, "plain").model, place)
            self.bound = place, float(mean + std / 2)
            options["derivatives"] = [Bounded(Partial(), *self.bound)]
        options["output_warp"] = "log" if wrapper == "logarithm" else "auto"
        X, Y, G = self.data(slice(self.n))
        model = (MultiOutputGP if wrapper == "outputs" else DerivativeGP)(X, Y, grad=G, **options)
        self.model = MultiSubmodel(model, 2) if method == "ensemble" else model
        for own in outputs_of(self.model):
            for seed, parameter in enumerate(own.parameters()):
                parameter.data += 0.3 * normal(*parameter.shape, seed=seed)
            own.covar_module.base_kernel.lengthscale = 0.8 if method == "span" else 0.3
            own.structure = replace(own.structure, output_warp=wrapper == "output warp")
            own.output_warp.log_strength.data += 1
        if wrapper == "average":
            lengths = model.covar_module.base_kernel.raw_lengthscale + 0.3
            tensors = {"covar_module.base_kernel.raw_lengthscale": lengths.tolist()}
            tensors["output_warp.log_strength"] = [-1.5]  # mild, as paths follow the warp itself
            model.record.others = (Member(0.4, Structure(output_warp=True), tensors),)

    def data(self, rows):
        Y, G = self.Y[rows], self.G[rows]
        return self.X[rows], Y, G if self.wrapper == "outputs" else G[:, 0]

    def oracles(self, model, n):
        kind = Mixture if self.wrapper == "average" else Oracle
        return [
            kind(own, self.X[:n], self.Y[:n, i], self.G[:n, i], self.bound)
            for i, own in enumerate(outputs_of(model))
        ]

    @cached_property
    def expected(self):
        return [oracle.posterior(self.test) for oracle in self.oracles(self.model, self.n)]

    def assert_predicts(self, model, expected):
        for own, (mean, covariance) in zip(outputs_of(model), expected, strict=True):
            posterior = own.posterior(self.test, operators=self.operators)
            spreads, joint = covariance.diagonal().sqrt(), posterior.distribution.covariance_matrix
            close((posterior.mean - mean).flatten() / spreads, 0 * spreads, 1e-5)
            close(posterior.variance.flatten() / spreads**2, torch.ones_like(spreads), 1e-5)
            close((joint - covariance) / spreads.outer(spreads), 0 * joint, 1e-5)
        means = torch.cat([mean for mean, _ in expected], -1)
        close(model.posterior(self.test, operators=self.operators).mean, means, 1e-5)
        close(tensor(model.predict(self.test[0].numpy(), self.operators)).flatten(), means[0], 1e-5)


@pytest.fixture(
    scope="module",
    params=[pair for pair in product(METHODS, WRAPPERS) if pair not in REFUSED],
    ids="-".join,
)
def case(request):
    return Case(*request.param)


@pytest.mark.parametrize("pair", REFUSED, ids="-".join)
def test_the_other_pairs_are_refused_by_name_when_the_model_is_built(pair):
    with pytest.raises(ValueError, match=REFUSED[pair]):
        Case(*pair)


def test_an_ensemble_of_a_vecchia_model_is_refused():
    with pytest.raises(ValueError, match='solver="vecchia" cannot take MultiSubmodel'):
        MultiSubmodel(Case("vecchia", "plain").model, 2)


def test_the_cases_use_the_span_solver_and_their_bounds_act():
    assert type(Case("span", "logarithm").model.given_data()[0].solver) is Span
    for method in "cholesky", "span", "ensemble":
        free, bounded = (Case(method, name).expected[0][1][0, 0] for name in ("plain", "bounds"))
        assert bounded < 0.9 * free


def test_means_covariances_and_derivatives(case):
    case.assert_predicts(case.model, case.expected)
    X = case.test.clone().requires_grad_()
    for values, (mean, _) in zip(case.model.posterior(X).mean.mT, case.expected, strict=True):
        slopes = torch.autograd.grad(values.sum(), X, retain_graph=True)[0]
        close(slopes[:, : mean.shape[1] - 1], mean[:, 1:], 1e-5)


def test_the_process_is_immutable(case):
    for own in outputs_of(case.model):
        with pytest.raises(AttributeError, match="immutable"):
            own.process().kernel = None


def test_paths(case):
    for oracle, (mean, covariance) in zip(
        case.oracles(case.model, case.n), case.expected, strict=True
    ):
        draws = draw_matheron_paths(oracle.model, torch.Size([300]))(case.test)
        if not oracle.model.prior.output.is_linear:  # paths follow the warp, and not its tangent
            draws, (mean, covariance) = oracle.forward(draws), oracle.latent(case.test)
        covariance = covariance[:: oracle.width, :: oracle.width]
        spreads = covariance.diagonal().sqrt()
        scores = (draws - mean[:, 0]) / spreads
        close(scores.mean(0), 0 * spreads, 0.25)
        close(scores.mT.cov(), covariance / spreads.outer(spreads), 0.4)


def test_leave_one_out(case):
    for oracle in case.oracles(case.model, case.n):
        found = leave_one_out(oracle.model)
        close(torch.stack([found.mean, found.variance]), oracle.held_out(), 0, 1e-6)


def test_conditioning_and_then_saving_and_pickling(case, tmp_path):
    case.model.posterior(case.test)  # so that a factor is there to be updated
    X, Y, G = case.data(slice(case.n, None))
    updated = case.model.condition_on_observations(X, Y, grad=G)
    oracles = case.oracles(updated, case.n + 1)
    expected = [oracle.posterior(case.test) for oracle in oracles]
    save(updated, tmp_path / "model")
    for model in updated, load(tmp_path / "model"), pickle.loads(pickle.dumps(updated)):
        case.assert_predicts(model, expected)
    close(leave_one_out(oracles[0].model).mean, oracles[0].held_out()[0], 0, 1e-6)
    case.assert_predicts(case.model, case.expected)


def test_export(case):
    if case.method == "vecchia":
        with pytest.raises(ValueError, match='solver="vecchia" cannot take export'):
            export(case.model)
        return
    # Tracing a variance is slow, and these two methods have the process of "cholesky".
    with_std = case.method not in ("span", "iterative") or case.wrapper in ("plain", "bounds")
    frozen = export(case.model, return_std=with_std)
    means = torch.stack([mean[:, 0] for mean, _ in case.expected], -1)
    spreads = [each.diagonal().view_as(mean)[:, 0].sqrt() for mean, each in case.expected]
    for n in 1, 4:
        found = frozen(case.test[:n])
        close((found[0] if with_std else found).view(n, -1), means[:n], 1e-5)
        if with_std:
            close(found[1].view(n, -1), torch.stack(spreads, -1)[:n], 0, 1e-5)
