"""Derivative covariances as a plain GPyTorch kernel."""

from collections.abc import Iterable
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..operators import Operator
from ..operators.algebra import as_operators
from ..operators.sums import sums_for
from .covariance import probe_at
from .translate import covariance_of


class DerivativeKernel(Kernel):
    """cov(Lₐf(xᵢ), L_b f(xⱼ)) for k operators L, for use in your own `ExactGP`.

    On inputs `(..., n, d)` and `(..., m, d)` it gives `(..., nk, mk)`, point by point with the
    operators inside. `DerivativeKernel(RBFKernel(), [Partial(), *gradient(d)])` is
    `RBFKernelGrad()`.

    Args:
        kernel: The kernel of f.
        operators: The k operators.
        kwargs: As for `gpytorch.kernels.Kernel`. With `active_dims`, axes count those inputs alone.
    """

    def __init__(self, kernel: Kernel, operators: Iterable[Operator], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.base_kernel = kernel.expand_batch(self.batch_shape) if self.batch_shape else kernel
        self.operators = as_operators(operators)
        self.order = max(operator.order for operator in self.operators)
        covariance_of(kernel).check(self.order, None)

    def __getitem__(self, index: Any) -> Kernel:
        """GPyTorch's own would keep the old batch shape, as this has no parameters to index."""
        dims = None if self.active_dims is None else self.active_dims.tolist()
        return DerivativeKernel(self.base_kernel[index], self.operators, active_dims=dims)

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return len(self.operators)

    def forward(
        self,
        x1: Tensor,
        x2: Tensor,
        diag: bool = False,
        last_dim_is_batch: bool = False,
        **params: Any,
    ) -> Tensor:
        if last_dim_is_batch:
            raise ValueError("DerivativeKernel does not support last_dim_is_batch.")
        dtype = torch.promote_types(x1.dtype, self.base_kernel.dtype)
        covariance = covariance_of(self.base_kernel)
        a = sums_for(x1.to(dtype), self.operators)
        b = a if x2 is x1 else sums_for(x2.to(dtype), self.operators)
        covariance.check(self.order, probe_at(a.X, a.terms.moved()))
        return covariance.diagonal(a, b) if diag else covariance.matrix(a, b)
