"""`save` and `load`."""

import copy
import os
import pickle
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from ..models import DerivativeGP, FieldGP, MultiOutputGP, MultiSubmodel, VariationalDerivativeGP
from ..models.multi_output import check_model, outputs_of
from .contents import (
    FORMAT,
    MODULES,
    VERSION,
    Contents,
    check_version,
    contents_of,
    ensemble_from,
    field_contents,
    field_from,
    groups_of,
    model_from,
    plain_labels,
)
from .priors import priors_of
from .recipes import built, own_parts
from .variational import variational_contents, variational_from

Model = DerivativeGP | FieldGP | MultiSubmodel | MultiOutputGP | VariationalDerivativeGP
# Format 3 may hold these, where they were a kernel's arguments.
NUMPY_NUMBERS: list[Any] = [
    np.float64().__reduce__()[0],
    np.dtype,
    *(type(np.dtype(c)) for c in "dflqi"),
]


def save(model: Model, path: str | os.PathLike) -> None:
    """Write the model's data, options and fit to one file, of tensors and plain data only.

    The file is written beside `path`, opened again, and only then renamed. So a model that would
    not load is refused, and a failure never harms an earlier file.
    Of a kernel, mean or feature map of your own, it holds the parameters but not the code.
    """
    check_model(model, FieldGP, VariationalDerivativeGP)
    parts = [model.guide] if isinstance(model, FieldGP) else outputs_of(model)

    def reopen(found: Contents) -> None:
        for each, contents in zip(parts, found.get("models", [found]), strict=True):
            own = {
                k: copy.deepcopy(getattr(each, k)) for k in MODULES if own_parts(contents.get(k), k)
            }
            _model(contents, None, **dict.fromkeys(MODULES) | own)

    write(saved_form(model), path, reopen)


def saved_form(model: Any) -> Contents:
    """What a file holds."""
    if isinstance(model, FieldGP):
        return _contents(model.guide) | {"field": field_contents(model)}
    if not isinstance(model, MultiOutputGP):
        return _contents(model)
    contents = {"format": FORMAT, "version": VERSION, "outputs": plain_labels(model.outputs)}
    return contents | {"models": [_contents(each) for each in model]}


def write(contents: Contents, path: str | os.PathLike, reopen: Callable[[Any], object]) -> None:
    """Beside `path`, and renamed once `reopen` has taken what was read back."""
    target = Path(path).resolve()
    if not target.parent.is_dir():  # or else the error would name the draft
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}.")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving-") as folder:
        with (draft := Path(folder, "model")).open("wb") as file:
            torch.save(_plain(contents), file)
            file.flush()
            os.fsync(file.fileno())
        try:
            reopen(read(draft, trusted=False))
        except Exception as error:
            message = f"Nothing was written to {path}, since the file would not load. {error}"
            raise ValueError(message) from error
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def load(
    path: str | os.PathLike,
    *,
    covar_module: Any = None,
    mean_module: Any = None,
    feature_map: Any = None,
    input_transform: Any = None,
    trusted: bool = False,
) -> Model:
    """The model that `save` wrote, on the CPU. No code from the file is run.

    Args:
        path: The file.
        covar_module: If the kernel was your own, a new one like it. It gets the saved parameters.
        mean_module: The same for the mean.
        feature_map: The same, if only the map of a `WarpedKernel` was your own.
        input_transform: The same, if that was other than BoTorch's `Normalize`, `InputStandardize`,
            `Log10`, `Warp` or an `InputPerturbation` by a tensor.
            For a `MultiOutputGP`, each of the four may be a dict by output.
        trusted: Whether to also open a whole model that was stored with `pickle` or `torch.save`.
            That runs code from the file.
    """
    found = read(Path(path), trusted)
    if isinstance(found, Model):
        return found.cpu()
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        is_state = isinstance(found, dict) and any("variance_scale" in str(key) for key in found)
        advice = (
            " It is a state_dict: build the model, and use load_state_dict." if is_state else ""
        )
        raise ValueError(f"{path} is not a model that save wrote.{advice}")
    check_version(found, str(path))
    given = dict(zip(MODULES, (covar_module, mean_module, input_transform), strict=True))
    return restored(found, feature_map=feature_map, **given)


def restored(found: Contents, **given: Any) -> Model:
    """The inverse of `saved_form`, with any of `load`'s modules."""
    given = dict.fromkeys([*MODULES, "feature_map"]) | given
    if "models" not in found:
        return _model(found, **given)
    names = found["outputs"] or range(len(found["models"]))
    models: list[Any] = [
        _model(contents, **{argument: _own(part, i, name) for argument, part in given.items()})
        for i, (name, contents) in enumerate(zip(names, found["models"], strict=True))
    ]
    return MultiOutputGP.of(models, found["outputs"])


def _contents(model: DerivativeGP | MultiSubmodel | VariationalDerivativeGP) -> Contents:
    own: list[Any] = []
    if isinstance(model, VariationalDerivativeGP):
        contents = variational_contents(model, own)
    else:
        contents = contents_of(model.full, own)
    theirs = {module for part in own if isinstance(part, Module) for module in part.modules()}
    code = priors_of(each for each in model.named_modules() if each[1] not in theirs)[1]
    if priors := [name for names in code.values() for name in names]:
        message = f"The priors {priors} are code, and are not saved. Register them again to refit."
        warnings.warn(message, stacklevel=4)
    return contents | {"groups": groups_of(model) if isinstance(model, MultiSubmodel) else None}


def _plain(data: Any) -> Any:
    """With tensors and Python's numbers in place of NumPy's, which a file cannot hold."""
    if isinstance(data, dict):
        return {_plain(key): _plain(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return (list if isinstance(data, list) else tuple)(map(_plain, data))
    if isinstance(data, np.ndarray | np.generic):
        return torch.from_numpy(data.copy()) if data.ndim else data.item()
    return data


def _own(part: Any, number: int, name: Any) -> Any:
    """One output's module, from a dict of them or as a copy of the one that all have."""
    return part.get(name, part.get(number)) if isinstance(part, dict) else copy.deepcopy(part)


def _model(found: Contents, feature_map: Any, **given: Any) -> Model:
    modules = _modules(found, given, feature_map)
    try:
        if "variational" in found:
            return variational_from(found, *modules[:2])
        model = model_from(found, *modules)
    except (RuntimeError, AttributeError) as error:
        raise ValueError(f"The kernel or the mean is not like the saved one. {error}") from None
    if "field" in found:
        return field_from(found["field"], model)
    return ensemble_from(model, **found["groups"]) if found["groups"] else model


def read(path: Path, trusted: bool) -> Any:
    with path.open("rb") as file:
        start = file.read(2)
    if start[:1] == pickle.PROTO or (trusted and start != b"PK"):
        return _unpickled(path, trusted, lambda: pickle.loads(path.read_bytes()))
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile
        with torch.serialization.safe_globals(NUMPY_NUMBERS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        return _unpickled(path, trusted, lambda: torch.load(path, "cpu", weights_only=False))
    except zipfile.BadZipFile, RuntimeError:
        raise ValueError(f"{path} is cut off, damaged, or not a model that save wrote.") from None


def _unpickled(path: Path, trusted: bool, read: Any) -> Any:
    if not trusted:
        raise ValueError(
            f"{path} is a pickle, and not a model that save wrote. Opening it runs code from it; "
            "if you trust its source, pass trusted=True."
        )
    try:
        return read()
    except pickle.UnpicklingError, EOFError:
        raise ValueError(f"{path} is cut off, damaged, or not a pickled model.") from None


def _modules(contents: Contents, given: dict[str, Any], feature_map: Any) -> list[Any]:
    """The kernel and the mean: as `given`, or else from their recipes."""
    own = []
    for argument, module in given.items():
        parts = own_parts(contents.get(argument), argument)
        only_a_map = [role for role, _ in parts] == ["feature_map"]
        if module is None and parts and not (only_a_map and feature_map is not None):
            names = ", ".join(name for _, name in parts)
            raise ValueError(
                f"The model's {argument} has code of your own, {names}, which no file holds. "
                f"Pass {'feature_map= or ' if only_a_map else ''}{argument}= to load."
            )
        own += [feature_map] * len(parts)
    return [built(contents.get(name), own) if m is None else m for name, m in given.items()]
