"""Force calls to relax ASE's own test systems and rattled clusters, beside ASE's optimisers."""

import argparse
import time
import warnings

import numpy as np
from ase import Atoms
from ase.calculators.emt import EMT
from ase.cluster import Decahedron, Icosahedron, Octahedron
from ase.optimize import BFGS, GPMin
from ase.optimize.test.systems import get_systems
from scipy.stats import gmean

from gpytorch_degp.ase import DerivativeGPOptimizer

FMAX, LIMIT = 0.01, 200
CLUSTERS = {
    "Cu": lambda: Icosahedron("Cu", 2),
    "Au": lambda: Octahedron("Au", 3),
    "Pt": lambda: Decahedron("Pt", 2, 2, 0),
    "Ag": lambda: Octahedron("Ag", 4, 1),
}


class CountingEMT(EMT):
    calls = 0

    def calculate(self, *args: object, **options: object) -> None:
        self.calls += 1
        super().calculate(*args, **options)


def relaxed(kind: type, atoms: Atoms) -> tuple[int, float]:
    """The force calls, and the CPU seconds for each."""
    atoms, start = atoms.copy(), time.process_time()
    atoms.calc = CountingEMT()
    try:
        is_done = kind(atoms, logfile=None).run(fmax=FMAX, steps=LIMIT)
    except RuntimeError:
        is_done = False
    return atoms.calc.calls if is_done else LIMIT, (time.process_time() - start) / atoms.calc.calls


def rattled(atoms: Atoms, seed: int) -> Atoms:
    atoms.center(vacuum=5)
    atoms.rattle(0.15, seed=seed)
    return atoms


def systems(seeds: int) -> dict[str, list[Atoms]]:
    clusters = [rattled(make(), seed) for make in CLUSTERS.values() for seed in range(seeds)]
    return {"ASE's tests": [atoms for atoms, _ in get_systems()], "Rattled clusters": clusters}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    kinds = DerivativeGPOptimizer, GPMin, BFGS
    print("| Systems | Force calls | GPMin | BFGS | Over GPMin's |")
    for name, group in systems(parser.parse_args().seeds).items():
        calls = gmean(np.array([[relaxed(k, atoms)[0] for k in kinds] for atoms in group]))
        print(f"| {name} | {' | '.join(f'{n:.1f}' for n in calls)} | {calls[0] / calls[1]:.2f} |")
    large = rattled(Octahedron("Cu", 6, 2), 0)
    calls, seconds = relaxed(DerivativeGPOptimizer, large)
    print(f"{len(large)} atoms take {calls} steps of {seconds:.2f} s.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
