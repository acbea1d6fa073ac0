"""How the points are laid out, which decides what holding them out can show."""

from torch import Tensor

from ..prior.noise import ROUNDING

GRID_TOLERANCE = 0.01  # in steps; a grid that was printed with few digits is still one


def grid_step(unit_points: Tensor) -> float:
    """The spacing of points in the unit cube if they lie on a regular grid, or else 0."""
    steps = []
    for column in unit_points.unbind(-1):
        gaps = column.sort().values.diff()
        if len(gaps := gaps[gaps > ROUNDING]):
            multiples = gaps / gaps.min()
            if (multiples - multiples.round()).abs().max() > GRID_TOLERANCE:
                return 0.0
            steps.append(float(gaps.min()))
    return min(steps, default=0.0)


def levels(points: Tensor) -> int:
    """How many different values the typical input takes."""
    return 1 + int((points.sort(0).values.diff(dim=0) > 0).sum(0).median())
