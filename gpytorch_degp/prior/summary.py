"""What a model prints."""

from textwrap import shorten

import torch
from torch import Tensor

from ..arguments.labels import Names
from ..data.dataset import Dataset
from ..kernels.lengthscales import lengthscales_in
from ..operators import Partial
from ..operators.rows import Rows, rows_for
from .description import noun
from .prior import Prior

MAX_NUMBERS, MAX_WIDTH = 20, 200
SAME_FOR_ALL_INPUTS = {"tail", "rough", "bowl"}  # terms that have no lengthscales of their own


@torch.no_grad()
def summary(name: str, data: Dataset, prior: Prior, columns: Names, details: dict[str, str]) -> str:
    orders = data.orders.unique().tolist()
    lines = {
        **({"inputs": shorten(", ".join(map(str, columns)), MAX_WIDTH)} if columns else {}),
        "observations": ", ".join(f"{(data.orders == p).sum()} {noun(p)}" for p in orders),
        "noise": ", ".join(f"{noun(p)} {_noise(data, prior, p)}" for p in orders),
        "lengthscales": "; ".join(_lengthscales(data, prior)),
        **details,
    }
    body = "".join(f"\n  {key}: {text or 'none'}" for key, text in lines.items())
    return f"{name}: {len(data.points)} points, {data.dim} inputs{body}"


def _noise(data: Dataset, prior: Prior, order: int) -> str:
    unstated = data.variances[data.orders == order].isnan()
    level = float(prior.noise.module.levels[order])
    learned = f"{100 * level:.3g}% of their size" if level else "exact"
    if unstated.all():
        return learned
    return f"as stated, or else {learned}" if unstated.any() else "as stated"


def _lengthscales(data: Dataset, prior: Prior) -> list[str]:
    if not len(data):
        return []
    if prior.form.used.keys() - SAME_FOR_ALL_INPUTS:  # the kernel's own would then mislead
        return [f"with all its terms, {_numbers(_overall_lengths(data, prior))}"]
    texts = []
    for kernel, _, axes in lengthscales_in(prior.kernel, prior.scaling(Rows(data.points)).X):
        name, lengthscale = type(kernel).__name__, kernel.lengthscale.flatten()
        if axes is None:
            texts.append(f"{name} {_numbers(lengthscale)} on its own features")
            continue
        lengths = lengthscale * prior.scaling.width[axes]
        if prior.discrete is not None and not set(axes.tolist()) <= set(prior.discrete.axes):
            lengths = lengths[~torch.isin(axes, axes.new_tensor(prior.discrete.axes))]
        texts.append(f"{name} {_numbers(lengths)}")
    return texts


def _overall_lengths(data: Dataset, prior: Prior) -> Tensor:
    """The prior's spread over that of its slope in each input, which for an RBF is ℓ."""
    axes = list(range(data.dim)) if prior.discrete is None else prior.discrete.continuous
    rows = rows_for(data.points.median(0).values[None], [Partial(), *map(Partial, axes)])
    variances = prior.covariance.diagonal(rows)
    return (variances[0] / variances[1:]).sqrt()


def _numbers(values: Tensor) -> str:
    if len(values) > MAX_NUMBERS:
        return f"from {values.min():.4g} to {values.max():.4g}"
    return f"[{', '.join(f'{value:.4g}' for value in values.tolist())}]"
