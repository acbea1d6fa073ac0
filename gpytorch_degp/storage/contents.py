"""A whole model as tensors and plain data, in a form that says nothing of the package's layout."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..arguments.labels import Names
from ..data.columns import Roles
from ..data.measurements import Measurements
from ..data.tables import Table
from ..inference.field_data import Fields
from ..inference.methods import method_named
from ..migrations import RENAMED
from ..models import DerivativeGP, FieldGP, MultiSubmodel
from ..operators import SUMS, Directional, Operator, Partial, Sum, Term
from .priors import priors_of, register
from .recipes import recipe_of

FORMAT, VERSION = "gpytorch_degp", 4
MODULES = "covar_module", "mean_module", "input_transform"

Contents = dict[str, Any]
_BEFORE_FORMAT_4: Contents = {  # what earlier formats may lack
    "bounds": [],
    "roles": {},
    "output": None,
    "priors": [],
    "shared": {},
    "coefficients": [],
}


def contents_of(model: DerivativeGP, own: list[Any]) -> Contents:
    """Its data, options and fit. The parts that are the user's own code are added to `own`."""
    on_cpu = cache(lambda tensor: tensor.detach().to("cpu", copy=True))  # shared points stay so
    numbers: dict[Parameter, int] = {}

    def operator(given: Operator) -> dict[str, list]:
        if given.group == SUMS:
            return {
                "weights": [on_cpu(term.weight) for term in given.terms],
                "terms": [operator(term.operator) for term in given.terms],
                "learned": [
                    [numbers.setdefault(p, len(numbers)) for p in t.learned] for t in given.terms
                ],
            }
        if isinstance(given, Directional):
            return {"rays": list(map(on_cpu, given.rays))}
        return {"axes": list(given.axes)}  # type: ignore[attr-defined]

    def table(given: Table) -> dict[str, Any]:
        tensors = {name: on_cpu(getattr(given, name)) for name in ("X", "values", "variances")}
        return tensors | {"operators": list(map(operator, given.operators))}

    scaling, warp, known = model.scaling, model.warp, model.measurements
    first = {part: path for path, part in model.named_modules()}
    uses = [each for each in model.named_modules(remove_duplicate=False) if [*each[1].parameters()]]
    automatic_output = "auto" if model.chooses_output_warp else None
    return {
        "format": FORMAT,
        "version": VERSION,
        "tables": list(map(table, known.tables)),
        "fantasies": list(map(table, known.fantasies)),
        "bounds": list(map(table, known.bounds)),
        "coefficients": list(map(on_cpu, numbers)),
        "roles": {
            "categorical": model.roles.categorical,
            "fidelity": model.roles.fidelity,
            "names": {_plain_label(k): plain_labels(v) for k, v in model.roles.names.items()},
        },
        "columns": plain_labels(model.columns),
        "output": None if model.output is None else _plain_label(model.output),
        "solver": model.method.NAME,
        "solver_options": {k: v for k, v in vars(model.method).items() if k != "distributed"},
        "options": {
            "noise": "auto" if model.likelihood.learned else "exact",
            "warp": warp.name,
            "output_warp": "log" if scaling.logarithmic else automatic_output,
            "normalize": scaling.scales_inputs or (scaling.scales_outputs and "outputs"),
        },
        "covar_module": recipe_of(model.covar_module, own),
        "mean_module": recipe_of(model.mean_module, own),
        "input_transform": recipe_of(model._modules.get("input_transform"), own),
        "shared": {path: first[part] for path, part in uses if path != first[part]},
        "priors": priors_of(model.named_modules())[0],
        "default_kernel": model.has_default_kernel,
        "automatic_warp": warp.automatic,
        "noise_follows_kernel": model.likelihood.follows_kernel,
        "state": {name: on_cpu(value) for name, value in model.state_dict().items()},
        "frozen": [name for name, p in model.named_parameters() if not p.requires_grad],
        "training": model.training,
    }


def field_contents(model: FieldGP) -> Contents:
    """What it has beside its guide, whose tables give the points and the operators."""
    tensors = {name: getattr(model.fields, name).cpu() for name in ("seen", "matrix", "centre")}
    return tensors | {"probe": model.probe.cpu(), "outputs": plain_labels(model.outputs)}


def field_from(contents: Contents, guide: DerivativeGP) -> FieldGP:
    """The inverse of `field_contents`."""
    tensors = (contents[name] for name in ("seen", "matrix", "centre"))
    fields = Fields(guide.measurements.tables, *tensors)
    return FieldGP.of(fields, guide, contents["probe"], contents["outputs"])


def check_version(contents: Contents, source: str, newest: int = VERSION) -> None:
    if contents["version"] > newest:
        raise ValueError(
            f"{source} has format {contents['version']}, from a newer release; this one reads up "
            f"to {newest}. Upgrade gpytorch_degp."
        )


@torch.inference_mode(False)
def model_from(
    contents: Contents,
    covar_module: Any,
    mean_module: Any,
    input_transform: Any,
    distributed: bool = False,
) -> DerivativeGP:
    """The inverse of `contents_of`, on the CPU, with these modules."""
    neighbours = {"neighbours": contents.get("neighbours")}  # the one option up to format 3
    contents = _BEFORE_FORMAT_4 | {"solver_options": neighbours} | contents
    options, kinds = contents["options"], ("tables", "bounds", "fantasies")
    if options["warp"] == "asinh":  # every model has one, and the state says whether it is on
        options = options | {"warp": None}
    learned = list(map(Parameter, contents["coefficients"]))
    model = DerivativeGP.of(
        Measurements.of(
            *([_table(learned, **table) for table in contents[kind]] for kind in kinds)
        ),
        contents["columns"],
        Roles(**contents["roles"]),
        method_named(contents["solver"], distributed=distributed, **contents["solver_options"]),
        covar_module=covar_module,
        mean_module=mean_module,
        **options,
    )
    model.output, model.has_default_kernel = contents["output"], contents["default_kernel"]
    model.input_transform = input_transform
    model.warp.automatic = contents["automatic_warp"]
    model.likelihood.follows_kernel = contents["noise_follows_kernel"]
    for path, first in contents["shared"].items():  # a recipe builds each use of a module anew
        model.set_submodule(path, model.get_submodule(first))
    register(model, contents["priors"], {})
    found = model.load_state_dict(contents["state"], strict=False)
    # The state still has the tensors of any priors that were code, and so were not saved.
    priors = tuple(f"{each['module']}.{each['name']}." for each in contents["priors"])
    extra = [k for k in found.unexpected_keys if k.startswith(MODULES) and not k.startswith(priors)]
    if found.missing_keys or extra:
        raise RuntimeError(f"These are in only one of them: {[*found.missing_keys, *extra]}.")
    frozen = {RENAMED.get(name, name) for name in contents["frozen"]}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in frozen)
    return model.train(contents["training"])


def groups_of(ensemble: MultiSubmodel) -> Contents:
    """The group of each distinct point, in sorted order, their number, and its own priors."""
    priors, method = priors_of([("", ensemble)])[0], ensemble.method
    return {"labels": method.labels.cpu(), "count": method.count, "priors": priors}


def ensemble_from(
    model: DerivativeGP, priors: Sequence[Contents] = (), **groups: Any
) -> MultiSubmodel:
    """The inverse of `groups_of`."""
    register(ensemble := MultiSubmodel.of(model, **groups), priors, {})
    for _, _, prior, *_ in ensemble.named_priors():
        prior.to(model.train_X.device)
    return ensemble


def _table(learned: list[Parameter], operators: list[dict[str, list]], **tensors: Tensor) -> Table:
    return Table(operators=[_operator(each, learned) for each in operators], **tensors)


def _operator(saved: dict[str, list], learned: list[Parameter]) -> Operator:
    if "terms" in saved:
        numbers = saved.get("learned", [[]] * len(saved["terms"]))
        parts = zip(saved["weights"], saved["terms"], numbers, strict=True)
        return Sum(
            [Term(w, _operator(o, []), None, tuple(learned[i] for i in own)) for w, o, own in parts]
        )
    return Directional(*saved["rays"]) if "rays" in saved else Partial(*saved["axes"])


def plain_labels(labels: Names) -> Names:
    """As text and numbers, which a file can hold."""
    return labels and list(map(_plain_label, labels))


def _plain_label(label: Any) -> Any:
    if isinstance(label, tuple):
        return tuple(map(_plain_label, label))
    label = label.item() if hasattr(label, "item") else label
    return label if type(label) in (str, int, float, bool) else str(label)
