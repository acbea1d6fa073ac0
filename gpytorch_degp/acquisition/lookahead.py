"""BoTorch's look-ahead acquisition functions, with fantasies that include derivatives."""

from typing import Any

import torch
from botorch.acquisition import AcquisitionFunction, qKnowledgeGradient
from botorch.models.model import Model
from botorch.posteriors import Posterior
from botorch.sampling import MCSampler
from botorch.utils.transforms import concatenate_pending_points, t_batch_mode_transform
from torch import Tensor

from ..models.base import DerivativeModel
from ..operators import Operator, Operators, Partial
from ..operators.algebra import as_operators, gradient


class qDerivativeKnowledgeGradient(qKnowledgeGradient):
    """The expected best posterior mean, E[maxₓ μ(x)], once X has returned values and derivatives.

    This is d-KG (Wu, Poloczek, Wilson and Frazier 2017) in BoTorch's one-shot form: it takes
    `(b, q + num_fantasies, d)`, and `optimize_acqf` returns the q candidates.

    Args:
        model: A fitted `DerivativeGP` or `MultiSubmodel`.
        args: `qKnowledgeGradient`'s other arguments, such as `num_fantasies`.
        operators: The derivatives that an evaluation returns, beside the value. By default, the
            gradient.
        kwargs: Likewise, such as `current_value` and `X_pending`.
    """

    def __init__(
        self,
        model: DerivativeModel,
        *args: Any,
        operators: Operators = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(_Measuring(model, _returned(model, operators)), *args, **kwargs)


class qDerivativeVarianceReduction(AcquisitionFunction):
    """The fall in f's mean posterior variance over `mc_points`, once X has been evaluated.

    It takes `(b, q, d)` and gives `(b,)`. Maximise it for active learning.

    Args:
        model: A fitted `DerivativeGP` or `MultiSubmodel`.
        mc_points: Where accuracy matters, `(m, d)`.
        operators: The derivatives that an evaluation returns, beside the value. By default, the
            gradient.
        X_pending: Points being evaluated now, `(p, d)`.
    """

    model: DerivativeModel
    mc_points: Tensor

    def __init__(
        self,
        model: DerivativeModel,
        mc_points: Tensor,
        operators: Operators = None,
        X_pending: Tensor | None = None,
    ) -> None:
        super().__init__(model)
        self.operators = _returned(model, operators)
        self.register_buffer("mc_points", mc_points)
        self.set_X_pending(X_pending)

    @concatenate_pending_points
    @t_batch_mode_transform()  # type: ignore[arg-type]
    def forward(self, X: Tensor) -> Tensor:
        # Variances do not depend on what is measured, so one fantasy at the mean is exact.
        sampler = _AtMean(torch.Size([1]), seed=0)
        fantasy = self.model.fantasize(X, sampler, operators=self.operators)
        before, after = (m.posterior(self.mc_points).variance for m in (self.model, fantasy))
        return (before - after[0]).mean((-2, -1))


class _AtMean(MCSampler):
    def forward(self, posterior: Any) -> Tensor:
        return posterior.mean[None]


class _Measuring(Model):
    """`model`, except that its fantasies are of `operators`."""

    num_outputs = 1

    def __init__(self, model: DerivativeModel, operators: list[Operator]) -> None:
        super().__init__()
        self.model, self.operators = model, operators

    @property
    def batch_shape(self) -> torch.Size:
        return self.model.batch_shape

    def posterior(self, *args: Any, **kwargs: Any) -> Posterior:
        return self.model.posterior(*args, **kwargs)

    def fantasize(self, X: Tensor, sampler: MCSampler) -> DerivativeModel:
        return self.model.fantasize(X, sampler, operators=self.operators)


def _returned(model: DerivativeModel, operators: Operators) -> list[Operator]:
    """The value, and then the derivatives."""
    if not isinstance(model, DerivativeModel):
        raise NotImplementedError(
            f"{type(model).__name__} does not support fantasies of derivatives; use a DerivativeGP."
        )
    listed = gradient(model.data.dim) if operators is None else as_operators(operators)
    return [Partial(), *(operator for operator in listed if operator.group)]
