"""A model's data and modules, and the prior, likelihood and posterior that follow from them."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean
from gpytorch.models import GP
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.nn import Module

from ..arguments.labels import Names
from ..data.columns import Roles
from ..data.dataset import Dataset
from ..data.measurements import Measurements
from ..data.preparation import Preparation, Prepared
from ..data.tables import Table
from ..inference.average import averaged
from ..inference.bounds import FITTED_CLEARANCE, Bounds
from ..inference.kriging import Solved
from ..inference.likelihood import Likelihood
from ..inference.method import Method
from ..inference.process import HeldOutValues, Process
from ..inference.units import in_user_units
from ..kernels.discrete import Discrete
from ..kernels.parts import swapped_axes
from ..operators.sums import sums_for
from ..prior.features import Feature
from ..prior.fingerprint import fingerprint
from ..prior.hyperpriors import registered_penalty
from ..prior.noise import Noise, RowNoise
from ..prior.outputs import OutputWarp
from ..prior.prior import OptionalWarp, Prior
from ..prior.scaling import Float64, Scaling
from ..prior.structure import Member, Record, Structure
from ..prior.terms import Terms
from ..prior.transforms import InputMap, is_affine, steps_of


class _Cache(NamedTuple):
    """A posterior, for as long as the model has that `fingerprint`."""

    fingerprint: list[Any]
    solved: Solved  # the method's own, of the kernel's function
    process: Process
    is_updated: bool = False  # whether `process` has gained data since `solved` was made


class ModelState(Float64, GP):
    """The part of a model that knows nothing of users' arguments, or of BoTorch."""

    method: Method
    measurements: Measurements
    columns: Names
    roles: Roles
    output: Any  # its name, if it has one
    covar_module: Kernel
    mean_module: Module
    likelihood: Noise
    warp: OptionalWarp
    terms: Terms
    output_warp: OutputWarp
    scaling: Scaling
    discrete: Discrete | None
    record: Record
    variance_scale: Tensor
    has_default_kernel: bool
    chooses_output_warp: bool
    full: Any  # the `DerivativeGP` that holds the data and the hyperparameters
    _sources: Sequence[Table] = ()  # the user's own tensors, if any of them requires a gradient
    _cache: _Cache | None = None
    _given: tuple[Dataset, Likelihood] | None = None
    _trusted: tuple[tuple[Dataset, Preparation], Prepared, Likelihood] | None = None

    @property
    def data(self) -> Dataset:
        """As it was given, without any fantasies."""
        return self.measurements.data

    @property
    def batch_shape(self) -> torch.Size:
        return self.measurements.batch_shape

    @property
    def structure(self) -> Structure:
        """The model's present form: its warps, terms and noise, and the data that it trusts."""
        noisy, record = tuple(self.likelihood.switches().nonzero()[:, 0].tolist()), self.record
        return Structure(
            self.warp.enabled, record.output_warp, record.form, noisy, record.trust, record.varying
        )

    @structure.setter
    def structure(self, new: Structure) -> None:
        record, active = self.record, self.likelihood.active
        self.warp.enabled, record.output_warp = new.warp, new.output_warp
        record.form, record.trust, record.varying = new.form, new.trust, new.varying
        self.likelihood.switch(new.switches(active))

    @property
    def others(self) -> tuple[Member, ...]:
        """The lighter members of the average."""
        return self.record.others if self.method.AVERAGES else ()

    @property
    def weight(self) -> float:
        """That of the heaviest member, which the model's own modules are."""
        return 1 - sum(member.weight for member in self.others)

    def members(self) -> list[tuple[float, Self]]:
        """Each member of the average with its weight, heaviest first. The others are copies."""
        return [(self.weight, self), *((each.weight, self._as(each)) for each in self.others)]

    @property
    def features(self) -> set[Feature]:
        """Those of the options and the method; `features_of` gives those of the data."""
        mean, noise = self.mean_module, self.likelihood
        shaping = self.covar_module, self.terms, self.output_warp
        found = {
            Feature.BOUNDS: self.measurements.bounds,
            Feature.FIDELITY: self.roles.fidelity is not None,
            Feature.ONLY_DISCRETE: len(self.roles.axes) == self.data.dim,
            Feature.SYMMETRY: swapped_axes(self.covar_module, self.data.dim),
            Feature.INPUT_TRANSFORM: self.input_map is not None,
            Feature.OWN_KERNEL: not self.has_default_kernel,
            Feature.FROZEN_KERNEL: not all(map(is_trainable, shaping)),
            Feature.OWN_MEAN: not (type(mean) is ConstantMean and is_trainable(mean)),
            Feature.OWN_NOISE: not is_trainable(noise) and noise.switches().any(),
        }
        own = {feature for feature, present in found.items() if present}
        return own | self.method.features(self.data, self.given_likelihood)

    @property
    def prior(self) -> Prior:
        """The kernel, mean, warps, scaling and noise, with their current hyperparameters."""
        return self.prior_for(self.structure, self.scaling, self.likelihood.size)

    def prior_for(self, structure: Structure, scaling: Scaling, sizes: Tensor) -> Prior:
        """The model's modules as `structure` has them, for data with each order's `sizes`."""
        warp = self.warp.map if structure.warp else None
        output = self.output_warp if structure.output_warp else None
        noise = RowNoise(
            self.likelihood,
            scaling.span,
            sizes,
            scaling.y_variance,
            scaling if structure.varying else None,
        )
        kernel, mean, terms = self.covar_module, self.mean_module, self.terms
        form, odd = structure.form, structure.trust.odd
        return Prior(
            kernel,
            mean,
            warp,
            terms,
            form,
            output,
            scaling,
            noise,
            self.discrete,
            odd,
            self.record.is_unbiased,
            self.input_map,
        )

    @property
    def input_map(self) -> InputMap | None:
        """That of any `input_transform`, unless the kernel can do as well without."""
        steps = steps_of(getattr(self, "input_transform", None), on_train=True)
        if not steps or (self.has_default_kernel and all(map(is_affine, steps))):
            return None
        return InputMap(steps, self.scaling, self.roles.axes, self.has_default_kernel)

    @property
    def preparation(self) -> Preparation:
        """What is done to the data before the kernel gets it."""
        return Preparation(self.record.trust, self.scaling.logarithmic, self.record.output_warp)

    @property
    def trusted_data(self) -> Dataset:
        """In the user's units, corrected and without what `fit` set aside."""
        return Preparation(self.record.trust)(self.data).data

    @property
    def given_likelihood(self) -> Likelihood:
        """The method's, on the data as it was given."""
        if self._given is None or self._given[0] is not self.data:
            with torch.inference_mode(False):
                self._given = self.data, self.method.likelihood(self.data)
        return self._given[1]

    def prepared(self) -> tuple[Prepared, Likelihood]:
        """All the data and the `given_likelihood`, after the `preparation`."""
        key = data, prepare = self.data, self.preparation
        if self._trusted is None or self._trusted[0] != key:
            with torch.inference_mode(False):
                whole, given = prepare(data), self.given_likelihood
                sample = whole if given.data is data else prepare(given.data)
                self._trusted = key, whole, given.on(sample.data, sample.rows)
        return self._trusted[1:]

    def loss(self) -> Tensor:
        """The scalar that `fit` minimises, differentiable in the model's parameters.

        It is ½(rᵀK⁻¹r + log|K| + N log 2π) in scaled units, less the log prior of the
        hyperparameters. The same term for any equations that are zero is subtracted, so that the
        other data is taken given them. It is also differentiable in operators' coefficients, and in
        the points, results and variances that the model was built from, with the scaling fixed.

        Until `fit` has decided on the noise, it includes noise on every row that has no stated
        variance, unless `noise="exact"`. Predictions have that noise once it has been trained.
        """
        if self.batch_shape:
            raise NotImplementedError("A model with batches of new data has no single loss.")
        if not self.record.searched_points and self.record.scales_stated:
            self.likelihood.offer(self.data)
        prior = self.prior
        prior = replace(prior, noise=replace(prior.noise, in_training=True))
        penalty = prior.penalty(self.has_default_kernel) + registered_penalty(self)
        return self.tracked_likelihood().loss(prior) + penalty

    def tracked_likelihood(self) -> Likelihood:
        """That of `prepared`, with the graph of any data or coefficients that need gradients."""
        data = self.measurements.tracked(self.full._sources) if torch.is_grad_enabled() else None
        if data is None:
            return self.prepared()[1]
        given = self.method.likelihood(data)
        sample = self.preparation(given.data)
        return given.on(sample.data, sample.rows)

    def process(self, updates: bool = True) -> Process:
        """The posterior in the user's units, rebuilt whenever a hyperparameter has changed.

        Args:
            updates: Whether an earlier model's will do, if it has been given the later data.
        """
        cache = self._cached()
        return self._posterior()[1] if cache.is_updated and not updates else cache.process

    def given_data(self) -> tuple[Solved, Process]:
        """The method's own posterior, and the average in the user's units, without any bounds."""
        return self._averaged(self.method.posterior)

    def held_out(self) -> HeldOutValues:
        """In the user's units. Bounds and fantasies play no part."""
        cache = self._cache
        with on_its_own():
            if cache and not cache.is_updated and cache.fingerprint == fingerprint(self):
                return cache.process.held_out()
            return self._averaged(self.method.validated)[1].held_out()

    def clone(self) -> Self:
        """A copy with its own hyperparameters, which shares the data and its coefficients."""
        shared = self.measurements, self.method, *self.measurements.coefficients
        model = copy.deepcopy(self, {id(item): item for item in shared})
        model._given = self._given
        return model

    def __getstate__(self) -> dict[str, Any]:
        derived = {"_sources": (), "_cache": None, "_given": None, "_trusted": None}
        return super().__getstate__() | derived

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Module by module, and not through the portable form that pickles have."""
        memo[id(self)] = result = object.__new__(type(self))
        for module in self.modules():  # copying their empty tables of hooks would be half the work
            for hooks in vars(module).values():
                if type(hooks) is OrderedDict and not hooks:
                    memo.setdefault(id(hooks), OrderedDict())
        result.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return result

    @torch.no_grad()
    def _as(self, member: Member) -> Self:
        self.prepared()
        model, own = self.clone(), self.structure
        model.record.others, model._trusted = (), self._trusted
        tensors = dict([*model.named_parameters(), *model.named_buffers()])
        for name, values in member.tensors.items():
            tensors[name].copy_(tensors[name].new_tensor(values))
        later = sorted(set(own.noisy) - set(member.structure.noisy))  # as repeats came to differ
        model.likelihood.log_level[later] = self.likelihood.log_level[later]
        noisy = (*member.structure.noisy, *later)
        model.structure = replace(
            member.structure, noisy=noisy, trust=own.trust, varying=own.varying
        )
        return model

    def _averaged(self, infer: Callable[..., Solved]) -> tuple[Solved, Process]:
        weights, members = zip(*self.members(), strict=True)
        solved = [infer(each._calibrated_prior(), *each.prepared()) for each in members]
        if not any(each.record.output_warp for each in members):  # a logarithm then stays outside
            return solved[0], self._in_user_units(averaged(solved, weights))
        restored = map(ModelState._in_user_units, members, solved, strict=True)
        return solved[0], averaged(list(restored), weights)

    def _in_user_units(self, latent: Process) -> Process:
        process = in_user_units(latent)
        if latent.prior.output.is_linear:
            return process
        # Derivatives without a value can only update the linearised model.
        data = self.trusted_data
        if len(rest := (~data.composable).nonzero()):
            given = data.values[rest[:, 0]], data.variances[rest[:, 0]]
            process = process.condition(data.rows(rest), *given)
        return process

    def _calibrated_prior(self) -> Prior:
        return self.prior.frozen().inflated(self.variance_scale.clone(), self.record.scales_stated)

    def _cached(self) -> _Cache:
        if self.training:
            self.eval()
        with on_its_own():
            current, cache = fingerprint(self), self._cache
            if cache is None or cache.fingerprint != current:
                self._cache = cache = None  # frees the old factor first
                self._cache = cache = _Cache(current, *self._posterior())
        return cache

    def _posterior(self) -> tuple[Solved, Process]:
        with on_its_own():
            solved, process = self.given_data()
            if bounds := self.measurements.bounds:
                calibrated = self.has_default_kernel and self.record.searched_points
                process = Bounds(bounds).imposed(process, FITTED_CLEARANCE if calibrated else 1.0)
            return solved, _conditioned(process, self.measurements.fantasies)

    def _update_from(self, earlier: ModelState, tables: list[Table]) -> None:
        """Take the posterior of a model that lacks only `tables`, if updating it is the quicker."""
        if self.measurements.fantasies or (earlier._cache and earlier.process().updates_left > 0):
            cache = earlier._cached()
            process = _conditioned(cache.process, tables)
            self._cache = _Cache(fingerprint(self), cache.solved, process, is_updated=True)


def is_trainable(module: Module) -> bool:
    return all(parameter.requires_grad for parameter in module.parameters())


@contextmanager
def on_its_own() -> Iterator[None]:
    """A posterior is kept, so it must not belong to any mode or transform of the caller's."""
    with temporarily_clear_interpreter_stack(), torch.inference_mode(False), torch.no_grad():
        yield


def _conditioned(process: Process, tables: Iterable[Table]) -> Process:
    for X, operators, values, variances in tables:
        rows = sums_for(X, operators)
        process = process.condition(rows, rows.flatten(values), rows.flatten(variances))
    return process
