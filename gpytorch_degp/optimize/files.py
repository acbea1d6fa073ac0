"""An optimizer's state in a file, as tensors and plain data."""

import os
from typing import Any

import numpy as np

from ..runs.files import Schema
from ..storage.contents import Contents
from .box import Box
from .checks import Check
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
    "checks verdict outcome",
    Check: "run point",
    Descent: "centre scale radius length merit pairs wild poles settings noise_level",
    Merit: "penalty norms multipliers",
    Settings: "reach power noise",
}
SCHEMA = Schema("Optimizer", FORMAT, VERSION, PARTS)


def write_optimizer(optimizer: Any, path: str | os.PathLike) -> None:
    state = {name: getattr(optimizer, f"_{name}") for name in OPTIMIZER.split()}
    SCHEMA.write(state | {"history": optimizer.history}, optimizer._model, path)


def read_optimizer(path: str | os.PathLike) -> dict[str, Any]:
    """Its attributes."""
    state, model, version = SCHEMA.read(path)
    if version == 1:  # its model had the constraints too
        state, model = _from_format_1(state), model and model[0]
    own = {f"_{name}": state[name] for name in OPTIMIZER.split()}
    return own | {"history": state["history"], "_model": model}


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
