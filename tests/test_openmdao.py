"""The plug-in, against OpenMDAO's own driver, recorders and derivative checks."""

import numpy as np
import openmdao.api as om
import pandas as pd
import pytest
from openmdao.test_suite.components.sellar import SellarDerivatives
from openmdao.utils.assert_utils import assert_check_partials

from gpytorch_degp import DerivativeGP, MultiOutputGP
from gpytorch_degp.openmdao import DerivativeGPDriver, SurrogateComp, simulator
from gpytorch_degp.optimize import minimize

from .helpers import plain_fit, sample


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENMDAO_REPORTS", "0")


def sellar(driver=None):
    problem = om.Problem(SellarDerivatives(), driver)
    problem.model.nonlinear_solver = om.NonlinearBlockGS(atol=1e-12, rtol=1e-14, maxiter=30)
    problem.model.linear_solver = om.DirectSolver()
    problem.model.add_design_var("z", lower=[-10, 0], upper=10, ref=[5, 2])
    problem.model.add_design_var("x", lower=0, upper=10, ref0=1, ref=4)
    problem.model.add_objective("obj", ref=30)
    problem.model.add_constraint("con1", upper=0, scaler=0.1)
    problem.model.add_constraint("con2", upper=0)
    problem.set_solver_print(-1)
    return problem.setup()


def beams(driver, sign=1):
    """With units, indices, an equality, and linear and two-sided constraints."""
    problem, sizes = om.Problem(driver=driver), {"val": np.ones(4), "units": "m"}
    formulas = ["f = sum((x - 2)**4) + x[0]*x[1]", "gaps = x[1:] - x[:-1] + 1", "size = sum(x**2)"]
    component = om.ExecComp(formulas, x=sizes, gaps={"val": np.ones(3), "units": "m"})
    problem.model.add_subsystem("c", component, promotes=["*"])
    problem.model.add_design_var("x", 10, 300, indices=[0, 1, 3], units="cm", scaler=sign / 100)
    problem.model.add_objective("f")
    problem.model.add_constraint("gaps", 700, 1900, units="mm", linear=True, scaler=sign / 1000)
    problem.model.add_constraint("size", equals=7, ref=7)
    return problem.setup()


def test_the_driver_solves_sellars_problem_and_records_each_run():
    problem = sellar(driver := DerivativeGPDriver(disp=False))
    driver.add_recorder(om.SqliteRecorder("cases.sql"))
    result = problem.run_driver()
    assert result.success and result.model_evals == driver.iter_count < 12
    np.testing.assert_allclose(problem["obj"], 3.18339395, rtol=1e-7)
    np.testing.assert_allclose([*problem["z"], *problem["x"]], [1.97763888, 0, 0], atol=1e-6)
    problem.cleanup()
    cases = om.CaseReader(problem.get_outputs_dir() / "cases.sql").get_cases("driver")
    assert len(cases) == driver.iter_count and cases[-1]["obj"] == problem["obj"]


@pytest.mark.parametrize("sign", [1, -1])
def test_units_scaling_and_kinds_of_constraint(sign):
    ours, theirs = beams(DerivativeGPDriver(), sign), beams(om.ScipyOptimizeDriver(tol=1e-12))
    assert ours.run_driver().success and theirs.run_driver().success
    np.testing.assert_allclose(ours["x"], theirs["x"], atol=1e-5)


def test_a_driver_that_runs_out_fails_at_its_best_point():
    problem = sellar(driver := DerivativeGPDriver(maxiter=2, disp=False))
    assert not problem.run_driver().success and driver.outcome.nfev == 2
    assert problem["obj"] / 30 == pytest.approx(driver.outcome.fun)


class Fragile(om.ExplicitComponent):
    def setup(self):
        self.add_input("x", [0.2, 3.0])
        self.add_output("f")
        self.declare_partials("f", "x", method="cs")

    def compute(self, inputs, outputs):
        outputs["f"] = np.nan
        if inputs["x"][1].real < 1:
            raise om.AnalysisError("The mesh folded.")
        outputs["f"] = np.sqrt(0.01 + (inputs["x"] - 1.1) ** 2).sum()


def fragile():
    problem = om.Problem(driver=DerivativeGPDriver(disp=False))
    problem.model.add_subsystem("c", Fragile(), promotes=["*"])
    problem.model.add_design_var("x")
    problem.model.add_objective("f")
    return problem.setup()


def test_an_analysis_error_is_a_failed_run():
    problem = fragile()
    assert problem.run_driver().success
    assert problem.driver.outcome.history.failed.any()
    np.testing.assert_allclose(problem["x"], 1.1, atol=1e-6)
    values, slopes = simulator(fragile(), "f", "x")([[1, 0], [1.1, 1.1]])
    np.testing.assert_allclose(np.c_[values, slopes], [[np.nan] * 3, [0.2, 0, 0]], atol=1e-12)


def test_a_simulator_gives_unscaled_values_and_total_derivatives():
    simulate, x = simulator(sellar(), ["obj", "con1"], ["z", "x"]), np.array([5, 2, 1.0])
    values, slopes = simulate(x)
    np.testing.assert_allclose(values, [28.58830817, -22.42830237])
    steps = (simulate(x + 1e-3 * np.eye(3))[0] - simulate(x - 1e-3 * np.eye(3))[0]) / 2e-3
    np.testing.assert_allclose(slopes, steps.T, rtol=1e-4)
    assert minimize(simulator(fragile(), "f", "x"), [2, 2]).fun == pytest.approx(0.2)
    with pytest.raises(ValueError, match=r"expected \(3,\)"):
        simulate([1, 2])


def checked(component, **values):
    problem = om.Problem()
    problem.model.add_subsystem("surrogate", component, promotes=["*"])
    problem.setup()
    for name, (value, units) in values.items():
        problem.set_val(name, value, units)
    problem.run_model()
    found = problem.check_partials(out_stream=None, form="central", step=1e-4)
    assert_check_partials(found, 1e-5, 1e-5)
    return problem


def test_a_surrogate_takes_names_and_units():
    X, y, G = (each.numpy() for each in sample(8, 2))
    model = DerivativeGP(
        pd.DataFrame(X, columns=["span", "load"]), pd.Series(y, name="sag"), grad=G
    )
    plain_fit(model)
    problem = checked(SurrogateComp(model, units={"span": "m"}), span=(30, "cm"), load=(0.6, None))
    assert problem["sag"] == pytest.approx(model.predict([0.3, 0.6]))


@pytest.mark.parametrize("count", [1, 3])
def test_a_surrogate_of_arrays(count):
    X, y, G = (each.numpy() for each in sample(8, 3))
    slopes = np.stack([G, X[:, :1] * G + np.outer(y, [1, 0, 0])], 1)
    model = MultiOutputGP(X, np.c_[y, X[:, 0] * y], grad=slopes)
    for each in model:
        plain_fit(each)
    points = X[:count] / 2
    component = SurrogateComp(model, {"a": 2, "b": 1}, vec_size=count)
    problem = checked(component, a=(points[:, :2].squeeze(), None), b=(points[:, 2], None))
    np.testing.assert_allclose(problem["y"], model.predict(points).squeeze())
    with pytest.raises(ValueError, match="inputs has 2 entries; expected the model's 3"):
        SurrogateComp(model, ["a", "b"])
