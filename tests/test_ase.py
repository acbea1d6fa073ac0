"""The plug-in, against ASE's own optimisers."""

import io
from itertools import pairwise

import numpy as np
import pytest
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron
from ase.constraints import FixAtoms, FixBondLength, FixedPlane, Hookean
from ase.filters import FrechetCellFilter, StrainFilter
from ase.io import read
from ase.optimize import BFGS

from gpytorch_degp.ase import DerivativeGPOptimizer


def cluster(*constraints):
    atoms = Icosahedron("Cu", 2)
    atoms.rattle(0.15, seed=1)
    atoms.calc, atoms.constraints = EMT(), list(constraints)
    return atoms


def crystal():
    atoms = bulk("Cu", a=3.8, cubic=True)
    atoms.set_cell(atoms.cell @ [[1, 0.05, 0], [0, 0.95, 0], [0, 0, 1]], scale_atoms=True)
    atoms.rattle(0.05)
    atoms.calc = EMT()
    return atoms


SYSTEMS = {
    "free": cluster,
    "fixed": lambda: cluster(FixAtoms([0, 1]), FixedPlane(2, [1, 1, 0])),
    "bond": lambda: cluster(FixBondLength(1, 2)),
    "spring": lambda: cluster(Hookean(0, 3, k=2, rt=1)),
    "cell": lambda: FrechetCellFilter(crystal()),
    "strain": lambda: StrainFilter(crystal()),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_it_finds_the_same_minimum_in_fewer_steps(name):
    ours, theirs = (kind(SYSTEMS[name](), logfile=None) for kind in (DerivativeGPOptimizer, BFGS))
    assert ours.run(fmax=1e-3, steps=60) and theirs.run(fmax=1e-3)
    assert ours.optimizable.get_value() == pytest.approx(theirs.optimizable.get_value(), abs=1e-4)
    # The forces of a `StrainFilter` are only the energy's gradient at zero strain.
    assert ours.nsteps <= theirs.nsteps * (2 if name == "strain" else 1)


def test_maxstep_the_log_and_the_trajectory(tmp_path):
    log, path = io.StringIO(), tmp_path / "steps.traj"
    optimizer = DerivativeGPOptimizer(cluster(), logfile=log, trajectory=path, maxstep=0.03)
    assert not optimizer.run(fmax=1e-3, steps=4)
    images = [each.positions for each in read(path, ":")]
    moves = [np.linalg.norm(b - a, axis=-1).max() for a, b in pairwise(images)]
    assert len(moves) == 4 and max(moves) == pytest.approx(0.03)
    assert len(log.getvalue().splitlines()) == 6


def test_a_restart_goes_on_as_if_it_had_not_stopped(tmp_path):
    whole, parted, options = cluster(), cluster(), {"restart": tmp_path / "state", "logfile": None}
    DerivativeGPOptimizer(whole, logfile=None).run(1e-4, 7)
    for steps in 2, 2, 3:
        DerivativeGPOptimizer(parted, **options).run(1e-4, steps)
    np.testing.assert_allclose(parted.positions, whole.positions, atol=1e-7)


def test_the_origin_does_not_matter_and_atoms_may_be_moved_between_runs():
    near, far = molecule("H2O", calculator=EMT()), molecule("H2O", vacuum=20, calculator=EMT())
    optimizers = [DerivativeGPOptimizer(each, logfile=None) for each in (near, far)]
    assert all(each.run(1e-3) for each in optimizers)
    np.testing.assert_allclose(near.get_all_distances(), far.get_all_distances(), atol=1e-6)
    energy = near.get_potential_energy()
    near.rattle(0.1)
    assert optimizers[0].run(1e-3, 30) and near.get_potential_energy() == pytest.approx(energy)


def test_forces_that_contradict_the_energy_are_named():
    class Flat(EMT):
        def calculate(self, *args, **options):
            super().calculate(*args, **options)
            self.results["energy"] = self.results["free_energy"] = 0.0

    (atoms := cluster()).calc = Flat()
    with pytest.raises(RuntimeError, match="contradict the values"):
        DerivativeGPOptimizer(atoms, logfile=None).run(1e-3, 100)
