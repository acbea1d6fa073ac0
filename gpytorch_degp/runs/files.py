"""A search's state and its model in a file, as tensors and plain data."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..storage.contents import Contents, check_version
from ..storage.files import read, restored, saved_form, write


@dataclass(frozen=True)
class Schema:
    """Any change to one needs a new `version`, and a migration.

    Attributes:
        parts: The classes in a state, each with the names of its entries.
    """

    owner: str
    format: str
    version: int
    parts: dict[type, str]

    def write(self, state: Contents, model: Any, path: str | os.PathLike) -> None:
        contents = {"format": self.format, "version": self.version, "state": self._entries(state)}
        write(contents | {"model": model and saved_form(model)}, path, self._opened)

    def read(self, path: str | os.PathLike) -> tuple[Contents, Any, int]:
        """The state, the model and the file's version."""
        found = read(Path(path), trusted=False)
        if not isinstance(found, dict) or found.get("format") != self.format:
            raise ValueError(f"{path} is not a file that {self.owner}.save wrote.")
        check_version(found, str(path), self.version)
        if found["model"]:
            check_version(found["model"], str(path))
        return self._opened(found)

    def _opened(self, found: Contents) -> tuple[Contents, Any, int]:
        model = found["model"] and restored(found["model"])
        return self._built(found["state"]), model, found["version"]

    def _entries(self, thing: Any) -> Any:
        if names := self.parts.get(type(thing)):
            entries = {name: self._entries(getattr(thing, name)) for name in names.split()}
            return entries | {"part": type(thing).__name__}
        if isinstance(thing, dict):
            return {key: self._entries(each) for key, each in thing.items()}
        if isinstance(thing, list | tuple):
            return type(thing)(map(self._entries, thing))
        return thing.item() if isinstance(thing, np.generic) else thing

    def _built(self, thing: Any) -> Any:
        """The inverse of `_entries`."""
        if isinstance(thing, dict):
            entries = {key: self._built(each) for key, each in thing.items() if key != "part"}
            kinds = {kind.__name__: kind for kind in self.parts}
            return kinds[thing["part"]](**entries) if "part" in thing else entries
        if isinstance(thing, list | tuple):
            return type(thing)(map(self._built, thing))
        return thing.numpy() if isinstance(thing, Tensor) else thing
