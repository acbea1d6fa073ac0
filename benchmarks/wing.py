"""OpenAeroStruct's aerostructural wing, with stress and trim constraints, beside SLSQP."""

import os
import tempfile
import warnings
from contextlib import chdir

import numpy as np
import openmdao.api as om
from openaerostruct.integration.aerostruct_groups import AerostructGeometry, AerostructPoint
from openaerostruct.meshing.mesh_generator import generate_mesh

from gpytorch_degp.openmdao import DerivativeGPDriver

FLIGHT = {
    "v": (248.136, "m/s"),
    "alpha": (5.0, "deg"),
    "Mach_number": (0.84, None),
    "re": (1e6, "1/m"),
    "rho": (0.38, "kg/m**3"),
    "CT": (9.80665 * 17e-6, "1/s"),
    "R": (11.165e6, "m"),
    "W0": (1.2e5, "kg"),
    "speed_of_sound": (295.4, "m/s"),
    "load_factor": (1.0, None),
    "empty_cg": (np.zeros(3), "m"),
}
TUBE = {
    "name": "wing",
    "symmetry": True,
    "S_ref_type": "wetted",
    "fem_model_type": "tube",
    "t_over_c_cp": np.array([0.15]),
    "CL0": 0.0,
    "CD0": 0.015,
    "k_lam": 0.05,
    "c_max_t": 0.303,
    "with_viscous": True,
    "with_wave": False,
    "E": 70e9,
    "G": 30e9,
    "yield": 500e6,
    "safety_factor": 2.5,
    "mrho": 3e3,
    "fem_origin": 0.35,
    "wing_weight_ratio": 2.0,
    "struct_weight_relief": False,
    "distributed_fuel_weight": False,
    "exact_failure_constraint": False,
}
LINKS = {
    "coupled.wing": ["local_stiff_transformed", "nodes", "mesh"],
    "wing_perf": ["radius", "thickness", "nodes", "t_over_c"],
}


def wing(driver: om.ScipyOptimizeDriver, stations: int, points: int, is_scaled: bool) -> om.Problem:
    """The CRM wing, with twist and a tube's thickness at some control `points`."""
    shape = {"num_y": stations, "num_x": 2, "wing_type": "CRM", "symmetry": True}
    mesh, twist = generate_mesh(shape | {"num_twist_cp": points})
    surface = TUBE | {
        "mesh": mesh,
        "twist_cp": twist,
        "thickness_cp": np.linspace(0.1, 0.3, points),
    }
    problem = om.Problem(driver=driver)
    model, given = problem.model, om.IndepVarComp()
    for name, (value, units) in FLIGHT.items():
        given.add_output(name, value, units=units)
    model.add_subsystem("given", given, promotes=["*"])
    model.add_subsystem("wing", AerostructGeometry(surface=surface))
    model.add_subsystem("point", AerostructPoint(surfaces=[surface]), promotes_inputs=list(FLIGHT))
    for target, names in LINKS.items():
        for name in names:
            model.connect(f"wing.{name}", f"point.{target}.{name}")
    for name in "cg_location", "structural_mass":
        model.connect(f"wing.{name}", f"point.total_perf.wing_{name}")
    model.add_design_var("wing.twist_cp", lower=-10, upper=15)
    model.add_design_var("wing.thickness_cp", lower=0.01, upper=0.5, scaler=100 if is_scaled else 1)
    model.add_design_var("alpha", lower=-10, upper=10)
    model.add_constraint("point.wing_perf.failure", upper=0)
    model.add_constraint("point.wing_perf.thickness_intersects", upper=0)
    model.add_constraint("point.L_equals_W", equals=0)
    model.add_objective("point.fuelburn", scaler=1e-5 if is_scaled else 1)
    problem.setup().set_solver_print(-1)
    return problem


def main() -> None:
    print("| Inputs | Driver | Evaluations | Success | Fuel, kg | Stress margin |")
    for stations, points in (7, 3), (15, 5), (21, 7):
        drivers = {
            "Ours, unscaled": DerivativeGPDriver(disp=False),
            "Ours, scaled": DerivativeGPDriver(disp=False),
            "SLSQP, scaled": om.ScipyOptimizeDriver(tol=1e-9, disp=False),
        }
        for name, driver in drivers.items():
            problem = wing(driver, stations, points, "unscaled" not in name)
            result = problem.run_driver()
            fuel, margin = problem["point.fuelburn"][0], -problem["point.wing_perf.failure"][0]
            found = f"{result.model_evals} | {result.success} | {fuel:.2f} | {margin:.0e}"
            print(f"| {2 * points + 1} | {name} | {found} |", flush=True)


if __name__ == "__main__":
    os.environ["OPENMDAO_REPORTS"] = "0"
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        main()
