"""Pickles hold the same contents as a file, and name only one function of this package."""

import copyreg
from typing import Any

from ..models import DerivativeGP, MultiSubmodel
from .contents import VERSION, contents_of, groups_of, model_from, modules_of, prior_owners


def unpickled(kind: str, parts: dict[str, Any]) -> DerivativeGP | MultiSubmodel:
    """Pickles call this as `gpytorch_degp.unpickled`, so that name must never change."""
    if kind == "MultiSubmodel":
        return MultiSubmodel.from_labels(**parts)
    if (version := (contents := parts["contents"])["version"]) > VERSION:
        raise ValueError(f"The pickle has format {version}, from a newer release; upgrade.")
    model = model_from(contents, *modules_of(contents, parts["own"]))
    for owner, priors in zip(prior_owners(model), parts["priors"], strict=True):
        for name, registered in priors.items():
            owner.register_prior(name, *registered)
    return model.to(parts["device"])


def _reduce_model(model: DerivativeGP) -> tuple:
    own: list[Any] = []
    priors = [dict(owner._priors) for owner in prior_owners(model)]
    parts = {"contents": contents_of(model, own), "own": own, "priors": priors}
    return unpickled, ("DerivativeGP", parts | {"device": str(model.train_X.device)})


def _reduce_ensemble(ensemble: MultiSubmodel) -> tuple:
    parts = {"model": ensemble.model, "distributed": ensemble.partition.distributed}
    return unpickled, ("MultiSubmodel", parts | groups_of(ensemble))


unpickled.__module__ = "gpytorch_degp"
copyreg.pickle(DerivativeGP, _reduce_model)
copyreg.pickle(MultiSubmodel, _reduce_ensemble)
