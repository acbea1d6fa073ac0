"""A whole model as tensors and plain data, in a form that says nothing of the package's layout."""

from functools import cache
from typing import Any

import gpytorch
import torch
from torch import Tensor

from ..labels import Names
from ..models import DerivativeGP, MultiSubmodel
from ..models.columns import Roles
from ..observations import Table
from ..operators import SUMS, Directional, Operator, Partial, Sum, Term
from .recipes import recipe_of

FORMAT, VERSION = "gpytorch_degp", 3
MODULES = "covar_module", "mean_module"

Contents = dict[str, Any]


def contents_of(model: DerivativeGP, own: list[Any]) -> Contents:
    """Its data, options and fit. The parts that are the user's own code are added to `own`."""
    on_cpu = cache(lambda tensor: tensor.detach().to("cpu", copy=True))  # shared points stay so

    def operator(given: Operator) -> dict[str, list]:
        if given.group == SUMS:
            weights = [on_cpu(term.weight) for term in given.terms]
            return {"weights": weights, "terms": [operator(term.operator) for term in given.terms]}
        if isinstance(given, Directional):
            return {"rays": list(map(on_cpu, given.rays))}
        return {"axes": list(given.axes)}  # type: ignore[attr-defined]

    def table(given: Table) -> dict[str, Any]:
        tensors = {name: on_cpu(getattr(given, name)) for name in ("X", "values", "variances")}
        return tensors | {"operators": list(map(operator, given.operators))}

    scaling, warp = model.scaling, model.warp
    automatic_output = "auto" if model.chooses_output_warp else None
    return {
        "format": FORMAT,
        "version": VERSION,
        "tables": list(map(table, model._tables)),
        "fantasies": list(map(table, model._fantasies)),
        "bounds": list(map(table, model.bounds)),
        "roles": {
            "categorical": model.roles.categorical,
            "fidelity": model.roles.fidelity,
            "names": {_plain_label(k): plain_labels(v) for k, v in model.roles.names.items()},
        },
        "columns": plain_labels(model.columns),
        "output": None if model.output is None else _plain_label(model.output),
        "solver": model.solver,
        "neighbours": model.neighbours,
        "options": {
            "noise": "auto" if model.likelihood.learned else "exact",
            "warp": warp.name,
            "output_warp": "log" if scaling.logarithmic else automatic_output,
            "normalize": scaling.scales_inputs or (scaling.scales_outputs and "outputs"),
        },
        "covar_module": recipe_of(model.covar_module, own),
        "mean_module": recipe_of(model.mean_module, own),
        "default_kernel": model.has_default_kernel,
        "automatic_warp": warp.automatic,
        "noise_follows_kernel": model.likelihood.follows_kernel,
        "state": {name: on_cpu(value) for name, value in model.state_dict().items()},
        "frozen": [name for name, p in model.named_parameters() if not p.requires_grad],
        "training": model.training,
    }


def check_version(contents: Contents, source: str, newest: int = VERSION) -> None:
    if contents["version"] > newest:
        raise ValueError(
            f"{source} has format {contents['version']}, from a newer release; this one reads up "
            f"to {newest}. Upgrade gpytorch_degp."
        )


@torch.inference_mode(False)
def model_from(
    contents: Contents, covar_module: Any, mean_module: Any, distributed: bool = False
) -> DerivativeGP:
    """The inverse of `contents_of`, on the CPU, with these modules and without any other priors."""
    options = contents["options"]
    if options["warp"] == "asinh":  # every model has one, and the state says whether it is on
        options = options | {"warp": None}
    model = DerivativeGP.from_tables(
        [_table(**table) for table in contents["tables"]],
        [_table(**table) for table in contents.get("bounds", [])],  # format 1 has none, nor roles
        contents["columns"],
        Roles(**contents.get("roles", {})),
        contents["solver"],
        contents.get("neighbours"),  # new in format 3, as is the output's name
        distributed,
        covar_module=covar_module,
        mean_module=mean_module,
        **options,
    )
    model._fantasies = [_table(**table) for table in contents["fantasies"]]
    model.output = contents.get("output")
    model.has_default_kernel = contents["default_kernel"]
    model.warp.automatic = contents["automatic_warp"]
    model.likelihood.follows_kernel = contents["noise_follows_kernel"]
    modules, wanted = ("covar_module.", "mean_module."), model.state_dict().keys()
    state = contents["state"].items()
    model.load_state_dict({k: v for k, v in state if k in wanted or k.startswith(modules)})
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in contents["frozen"])
    return model.train(contents["training"])


def prior_owners(model: DerivativeGP) -> list[gpytorch.Module]:
    """The modules on which a user may register priors that no recipe holds."""
    return [model, model.likelihood]


def groups_of(ensemble: MultiSubmodel) -> dict[str, Any]:
    """The group of each distinct point, in sorted order, and the number of groups."""
    return {"labels": ensemble.partition.labels.cpu(), "count": ensemble.partition.count}


def _table(X: Tensor, values: Tensor, variances: Tensor, operators: list[dict[str, list]]) -> Table:
    return Table(X, list(map(_operator, operators)), values, variances)


def _operator(saved: dict[str, list]) -> Operator:
    if "terms" in saved:
        return Sum(list(map(Term, saved["weights"], map(_operator, saved["terms"]))))
    return Directional(*saved["rays"]) if "rays" in saved else Partial(*saved["axes"])


def plain_labels(labels: Names) -> Names:
    """As text and numbers, which a file can hold."""
    return labels and list(map(_plain_label, labels))


def _plain_label(label: Any) -> Any:
    if isinstance(label, tuple):
        return tuple(map(_plain_label, label))
    label = label.item() if hasattr(label, "item") else label
    return label if type(label) in (str, int, float, bool) else str(label)
