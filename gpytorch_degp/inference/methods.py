"""The methods that `solver=` names. To add one, subclass `Method` and list it here."""

from typing import Any

from .iterative import Iterative
from .method import Exact, Method
from .vecchia.method import Vecchia

SOLVERS: dict[str, type[Method]] = {kind.NAME: kind for kind in (Exact, Iterative, Vecchia)}


def method_named(solver: str, **options: Any) -> Method:
    """With those `options` that are not `None` or `False`, all of which it must take."""
    given = {
        name: value for name, value in options.items() if value is not None and value is not False
    }
    for name in given:
        takers = [key for key, kind in SOLVERS.items() if name in kind.__dataclass_fields__]
        if solver not in takers:
            raise ValueError(f'{name} needs solver="{takers[0]}", and not {solver!r}.')
    return SOLVERS[solver](**given)
