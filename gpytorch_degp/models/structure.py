"""What `fit` chooses, as a value, and the module that keeps it in a `state_dict`."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..kernels.terms import Form
from .trust import Outlier, Source, Trust


@dataclass(frozen=True)
class Structure:
    """A model's form, apart from its hyperparameters.

    Attributes:
        warp: Whether the inputs are warped.
        output_warp: Whether the values are, by a learned warp.
        form: The terms that the default kernel has gained.
        noisy: The orders of derivative that have learned noise; 0 is the values.
        tied: Whether the lengthscales keep the proportions that the slopes give them.
        trust: The data that is rescaled or left out.
    """

    warp: bool = False
    output_warp: bool = False
    form: Form = field(default_factory=Form)
    noisy: tuple[int, ...] = ()
    tied: bool = False
    trust: Trust = field(default_factory=Trust)


class Record(torch.nn.Module):
    """What a fit decided that no parameter holds. It is stored as JSON, in a tensor of bytes.

    Attributes:
        columns: The names of the inputs, as text.
        structure: The one that was chosen.
        searched_points: How many points there were when it was chosen; 0 before any fit.
        scales_stated: Whether the calibration also scales stated variances, as it must to leave
            the mean alone. It did not in release 0.1.
    """

    def __init__(self, columns: list[Any] | None) -> None:
        super().__init__()
        self.columns = columns and list(map(str, columns))
        self.structure, self.searched_points, self.scales_stated = Structure(), 0, True

    def get_extra_state(self) -> Tensor:
        return _encoded(self.structure, self.searched_points, self.scales_stated, self.columns)

    def check_columns(self, state: Tensor) -> None:
        """Refuse a `state` that has inputs of the same names in other places."""
        saved, own = _decoded(state)["columns"] or [], self.columns or []
        if any(a != b and a in own for a, b in zip(saved, own, strict=False)):
            raise ValueError(f"The state_dict is for the columns {saved}; the model has {own}.")

    def set_extra_state(self, state: Tensor) -> None:
        saved = _decoded(state)
        self.searched_points, self.scales_stated = saved["searched_points"], saved["scales_stated"]
        self.structure = _structure(**saved["structure"])


def _decoded(state: Tensor) -> dict[str, Any]:
    return json.loads(bytes(state.byte().tolist()))


def _encoded(
    structure: Structure, searched_points: int, scales_stated: bool, columns: list[str] | None
) -> Tensor:
    saved = {
        "columns": columns,
        "structure": asdict(structure),
        "searched_points": searched_points,
        "scales_stated": scales_stated,
    }
    return torch.tensor(list(json.dumps(saved).encode()), dtype=torch.uint8, device="cpu")


def _structure(
    form: dict[str, Any], noisy: list[int], trust: dict[str, Any], **switches: Any
) -> Structure:
    restored = Trust(
        tuple(Source(*source) for source in trust["ignored"]),
        tuple((Source(*source), factor) for source, factor in trust["rescaled"]),
        tuple(Outlier(tuple(x), order, tuple(values)) for x, order, values in trust["outliers"]),
    )
    return Structure(form=Form(**form), noisy=tuple(noisy), trust=restored, **switches)


RELEASE_0_1 = _encoded(Structure(), searched_points=0, scales_stated=False, columns=None)
"""The record of a model that release 0.1 stored, which had none."""
