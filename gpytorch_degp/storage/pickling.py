"""Pickles hold the same contents as a file, and name only one function of this package."""

import copyreg
from typing import Any

from ..models import DerivativeGP, MultiOutputGP, MultiSubmodel
from .contents import MODULES, check_version, contents_of, groups_of, model_from, prior_owners
from .recipes import built


def unpickled(kind: str, parts: dict[str, Any]) -> DerivativeGP | MultiSubmodel | MultiOutputGP:
    """Pickles call this as `gpytorch_degp.unpickled`, so that name must never change."""
    if kind == "MultiSubmodel":
        return MultiSubmodel.from_labels(**parts)
    if kind == "MultiOutputGP":
        return MultiOutputGP.of(**parts)
    check_version(contents := parts["contents"], "The pickle")
    kernel, mean = (built(contents[name], parts["own"]) for name in MODULES)
    model = model_from(contents, kernel, mean, parts.get("distributed", False))
    for owner, priors in zip(prior_owners(model), parts["priors"], strict=True):
        for name, registered in priors.items():
            owner.register_prior(name, *registered)
    return model.to(parts["device"])


def _reduce_model(model: DerivativeGP) -> tuple:
    own: list[Any] = []
    priors = [dict(owner._priors) for owner in prior_owners(model)]
    parts: dict[str, Any] = {"contents": contents_of(model, own), "own": own, "priors": priors}
    parts |= {"device": str(model.train_X.device), "distributed": model.distributed}
    return unpickled, ("DerivativeGP", parts)


def _reduce_ensemble(ensemble: MultiSubmodel) -> tuple:
    parts = {"model": ensemble.model, "distributed": ensemble.partition.distributed}
    return unpickled, ("MultiSubmodel", parts | groups_of(ensemble))


def _reduce_outputs(model: MultiOutputGP) -> tuple:
    return unpickled, ("MultiOutputGP", {"models": list(model), "outputs": model.outputs})


unpickled.__module__ = "gpytorch_degp"
copyreg.pickle(DerivativeGP, _reduce_model)
copyreg.pickle(MultiSubmodel, _reduce_ensemble)
copyreg.pickle(MultiOutputGP, _reduce_outputs)
