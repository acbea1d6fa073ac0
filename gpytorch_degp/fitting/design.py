"""How the points are laid out, which decides what holding them out can show."""

from torch import Tensor

from ..prior.noise import ROUNDING

GRID_TOLERANCE = 0.01  # in steps; a grid that was printed with few digits is still one
ENOUGH_LEVELS = 8


def is_grid(unit_points: Tensor) -> bool:
    """Whether each input's values are evenly spaced. Then they cannot show a wave between them."""
    for column in unit_points.unbind(-1):
        gaps = column.sort().values.diff()
        if len(gaps := gaps[gaps > ROUNDING]):
            multiples = gaps / gaps.min()
            if (multiples - multiples.round()).abs().max() > GRID_TOLERANCE:
                return False
    return True


def has_few_levels(points: Tensor) -> bool:
    """Whether points share their few coordinates, so that none is new to a term in one input."""
    levels = 1 + int((points.sort(0).values.diff(dim=0) > 0).sum(0).median())
    return levels < min(ENOUGH_LEVELS, len(points) / 2)
