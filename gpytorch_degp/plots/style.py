"""What all the pictures share: new axes, legends, titles and the choice of a logarithmic scale."""

from textwrap import fill

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import offset_copy
from numpy.typing import NDArray
from torch import Tensor

LEGEND_DROP = 32  # points below the axes, which clears the ticks and the label
BINS = 60
TITLE_WIDTH = 52  # characters
DECADE = 10  # numbers with a smaller ratio look much the same on either scale


def arrays(*tensors: Tensor) -> list[NDArray]:
    return [tensor.detach().flatten().cpu().numpy() for tensor in tensors]


def axes_for(ax: Axes | None) -> Axes:
    return ax or plt.subplots(figsize=(5.6, 4.4), layout="constrained")[1]


def add_legend(ax: Axes) -> None:
    """Below the axes, where it can cover no data."""
    below = offset_copy(ax.transAxes, ax.get_figure(root=True), y=-LEGEND_DROP, units="points")
    place: dict = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below}
    columns = 2 if len(ax.get_legend_handles_labels()[0]) == 4 else 3
    ax.legend(ncols=columns, frameon=False, fontsize="small", columnspacing=1, **place)


def set_title(ax: Axes, *lines: str) -> None:
    wrapped = (fill(line, TITLE_WIDTH) for line in lines if line)
    ax.set_title("\n".join(wrapped), fontsize="medium")


def scale_for(given: Tensor, modelled: Tensor) -> str:
    """ "log" if `modelled`, the model's own coordinate for `given`, is nearer that than linear."""
    if len(given) < 3 or not 0 < DECADE * given.min() < given.max():
        return "linear"

    def likeness(other: Tensor) -> Tensor:
        return (modelled - modelled.mean()) @ (other - other.mean()) / other.std()

    return "log" if likeness(given.log()) > likeness(given) else "linear"


def bins_for(ax: Axes, sample: NDArray) -> list[float]:
    """On a logarithmic axis, if most of a positive sample would crowd into the first tenth."""
    low, high = sample.min(), sample.max()
    if low > 0 and DECADE * (np.quantile(sample, 0.75) - low) < high - low and high > DECADE * low:
        ax.set_xscale("log")
        return np.geomspace(low, high, BINS + 1).tolist()
    return np.histogram_bin_edges(sample, BINS).tolist()
