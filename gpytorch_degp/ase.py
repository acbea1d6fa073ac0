"""An ASE optimiser. It needs the `ase` extra."""

from pathlib import Path
from typing import IO, Any

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from ase.filters import UnitCellFilter
from ase.neighborlist import neighbor_list
from ase.optimize.optimize import Optimizer as AseOptimizer
from numpy.typing import NDArray

from .optimize import Optimizer

# A guess at the Hessian, with a spring between neighbours (after Packwood et al. 2016).
STIFFNESS = 5.0  # eV/Å², at the sum of two covalent radii, if that is 2 Å
DECAY = 3.0  # of its logarithm, per such length
REACH = 1.6  # in such lengths
SIDEWAYS = 0.05  # of the stiffness along the spring
ANCHOR = 0.1  # of the mean stiffness; it keeps whole molecules from drifting for free


class DerivativeGPOptimizer(AseOptimizer):
    """Relaxes atoms by the descent of `minimize`, with one force call in each step.

    It takes constraints and cell filters, and is run with `run(fmax=, steps=)`. The forces must be
    the energy's gradient, so it does not suit a nudged elastic band.

    Args:
        restart: A file for its state, from which it goes on if that exists.
        logfile, trajectory, options: As for any ASE optimiser.
        maxstep: The furthest that an atom moves in one step, in Å; by default 0.2.
    """

    def __init__(
        self,
        atoms: Atoms,
        restart: str | Path | None = None,
        logfile: IO | str | Path | None = "-",
        trajectory: str | Path | None = None,
        maxstep: float | None = None,
        **options: Any,
    ) -> None:
        self.maxstep = self.defaults["maxstep"] if maxstep is None else maxstep
        if not self.maxstep > 0:
            raise ValueError(f"maxstep is {maxstep}; expected a positive distance.")
        super().__init__(atoms, restart, logfile, trajectory, **options)

    def initialize(self) -> None:
        self._runs: list[tuple[NDArray, float, NDArray]] = []
        self._expected = np.empty(0)  # where its last step left the atoms

    def read(self) -> None:
        self.initialize()
        axes, runs, self._expected = self.load()
        self._start(axes, *runs[0])
        for run in runs:
            self._proposal(*run)

    def step(self) -> None:
        system = self.optimizable
        run = system.get_x(), system.get_value(), system.get_gradient()
        # The user may have moved the atoms since. Files of positions round them.
        if run[0].shape != self._expected.shape or np.abs(run[0] - self._expected).max() > 1e-6:
            curvatures, axes = np.linalg.eigh(_hessian(self.atoms, len(run[0])))
            self._start(axes / curvatures**0.5 @ axes.T, *run)
        system.set_x(run[0] + self._shortened(self._proposal(*run) - run[0]))
        self._expected = system.get_x()
        self.dump((self._axes, self._runs, self._expected))

    def _start(self, axes: NDArray, x: NDArray, _: float, gradient: NDArray) -> None:
        """The search is over z, at the positions x + `axes` z."""
        self._runs, self._axes, self._inverse, self._origin = [], axes, np.linalg.inv(axes), x
        first = np.linalg.norm(self._inverse @ self._shortened(axes @ axes @ gradient))
        self._search = Optimizer(None, np.zeros(len(x)), gtol=0, x_scale=first or 1)
        self._search.ask()

    def _proposal(self, x: NDArray, energy: float, gradient: NDArray) -> NDArray:
        self._search._move_last(z := self._inverse @ (x - self._origin))
        self._search.tell(z, energy, self._axes @ gradient)
        self._runs.append((x, energy, gradient))
        if not len(asked := self._search.ask()):
            raise RuntimeError(f"The forces cannot reach fmax. {self._search.result().message}")
        return self._origin + self._axes @ asked[0]

    def _shortened(self, step: NDArray) -> NDArray:
        return step / max(1, np.linalg.norm(step.reshape(-1, 3), axis=-1).max() / self.maxstep)


def _hessian(system: Any, size: int) -> NDArray:
    """A guess, `(size, size)`. Whatever is no atom's position has the mean stiffness."""
    atoms = system.atoms if isinstance(system, UnitCellFilter) else system
    springs = _springs(atoms) if isinstance(atoms, Atoms) else np.zeros((0, 0))
    own, typical = len(springs), springs.diagonal().sum() / max(len(springs), 1) or STIFFNESS
    H = typical * np.eye(size)
    if own:
        free = _projector(atoms)
        H[:own, :own] += free.T @ (springs - (1 - ANCHOR) * H[:own, :own]) @ free
    return H


def _springs(atoms: Atoms) -> NDArray:
    radii, n = covalent_radii[atoms.numbers], len(atoms)
    i, j, lengths, bonds = neighbor_list("ijdD", atoms, REACH * radii)
    usual, along = radii[i] + radii[j], bonds / lengths[:, None]
    stiffness = STIFFNESS * (2 / usual) ** 2 * np.exp(-DECAY * (lengths / usual - 1))
    blocks = stiffness[:, None, None] * (along[..., None] * along[:, None] + SIDEWAYS * np.eye(3))
    H = np.zeros((n, n, 3, 3))
    np.add.at(H, (i, i), blocks)
    np.add.at(H, (i, j), -blocks)
    return H.swapaxes(1, 2).reshape(3 * n, 3 * n)


def _projector(atoms: Atoms) -> NDArray:
    """Onto the motions that the constraints allow, as they do to forces."""
    forces = np.eye(3 * len(atoms) + 1, 3 * len(atoms))
    for constraint in atoms.constraints:
        for row in forces:
            constraint.adjust_forces(atoms, row.reshape(-1, 3))
    return (forces[:-1] - forces[-1]).T  # a restraint adds the same force to each
