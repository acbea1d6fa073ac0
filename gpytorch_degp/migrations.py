"""Brings states and pickles of earlier releases up to date. The models call this as they load."""

import importlib
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .arguments.labels import Names
from .data.columns import Roles
from .data.measurements import Measurements
from .inference.ensemble import Ensemble
from .inference.methods import method_named
from .operators import SUMS
from .prior.outputs import OutputWarp
from .prior.structure import Record
from .prior.terms import Terms
from .solvers.span import is_wide

# Released pickles name these modules, whose classes have moved.
MOVED = {
    "dataset": "data.dataset",
    "labels": "arguments.labels",
    "means": "prior.means",
    "models.noise": "prior.noise",
    "models.prior": "prior.prior",
    "models.scaling": "prior.scaling",
    "observations": "data.observations data.tables",
    "rows": "operators.rows",
}
# Release 0.2 kept the tensors of all the kernel's terms in one module.
RENAMED = {
    "terms.unit": "terms.additive.unit",
    "terms.single_logit": "terms.additive.logit",
    "terms.single_log_lengthscale": "terms.additive.log_lengthscale",
    "terms.short_log_slope": "terms.rough.log_slope",
    "terms.short_log_ratio": "terms.rough.log_ratio",
    "terms.subspace_log_rate": "terms.subspace.log_rate",
    "terms.subspace_shear": "terms.subspace.shear",
    "terms.directions": "terms.subspace.directions",
    "terms.bowl": "terms.bowl.coefficients",
}
BY_ORDER = "size", "active", "log_level"  # the noise's tensors


def keep_module_names() -> None:
    """Lets pickle find the classes of each `MOVED` module under its old name."""
    for old, new in MOVED.items():
        alias = sys.modules[f"{__package__}.{old}"] = ModuleType(f"{__package__}.{old}")
        for name in new.split():
            found = vars(importlib.import_module(f".{name}", __package__))
            vars(alias).update({key: kind for key, kind in found.items() if isinstance(kind, type)})


def upgrade_state(state: dict[str, Any], prefix: str, model: Any) -> None:
    """In place, for a `DerivativeGP` whose keys start with `prefix`."""
    if f"{prefix}warp._extra_state" not in state:  # every release's has that
        return
    for old, new in RENAMED.items():
        if prefix + old in state:
            state[prefix + new] = state.pop(prefix + old)
    for key in state.keys() & {f"{prefix}likelihood.{name}" for name in BY_ORDER}:
        state[key] = _with_sums(state[key])
    state.setdefault(f"{prefix}record._extra_state", _record_of_0_1().get_extra_state())
    state.setdefault(f"{prefix}likelihood.steepness", torch.ones_like(model.scaling.span))
    state.setdefault(f"{prefix}likelihood.drift", torch.zeros_like(model.likelihood.drift))
    state.setdefault(f"{prefix}likelihood.offered_at", torch.full((SUMS + 1,), torch.inf))
    for name in "output_warp", *(f"terms.{term}" for term in model.terms):
        own = model.get_submodule(name).state_dict(prefix=f"{prefix}{name}.")
        if not state.keys() & own.keys():  # it is newer than the state, and so not in use
            state.update(own)


def upgrade_pickled_model(model: Any) -> None:
    """In place, for a `DerivativeGP` that has just got its attributes back."""
    if "record" in model._modules:  # only release 0.1 pickled those, and it had no record
        return
    own, scaling, noise = vars(model), model.scaling, model.likelihood
    del own["data"], own["_loss_data"]
    model.measurements = Measurements.of(own.pop("_tables"), [], own.pop("_fantasies"))
    model.method, model.roles = method_named(own.pop("solver")), Roles()
    model.output, model.discrete, model.chooses_output_warp = None, None, True
    model.terms, model.output_warp = Terms(scaling.span / scaling.width), OutputWarp(scaling.span)
    model.record, noise.follows_kernel = _record_of_0_1(model.columns), is_wide(model.data)
    noise.register_buffer("steepness", torch.ones_like(scaling.span))
    noise.register_buffer("offered_at", scaling.span.new_full((SUMS + 1,), torch.inf))
    noise.drift = torch.nn.Parameter(scaling.span.new_zeros(2 * len(scaling.span)))
    scaling.logarithmic = False
    scaling.scales_outputs = bool(scaling.y_mean != 0 or scaling.y_std != 1)
    for tensor in (getattr(noise, name) for name in BY_ORDER):
        tensor.data = _with_sums(tensor.data)


def upgraded_ensemble(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled `MultiSubmodel`."""
    if (made := state.pop("_partition", None)) is not None:
        state["method"] = Ensemble(made.labels, made.count, made.distributed)
    return state


def _record_of_0_1(columns: Names = None) -> Record:
    record = Record(columns)
    record.scales_stated = False
    return record


def _with_sums(by_order: Tensor) -> Tensor:
    """Release 0.1 and format 1 have no entry for `SUMS`."""
    return torch.cat([by_order, by_order[-1:]]) if len(by_order) == SUMS else by_order
