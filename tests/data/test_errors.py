"""Bad arguments get an error, before any long work, that names them and what was expected."""

import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel

from gpytorch_degp import DerivativeGP, Directional, Observed, Partial, Trend, fit, observe

from ..helpers import KINDS, normal, sample, smooth, well_conditioned

X, Y, G = sample(6, 3)


def spoiled(data, value):
    data = data.clone()
    data.view(-1)[1] = value
    return data


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_X": X.mT}, r"train_Y has shape \(6,\); expected \(3, 1\).* transposed"),
        ({"train_Y": Y[:5]}, r"train_Y has shape \(5,\); expected \(6, 1\)"),
        ({"grad": G.mT}, r"grad has shape \(3, 6\); expected \(6, 3\)"),
        ({"hess": G}, r"hess has shape \(6, 3\); expected \(6, 3, 3\)"),
        ({"train_X": [[1, 2], [3]]}, "train_X must be a rectangular array"),
        ({"train_X": X[None]}, "batch dimensions.*expected"),
        ({"train_X": spoiled(X, torch.nan)}, "train_X holds NaN.*expected finite"),
        ({"train_X": spoiled(X, torch.inf)}, "train_X holds NaN or infinity"),
        ({"train_Y": spoiled(Y, torch.inf)}, "train_Y holds infinity; expected finite"),
        ({"grad": spoiled(G, -torch.inf)}, "grad holds infinity"),
        ({"train_Y": Y * 1j}, "train_Y is complex"),
        ({"train_Yvar": -1.0}, "train_Yvar holds negative.*expected"),
        ({"train_Yvar": G, "grad": None}, "train_Yvar has the shape of the points.*grad="),
        ({"grad_var": spoiled(G.abs(), -1)}, "grad_var holds negative"),
        ({"grad_var": torch.ones(5)}, r"grad_var has shape \(5,\); expected"),
        ({"grad": None, "grad_var": 0.1}, "grad_var was given without grad"),
        ({"hess": normal(6, 3, 3)}, "hess is not symmetric: at point 0"),
        ({"train_Y": G}, "train_Y.*expected one output.*MultiOutputGP"),
        ({"grad": G.to("meta")}, "one device.*grad on meta"),
        ({"derivatives": [G]}, "derivatives holds a Tensor; expected a list of Observed"),
        ({"derivatives": [Observed(Partial(0), X[:, :2], Y)]}, r"derivatives.*expected \(n, 3\)"),
        ({"noise": 0.1}, "noise is 0.1; expected one of"),
        ({"warp": "log"}, "warp is 'log'; expected one of"),
        ({"solver": "cg"}, "solver is 'cg'; expected one of"),
        ({"covar_module": RBFKernel(ard_num_dims=2)}, "ard_num_dims=2; expected 3"),
        ({"covar_module": MaternKernel(0.5)}, "MaternKernel.*no derivative of order 1"),
        ({"mean_module": Trend(4)}, "Trend with 35 terms"),
        ({"train_X": X[[0, 0, 1, 2, 3, 4]], "noise": "exact"}, "different results at one point"),
    ],
)
def test_the_constructor(changes, message):
    with pytest.raises(ValueError, match=message):
        DerivativeGP(**{"train_X": X, "train_Y": Y, "grad": G, **changes})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Partial(-1), "axes.*expected each axis to be an integer ≥ 0"),
        (lambda: Partial(0.5), "axes.*integer"),
        (lambda: Partial(*[0] * 9), "order 9 is past the limit of 8"),
        (lambda: Directional([0, 0, 0]), "ray is zero"),
        (lambda: Directional([[1, 0], [0, 0]]), "ray is zero"),
        (lambda: Directional([1, torch.nan]), "ray holds NaN"),
        (lambda: Observed(Partial(3), X, Y), "axis out of range; expected axes from 0 to 2"),
        (lambda: Observed(Directional(G.mT), X, Y), r"ray has shape \(3, 6\); expected \(3,\)"),
        (lambda: Observed(Partial(0), X, Y[:2]), r"values has shape \(2,\); expected \(6,\)"),
        (lambda: Observed(Partial(0), X, Y, var=-1), "var holds negative"),
        (lambda: Observed([Partial(0)], X, Y), "operator is.*expected one"),
        (lambda: observe(lambda x: smooth(x.detach()), X, Partial(0)), "fn.*no autograd graph"),
        (lambda: fit(DerivativeGP(X, Y), "Adam"), "method is 'Adam'; expected one of"),
        (lambda: fit(DerivativeGP(X, Y * torch.nan)), "no observations"),
    ],
)
def test_operators_observations_and_fit(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@KINDS
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": X}, r"X has shape \(6, 3\); expected \(n, 2\)"),
        ({"X": [[0, torch.nan]]}, "X holds NaN"),
        ({"X": X[:, :2].to("meta")}, "X is on device meta; expected device cpu"),
        ({"operators": [Partial(2)]}, "axis out of range"),
        ({"operators": []}, "operators.*expected a list"),
        ({"output_indices": [1]}, "output_indices"),
    ],
)
def test_the_posterior(kind, arguments, message):
    with pytest.raises(ValueError, match=message):
        well_conditioned(kind).posterior(**{"X": X[:, :2], **arguments})
