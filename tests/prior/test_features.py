"""The manual's table of what goes together is the one that the code follows."""

from itertools import groupby
from pathlib import Path

import pytest

from gpytorch_degp import DerivativeGP, Partial, Trend, laplacian, observe
from gpytorch_degp.inference.ensemble import Ensemble
from gpytorch_degp.inference.methods import SOLVERS
from gpytorch_degp.prior import features
from gpytorch_degp.prior.terms import ANY_TERM, TERM_CONFLICTS

from ..helpers import sample, smooth


def test_the_table_in_the_manual():
    conflicts = [
        *(kind.CONFLICTS for kind in (*SOLVERS.values(), Ensemble)),
        *(each for each in vars(features).values() if isinstance(each, features.Conflicts)),
        ANY_TERM,
        *TERM_CONFLICTS.values(),
    ]
    expected = [
        f"| {name} | {'; '.join(same)} | {reason[0].upper()}{reason[1:]}. |"
        for name, reasons in conflicts
        for reason, same in groupby(reasons, reasons.get)
    ]
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text("utf-8").replace("`", "")
    table = page.split("| Feature | Does not go with | Why |\n")[1].split("\n\n")[0]
    assert table.splitlines()[1:] == expected


X, Y, G = sample(6, 2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, []),
        ({"train_Yvar": 0.1}, []),
        ({"train_Y": Y.sign()}, ["TWO_VALUES"]),
        ({"mean_module": Trend(0)}, ["OWN_MEAN"]),
        ({"derivatives": observe(smooth, X / 2, Partial(0))}, ["LONE_DERIVATIVES"]),
        (
            {"grad": None, "derivatives": observe(smooth, X / 2, Partial(0))},
            ["LONE_DERIVATIVES", "LONE_ORDER"],
        ),
        ({"derivatives": observe(smooth, X, laplacian(2))}, ["SUMS", "CURVATURE"]),
        (
            {"derivatives": observe(smooth, X, Partial(0, 0, 0))},
            ["SKIPPED_ORDERS", "CURVATURE", "HIGH_ORDER"],
        ),
        ({"cat_dims": [0], "fidelity_dim": 1}, ["FIDELITY", "ONLY_DISCRETE"]),
    ],
)
def test_features_are_recognised(options, expected):
    model = DerivativeGP(**{"train_X": X, "train_Y": Y, "grad": G, **options})
    found = model.features | features.features_of(model.data)
    assert found == {features.Feature[name] for name in expected}
