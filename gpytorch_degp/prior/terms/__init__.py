"""What `fit` may add to the default kernel. To add one, list a `KernelTerm` in `Form`."""

from dataclasses import dataclass, field, fields

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ...kernels.combinations import Scaled
from ...kernels.covariance import Covariance
from ...kernels.warps import InputWarp
from ..features import Conflicts, Feature
from .additive import SingleInputs
from .bowl import Bowl
from .metric import Metric
from .product import InputFactors
from .rough import ShortScale
from .subspace import Subspace
from .tail import Tail
from .term import KernelTerm, MainKernel


@dataclass(frozen=True, kw_only=True)
class Form:
    """The size of each term, by the name that users give to `fit`; 0 if it is not in use."""

    tail: int = field(default=0, metadata={"term": Tail})
    metric: int = field(default=0, metadata={"term": Metric})
    product: int = field(default=0, metadata={"term": InputFactors})
    additive: int = field(default=0, metadata={"term": SingleInputs})
    rough: int = field(default=0, metadata={"term": ShortScale})
    subspace: int = field(default=0, metadata={"term": Subspace})
    bowl: int = field(default=0, metadata={"term": Bowl})

    @property
    def used(self) -> dict[str, int]:
        return {name: size for name, size in vars(self).items() if size}


TERMS: dict[str, type[KernelTerm]] = {each.name: each.metadata["term"] for each in fields(Form)}
ANY_TERM = Conflicts(
    "A term",
    dict.fromkeys(
        [Feature.OWN_KERNEL, Feature.FROZEN_KERNEL],
        "the fit must be free to shape the kernel",
    ),
)
TERM_CONFLICTS = {name: Conflicts(f'"{name}"', kind.CONFLICTS) for name, kind in TERMS.items()}


class Terms(torch.nn.ModuleDict):
    """One of each term, for the data's range in each of the kernel's inputs, `(d,)`."""

    tail: Tail
    metric: Metric
    product: InputFactors
    additive: SingleInputs
    rough: ShortScale
    subspace: Subspace
    bowl: Bowl

    def __init__(self, unit: Tensor) -> None:
        super().__init__({name: kind(unit) for name, kind in TERMS.items()})

    def used(self, form: Form) -> list[tuple[KernelTerm, int]]:
        """Each with its size."""
        return [(getattr(self, name), size) for name, size in form.used.items()]

    def main(self, kernel: Kernel, warp: InputWarp | None, form: Form) -> MainKernel:
        """The full interaction of the default `kernel`, as the terms of `form` have shaped it."""
        main = MainKernel(kernel.base_kernel, warp)
        for term, size in self.used(form):
            main = term.reshaped(main, size)
        return main

    def projection(self, form: Form) -> Tensor:
        """V, `(..., d, rank)`, of the subspace or else of the metric."""
        if form.subspace:
            return self.subspace.projection(form.subspace)
        return self.metric.projection(form.metric)

    def covariance(self, kernel: Kernel, warp: InputWarp | None, form: Form) -> Covariance:
        """The default `kernel`, on the output of any `warp`, with the terms of `form`."""
        main = self.main(kernel, warp, form)
        covariance = main.covariance()
        for term, _ in self.used(form):
            covariance = term.joined(covariance, main)
        return Scaled(covariance, lambda: kernel.outputscale)
