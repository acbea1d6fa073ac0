"""The interface of a term that `fit` may add to the default kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn import Module

from ...kernels.combinations import Mapped
from ...kernels.covariance import Covariance
from ...kernels.radial import Mixture, Radial, rbf_profile
from ...kernels.translate import warped
from ...kernels.warps import InputWarp
from ...operators.calculus import Function, through_elementwise
from ...operators.rows import Rows
from ..features import Feature
from ..scaling import Scaling

Naming = Callable[[Tensor, float], str]
"""The names of the continuous inputs whose entries, `(d,)`, reach a threshold."""

NOTABLE = 0.1  # the share of an input's slope variance from which its own term is mentioned

# A term that is more than one function of a distance has these conflicts.
NOT_RADIAL = dict.fromkeys(
    [Feature.WIDE, Feature.ITERATED], "that solver is only quick with one function of a distance"
)


class MainKernel(NamedTuple):
    """φ(‖Δz‖²): the interaction of all the inputs, with a variance of 1.

    Attributes:
        rbf: Holds the lengthscales ℓ.
        scales, tail: As for `Mixture`, which is then φ. By default φ(s) = exp(−s/2).
        coordinates: The chain rule through x → z. By default z = w/ℓ, for the warped inputs w.
    """

    rbf: Kernel
    warp: InputWarp | None
    scales: Callable[[], tuple[Tensor, Tensor]] | None = None
    tail: Callable[[], Tensor] | None = None
    coordinates: Callable[[Rows], list[Rows]] | None = None

    @property
    def profile(self) -> Function:
        return Mixture(self.scales, self.tail) if self.scales or self.tail else rbf_profile

    def in_lengthscales(self, rows: Rows) -> list[Rows]:
        """The default `coordinates`."""
        lengthscale = self.rbf.lengthscale
        parts = [rows] if self.warp is None else through_elementwise(self.warp.derivatives, rows)
        image = parts[0].X / lengthscale
        return [part.mapped(image, lambda ray: ray / lengthscale[..., None, :]) for part in parts]

    def covariance(self) -> Covariance:
        if self.coordinates is None:
            return warped(Radial("RBFKernel", self.profile, self.rbf), self.warp)
        return Mapped(Radial("RBFKernel", self.profile, None), self.coordinates)


class KernelTerm(Module, ABC):
    """Holds its own parameters. Unless it holds a module, `fit` may give them a batch dimension.

    It is built from the data's range in each of the kernel's inputs, `(d,)`. Its `size` is its
    entry in a `Form`: 1, unless it comes in several sizes. Subclasses override what they need.
    """

    CONFLICTS: ClassVar[Mapping[Feature, str]] = {}
    LIMITS: ClassVar[dict[str, tuple[float, float]]] = {}
    """Bounds on each parameter, by name."""

    def reshaped(self, main: MainKernel, size: int) -> MainKernel:
        """`main` with another profile or other coordinates."""
        return main

    def joined(self, covariance: Covariance, main: MainKernel) -> Covariance:
        """The kernel so far, with this term added or multiplied in."""
        return covariance

    def mean(self, rows: Rows, scaling: Scaling) -> Tensor | float:
        """What it adds to the prior mean of `rows`, `(..., size)`."""
        return 0.0

    @property
    def has_mean(self) -> bool:
        return type(self).mean is not KernelTerm.mean

    def penalties(self) -> list[Tensor]:
        """Minus the log of each prior on its parameters, `(*batch,)`."""
        return []

    def in_use(self, name: str, size: int) -> int:
        """How many of a parameter's first elements are trained."""
        return self.get_parameter(name).numel()

    @abstractmethod
    def described(self, rbf: Kernel, size: int, naming: Naming) -> str:
        """In plain words, for the model's summary."""
