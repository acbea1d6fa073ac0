"""LAPACK's potrf and potri in place, on the lower triangle, with nearly all the work in products.

Torch's own routines copy the matrix, which costs as much memory again and a third of the time.
"""

import torch
from torch import Tensor
from torch.linalg import solve_triangular

CPU_BLOCK, GPU_BLOCK = 96, 1024


def factorise_(A: Tensor) -> Tensor:
    """Overwrite A, `(N, N)`, with its Cholesky factor. Returns whether that failed."""
    failures = []
    for i, j in _blocks(A):
        panel = A[i:, i:j].addmm_(A[i:, :i], A[i:j, :i].mT, alpha=-1)
        corner, failed = torch.linalg.cholesky_ex(panel[: j - i])
        A[i:j, i:j], A[j:, i:j] = corner, solve_triangular(corner, A[j:, i:j].mT, upper=False).mT
        failures.append(failed)
    return torch.stack(failures).any() | A.diagonal().isnan().any()  # CUDA lets NaN by


def inverse(L: Tensor) -> Tensor:
    """As `invert_`, but in a copy. For small matrices, torch's own routine has less overhead."""
    return torch.cholesky_inverse(L) if len(_blocks(L)) <= 2 else invert_(L.clone())


def invert_(L: Tensor) -> Tensor:
    """Overwrite L, `(b, N, N)`, with L⁻ᵀL⁻¹.

    Takahashi's recurrence is shorter, but loses the gradient when the matrix is ill-conditioned.
    """
    for i, j in _blocks(L):  # forward substitution, skipping the zeros of L⁻¹
        panel = L[:, i:, i:j].clone()
        L[:, i:, i:j].zero_().diagonal(dim1=-2, dim2=-1).fill_(1)
        L[:, i:j, :j] = row = solve_triangular(panel[:, : j - i], L[:, i:j, :j], upper=False)
        L[:, j:, :j].baddbmm_(panel[:, j - i :], row, alpha=-1)
    for i, j in _blocks(L):  # each line of the product overwrites one that is no longer needed
        L[:, i:j, :j] = L[:, i:, i:j].mT @ L[:, i:, :j]
    return L


def _blocks(A: Tensor) -> list[tuple[int, int]]:
    size, step = A.shape[-1], CPU_BLOCK if A.device.type == "cpu" else GPU_BLOCK
    return [(start, min(start + step, size)) for start in range(0, size, step)]
