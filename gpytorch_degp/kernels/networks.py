"""Networks as plain functions of each point, which is what a derivative needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise, starmap
from typing import Any

import torch
from gpytorch.utils.grid import ScaleToBounds
from torch import Tensor
from torch.nn import Linear, Module, ModuleList
from torch.nn.functional import linear

from ..operators.calculus import Function, name_of, on_flat_points, through_map
from ..operators.rows import Rows, Slot, side_by_side


class Features(Module):
    """The d inputs, in about the unit cube, beside `count` outputs of a small network of them."""

    def __init__(self, d: int, count: int, width: int) -> None:
        super().__init__()
        sizes = [d, width, width, count]
        self.layers = ModuleList(starmap(Linear, pairwise(sizes)))

    def forward(self, X: Tensor) -> Tensor:
        return self.push(Rows(X))[0].X

    def push(self, rows: Rows) -> list[Rows]:
        """The chain rule. At first order it is written out, which is several times quicker."""
        if len(rows.slots) > 1:
            return through_map(self, rows)
        inner = rows.mapped(4 * rows.X - 2, lambda ray: 4 * ray)
        layer: Any
        for number, layer in enumerate(self.layers):
            if number:  # SiLU
                gate = inner.X.sigmoid()
                slope = gate * (1 + inner.X * (1 - gate))
                inner = inner.mapped(inner.X * gate, partial(torch.mul, slope[..., None, :]))
            inner = inner.mapped(layer(inner.X), partial(linear, weight=layer.weight))
        pairs = zip(rows.slots, inner.slots, strict=True)
        slots = tuple(Slot(side_by_side(a.ray, b.ray), a.idle) for a, b in pairs)
        return [replace(rows, X=side_by_side(rows.X, inner.X), slots=slots)]


@contextmanager
def unchanged(network: Module) -> Iterator[None]:
    """In eval mode; and afterwards with its own mode, and any buffers that it has replaced."""
    before = [(module, module.training, dict(module._buffers)) for module in network.modules()]
    try:
        for module, *_ in before:
            module.training = False
        yield
    finally:
        for module, training, buffers in before:
            module.training = training
            module._buffers.update(buffers)


def pointwise(network: Function) -> Function:
    """`on_flat_points`. A module is run in the points' dtype, and is left `unchanged`."""
    if not isinstance(network, Module):
        return on_flat_points(network)

    def run(X: Tensor) -> Tensor:
        tensors = chain(network.named_parameters(), network.named_buffers())
        cast = {
            k: t.to(X.dtype) for k, t in tensors if t.is_floating_point() and t.dtype != X.dtype
        }
        with unchanged(network):
            return torch.func.functional_call(network, cast, (X,)) if cast else network(X)

    run.__name__ = name_of(network)
    return on_flat_points(run)


@torch.no_grad()
def check_pointwise(network: Function, X: Tensor) -> None:
    """Refuse one whose result for a point of `X`, `(..., d)`, depends on anything else."""
    if isinstance(network, Module) and any(isinstance(m, ScaleToBounds) for m in network.modules()):
        raise ValueError(
            "ScaleToBounds makes each point's features depend on the other points, or else clamps "
            "them, so it has no usable derivative. Leave it out, or end in torch.nn.Tanh."
        )
    if len(X := X.flatten(0, -2)) < 3:
        return
    alone = pointwise(network)(X[: (len(X) + 1) // 2])
    among_all = pointwise(network)(X)[: len(alone)]
    if ((among_all - alone).abs() > 1e-4 * alone.abs().max()).any():
        raise ValueError(
            f"{name_of(network)} is random, or mixes the points, as Dropout, BatchNorm and "
            "ScaleToBounds do in training. Pass the module itself, which is then run in eval mode."
        )
