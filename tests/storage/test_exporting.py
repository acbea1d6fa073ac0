"""`export`, through `torch.export` and ONNX."""

import copy
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gpytorch.kernels import RBFKernel

from gpytorch_degp import Partial, WarpedKernel, export, gradient
from gpytorch_degp.prior.terms import Form

from .. import released
from ..helpers import close, moments, run
from ..zoo import made, points_for, with_terms

ANY_NUMBER = [{0: torch.export.Dim("n")}]
WITHOUT_THE_PACKAGE = """
import pathlib, sys, torch
sys.modules.update(dict.fromkeys(["gpytorch_degp", "gpytorch", "botorch"]))
for path in pathlib.Path().glob("*.pt2"):
    mean, (X, expected) = torch.export.load(path).module(), torch.load(path.with_suffix(".pt"))
    for n in 1, X.shape[1], len(X):
        points = X[-n:].clone().requires_grad_()
        values = mean(points)
        found = torch.column_stack([values, *torch.autograd.grad(values.sum(), points)])
        torch.testing.assert_close(found, expected[-n:], atol=1e-6, rtol=1e-6, msg=path.name)
"""


def test_an_exported_mean_runs_without_the_package(tmp_path):
    default = "every term", "logarithm", "values", "hessians", "span", "trend", "conditioned"
    others = "rq", "matern", "composed", "smooth", "warped", "feature map", "warped ensemble"
    for name in *default, *others:
        model = made(name)
        X = torch.cat([points_for(model, 11), model.train_X[:1]])
        expected = model.posterior(X, operators=[Partial(), *gradient(X.shape[1])]).mean
        frozen = export(model)
        model.covar_module.raw_outputscale.data += 1
        close(copy.deepcopy(frozen)(X), expected[:, 0], 1e-7)
        program = torch.export.export(frozen, (X[:5],), dynamic_shapes=ANY_NUMBER)
        torch.export.save(program, tmp_path / f"{name}.pt2")
        torch.save([X, expected], tmp_path / f"{name}.pt")
    run(WITHOUT_THE_PACKAGE, tmp_path)


def test_onnxruntime_gives_the_mean_and_std_of_any_number_of_points():
    model = with_terms(Form(additive=1), warp="asinh")
    model.covar_module.base_kernel.lengthscale = 0.3
    X, frozen = points_for(model, 9), export(model, return_std=True).eval()
    program = torch.onnx.export(frozen, (X[:5],), dynamic_shapes=ANY_NUMBER, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for n in 1, X.shape[1], len(X):
        found = session.run(None, {"x": X[:n].numpy()})
        close(torch.tensor(np.array(found)), moments(model, X[:n])[..., 0], 1e-7)


def test_an_unknown_category_gives_nan_and_missing_columns_an_error():
    X = points_for(model := released.metals())
    frozen, X[1, 2], X[2, 2] = export(model, return_std=True), 3, 0.5
    assert [each.isnan().tolist() for each in frozen(X)] == [[False, True, True, False]] * 2
    for wrong in X[:, :1], X[0]:
        with pytest.raises(ValueError, match=r"expected \(n, 3\)"):
            frozen(wrong)


def test_a_feature_map_that_fixes_the_number_of_points_is_refused():
    model = released.with_kernel(WarpedKernel(RBFKernel(), lambda X: X.view(len(X), -1)))
    with pytest.raises(ValueError, match="fixes the number of points"):
        export(model)


def test_the_tiny_variances_of_a_close_fit_survive():
    saved = torch.load(Path(__file__).parents[1] / "saved/0.2-models.pt")["additive"]
    X = points_for(model := pickle.loads(saved["pickle"].numpy().tobytes()), 50)
    close(export(model, return_std=True)(X)[1], moments(model, X)[1, :, 0], 0, 0.05)
