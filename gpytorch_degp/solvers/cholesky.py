"""Cholesky factors with the least nugget that works, and the likelihood's gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from .blocked import inverse

NUGGET = 1e-13  # relative to the diagonal; a larger one costs accuracy on exact data
JITTER = 1e-15  # the same for a posterior's covariance, to which it is about the rounding error
MAX_NUGGET = 1e-3
INDEFINITE = "The covariance is not positive definite: check the kernel and its hyperparameters."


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
            failed = (failed > 0) | L.diagonal(dim1=-2, dim2=-1).isnan().any(-1)  # CUDA lets NaN by
            if not failed.any():
                return L, nuggets
            del L
            nuggets, nugget = torch.where(failed[..., None], 10 * nuggets, nuggets), 10 * nugget
    finally:
        diagonal.copy_(original)
    raise torch.linalg.LinAlgError(INDEFINITE)


def padding(noise: Tensor, prior: Tensor, nugget: Tensor | float) -> Tensor:
    """What `factorise` adds to the diagonal. A row with no variance at all says nothing."""
    return noise + nugget * prior + (prior + noise == 0)


def cholesky(K: Tensor, noise: Tensor, prior: Tensor) -> Tensor:
    """`factorise`'s L, with plain autograd."""
    L, nugget = factorise(K, noise, prior, NUGGET)
    if not (torch.is_grad_enabled() and (K.requires_grad or noise.requires_grad)):
        return L
    return torch.linalg.cholesky_ex((K + padding(noise, prior, nugget).diag_embed()).mT).L


def gram_factor(gram: Tensor) -> Tensor:
    """The Cholesky factor of a matrix such as HᵀK⁻¹H, `(..., p, p)`, which may be singular."""
    diagonal = gram.diagonal(dim1=-2, dim2=-1).clone()
    return cholesky(gram, torch.zeros_like(diagonal), diagonal)


def whiten(B: Tensor, L: Tensor) -> Tensor:
    """BL⁻ᵀ."""
    return solve_triangular(L, B.mT, upper=False).mT


def unwhiten(B: Tensor, L: Tensor) -> Tensor:
    """BL⁻¹."""
    return solve_triangular(L.mT, B.mT, upper=True).mT


def solve_with(B: Tensor, L: Tensor) -> Tensor:
    """BK⁻¹, for K = LLᵀ."""
    return unwhiten(whiten(B, L), L)


def log_determinant(L: Tensor) -> Tensor:
    return 2 * L.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def slope_in_place(Z: Tensor, of_logdet: Tensor, alpha: Tensor, of_B: Tensor) -> Tensor:
    """Turn entries Z of K⁻¹ into the gradient for K's entries and their mirror images together."""
    return Z.mul_(2 * of_logdet).baddbmm_(alpha.mT, of_B, alpha=-1)


def folded(square: Tensor) -> Tensor:
    """`slope_in_place` of a block on the diagonal, with each pair of entries counted once."""
    square.diagonal(dim1=-2, dim2=-1).mul_(0.5)
    return square.triu_()


def gaussian_terms(K: Tensor, noise: Tensor, prior: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """log|A| and BA⁻¹Bᵀ for the matrix A that `factorise` forms; differentiable in everything."""
    return _GaussianTerms.apply(K, noise, prior, B)


def tracked_slopes(
    K: Tensor, noise: Tensor, prior: Tensor, B: Tensor, of_logdet: Tensor, of_gram: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `gaussian_terms` for K, `noise` and B, with graphs of their own."""
    L = cholesky(K, noise, prior)
    of_B = (of_gram + of_gram.mT) @ (alpha := solve_with(B, L))
    of_K = of_logdet[..., None, None] * torch.cholesky_inverse(L) - alpha.mT @ of_B / 2
    return of_K, of_K.diagonal(dim1=-2, dim2=-1), of_B


def refuse_second_derivatives(what: str) -> None:
    """For a `backward` that keeps no graph. Torch's own guard stays silent for a scalar loss."""
    if torch.is_grad_enabled():
        raise NotImplementedError(f"There are no second derivatives through {what}.")


class _GaussianTerms(torch.autograd.Function):
    """Uses the closed form A⁻¹ − ααᵀ, at a fraction of the cost of autograd through L."""

    @staticmethod
    def forward(ctx: Any, K: Tensor, noise: Tensor, prior: Tensor, B: Tensor) -> Any:
        L, nugget = factorise(K, noise, prior, NUGGET)
        white = whiten(B, L)
        ctx.save_for_backward(K, noise, prior, B, L, white, nugget)
        return log_determinant(L), white @ white.mT

    @staticmethod
    def backward(ctx: Any, of_logdet: Tensor, of_gram: Tensor) -> Any:
        K, noise, prior, B, L, white, nugget = ctx.saved_tensors
        if torch.is_grad_enabled():
            of_K, of_noise, of_B = tracked_slopes(K, noise, prior, B, of_logdet, of_gram)
            return of_K, of_noise, nugget * of_noise, of_B
        alpha = unwhiten(white, L)
        of_B = (of_gram + of_gram.mT) @ alpha
        batch = of_logdet.numel()
        L_flat, left, right = (t.reshape(batch, *t.shape[-2:]) for t in (L, alpha, of_B))
        of_K = slope_in_place(inverse(L_flat).mT, of_logdet.reshape(batch, 1, 1), left, right)
        of_K = folded(of_K).reshape(L.shape)
        of_noise = of_K.diagonal(dim1=-2, dim2=-1).clone()
        return of_K, of_noise, nugget * of_noise, of_B
