"""An optimizer's state in a file, as tensors and plain data."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..storage.contents import Contents, check_version
from ..storage.files import read, restored, saved_form, write
from .box import Box
from .history import History
from .local import Descent
from .merit import Merit
from .search import Pending, Search, Tolerances
from .taylor import Settings

FORMAT, VERSION = "gpytorch_degp.optimize", 2

# The schema: the entries of an optimizer, each of which is its attribute of that name with an
# underscore; and those of its parts. Any change needs a new `VERSION`, and a migration.
OPTIMIZER = (
    "box x0 explores equalities budget seed tolerances pending search ends retried last exhausted "
    "modelled queue"
)
PARTS: dict[type, str] = {
    Box: "lower upper width",
    History: "X values slopes equal width doubted noise slope_noise constraint_tol",
    Tolerances: "tol gtol max_step",
    Pending: "point centre gain",
    Search: "descent tried gains probes stride surprises is_stalled bias stalls has_retreated "
    "outcome",
    Descent: "centre scale radius length merit pairs wild poles settings noise_level",
    Merit: "penalty norms multipliers",
    Settings: "reach power noise",
}
KINDS = {kind.__name__: kind for kind in PARTS}


def write_optimizer(optimizer: Any, path: str | os.PathLike) -> None:
    state = {name: getattr(optimizer, f"_{name}") for name in OPTIMIZER.split()}
    state = _entries(state | {"history": optimizer.history})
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
    state = _built(found["state"])
    state = _from_format_1(state) if found["version"] == 1 else state
    model = found["model"] and restored(found["model"])
    model = model[0] if model and found["version"] == 1 else model  # it had the constraints too
    own = {f"_{name}": state[name] for name in OPTIMIZER.split()}
    return own | {"history": state["history"], "_model": model}


def _entries(thing: Any) -> Any:
    if names := PARTS.get(type(thing)):
        entries = {name: _entries(getattr(thing, name)) for name in names.split()}
        return entries | {"part": type(thing).__name__}
    if isinstance(thing, dict):
        return {key: _entries(each) for key, each in thing.items()}
    if isinstance(thing, list | tuple):
        return type(thing)(map(_entries, thing))
    return thing.item() if isinstance(thing, np.generic) else thing


def _built(thing: Any) -> Any:
    """The inverse of `_entries`."""
    if isinstance(thing, dict):
        entries = {key: _built(each) for key, each in thing.items() if key != "part"}
        return KINDS[thing["part"]](**entries) if "part" in thing else entries
    if isinstance(thing, list | tuple):
        return type(thing)(map(_built, thing))
    return thing.numpy() if isinstance(thing, Tensor) else thing


def _from_format_1(state: Contents) -> Contents:
    """That had no tolerances, and one scale for each input."""
    old = {name.lstrip("_"): entry for name, entry in state.items()}
    box = Box(*(old["box"][name] for name in ("lower", "upper", "width")))
    history = History(
        **{k: old["history"][k] for k in ("X", "values", "slopes", "equal")}, width=box.width
    )
    search = None
    if descent := old["descent"]:
        kept = {name: descent[name] for name in ("centre", "radius", "length", "pairs")}
        settings = [Settings(each["reach"], each["power"]) for each in descent["settings"]]
        merit = Merit(descent["penalty"], np.array(descent["norms"] or 1.0))
        search = Search(Descent(**kept, scale=box.width[box.free], merit=merit, settings=settings))
    return old | {
        "box": box,
        "history": history,
        "tolerances": Tolerances(),
        "pending": [Pending(**each) for each in old["pending"]],
        "search": search,  # if it had ended, it now checks that that was a minimum
        "ends": {},
        "retried": [],
        "queue": [],
    }
