"""An optimizer's state in a file, as tensors and plain data."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..storage.contents import check_version
from ..storage.files import read, restored, saved_form, write

FORMAT, VERSION = "gpytorch_degp.optimize", 1


def write_state(state: dict[str, Any], path: str | os.PathLike) -> None:
    """`state` has the optimizer's attributes, whose names are part of the format."""
    model = state["_model"] and saved_form(state["_model"])
    plain = _converted(state | {"_model": None}, np.ndarray | np.generic, _stored)
    write({"format": FORMAT, "version": VERSION, "state": plain, "model": model}, path)


def read_state(path: str | os.PathLike) -> dict[str, Any]:
    found = read(Path(path), trusted=False)
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise ValueError(f"{path} is not a file that Optimizer.save wrote.")
    check_version(found, str(path), VERSION)
    state = _converted(found["state"], torch.Tensor, torch.Tensor.numpy)
    return state | {"_model": found["model"] and restored(found["model"])}


def _stored(array: Any) -> Any:
    return torch.from_numpy(array.copy()) if array.ndim else array.item()


def _converted(data: Any, kind: Any, convert: Any) -> Any:
    if isinstance(data, dict):
        return {key: _converted(value, kind, convert) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_converted(value, kind, convert) for value in data]
    return convert(data) if isinstance(data, kind) else data
