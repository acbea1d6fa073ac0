"""What BoTorch, GPyTorch and the process expect of a model."""

import gc
import io
import sys
import unittest

import pytest
import torch
from botorch.cross_validation import loo_cv
from botorch.fit import fit_gpytorch_mll
from botorch.models import ModelListGP
from gpytorch.kernels import ConstantKernel, RBFKernel
from gpytorch.mlls import ExactMarginalLogLikelihood, LeaveOneOutPseudoLikelihood
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase

from gpytorch_degp import DerivativeGP, DerivativeKernel, Partial, fit, gradient, save
from gpytorch_degp.fitting import progress

from ..helpers import (
    close,
    normal,
    plainly_fitted,
    run,
    sample,
    tensor,
    uniform,
    well_conditioned,
)
from ..zoo import MODELS, made, points_for

X, Y, G = sample(15, 2)
TEST = uniform(4, 2, seed=1)


def test_botorchs_leave_one_out_is_refused():
    with pytest.raises(NotImplementedError, match="leave_one_out"):
        loo_cv(well_conditioned().eval())


def test_noise_tensors_and_output_subsets():
    first, second, noise = well_conditioned(), well_conditioned(n=6), uniform(4, 2)
    plain = torch.cat([model.posterior(TEST).variance for model in (first, second)], -1)
    both = ModelListGP(first, second)
    close(both.posterior(TEST, observation_noise=noise).variance, plain + noise)
    close(first.posterior(TEST, observation_noise=noise[:, 0]).variance, (plain + noise)[:, :1])
    close(first.subset_output([0]).posterior(TEST).variance, plain[:, :1])
    close(both.subset_output([1]).posterior(TEST).variance, plain[:, 1:])
    with pytest.raises(ValueError, match=r"observation_noise has shape \(3,\)"):
        first.posterior(TEST, observation_noise=noise[:3, 0])


def test_botorchs_fit_passes_options_on_and_refuses_other_losses():
    model = DerivativeGP(X, Y, grad=-G, noise="exact", warp=None)
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    fit_gpytorch_mll(mll, check_sign=False, calibrate=False, consider=(), max_attempts=2)
    assert model.record.searched_points == 15 and model.variance_scale == 1
    with pytest.raises(ValueError, match="LeaveOneOutPseudoLikelihood"):
        fit_gpytorch_mll(LeaveOneOutPseudoLikelihood(model.likelihood, model))


class Manhattan(RBFKernel):
    def covar_dist(self, x1, x2, **_):
        return torch.cdist(x1, x2, p=1)


class Doubled(RBFKernel):
    def __call__(self, *args, **kwargs):
        return 2 * super().__call__(*args, **kwargs)


@pytest.mark.parametrize("kind", [Manhattan, Doubled])
def test_a_subclass_that_changes_the_formula_is_refused(kind):
    with pytest.raises(ValueError, match=kind.__name__):
        DerivativeGP(X, Y, grad=G, covar_module=kind())


class TestDerivativeKernel(unittest.TestCase, BaseKernelTestCase):
    def create_kernel_no_ard(self, active_dims=None, **options):
        operators = [Partial(), *gradient(2)]
        return DerivativeKernel(RBFKernel(**options), operators, active_dims=active_dims)

    def create_kernel_ard(self, num_dims, **options):
        return self.create_kernel_no_ard(ard_num_dims=num_dims, **options)


def test_a_batch_of_constant_kernels():
    constant = ConstantKernel(batch_shape=torch.Size([2])).double()
    constant.constant = tensor([2, 3])
    values = tensor([1, 0]).repeat(4)
    expected = tensor([2, 3])[:, None, None] * values.outer(values)
    close(DerivativeKernel(constant, [Partial(), Partial(0)])(TEST).to_dense(), expected)


@pytest.mark.parametrize("make", [well_conditioned, lambda: plainly_fitted("full", X, Y, grad=G)])
def test_joint_samples_at_repeated_points_have_the_right_gradient(make):
    model, operators = make(), [Partial(), *gradient(2)]

    def slopes(points, copies):
        points = points.clone().requires_grad_()
        posterior = model.posterior(torch.cat([points, points[:copies]]), operators=operators)
        base = normal(8, 6, 3)[:, : 4 + copies]
        samples = posterior.rsample_from_base_samples(torch.Size([8]), base)
        return torch.autograd.grad(
            samples[:, [0, 1, -2, -1] if copies else [0, 1, 0, 1]].sum(), points
        )[0]

    expected = slopes(TEST, 0)
    close(slopes(TEST, 2), expected, atol=1e-3 * float(expected.abs().max()))


IN_A_NEW_PROCESS = """
import multiprocessing, threading, warnings
from concurrent.futures import ThreadPoolExecutor
import botorch, gpytorch, linear_operator, torch
from threadpoolctl import threadpool_info, threadpool_limits

def settings():
    classes = [*vars(gpytorch.settings).values(), *vars(linear_operator.settings).values()]
    return (
        [{k: v for k, v in vars(c).items() if not callable(v)} for c in classes if type(c) is type],
        torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads(),
        torch.is_grad_enabled(), torch.get_rng_state().tolist(),
    )

before = settings()
from gpytorch_degp import DerivativeGP, MultiSubmodel, acquisition, fit, load

warnings.simplefilter("error", FutureWarning)
X, expected = torch.load("expected")
torch.testing.assert_close(load("model").posterior(X).variance, expected)

def work(n):
    x = torch.linspace(0, 3, n).double()
    model = DerivativeGP(x, x.sin(), grad=x.cos())
    fit(model := MultiSubmodel(model, 2) if n == 4 else model)
    model.posterior([0.5, 1.5]).distribution.variance

threadpool_limits(2, "blas")
blas = [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
with ThreadPoolExecutor(2) as pool:
    list(pool.map(work, [4, 9]))
assert blas == [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
assert settings() == before and threading.active_count() == 1
multiprocessing.set_start_method("spawn")
"""


def test_a_new_process_loads_a_file_and_fits_in_threads_and_is_left_as_it_was(tmp_path):
    save(model := made("warped ensemble"), tmp_path / "model")
    torch.save([X := points_for(model), model.posterior(X).variance], tmp_path / "expected")
    run(IN_A_NEW_PROCESS, tmp_path)


@pytest.mark.parametrize("name", MODELS)
def test_a_step_and_a_prediction_leave_no_tensors_to_the_garbage_collector(name):
    X = points_for(model := made(name))

    def work():
        model.loss().backward()
        model.predict(X, return_std=True, operators=[Partial(), Partial(0)])

    work()
    assert not [each.shape for each in garbage_of(work) if isinstance(each, torch.Tensor)]


def test_a_fit_leaves_none_of_its_tables_to_the_garbage_collector():
    left = garbage_of(lambda: fit(DerivativeGP(X[:4], Y[:4], warp=None), consider=()))
    assert left and not {type(each).__name__ for each in left} & {"Problem", "Pairs"}


def garbage_of(work):
    """What only reference cycles keep. The collector counts objects, and not their bytes."""
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        work()
        gc.collect()
        return gc.garbage.copy()
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "wanted", "shown"),
    [
        (None, True, False),
        (io.StringIO(), True, False),
        (Terminal(), True, True),
        (Terminal(), False, False),
    ],
)
def test_the_bar_only_shows_in_a_terminal_and_if_wanted(stream, wanted, shown, monkeypatch):
    monkeypatch.setattr(progress, "PROGRESS_DELAY", 0)
    monkeypatch.setattr(sys, "stderr", stream)
    fit(DerivativeGP(X[:4], Y[:4], warp=None), consider=(), progress=wanted)
    assert bool(stream and "losses" in stream.getvalue()) == shown
