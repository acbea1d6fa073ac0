"""An optimizer's state in a file, as tensors and plain data."""

import os
from pathlib import Path
from typing import Any

from torch import Tensor

from ..storage.contents import Contents, check_version
from ..storage.files import read, restored, saved_form, write
from .box import Box
from .history import History
from .local import Descent, Pending
from .taylor import Settings

FORMAT, VERSION = "gpytorch_degp.optimize", 2

# The schema. A key is the name of an entry in the file, and never changes. Its value is the
# attribute that holds the entry. A new entry needs a new `VERSION`, and a default for older files.
OPTIMIZER = {
    "x0": "_x0",
    "explores": "_explores",
    "equalities": "_equalities",
    "budget": "_budget",
    "seed": "_seed",
    "finished": "_finished",
    "ended": "_ended",
    "last": "_last",
    "exhausted": "_exhausted",
    "modelled": "_modelled",
}
PARTS: dict[type, dict[str, str]] = {
    Box: {"lower": "lower", "upper": "upper", "origin": "origin", "width": "width"},
    History: {"X": "X", "values": "values", "slopes": "slopes", "equal": "equal"},
    Pending: {"point": "point", "centre": "centre", "gain": "gain"},
    Settings: {"reach": "reach", "power": "power", "noise": "noise"},
    Descent: {
        "centre": "centre",
        "radius": "radius",
        "length": "length",
        "penalty": "penalty",
        "noise_level": "noise_level",
        "pairs": "pairs",
        "norms": "norms",
    },
}


def write_optimizer(optimizer: Any, path: str | os.PathLike) -> None:
    descent = optimizer._descent
    state = {name: getattr(optimizer, attribute) for name, attribute in OPTIMIZER.items()} | {
        "box": _entries(optimizer._box),
        "history": _entries(optimizer.history),
        "pending": list(map(_entries, optimizer._pending)),
        "descent": descent
        and _entries(descent) | {"settings": list(map(_entries, descent.settings))},
    }
    model = optimizer._model and saved_form(optimizer._model)
    write({"format": FORMAT, "version": VERSION, "state": state, "model": model}, path, _attributes)


def read_optimizer(path: str | os.PathLike) -> dict[str, Any]:
    """Its attributes."""
    found = read(Path(path), trusted=False)
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise ValueError(f"{path} is not a file that Optimizer.save wrote.")
    check_version(found, str(path), VERSION)
    if found["model"]:
        check_version(found["model"], str(path))
    return _attributes(found)


def _attributes(found: Contents) -> dict[str, Any]:
    state = {name.lstrip("_"): entry for name, entry in found["state"].items()}  # as in format 1
    box, descent = _built(Box, state["box"]), state["descent"]
    if descent:
        descent = _built(
            Descent, descent, settings=[_built(Settings, s) for s in descent["settings"]]
        )
    return {attribute: state[name] for name, attribute in OPTIMIZER.items()} | {
        "_box": box,
        "history": _built(History, state["history"], width=box.ranges),
        "_pending": [_built(Pending, each) for each in state["pending"]],
        "_descent": descent,
        "_model": found["model"] and restored(found["model"]),
    }


def _entries(part: Any) -> Contents:
    return {name: getattr(part, attribute) for name, attribute in PARTS[type(part)].items()}


def _built(kind: type, entries: Contents, **others: Any) -> Any:
    own = {attribute: entries[name] for name, attribute in PARTS[kind].items()}
    return kind(**{k: v.numpy() if isinstance(v, Tensor) else v for k, v in own.items()}, **others)
