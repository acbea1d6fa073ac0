"""Cholesky factors with the least nugget that works, and the likelihood's gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.linalg import solve_triangular

NUGGET = 1e-13  # relative to the diagonal; a larger one costs accuracy on exact data
MAX_NUGGET = 1e-3
INVERSE_BLOCK = 256


@torch.no_grad()
def factorise(K: Tensor, noise: Tensor, prior: Tensor, nugget: float) -> tuple[Tensor, Tensor]:
    """L with LLᵀ = K + diag(noise + nugget × prior), raising the nugget until L exists.

    Args:
        K: `(..., N, N)`. Only its upper triangle is read.
        prior: The rows' prior variances, `(..., N)`.

    Returns:
        L, and the nugget of each matrix, `(..., 1)`.
    """
    nuggets = K.new_full((*K.shape[:-2], 1), nugget)
    diagonal = K.data.diagonal(dim1=-2, dim2=-1)  # changed and put back, which saves a copy of K
    original = diagonal.clone()
    try:
        while nugget <= MAX_NUGGET:
            diagonal.copy_(original + padding(noise, prior, nuggets))
            L, failed = torch.linalg.cholesky_ex(K.mT)
            if not failed.any():
                return L, nuggets
            del L
            nuggets, nugget = torch.where(failed[..., None] > 0, 10 * nuggets, nuggets), 10 * nugget
    finally:
        diagonal.copy_(original)
    raise torch.linalg.LinAlgError(
        "The covariance is not positive definite: check the kernel and its hyperparameters."
    )


def padding(noise: Tensor, prior: Tensor, nugget: Tensor | float) -> Tensor:
    """What `factorise` adds to the diagonal. A row with no variance at all says nothing."""
    return noise + nugget * prior + (prior + noise == 0)


def cholesky(K: Tensor, noise: Tensor, prior: Tensor) -> Tensor:
    """`factorise`'s L, with plain autograd."""
    L, nugget = factorise(K, noise, prior, NUGGET)
    if not (torch.is_grad_enabled() and (K.requires_grad or noise.requires_grad)):
        return L
    return torch.linalg.cholesky_ex((K + padding(noise, prior, nugget).diag_embed()).mT).L


def whiten(B: Tensor, L: Tensor) -> Tensor:
    """BL⁻ᵀ."""
    return solve_triangular(L, B.mT, upper=False).mT


def unwhiten(B: Tensor, L: Tensor) -> Tensor:
    """BL⁻¹, so that `unwhiten(whiten(B, L), L)` is BK⁻¹."""
    return solve_triangular(L.mT, B.mT, upper=True).mT


def log_determinant(L: Tensor) -> Tensor:
    return 2 * L.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def inverse(L: Tensor) -> Tensor:
    """(LLᵀ)⁻¹ by Takahashi's recurrence, whose work is nearly all in matrix products."""
    Z = L.new_empty(L.shape)
    for start in reversed(range(0, L.shape[-1], INVERSE_BLOCK)):
        own, rest = slice(start, start + INVERSE_BLOCK), slice(start + INVERSE_BLOCK, None)
        corner = L[..., own, own]
        T = unwhiten(L[..., rest, own], corner)
        below = -(Z[..., rest, rest] @ T)
        root = unwhiten(torch.eye(corner.shape[-1], dtype=L.dtype, device=L.device), corner)
        top = root.mT @ root - T.mT @ below
        Z[..., rest, own], Z[..., own, rest] = below, below.mT
        Z[..., own, own] = (top + top.mT) / 2
    return Z


def gaussian_terms(K: Tensor, noise: Tensor, prior: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """log|A| and BA⁻¹Bᵀ for the matrix A that `factorise` forms; differentiable in everything."""
    return _GaussianTerms.apply(K, noise, prior, B)


class _GaussianTerms(torch.autograd.Function):
    """Uses the closed form A⁻¹ − ααᵀ, at a fraction of the cost of autograd through L."""

    @staticmethod
    def forward(ctx: Any, K: Tensor, noise: Tensor, prior: Tensor, B: Tensor) -> Any:
        L, nugget = factorise(K, noise, prior, NUGGET)
        white = whiten(B, L)
        ctx.save_for_backward(L, white, nugget)
        return log_determinant(L), white @ white.mT

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_logdet: Tensor, of_gram: Tensor) -> Any:
        L, white, nugget = ctx.saved_tensors
        alpha = unwhiten(white, L)
        of_B = (of_gram + of_gram.mT) @ alpha
        of_K = inverse(L).mul_(of_logdet[..., None, None])
        batch = of_K.shape[:-2].numel()
        of_K.view(batch, *of_K.shape[-2:]).baddbmm_(
            alpha.reshape(batch, *alpha.shape[-2:]).mT,
            of_B.reshape(batch, *alpha.shape[-2:]),
            alpha=-0.5,
        )
        of_noise = of_K.diagonal(dim1=-2, dim2=-1).clone()
        return of_K, of_noise, nugget * of_noise, of_B
