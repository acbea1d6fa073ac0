"""Kernels, means and priors as plain data, from which they can be built again, without their state.

A recipe is `{"class": name, "arguments": {...}}`. Any part that is the user's own code is
`{"own": number, "name": ...}`, and the part itself is handed back to the caller.
"""

from typing import Any

import torch
from botorch.models.transforms import input as transforms
from botorch.utils.constraints import LogTransformedInterval
from gpytorch import constraints, kernels, means, priors
from gpytorch.utils.transforms import inv_sigmoid, inv_softplus

from ..kernels import (
    AsinhWarp,
    GeneralMaternKernel,
    HalfIntegerMaternKernel,
    KumaraswamyWarp,
    SymmetricKernel,
    WarpedKernel,
)
from ..operators.calculus import name_of
from ..prior.means import Trend

Recipe = dict[str, Any]

# Each class with the attributes that are its arguments. These names are part of the file format.
_ARGUMENTS: dict[type, list[str]] = {
    kernels.RBFKernel: [],
    kernels.RQKernel: [],
    kernels.MaternKernel: ["nu"],
    kernels.PeriodicKernel: [],
    kernels.LinearKernel: [],
    kernels.PolynomialKernel: ["power"],
    kernels.ConstantKernel: [],
    kernels.ScaleKernel: ["base_kernel"],
    kernels.AdditiveKernel: [],
    kernels.ProductKernel: [],
    HalfIntegerMaternKernel: ["nu"],
    GeneralMaternKernel: ["learn_nu"],
    WarpedKernel: [],
    SymmetricKernel: [],
    AsinhWarp: [],
    KumaraswamyWarp: [],
    means.ZeroMean: [],
    means.ConstantMean: [],
    means.LinearMean: [],
    Trend: ["degree"],
    transforms.ChainedInputTransform: [],
    transforms.Normalize: ["reverse", "min_range", "center"],
    transforms.InputStandardize: ["reverse", "min_std"],
    transforms.Log10: ["reverse"],
    transforms.Warp: ["reverse"],
    transforms.InputPerturbation: ["perturbation_set", "bounds", "multiplicative"],
    constraints.Interval: ["lower_bound", "upper_bound"],
    constraints.GreaterThan: ["lower_bound"],
    constraints.LessThan: ["upper_bound"],
    constraints.Positive: [],
    LogTransformedInterval: ["lower_bound", "upper_bound"],
    priors.NormalPrior: ["loc", "scale"],
    priors.LogNormalPrior: ["loc", "scale"],
    priors.GammaPrior: ["concentration", "rate"],
    priors.UniformPrior: [],
    priors.HalfCauchyPrior: ["scale"],
    priors.HalfNormalPrior: ["scale"],
    priors.HorseshoePrior: ["scale"],
    priors.SmoothedBoxPrior: ["a", "b", "sigma"],
    priors.MultivariateNormalPrior: ["loc", "covariance_matrix"],
}
_CLASSES = {kind.__name__: kind for kind in _ARGUMENTS}
_TRANSFORMS = {
    "none": (None, None),
    "exp": (torch.exp, torch.log),
    "sigmoid": (torch.sigmoid, inv_sigmoid),
    "softplus": (torch.nn.Softplus(), inv_softplus),
}


class _OwnCode(Exception):
    """A module holds something that no recipe can say."""


def recipe_of(part: Any, own: list[Any]) -> Any:
    """That of a module or a prior, if there is one. The user's own parts are added to `own`."""
    before = len(own)
    try:
        return None if part is None else _described(part, own)
    except _OwnCode:
        own[before:] = [part]
        return {"own": before, "name": name_of(part)}


def built(recipe: Recipe | None, own: list[Any]) -> Any:
    """The inverse of `recipe_of`."""
    if recipe is None or "own" in recipe:
        return recipe and own[recipe["own"]]
    arguments = {
        name: built(value, own) if isinstance(value, dict) else value
        for name, value in recipe["arguments"].items()
    }
    if "transform" in arguments:
        arguments["transform"], arguments["inv_transform"] = _TRANSFORMS[arguments["transform"]]
    parts = [built(part, own) for part in arguments.pop("kernels", [])]
    with torch.random.fork_rng(devices=[]):  # some modules start at random values
        return _CLASSES[recipe["class"]](*parts, **arguments).double()


def own_parts(recipe: Any, role: str) -> list[tuple[str, str]]:
    """The role and the name of each part of the user's own, in the order of their numbers."""
    if isinstance(recipe, list):
        return [found for part in recipe for found in own_parts(part, role)]
    if not isinstance(recipe, dict):
        return []
    if "own" in recipe:
        return [(role, recipe["name"])]
    inner = recipe["arguments"].items()
    return [
        f for name, part in inner for f in own_parts(part, name if name == "feature_map" else role)
    ]


def _described(part: Any, own: list[Any]) -> Recipe:
    if (kind := type(part)) not in _ARGUMENTS:
        raise _OwnCode
    given = {name: getattr(part, name) for name in _ARGUMENTS[kind]} | _other_arguments(part)

    def plain(value: Any) -> Any:
        if isinstance(value, torch.nn.ModuleList):
            return [recipe_of(each, own) for each in value]
        if isinstance(value, constraints.Interval):
            return _described(value, own)  # one of the user's own makes its holder theirs too
        if isinstance(value, torch.Tensor):
            return value.detach().cpu().clone()
        return recipe_of(value, own) if callable(value) else value

    return {"class": kind.__name__, "arguments": {name: plain(v) for name, v in given.items()}}


def _other_arguments(part: Any) -> dict[str, Any]:
    """Those that are not simply attributes of the same name."""
    match part:
        case LogTransformedInterval():
            return {}
        case constraints.Interval():
            return {"transform": _transform_name(part._transform)}
        case priors.Prior() if part._transform is not None:
            raise _OwnCode
        case priors.UniformPrior():
            return {"a": part.low, "b": part.high}
        case AsinhWarp() | KumaraswamyWarp():
            return {"X": torch.stack([part.lower, part.lower + part.width])}
        case means.LinearMean():
            bias = part.bias is not None
            return {"input_size": len(part.weights), "bias": bias}
        case means.ConstantMean():
            return _limits(part, ["constant"])
        case kernels.AdditiveKernel() | kernels.ProductKernel():
            return {"kernels": part.kernels}
        case transforms.ChainedInputTransform():
            return dict(part.items())
        case transforms.InputTransform():
            return _transform_arguments(part)
        case kernels.Kernel():
            return _kernel_arguments(part)
    return {}


def _kernel_arguments(kernel: kernels.Kernel) -> dict[str, Any]:
    names = [name.removeprefix("raw_") for name, _ in kernel.named_parameters(recurse=False)]
    found = _limits(kernel, names)
    if isinstance(kernel, WarpedKernel):
        found |= {"kernel": kernel.base_kernel, "feature_map": kernel.feature_map}
    if isinstance(kernel, GeneralMaternKernel) and kernel.learn_nu:
        del found["nu_constraint"]  # that follows from the start
    if isinstance(kernel, GeneralMaternKernel):
        found["nu"] = kernel.first_nu
    if isinstance(kernel, SymmetricKernel):
        found |= {"kernel": kernel.base_kernel, "permutations": kernel.permutations}
    if kernel.ard_num_dims is not None:
        found["ard_num_dims"] = kernel.ard_num_dims
    if kernel.active_dims is not None:
        found["active_dims"] = kernel.active_dims.tolist()
    return found


def _transform_arguments(step: Any) -> dict[str, Any]:
    """Without the tensors that its state has."""
    if callable(getattr(step, "perturbation_set", None)):
        raise _OwnCode
    stages = (f"transform_on_{stage}" for stage in ("train", "eval", "fantasize"))
    indices = getattr(step, "indices", None)
    found = {name: getattr(step, name) for name in stages}
    found["indices"] = None if indices is None else torch.as_tensor(indices).tolist()
    if isinstance(step, transforms.Warp):
        return found | {"d": step._normalize._d, "eps": step._eps}
    return found | ({"d": step._d} if isinstance(step, transforms.AffineInputTransform) else {})


def _limits(module: Any, names: list[str]) -> dict[str, Any]:
    """The constraints on the parameters `names`, as the constructor takes them."""
    found = {
        f"{name}_constraint": getattr(module, f"raw_{name}_constraint", None) for name in names
    }
    return {name: value for name, value in found.items() if value is not None}


def _transform_name(transform: Any) -> str:
    for name, (known, _) in _TRANSFORMS.items():
        if transform is known or repr(transform) == repr(known):
            return name
    raise _OwnCode
