"""Sums over the processes of `torch.distributed`, with the gradient of the whole sum on each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

from .cholesky import INDEFINITE, refuse_second_derivatives


def check_distributed(is_distributed: bool) -> None:
    if is_distributed and not distributed.is_initialized():
        raise ValueError("distributed=True needs torch.distributed.init_process_group() first.")


def own_share(groups: Tensor, is_distributed: bool) -> Tensor:
    """Whether this process holds each of `groups`."""
    if not is_distributed:
        return torch.ones_like(groups, dtype=torch.bool)
    return groups % distributed.get_world_size() == distributed.get_rank()


def own_pieces(table: Tensor, length: int, is_distributed: bool) -> list[Tensor]:
    """The numbers of this process's lines of `table`, in pieces of at most `length`."""
    lines = torch.arange(len(table), device=table.device)
    return [piece for piece in lines[own_share(lines, is_distributed)].split(length) if len(piece)]


def sum_over_ranks(
    fn: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    parameters: Sequence[Tensor],
    is_distributed: bool,
) -> Tensor:
    """Σ fn(*inputs) over the ranks. All hold the same inputs, and the `parameters` fn reads."""
    if not is_distributed:
        return fn(*inputs)
    return _Sum.apply(fn, torch.is_grad_enabled(), len(inputs), *inputs, *parameters)


@contextmanager
def failing_together(device: torch.device, is_distributed: bool) -> Iterator[None]:
    """If a factorisation fails on one rank, it fails on all, so that they stay in step."""
    if not is_distributed:
        yield
        return
    failed = False
    try:
        yield
    except torch.linalg.LinAlgError:
        failed = True
    if _all_reduce(torch.tensor(float(failed), device=device)):
        raise torch.linalg.LinAlgError(INDEFINITE)


def _all_reduce(part: Tensor) -> Tensor:
    total = part.detach().clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total)
    return total


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fn: Any, tracked: bool, count: int, *tensors: Tensor) -> Tensor:
        inputs = [tensor.detach().requires_grad_(tracked) for tensor in tensors[:count]]
        with torch.set_grad_enabled(tracked):
            ctx.part, ctx.inputs = fn(*inputs), [*inputs, *tensors[count:]]
        return _all_reduce(ctx.part)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_second_derivatives("a distributed model")
        parts = torch.autograd.grad(
            ctx.part, ctx.inputs, grad, retain_graph=True, materialize_grads=True
        )
        return None, None, None, *map(_all_reduce, parts)
