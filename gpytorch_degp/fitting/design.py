"""How the points are laid out, which decides what holding them out can show."""

import torch
from torch import Tensor

from ..models.noise import ROUNDING

GRID_TOLERANCE = 0.01  # in steps; a grid that was printed with few digits is still one
PROBES = 200  # enough to meet a region that is a hundredth of the whole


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


def probes(points: Tensor) -> Tensor:
    """Repeatable points between `points`, whose inputs are each distributed as theirs are."""
    generator = torch.Generator().manual_seed(0)
    ranks = torch.rand(
        PROBES, points.shape[-1], generator=generator, dtype=points.dtype, device="cpu"
    )
    ranks = ranks.to(points.device) * (len(points) - 1)
    ordered = points.sort(0).values
    below, above = (ordered.gather(0, index.long()) for index in (ranks.floor(), ranks.ceil()))
    return below.lerp(above, ranks.frac())
