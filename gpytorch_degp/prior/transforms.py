"""BoTorch's transforms of the inputs and the outcome."""

from collections.abc import Sequence
from typing import Any

import torch
from botorch.models.transforms import input as inputs
from botorch.models.transforms import outcome as outcomes
from torch import Tensor
from torch.nn import Module, ModuleList

from ..kernels.networks import unchanged
from ..operators.rows import Rows
from .scaling import Scaling


class InputMap(Module):
    """From the scaled inputs to the kernel's, through `steps` that take the raw inputs.

    Args:
        discrete: The columns that stay as they are.
        keeps_range: Whether the result is scaled as the inputs are, as the default kernel expects.
    """

    def __init__(
        self, steps: Sequence[Module], scaling: Scaling, discrete: list[int], keeps_range: bool
    ) -> None:
        super().__init__()
        self.steps, self.discrete, self.keeps_range = ModuleList(steps), discrete, keeps_range
        self.corners = torch.stack([scaling.lower, scaling.lower + scaling.span])
        self.scaled = scaling(Rows(self.corners)).X

    def forward(self, U: Tensor) -> Tensor:
        found = self._transformed(_remapped(U, self.scaled, self.corners))
        if found.shape != U.shape and (self.keeps_range or self.discrete):
            raise ValueError(
                f"input_transform maps shape {tuple(U.shape)} to {tuple(found.shape)}; expected "
                "the same shape, unless there is a covar_module for it, and no discrete column."
            )
        if self.keeps_range:
            found = _remapped(found, self._transformed(self.corners), self.scaled)
        if not self.discrete:
            return found
        is_discrete = U.new_tensor([axis in self.discrete for axis in range(U.shape[-1])]) > 0
        return U.where(is_discrete, found)

    def _transformed(self, X: Tensor) -> Tensor:
        step: Any
        for step in self.steps:
            X = step.transform(X)
        return X


def steps_of(transform: Any, on_train: bool) -> list[inputs.InputTransform]:
    """The parts of any chain that apply to the data too; or else those for predictions alone."""
    if isinstance(transform, inputs.ChainedInputTransform):
        return [step for part in transform.values() for step in steps_of(part, on_train)]
    return [transform] if transform is not None and transform.transform_on_train == on_train else []


def is_affine(step: Module) -> bool:
    return isinstance(step, inputs.AffineInputTransform)


def queried(step: Any, X: Tensor) -> Tensor:
    """The points at which a prediction for `X` is made."""
    with unchanged(step):
        return step.transform(X) if step.transform_on_eval else X


@torch.no_grad()
def prepared_transform(transform: Any, train_X: Tensor) -> inputs.InputTransform:
    """Checked, and with any bounds or moments that it learns taken from the data."""
    if not isinstance(transform, inputs.InputTransform):
        raise ValueError(f"input_transform is {transform!r}; expected one of BoTorch's.")
    steps, early = steps_of(transform, on_train=True), steps_of(transform, on_train=False)
    if [each for each in transform.modules() if each in early + steps] != early + steps:
        raise ValueError(
            "input_transform must start with the steps that are for predictions alone."
        )
    X, transform = train_X, transform.to(train_X)
    for step in steps:
        if isinstance(step, inputs.Round) or step.is_one_to_many or not step.transform_on_eval:
            raise ValueError(
                f"input_transform has {type(step).__name__}, through which derivatives cannot "
                "follow; expected a smooth map of each point, in training and in predictions."
            )
        X = step.train().transform(X)
    return transform.eval()


def outcome_options(transform: Any) -> tuple[bool, bool]:
    """Whether it takes the logarithm, and whether it standardises."""
    is_chain = isinstance(transform, outcomes.ChainedOutcomeTransform)
    kinds = [type(step) for step in (transform.values() if is_chain else [transform]) if step]
    log, standardize = outcomes.Log, outcomes.Standardize
    if kinds not in ([], [log], [standardize], [log, standardize]):
        raise ValueError(
            f"outcome_transform has {', '.join(kind.__name__ for kind in kinds)}; expected Log, "
            'Standardize, or both in that order. By default, output_warp="auto" learns a warp.'
        )
    return log in kinds, standardize in kinds


def _remapped(X: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """By the straight lines that take two `old` corners to the `new` ones."""
    widths = old[1] - old[0]
    return new[0] + (X - old[0]) * ((new[1] - new[0]) / widths.where(widths != 0, 1))
