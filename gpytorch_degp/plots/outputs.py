"""Lets a picture of one output take a model of several."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from ..models import MultiOutputGP
from .style import set_title


def per_output(plot: Callable[..., Axes]) -> Callable[..., Any]:
    @wraps(plot)
    def plotted(model: Any, *args: Any, output: Any = None, **options: Any) -> Any:
        if not isinstance(model, MultiOutputGP):
            if output is not None:
                raise ValueError(f"output is {output!r}, but the model has a single output.")
            return plot(model, *args, **options)
        if output is not None:
            return plot(model[output], *args, **options)
        m, given, truth = model.num_outputs, options.pop("ax", None), options.pop("truth", None)
        if given is None:
            given = plt.subplots(1, m, figsize=(4.8 * m, 4.4), layout="constrained")[1]
        if len(axes := np.ravel(given)) != m:
            raise ValueError(f"ax holds {len(axes)} axes; expected {m}, or an output to draw.")
        for i, (own, ax) in enumerate(zip(model, axes, strict=True)):
            if truth is not None:
                options["truth"] = (
                    (lambda X, i=i: truth(X)[..., i]) if callable(truth) else truth[i]
                )
            plot(own, *args, ax=ax, **options)
            name = model.outputs[i] if model.outputs else f"output {i}"
            set_title(ax, str(name), *ax.get_title().splitlines())
        return axes

    return plotted
