"""What `fit` chooses, as a value, and the module that keeps it in a `state_dict`."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..arguments.labels import Names
from ..data.trust import Outlier, Source, Trust
from .terms import Form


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

    def switches(self, like: Tensor) -> Tensor:
        """Whether each order is `noisy`, in a tensor `like` the noise module's `active`."""
        return like.new_tensor([order in self.noisy for order in range(len(like))])


class Record(torch.nn.Module):
    """What a fit decided that no other module holds. It is stored as JSON, in a tensor of bytes.

    Attributes:
        columns: The names of the inputs, as text.
        output_warp, form, tied, trust: As in `Structure`.
        searched_points: How many points there were when those were chosen; 0 before any fit.
        scales_stated: Whether the calibration also scales stated variances, as it must to leave
            the mean alone. It did not in release 0.1.
    """

    def __init__(self, columns: Names) -> None:
        super().__init__()
        self.columns = columns and list(map(str, columns))
        self.output_warp, self.form, self.tied, self.trust = False, Form(), False, Trust()
        self.searched_points, self.scales_stated = 0, True

    def check_columns(self, state: Tensor) -> None:
        """Refuse a `state` that has inputs of the same names in other places."""
        saved, own = _decoded(state)["columns"] or [], self.columns or []
        if any(a != b and a in own for a, b in zip(saved, own, strict=False)):
            raise ValueError(f"The state_dict is for the columns {saved}; the model has {own}.")

    def get_extra_state(self) -> Tensor:
        used = {term: size for term, size in asdict(self.form).items() if size}
        structure = {"output_warp": self.output_warp, "form": used, "tied": self.tied}
        saved = {
            "columns": self.columns,
            "structure": structure | {"trust": asdict(self.trust)},
            "searched_points": self.searched_points,
            "scales_stated": self.scales_stated,
        }
        return torch.tensor(list(json.dumps(saved).encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        saved = _decoded(state)
        structure, trust = saved["structure"], saved["structure"]["trust"]
        self.searched_points, self.scales_stated = saved["searched_points"], saved["scales_stated"]
        self.output_warp, self.tied = structure["output_warp"], structure["tied"]
        self.form = Form(**structure["form"])
        self.trust = Trust(
            tuple(Source(*source) for source in trust["ignored"]),
            tuple((Source(*source), factor) for source, factor in trust["rescaled"]),
            tuple(Outlier(tuple(x), order, tuple(y)) for x, order, y in trust["outliers"]),
        )


def _decoded(state: Tensor) -> dict[str, Any]:
    return json.loads(bytes(state.byte().tolist()))
