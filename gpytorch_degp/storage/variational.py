"""A `VariationalDerivativeGP` as tensors and plain data."""

from typing import Any

import torch

from ..models import VariationalDerivativeGP
from .contents import FORMAT, VERSION, Contents, plain_labels
from .priors import priors_of, register
from .recipes import recipe_of


def variational_contents(model: VariationalDerivativeGP, own: list[Any]) -> Contents:
    """As `contents_of`."""
    kernel = None if model.has_default_kernel else model.covar_module
    return {
        "format": FORMAT,
        "version": VERSION,
        "variational": {"natural": model.natural, "columns": plain_labels(model.columns)},
        "covar_module": recipe_of(kernel, own),
        "mean_module": recipe_of(model.mean_module, own),
        "priors": priors_of(model.named_modules())[0],
        "state": {name: value.detach().cpu() for name, value in model.state_dict().items()},
        "frozen": [name for name, p in model.named_parameters() if not p.requires_grad],
        "training": model.training,
    }


@torch.inference_mode(False)
def variational_from(contents: Contents, kernel: Any, mean: Any) -> VariationalDerivativeGP:
    """The inverse of `variational_contents`, with these modules."""
    state, options = contents["state"], contents["variational"]
    Z, rays = (state[f"variational_strategy.{name}"] for name in ("inducing_points", "directions"))
    with torch.random.fork_rng(devices=[]):  # some parameters start at random values
        model = VariationalDerivativeGP(
            Z, kernel, directions=rays.shape[1], natural=options["natural"]
        )
    model.columns, model.mean_module = options["columns"], mean.to(Z)
    register(model, contents["priors"], {})
    torch.nn.Module.load_state_dict(model, state)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in contents["frozen"])
    return model.train(contents["training"])
