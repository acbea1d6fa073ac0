"""What a fit works on, and the value that it passes around."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..data.dataset import Dataset
from ..data.spacing import folds_of
from ..data.trust import Trust
from ..inference.likelihood import Likelihood
from ..models.base import DerivativeModel
from ..models.state import is_trainable
from ..prior.features import LEARNED_INPUT_WARP, Feature
from ..prior.prior import Prior
from ..prior.structure import Structure
from ..prior.terms import ANY_TERM, TERMS
from .progress import one_blas_thread, progress_bar
from .training_data import TrainingData

Parameters = dict[str, Tensor]
"""Raw values for a model's `fitted_tensors`, by name. They are never changed in place."""


@dataclass(frozen=True, eq=False)
class Fit:
    """A structure and its hyperparameters: the start of a search, or its result.

    Attributes:
        loss: Comparable only between fits that were trained on the same rows.
        free: How many numbers the data decided.
        is_held: Whether training must leave its parameters alone.
        leverage: The share of a value's held-out error that the parameters hide, if it is known.
    """

    structure: Structure
    parameters: Parameters
    loss: float = math.inf
    converged: bool = False
    free: int = 0
    is_held: bool = False
    leverage: float = 0.0

    def having(self, **changes: object) -> Fit:
        """A start with these changes to the structure."""
        structure = replace(self.structure, **changes)  # type: ignore[arg-type]
        return Fit(structure, self.parameters, is_held=self.is_held, leverage=self.leverage)

    def starting_at(self, changes: Parameters) -> Fit:
        """A start with these changes to the parameters."""
        return Fit(self.structure, self.parameters | changes)


@dataclass
class Progress:
    """Counts losses, and knows what to fall back on if the fit is cut short."""

    bar: tqdm
    evaluations: int = 0
    best: Callable[[], Fit] | None = None

    def count(self, evaluations: int) -> None:
        self.evaluations += evaluations
        self.bar.update(evaluations)


@dataclass
class Problem:
    """A private copy of the model, which fits only read, and the options of `fit`."""

    model: DerivativeModel
    progress: Progress
    method: str
    starts: int
    rng: np.random.Generator
    considered: set[str]
    required: set[str]
    given: Likelihood
    doubts_runs: bool = True
    hides_wave: bool = False  # whether f may wave between a grid's nodes, unseen by held-out ones
    pilots: dict[Trust, Fit] = field(default_factory=dict)
    _views: dict[Trust, TrainingData] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.model.record.is_unbiased = True
        self.model.likelihood.switch(self.model.likelihood.switches())
        self._own = self.model.features
        self.folds = folds_of(self.data, self.model.scaling.span, self.given.is_local)
        self.lengths = self.data.ray_lengths(self.model.scaling.span)
        self._caller = _Caller(self.model)
        named = [*self.model.named_parameters(), *self.model.named_buffers()]
        self._names = {id(tensor): name for name, tensor in named}
        # Torch's own tying would swap twice in a module that is used twice, and not swap back.
        self._places: dict[str, list[str]] = {name: [] for name, _ in named}
        for path, module in self._caller.named_modules():
            for members in module.named_parameters, module.named_buffers:
                for place, tensor in members(path, recurse=False, remove_duplicate=False):
                    self._places[self.name(tensor)].append(place)
        values = {name: value.detach() for name, value in fitted_tensors(self.model).items()}
        self.initial = Fit(self.model.structure, values)  # the model as it was passed

    @property
    def data(self) -> Dataset:
        return self.given.data

    @property
    def learns_noise(self) -> bool:
        """Whether the user leaves it to the fit to decide how good the data is."""
        return self.model.likelihood.learned and self.model.likelihood.log_level.requires_grad

    @cached_property
    def chooses_warp(self) -> bool:
        warp = self.model.warp
        return warp.automatic and is_trainable(warp) and not LEARNED_INPUT_WARP.refusal(self._own)

    @cached_property
    def chooses_kernel(self) -> bool:
        """Whether the kernel is the fit's own to shape."""
        return not ANY_TERM.refusal(self._own)

    def features(self, trust: Trust) -> set[Feature]:
        """Those of the model, and of the data as `trust` has it."""
        return self._own | self.view(trust).features

    @cached_property
    def is_rest_composable(self) -> bool:
        """Whether an output warp could take the rows that a sample of large data leaves out."""
        return self.data is self.model.data or bool(self.model.data.composable.all())

    @cached_property
    def wanted(self) -> Tensor:
        """Whether each row is of the function that the user is after: the highest fidelity's."""
        if (axis := self.model.roles.fidelity) is None:
            return torch.ones_like(self.data.point, dtype=torch.bool)
        levels = self.data.points[self.data.point, axis]
        return levels == levels.max()

    @cached_property
    def importance(self) -> Tensor:
        """Of each point, `(P,)`. Together, cheap runs count no more than the real ones."""
        wanted = torch.zeros_like(self.data.points[:, 0]).index_fill(
            0, self.data.point[self.wanted], 1
        )
        return wanted.clamp_min((wanted.sum() / (1 - wanted).sum()).clamp_max(1))

    def name(self, tensor: Tensor) -> str:
        """Of one of the model's parameters or buffers."""
        return self._names[id(tensor)]

    def values_for(self, module: torch.nn.Module, **values: Tensor | float) -> Parameters:
        """`values` for the parameters or buffers of those names in one of the model's modules."""
        tensors = [getattr(module, name) for name in values]
        pairs = zip(tensors, values.values(), strict=True)
        return {self.name(tensor): torch.zeros_like(tensor) + value for tensor, value in pairs}

    def view(self, trust: Trust) -> TrainingData:
        if trust not in self._views:
            self._views[trust] = TrainingData(self.model, self.given, self.folds, trust)
        return self._views[trust]

    def are_comparable(self, one: Fit, other: Fit) -> bool:
        """Whether their losses are, since both can take the same rows."""
        usable = self.view(one.structure.trust).usable
        return usable(one.structure).equal(usable(other.structure))

    def switches(self, structure: Structure) -> Tensor:
        return structure.switches(self.model.likelihood.active)

    def call[T](self, work: Callable[[], T], parameters: Parameters, active: Tensor) -> T:
        """`work()`, while the model's modules hold `parameters` and the noise switches `active`."""
        values = {**parameters, self.name(self.model.likelihood.active): active}
        own = self.initial.parameters
        named = {at: v for k, v in values.items() if v is not own.get(k) for at in self._places[k]}
        return torch.func.functional_call(self._caller, named, (work,), tie_weights=False)

    def using[T](self, fit: Fit, work: Callable[[Prior], T]) -> T:
        """`work` on `fit`'s prior, which is for the data of its view."""
        prior = self.view(fit.structure.trust).prior(fit.structure)
        with torch.no_grad():
            return self.call(lambda: work(prior), fit.parameters, self.switches(fit.structure))


@contextmanager
def opened(
    model: DerivativeModel,
    method: str = "Newton",
    starts: int = 1,
    seed: int = 0,
    show_progress: bool = False,
    considered: Iterable[str] = TERMS,
    required: Iterable[str] = (),
    given: Likelihood | None = None,
) -> Iterator[Problem]:
    """The problem of fitting `model`, in a mode in which it can be worked on.

    Args:
        given: The likelihood, if it is not the model's own.
    """
    if model.batch_shape:
        raise NotImplementedError("A model with batches of new data cannot be fitted.")
    with (
        progress_bar(show_progress, "fit", " losses") as bar,
        one_blas_thread,
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        model.given_likelihood.check_fittable(model.prior)
        rng, terms = np.random.default_rng(seed), (set(considered), set(required))
        given = given or model.given_likelihood
        yield Problem(model.clone(), progress := Progress(bar), method, starts, rng, *terms, given)
        progress.best = None  # it refers to the problem, whose tables can now be freed


def derived_buffers(model: DerivativeModel) -> list[Tensor]:
    """Those that a fit works out from the data."""
    return [*model.terms.buffers(), *model.output_warp.buffers(), model.likelihood.steepness]


def fitted_tensors(model: DerivativeModel) -> Parameters:
    """A model's parameters and its `derived_buffers`, by name."""
    derived = set(derived_buffers(model))
    buffers = {name: buffer for name, buffer in model.named_buffers() if buffer in derived}
    return dict(model.named_parameters()) | buffers


class _Caller(torch.nn.Module):
    """Lets `functional_call` run any work on a model."""

    def __init__(self, model: DerivativeModel) -> None:
        super().__init__()
        self.model = model

    def forward[T](self, work: Callable[[], T]) -> T:
        return work()
