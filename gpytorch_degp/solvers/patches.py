"""Patches of neighbouring points, taken as independent of each other."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .batches import Batch, batch_length, batch_of, cells_at
from .cholesky import refuse_second_derivatives
from .ranks import failing_together, own_pieces, sum_over_ranks
from .solver import Evidence, HeldOut, Solver, System


class Patches(Solver):
    """K is block diagonal, with one block for each patch.

    Args:
        tables: The patches' points, one patch per line and padded with −1. Lines that share a
            table are factorised together.
        distributed: Whether each process of `torch.distributed` takes only its share of the lines.
    """

    def __init__(self, system: System, tables: list[Tensor], distributed: bool) -> None:
        super().__init__(system)
        self.tables, self.distributed = tables, distributed

    def evidence(self, B: Tensor) -> Evidence:
        arguments = (self.system.noise, B), self.system.parameters
        terms = sum_over_ranks(self._own_evidence, *arguments, self.distributed)
        return Evidence(terms[0], terms[1:].view(len(B), len(B)), B.shape[-1])

    def solve(self, B: Tensor) -> Tensor:
        return sum_over_ranks(self._own_solve, (B,), (), self.distributed)

    def held_out(self, vectors: Tensor, folds: Tensor) -> HeldOut:
        """Each row by the rest of its patch, with the trend that all the patches give."""
        own = partial(self._own_held_out, self._detrended(vectors), folds)
        return HeldOut(*sum_over_ranks(own, (), (), self.distributed))

    @cached_property
    def _batches(self) -> list[Batch]:
        batches: list[Batch] = []
        for table in self.tables:
            cells = cells_at(self.system.data, table)
            pieces = own_pieces(table, batch_length(self.system, cells), self.distributed)
            batches += [batch_of(self.system, cells[lines]) for lines in pieces]
        return batches

    def _own_evidence(self, noise: Tensor, B: Tensor) -> Tensor:
        total = (0 * B.sum()).expand(1 + len(B) ** 2)  # a process may have no patch
        with failing_together(B.device, self.distributed):
            for batch in self._batches[:-1]:
                total = total + _Recomputed.apply(batch, noise, B, *self.system.parameters)
            for batch in self._batches[-1:]:
                total = total + _summed_terms(batch, noise, B)
        return total

    def _own_solve(self, B: Tensor) -> Tensor:
        solved = 0 * B
        with failing_together(B.device, self.distributed):
            for batch in self._batches:
                found = batch.solve(batch.gather(B)).transpose(0, 1)
                solved[:, batch.index[batch.real]] = found[:, batch.real]
        return solved

    def _own_held_out(self, residual: Tensor, folds: Tensor) -> Tensor:
        result = residual.new_zeros(3, len(residual))
        with failing_together(residual.device, self.distributed):
            for batch in self._batches:
                found = batch.held_out(batch.gather(residual[None])[:, 0], folds[batch.index])
                result[:, batch.index[batch.real]] = torch.stack(found)[:, batch.real]
        return result


def _summed_terms(batch: Batch, noise: Tensor, B: Tensor) -> Tensor:
    logdet, gram = batch.terms(noise, batch.gather(B))
    return torch.cat([logdet.sum()[None], gram.sum(0).flatten()])


class _Recomputed(torch.autograd.Function):
    """`_summed_terms`, computed again for the gradient, so that one batch's graph exists at a time.

    Torch's own checkpoints cannot hold the `torch.func` calls that kernels make.
    """

    @staticmethod
    def forward(ctx: Any, batch: Batch, noise: Tensor, B: Tensor, *parameters: Tensor) -> Tensor:
        ctx.batch = batch
        ctx.save_for_backward(noise, B, *parameters)
        return _summed_terms(batch, noise, B)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_second_derivatives('the many patches of solver="vecchia"')
        noise, B, *parameters = ctx.saved_tensors
        inputs = [tensor.detach().requires_grad_() for tensor in (noise, B)]
        with torch.enable_grad():
            terms = _summed_terms(ctx.batch, *inputs)
        return None, *torch.autograd.grad(
            terms, inputs + parameters, grad, retain_graph=True, materialize_grads=True
        )
