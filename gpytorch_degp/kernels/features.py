"""Random Fourier features φ, with E[φ(x)·φ(x′)] = k(x, x′): functions drawn from a kernel."""

import math
from dataclasses import replace
from functools import partial, reduce

import torch
from torch import Tensor
from torch.distributions import Gamma
from torch.nn.functional import pad

from ..operators.calculus import Function
from .additive import Additive
from .affine import Affine
from .combinations import Mapped, Product, Scaled, Sum, Weighted
from .covariance import Covariance
from .formulas import Matern
from .interactions import Interactions
from .local import Local
from .radial import Mixture, Radial, rbf_profile
from .symmetric import Symmetric
from .translate import RationalQuadratic


class NoSpectrumError(NotImplementedError):
    """A kernel has no known random features."""


def random_features(covariance: Covariance, X: Tensor, count: int) -> Function:
    """φ: `(..., n, d)` → `(..., n, count)`, for points like `X`. Uses torch's random state."""
    match covariance:
        case Scaled(inner, scale):
            features = random_features(inner, X, count)
            return lambda x: scale().sqrt() * features(x)
        case Mapped(inner):
            features = random_features(inner, covariance.image(X), count)
            return lambda x: features(covariance.image(x))
        case Symmetric(inner, kernel):
            features, group = random_features(inner, X, count), kernel.permutations
            return lambda x: reduce(torch.add, (features(x[..., p]) for p in group)) / len(group)
        case Weighted(inner, loadings):
            features, rank = random_features(inner, X, count), loadings(X).shape[-1]
            signs = X.new_empty(rank, count).normal_().sign()
            return lambda x: features(x) * (loadings(x.detach()) @ signs)
        case Sum(first, second):
            one = random_features(first, X, count // 2)
            other = random_features(second, X, count - count // 2)
            return lambda x: torch.cat([one(x), other(x)], -1)
        case Product(first, second):
            one, other = random_features(first, X, count), random_features(second, X, count)
            return lambda x: math.sqrt(count) * one(x) * other(x)
        case Local():
            features = random_features(covariance.inner, X, count)
            return lambda x: covariance.envelope(x) * features(x)
        case Affine():
            draws = X.new_empty(1 + X.shape[-1], count).normal_() / math.sqrt(count)
            return lambda x: draws[0] + x @ draws[1:]
        case Additive(terms):
            return _additive_features(*terms(), count)
        case Interactions(profile, coordinates, factors, warp):
            one = random_features(Mapped(Radial("", profile, None), coordinates), X, count)
            other = _interaction_features(*factors(), count)
            return lambda x: math.sqrt(count) * one(x) * other(x if warp is None else warp(x))
        case Radial(profile=Mixture(scales, tail)) if scales and not isinstance(covariance, Matern):
            single = replace(covariance, profile=Mixture(None, tail) if tail else rbf_profile)
            parts: list[Covariance] = [
                Scaled(_narrowed(single, ratio), partial(torch.clone, weight))
                for weight, ratio in zip(*scales(), strict=True)
            ]
            return random_features(reduce(Sum, parts), X, count)
        case Radial() if (radii := _radii(covariance, X.new_ones(count))) is not None:
            frequencies, weights = _wide_normal(X, count)
            lengthscale = 1 if covariance.kernel is None else covariance.kernel.lengthscale
            frequencies = frequencies * radii[:, None] / lengthscale
            phases = 2 * math.pi * torch.rand_like(weights)
            return lambda x: (2 * weights).sqrt() * torch.cos(x @ frequencies.mT + phases)
    name = type(getattr(covariance, "kernel", None)).__name__
    raise NoSpectrumError(
        f"Pathwise samples need a spectrum, and {name} has none known. Use posterior(X).rsample()."
    )


def _narrowed(radial: Radial, ratio: Tensor) -> Covariance:
    """With lengthscales that are `ratio` times as long."""
    return Mapped(radial, lambda rows: [rows.mapped(rows.X / ratio, lambda ray: ray / ratio)])


def _additive_features(weights: Tensor, lengthscales: Tensor, count: int) -> Function:
    """Each feature belongs to one input and one scale, in turn."""
    term = torch.arange(count, device=weights.device) % weights.numel()
    draws, importance = _wide_normal(weights.new_empty(0, 1), count)
    frequencies, axes = draws[:, 0] / lengthscales.flatten()[term], term % weights.shape[-1]
    # A weighted `bincount` would not be repeatable on CUDA.
    totals = pad(importance, (0, -count % weights.numel())).view(-1, weights.numel()).sum(0)
    shares = weights.flatten()[term] * importance / totals[term]
    phases = 2 * math.pi * torch.rand_like(shares)
    return lambda x: (2 * shares).sqrt() * torch.cos(x[..., axes] * frequencies + phases)


def _interaction_features(shares: Tensor, lengthscales: Tensor, count: int) -> Function:
    """Each input has a frequency with the chance of its share. Rare ones are drawn more often."""
    chances = shares.clamp_min(0.5 / len(shares))
    used = torch.rand(count, len(shares), dtype=shares.dtype, device=shares.device) < chances
    weights = torch.where(used, shares / chances, (1 - shares) / (1 - chances)).prod(-1)
    frequencies = used * shares.new_empty(used.shape).normal_() / lengthscales
    heights, phases = (2 * weights / weights.sum()).sqrt(), 2 * math.pi * torch.rand_like(weights)
    return lambda x: heights * torch.cos(x @ frequencies.mT + phases)


def _radii(radial: Radial, ones: Tensor) -> Tensor | None:
    """Matérn and RQ kernels are mixtures of RBFs; these are draws of their inverse widths."""
    if isinstance(radial, Matern):
        nu = radial.kernel.nu * ones  # type: ignore[union-attr]
        return Gamma(nu, nu).sample().rsqrt()
    own = radial.alpha if isinstance(radial, RationalQuadratic) else None
    if tail := (radial.profile.tail if isinstance(radial.profile, Mixture) else own):
        return Gamma(tail() * ones, tail() * ones).sample().sqrt()
    return ones if radial.profile is rbf_profile else None


def _wide_normal(X: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Normal draws and their importance weights, half of them from a wider normal.

    Exact data pins down the common frequencies, so the posterior's spread comes from the rare.
    """
    d = X.shape[-1]
    width = 1 + 2 / math.sqrt(d)
    draws = torch.randn(count, d, dtype=X.dtype, device=X.device)
    draws[::2] *= width
    log_ratio = draws.square().sum(-1) * (1 - width**-2) / 2 - d * math.log(width)
    return draws, torch.sigmoid(-log_ratio) / torch.sigmoid(-log_ratio).sum()
