"""Pickles hold the same contents as a file, and name only one function of this package."""

import copyreg
from typing import Any

import torch

from ..models import DerivativeGP, MultiOutputGP, MultiSubmodel
from .contents import MODULES, check_version, contents_of, ensemble_from, groups_of, model_from
from .priors import priors_of, register
from .recipes import built


def unpickled(kind: str, parts: dict[str, Any]) -> DerivativeGP | MultiSubmodel | MultiOutputGP:
    """Pickles call this as `gpytorch_degp.unpickled`, so that name must never change."""
    if kind == "MultiOutputGP":
        return MultiOutputGP.of(**parts)
    if kind == "MultiSubmodel":
        code = parts.pop("code", {})
        register(ensemble := ensemble_from(**parts), [], code)
        return ensemble
    check_version(contents := parts["contents"], "The pickle")
    kernel, mean, transform = (built(contents.get(name), parts["own"]) for name in MODULES)
    model = model_from(contents, kernel, mean, transform, parts.get("distributed", False))
    # Up to format 3, only the model and its noise had priors of this kind.
    earlier = dict(zip(("", "likelihood"), parts.get("priors", ()), strict=False))
    register(model, [], parts.get("code", earlier))
    return model.to(_device_for(parts["device"]))


def _device_for(saved: str) -> torch.device:
    """Where `torch.load` is sending tensors from there; or the CPU, if this machine lacks that."""
    sent = torch.serialization._serialization_tls.map_location
    wanted = sent.get(saved, saved) if isinstance(sent, dict) else sent or saved
    try:
        return torch.empty(0, device="cpu" if callable(wanted) else wanted).device
    except AssertionError, RuntimeError:
        return torch.device("cpu")


def _reduce_model(model: DerivativeGP) -> tuple:
    own: list[Any] = []
    device, distributed = model.train_X.device, getattr(model.method, "distributed", False)
    if device.type != "cpu":  # or the user's own modules would need that device to be opened
        model = model.clone().cpu()
    parts = {"contents": contents_of(model, own), "own": own, "device": str(device)}
    code = priors_of(model.named_modules())[1]
    return unpickled, ("DerivativeGP", parts | {"code": code, "distributed": distributed})


def _reduce_ensemble(ensemble: MultiSubmodel) -> tuple:
    parts = {"model": ensemble.model, "distributed": ensemble.method.distributed}
    parts["code"] = priors_of([("", ensemble)])[1]
    return unpickled, ("MultiSubmodel", parts | groups_of(ensemble))


def _reduce_outputs(model: MultiOutputGP) -> tuple:
    return unpickled, ("MultiOutputGP", {"models": list(model), "outputs": model.outputs})


unpickled.__module__ = "gpytorch_degp"
copyreg.pickle(DerivativeGP, _reduce_model)
copyreg.pickle(MultiSubmodel, _reduce_ensemble)
copyreg.pickle(MultiOutputGP, _reduce_outputs)
