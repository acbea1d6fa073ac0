"""The priors that a user has registered on any of a model's modules, as plain data."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any

import gpytorch
from gpytorch.means import ConstantMean
from torch import Tensor
from torch.nn import Module

from .recipes import built, recipe_of

Code = dict[str, dict[str, tuple]]
"""By module and then by name, the arguments of `register_prior` for priors that have no recipe."""


def priors_of(modules: Iterable[tuple[str, Module]]) -> tuple[list[dict[str, Any]], Code]:
    """An entry for each prior on the named `modules`; and those priors that are code."""
    entries: list[dict[str, Any]] = []
    code: Code = {}
    for path, module in modules:
        for name, registered in (
            module._priors.items() if isinstance(module, gpytorch.Module) else ()
        ):
            entries.append({"module": path, "name": name})
            recipe, target = recipe_of(registered[0], []), _target_of(registered[1], module)
            if target and "own" not in recipe:
                entries[-1] |= {"prior": recipe, "target": target}
            else:
                code.setdefault(path, {})[name] = registered
    return entries, code


def register(model: Module, entries: Iterable[dict[str, Any]], code: Code) -> None:
    """The inverse of `priors_of`. A module of the user's own may have its priors already."""
    for entry in entries:
        module: Any = model.get_submodule(entry["module"])
        if "prior" in entry and entry["name"] not in module._priors:
            closures = (partial(each, entry["target"]) for each in (_read, _write))
            module.register_prior(entry["name"], built(entry["prior"], []), *closures)
    for path, priors in code.items():
        module = model.get_submodule(path)
        for name, registered in priors.items():
            module.register_prior(name, *registered)


class _Attributes:
    """Stands in for a module, and notes which attribute of which attribute is read."""

    def __init__(self, *names: str) -> None:
        self.names_read = names

    def __getattr__(self, name: str) -> _Attributes:
        return _Attributes(*self.names_read, name)


def _target_of(closure: Callable, module: gpytorch.Module) -> str | None:
    """Such as "base_kernel.lengthscale", if `closure` does no more than return that."""
    if getattr(closure, "__func__", None) is ConstantMean._constant_param:
        return "constant"  # GPyTorch spells that property out
    try:
        target = ".".join(closure(_Attributes()).names_read)
        return target if _read(target, module).equal(closure(module)) else None
    except Exception:  # whatever else it does fails on the stand-in
        return None


def _read(target: str, module: gpytorch.Module) -> Tensor:
    return attrgetter(target)(module)


def _write(target: str, module: gpytorch.Module, value: Tensor) -> None:
    module.initialize(**{target: value})
