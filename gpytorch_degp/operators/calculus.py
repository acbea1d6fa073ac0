"""Derivatives of torch functions along rays, and the chain rule at any order."""

import math
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from .rows import Rows, Slot

Function = Callable[[Tensor], Tensor]

_FORWARD_MODE = threading.RLock()  # torch counts its levels for the whole process


def elementwise_derivatives(fn: Function, x: Tensor, order: int) -> list[Tensor]:
    """fn(x), fn′(x), … up to `order`, for a function that acts on each entry alone."""
    last, lower = _up_to(fn, order, x)
    return [*lower, last]


def _up_to(fn: Function, order: int, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The derivative of that order, and the lower ones."""
    if order == 0:
        return fn(x), []
    found: tuple = torch.func.vjp(partial(_up_to, fn, order - 1), x, has_aux=True)
    last, pull_back, lower = found
    return pull_back(torch.ones_like(last))[0], [*lower, last]


def directional(fn: Function, x: Tensor, slots: Sequence[Slot]) -> Tensor:
    """Π (idle + ray·∇) fn at `x`. Rays broadcast to `x`, and `idle` to the result."""
    if not slots:
        return fn(x)
    (ray, idle), inner = slots[0], partial(directional, fn, slots=slots[1:])
    with _FORWARD_MODE:
        _load_forward_mode()
        value, slope = torch.func.jvp(inner, (x.contiguous(),), (ray.expand_as(x).contiguous(),))[
            :2
        ]
    return slope if idle is None else slope + idle * value


@cache
def _load_forward_mode() -> None:
    """Torch then warns of its own call of `torch.jit.script`, which no user can mend."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        torch.func.jvp(torch.neg, (one := torch.ones(1),), (one,))


def apply(fn: Function, rows: Rows) -> Tensor:
    """`rows` applied to fn: `(..., P, d)` → `(..., P, F)`. The result is `(..., n, k, F)`."""
    if not rows.slots:
        return fn(rows.X)[..., None, :]
    padded = replace(rows, present=None)
    x = torch.broadcast_tensors(rows.X[..., None, :], *(slot.ray for slot in rows.slots))[0]
    slots = [
        Slot(padded.flatten(ray, -3), None if idle is None else padded.flatten(idle)[..., None])
        for ray, idle in rows.slots
    ]
    return directional(fn, padded.flatten(x, -3), slots).unflatten(-2, rows.shape)


def applied_flat(fn: Function, rows: Rows) -> Tensor:
    """`apply` for any rows, sums included. The result is `(..., size, F)`."""
    return rows.collect(rows.terms.flatten(apply(fn, rows.terms), -3))


def on_flat_points(fn: Function) -> Function:
    """Let a function written for `(P, d)` take `(..., P, d)`, and give `(..., P, F)`."""

    def batched(X: Tensor) -> Tensor:
        flat = X.flatten(0, -2)
        result = fn(flat)
        if result.shape[:1] != flat.shape[:1]:
            raise ValueError(
                f"{name_of(fn)} maps shape {tuple(flat.shape)} to {tuple(result.shape)}; "
                "expected one row of results per point."
            )
        return result.reshape(*X.shape[:-1], math.prod(result.shape[1:]))

    return batched


def name_of(thing: object) -> str:
    """The name of a function, or the class name of an object."""
    return getattr(thing, "__name__", type(thing).__name__)


def partitions(count: int) -> Iterator[list[tuple[int, ...]]]:
    """Every way to split 0..count − 1 into non-empty parts."""
    if count == 0:
        yield []
        return
    last = count - 1
    for parts in partitions(last):
        yield [*parts, (last,)]
        for i, part in enumerate(parts):
            yield [*parts[:i], (*part, last), *parts[i + 1 :]]


def chain_rule(
    rows: Rows, image: Tensor, along: Callable[[list[Tensor]], Tensor], per_input: bool = False
) -> list[Rows]:
    """Faà di Bruno's formula: `rows` on f∘g, as a sum of rows on f.

    Args:
        image: g at the points, `(..., n, F)`.
        along: Gives g's derivative along a list of rays, `(..., n, k, F)`.
        per_input: Whether g's higher derivatives are zero along rays that share no input.
    """

    @cache
    def slot(part: tuple[int, ...]) -> Slot:
        idle = rows.slots[part[0]].idle if len(part) == 1 else None
        return Slot(along([rows.slots[i].ray for i in part]), idle)

    @cache
    def is_zero(part: tuple[int, ...]) -> bool:
        return not math.prod(rows.slots[i].ray != 0 for i in part).any()  # type: ignore[union-attr]

    terms = []
    for parts, count in _distinct_partitions(tuple(rows.slot_kinds())).items():
        if not (per_input and rows.is_high_order and any(is_zero(p) for p in parts if len(p) > 1)):
            slots = list(map(slot, parts))
            if count > 1:
                slots[0] = Slot(count * slots[0].ray)
            terms.append(replace(rows, X=image, slots=tuple(slots)))
    return terms


@cache
def _distinct_partitions(kinds: tuple[int, ...]) -> Counter[tuple[tuple[int, ...], ...]]:
    """The `partitions` of things of these `kinds`, and how many of them look the same."""
    return Counter(
        tuple(sorted(tuple(sorted(kinds[i] for i in part)) for part in parts))
        for parts in partitions(len(kinds))
    )


def through_map(fn: Function, rows: Rows) -> list[Rows]:
    """The chain rule through any smooth map, `(..., P, d)` → `(..., P, F)`."""
    return chain_rule(
        rows, fn(rows.X), lambda rays: apply(fn, replace(rows, slots=tuple(map(Slot, rays))))
    )


def through_elementwise(
    derivatives: Callable[[Tensor, int], list[Tensor]], rows: Rows
) -> list[Rows]:
    """The chain rule through a map of each input alone, given its `derivatives` up to an order."""
    terms = derivatives(rows.X, len(rows.slots))
    return chain_rule(rows, terms[0], partial(elementwise_rays, terms), per_input=True)


def elementwise_rays(terms: list[Tensor], rays: list[Tensor]) -> Tensor:
    """The derivative along `rays` of a map of each input alone, from its own derivatives."""
    return math.prod(rays, start=terms[len(rays)][..., None, :])


def operator_polynomials(rows: Rows) -> list[Tensor]:
    """On a function of input i alone, each operator is Σₚ cₚ ∂ᵢᵖ. These are the cₚ.

    Each broadcasts to `(..., n, k, d)`.
    """
    coefficients = [rows.X.new_ones(1, 1, rows.X.shape[-1])]
    for ray, idle in rows.slots:
        raised = [0 * coefficients[0], *(ray * c for c in coefficients)]
        if idle is not None:
            for p, c in enumerate(coefficients):
                raised[p] = raised[p] + idle[..., None] * c
        coefficients = raised
    return coefficients
