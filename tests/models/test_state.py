"""Saving, copying and moving models, and what they leave untouched."""

import copy
import io
import pickle
from dataclasses import replace
from functools import cache

import pytest
import torch

from gpytorch_degp import Partial, gradient

from ..helpers import (
    KINDS,
    build,
    close,
    fitted,
    moments,
    normal,
    plain_fit,
    sample,
    uniform,
    well_conditioned,
)

X, Y, G = sample(12, 2, f=lambda X: (X[:, 0] + 0.05).log() * (1 + X[:, 1]))
G = G + 0.05 * normal(12, 2)
TEST, OPERATORS = uniform(5, 2, seed=1), [Partial(), *gradient(2)]


@cache
def warped_and_noisy(kind):
    model = build(kind, X, Y, grad=G)
    model.structure = replace(model.structure, warp=True)
    plain_fit(model)
    assert model.warp.enabled and model.likelihood.active.any() and model.variance_scale > 1
    return model


def through_state_dict(model, kind):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    fresh = build(kind, X, Y, grad=G)
    moments(fresh, TEST)  # fills its cache
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return fresh


@KINDS
@pytest.mark.parametrize(
    "copied",
    [
        through_state_dict,
        lambda model, _: copy.deepcopy(model),
        lambda model, _: pickle.loads(pickle.dumps(model)),
        lambda model, _: copy.deepcopy(model).to(torch.float32).to("cpu"),
        lambda model, _: copy.deepcopy(model).train().eval(),
    ],
)
def test_predictions_are_preserved(kind, copied):
    model = warped_and_noisy(kind)
    expected = moments(model, TEST, OPERATORS)
    model.loss().backward()
    close(moments(copied(model, kind), TEST, OPERATORS), expected)


def set_lengthscale(model):
    model.covar_module.base_kernel.lengthscale = 0.2


def edit_in_place(model):
    model.mean_module.raw_constant.data += 1


def replace_parameter(model):
    model.covar_module.raw_outputscale = torch.nn.Parameter(torch.ones((), dtype=torch.float64))


def step(model):
    model.loss().backward()
    torch.optim.Adam(model.parameters(), lr=0.1).step()


@KINDS
@pytest.mark.parametrize("change", [set_lengthscale, edit_in_place, replace_parameter, step])
def test_no_stale_cache(kind, change):
    used, fresh = well_conditioned(kind), well_conditioned(kind)
    earlier, before = used.posterior(TEST), moments(used, TEST)
    change(used), change(fresh)
    close(moments(used, TEST), moments(fresh, TEST))
    assert not moments(used, TEST).allclose(before)
    close(earlier.mean, before[0])


@KINDS
def test_the_factor_is_kept_while_nothing_changes(kind):
    model = well_conditioned(kind)
    assert model.process() is model.to(TEST).eval().process()


def test_a_model_says_that_it_is_not_fitted():
    assert "fit has not chosen" in repr(build("full", *sample(6, 2)[:2]))
    assert "fit has not chosen" not in repr(fitted("full", *sample(6, 2)[:2], consider=()))
