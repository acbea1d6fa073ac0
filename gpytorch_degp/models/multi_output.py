"""One model for several outputs of the same inputs."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, wraps
from textwrap import indent
from typing import Any, Self

import numpy as np
import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models import ModelListGP
from botorch.posteriors import GPyTorchPosterior
from botorch.sampling import ListSampler, MCSampler
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import BlockDiagLinearOperator, DenseLinearOperator
from numpy.typing import NDArray
from torch import Tensor

from ..arguments.arrays import ArrayLike
from ..arguments.labels import Names, labels_of
from ..arguments.outputs import by_output, output_number, values_of
from ..operators import Operators
from ..operators.algebra import as_operators
from .base import DerivativeModel
from .derivative_gp import DerivativeGP
from .posterior import JointNormal, Posterior, transformed

MANY_OUTPUTS = 50


class MultiOutputGP(ModelListGP):
    """An independent `DerivativeGP` for each of m outputs, as a BoTorch model list.

    Each output has its own structure, and NaN means not observed. `model[i]`, or `model[name]` if
    `train_Y` is a frame, is one output's model. `fit`, `leave_one_out` and `check_gradients` give
    a list, with one result for each output.

    Args:
        train_X: `(n, d)`.
        train_Y: `(n, m)`.
        train_Yvar: Known noise variances: a number, or anything that broadcasts to `(n, m)`.
        grad: `(n, m, d)`.
        grad_var: A number, or anything that broadcasts to `(n, m, d)`.
        hess: `(n, m, d, d)`.
        derivatives: A list of `Observed` and `Bounded` for each output.
        options: As for `DerivativeGP`. Each output gets its own copy of a kernel or a mean.

    Any argument after `train_Y` may also be a dict from outputs, by name or number, to what
    `DerivativeGP` takes. Outputs that it leaves out get the default.
    """

    models: Any
    outputs: Names

    def __init__(
        self,
        train_X: ArrayLike,
        train_Y: ArrayLike,
        train_Yvar: ArrayLike = None,
        *,
        grad: ArrayLike = None,
        grad_var: ArrayLike = None,
        hess: ArrayLike = None,
        derivatives: Any = None,
        **options: Any,
    ) -> None:
        if len(shape := np.shape(values_of(train_Y, "train_Y"))) != 2 or not shape[1]:
            raise ValueError(f"train_Y has shape {tuple(shape)}; expected (n, m).")
        if shape[1] > MANY_OUTPUTS:
            message = f"MultiOutputGP fits each of these {shape[1]} outputs on its own, which is "
            warnings.warn(message + "slow. FieldGP fits them all at once.", stacklevel=2)
        outputs = labels_of(train_Y).columns
        given = {"train_Y": train_Y, "train_Yvar": train_Yvar, "derivatives": derivatives}
        given |= {"grad": grad, "grad_var": grad_var, "hess": hess}
        shared = {name: value for name, value in options.items() if not isinstance(value, Mapping)}
        given |= {name: value for name, value in options.items() if name not in shared}
        models = []
        for i, own in enumerate(by_output(given, outputs, shape[1])):
            with naming_output(outputs, i):
                models.append(DerivativeGP(train_X, **own, **copy.deepcopy(shared)))
        super().__init__(*models)
        self.outputs = outputs

    @classmethod
    def of(cls, models: Iterable[DerivativeGP], outputs: Names = None) -> Self:
        """From one model for each output, all with the same inputs."""
        joined = cls.__new__(cls)
        ModelListGP.__init__(joined, *models)
        joined.outputs = outputs
        return joined

    def __getitem__(self, output: Any) -> DerivativeGP:
        return self.models[output_number(output, self.outputs, len(self.models), "The output")]

    def __iter__(self) -> Iterator[DerivativeGP]:
        return iter(self.models)

    def __repr__(self) -> str:
        names = self.outputs or range(len(self.models))
        parts = (f"output {name}, {model}" for name, model in zip(names, self, strict=True))
        return "MultiOutputGP\n" + indent("\n".join(parts), "  ")

    def posterior(  # type: ignore[override]
        self,
        X: ArrayLike,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
        operators: Operators = None,
    ) -> GPyTorchPosterior:
        """As for `DerivativeGP`. With k operators, it is `(..., n, m·k)`, output by output."""
        listed, m = as_operators(operators), len(self.models)
        numbers = [output_number(i, None, m, "output_indices") for i in output_indices or range(m)]
        noises: Any = [observation_noise] * m
        if isinstance(observation_noise, Tensor):
            shape = *observation_noise.shape[:-1], m * len(listed)
            noises = observation_noise.expand(shape).split(len(listed), -1)
        parts = [self[i].posterior(X, None, noises[i], operators=listed) for i in numbers]
        posterior = parts[0] if len(parts) == 1 else _Independent(parts)
        return transformed(posterior, posterior_transform, parts[0]._rows.X)

    def predict(
        self, X: ArrayLike, operators: Operators = None, return_std: bool = False
    ) -> NDArray | tuple[NDArray, NDArray]:
        """As for `DerivativeGP`, with an axis for the outputs: `(n, m)`, or `(n, m, k)`."""
        listed = None if operators is None else as_operators(operators)
        found = [model.predict(X, listed, return_std) for model in self]
        stacked = np.stack(found, -1 if listed is None else -2)
        return (stacked[0], stacked[1]) if return_std else stacked

    def condition_on_observations(  # type: ignore[override]
        self,
        X: ArrayLike,
        Y: ArrayLike,
        grad: ArrayLike = None,
        derivatives: Any = None,
        noise: ArrayLike = None,
        grad_var: ArrayLike = None,
        hess: ArrayLike = None,
    ) -> Self:
        """A new model with more data, shaped as for the constructor, and the same hyperparameters.

        As in BoTorch, `X` may also be a list with each output's points.
        """
        given = {"Y": Y, "noise": noise, "derivatives": derivatives}
        given |= {"grad": grad, "grad_var": grad_var, "hess": hess}
        m, models = len(self.models), []
        listed = isinstance(X, list) and len(X) == m and getattr(X[0], "ndim", 0) > 1
        for i, own in enumerate(by_output(given, self.outputs, m)):
            with naming_output(self.outputs, i):
                points, values = X[i] if listed else X, own.pop("Y", None)
                models.append(self[i].condition_on_observations(points, values, **own))
        return self.of(models, self.outputs)

    def fantasize(  # type: ignore[override]
        self,
        X: Tensor,
        sampler: MCSampler,
        observation_noise: Tensor | None = None,
        evaluation_mask: Tensor | None = None,
        **options: Any,
    ) -> Self:
        """BoTorch's fantasies of each output. It takes `operators`, as `DerivativeGP` does."""
        if not isinstance(sampler, ListSampler) and evaluation_mask is None:
            # One sampler would give every output the same draws.
            seeds = range(sampler.seed, sampler.seed + len(self.models))
            sampler = ListSampler(*(_reseeded(sampler, seed) for seed in seeds))
        plain = ModelListGP(*self)
        found: Any = plain.fantasize(X, sampler, observation_noise, evaluation_mask, **options)
        return self.of(found.models, self.outputs)

    def get_fantasy_model(
        self, inputs: list[Tensor], targets: list[Tensor], **options: Any
    ) -> Self:
        """GPyTorch's form of conditioning, with a list of points and values for each output."""
        stock: Any = ModelListGP(*self)
        found = stock.get_fantasy_model(inputs, targets, **options)
        return self.of(found.models, self.outputs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("input_transform", "outcome_transform"):
            return super().__setattr__(name, value)
        for model in self:
            setattr(model, name, copy.deepcopy(value))

    def subset_output(self, idcs: list[int]) -> Self | DerivativeGP:
        """The model of those outputs alone."""
        if len(idcs) == 1:
            return self[idcs[0]]
        return self.of([self[i] for i in idcs], self.outputs and [self.outputs[i] for i in idcs])


class _Independent(GPyTorchPosterior):
    """The posteriors of several outputs, side by side. Like them, it computes only what is used."""

    def __init__(self, parts: list[Posterior]) -> None:
        self._parts, self._is_mt = parts, True
        self._device, self._dtype = parts[0].device, parts[0].dtype

    @property
    def mean(self) -> Tensor:
        return _joined([part.mean for part in self._parts])

    @property
    def variance(self) -> Tensor:
        return _joined([part.variance for part in self._parts])

    def quantile(self, value: Tensor) -> Tensor:
        return _joined([part.quantile(value) for part in self._parts])

    @cached_property
    def distribution(self) -> MultivariateNormal:  # type: ignore[override]
        """Column by column, in blocks, as BoTorch's cached roots need it."""
        n, k = self._parts[0]._rows.shape
        blocks = torch.broadcast_tensors(*(p.distribution.covariance_matrix for p in self._parts))
        table = torch.stack(blocks, -3).unflatten(-1, (n, k)).unflatten(-3, (n, k))
        stacked = DenseLinearOperator(table.mT.transpose(-4, -3).flatten(-2).flatten(-3, -2))
        return JointNormal(self.mean, BlockDiagLinearOperator(stacked), interleaved=False)


def check_model(model: object, *others: type) -> None:
    """Refuse all but the exact models of single outputs, their lists, and any `others`."""
    if not isinstance(model, (DerivativeModel, MultiOutputGP, *others)):
        names = ["DerivativeGP", "MultiSubmodel", "MultiOutputGP", *(o.__name__ for o in others)]
        hint = " Use combine for one sum of its outputs." if hasattr(model, "combine") else ""
        raise ValueError(
            f"model is a {type(model).__name__}; expected {', '.join(names[:-1])} or "
            f"{names[-1]}.{hint}"
        )


def outputs_of(model: DerivativeModel | MultiOutputGP) -> Sequence[DerivativeModel]:
    """One model for each output."""
    return list(model) if isinstance(model, MultiOutputGP) else [model]


def for_each_output[T](function: Callable[..., T]) -> Callable[..., Any]:
    """Lets a function of one model take a `MultiOutputGP`, and give a list."""

    @wraps(function)
    def listing(model: DerivativeModel | MultiOutputGP, *args: Any, **options: Any) -> T | list[T]:
        check_model(model)
        if not isinstance(model, MultiOutputGP):
            return function(model, *args, **options)
        results = []
        for i, own in enumerate(model):
            with naming_output(model.outputs, i):
                results.append(function(own, *args, **options))
        return results

    return listing


@contextmanager
def naming_output(outputs: Names, i: int) -> Iterator[str]:
    """Gives the words that name an output, and puts them before any `ValueError`."""
    words = f"Output {outputs[i] if outputs else i}: "
    try:
        yield words
    except ValueError as error:
        raise ValueError(f"{words}{error}") from error


def _joined(tables: list[Tensor]) -> Tensor:
    return torch.cat(torch.broadcast_tensors(*tables), -1)


def _reseeded(sampler: MCSampler, seed: int) -> MCSampler:
    return type(sampler)(sample_shape=sampler.sample_shape, seed=seed)
