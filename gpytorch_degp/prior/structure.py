"""What `fit` chooses, as a value, and the module that keeps it in a `state_dict`."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..arguments.labels import Names
from ..data.trust import Oddity, Outlier, Source, Trust
from .terms import Form


@dataclass(frozen=True)
class Structure:
    """A model's form, apart from its hyperparameters.

    Attributes:
        warp: Whether the inputs are warped.
        output_warp: Whether the values are, by a learned warp.
        form: The terms that the default kernel has gained.
        noisy: The orders of derivative that have learned noise; 0 is the values.
        varying: Whether that noise varies with the inputs.
        trust: The data that is rescaled or left out.
    """

    warp: bool = False
    output_warp: bool = False
    form: Form = field(default_factory=Form)
    noisy: tuple[int, ...] = ()
    trust: Trust = field(default_factory=Trust)
    varying: bool = False

    def switches(self, like: Tensor) -> Tensor:
        """Whether each order is `noisy`, in a tensor `like` the noise module's `active`."""
        return like.new_tensor([order in self.noisy for order in range(len(like))])


@dataclass(frozen=True, eq=False)
class Member:
    """One more model of the same data, as its differences from the one that holds it.

    Attributes:
        structure: Without its `trust` and whether the noise is `varying`, which they share.
        tensors: The values of the model's parameters and buffers that differ, by name.
    """

    weight: float
    structure: Structure
    tensors: dict[str, Any]

    def __deepcopy__(self, memo: dict[int, Any]) -> Member:
        return self

    def plain(self) -> dict[str, Any]:
        """As JSON can hold it."""
        own = self.structure
        switches = {"warp": own.warp, "output_warp": own.output_warp, "noisy": own.noisy}
        return {"weight": self.weight, "tensors": self.tensors, "form": own.form.used, **switches}

    @staticmethod
    def of(weight: float, tensors: dict, form: dict, noisy: list[int], **warps: Any) -> Member:
        """The inverse of `plain`."""
        return Member(weight, Structure(form=Form(**form), noisy=tuple(noisy), **warps), tensors)


class Record(torch.nn.Module):
    """What a fit decided that no other module holds. It is stored as JSON, in a tensor of bytes.

    Attributes:
        columns: The names of the inputs, as text.
        output_warp, form, trust, varying: As in `Structure`.
        others: The models that this one is averaged with. It has the rest of the weight.
        searched_points: How many points there were when those were chosen; 0 before any fit.
        scales_stated: Whether the calibration also scales stated variances, as it must to leave
            the mean alone. It did not in release 0.1.
        is_unbiased: Whether f, under an output warp, is the mean of noisy measurements. Up to
            release 0.2 it was their median.
    """

    def __init__(self, columns: Names) -> None:
        super().__init__()
        self.columns = columns and list(map(str, columns))
        self.output_warp, self.form, self.trust = False, Form(), Trust()
        self.others: tuple[Member, ...] = ()
        self.searched_points, self.scales_stated = 0, True
        self.varying, self.is_unbiased = False, True

    def check_columns(self, state: Tensor) -> None:
        """Refuse a `state` that has inputs of the same names in other places."""
        saved, own = _decoded(state)["columns"] or [], self.columns or []
        if any(a != b and a in own for a, b in zip(saved, own, strict=False)):
            raise ValueError(f"The state_dict is for the columns {saved}; the model has {own}.")

    def get_extra_state(self) -> Tensor:
        structure = {"output_warp": self.output_warp, "form": self.form.used}
        saved = {
            "columns": self.columns,
            "structure": structure | {"trust": asdict(self.trust)},
            "others": [member.plain() for member in self.others],
            "varying": self.varying,
            "is_unbiased": self.is_unbiased,
            "searched_points": self.searched_points,
            "scales_stated": self.scales_stated,
        }
        return torch.tensor(list(json.dumps(saved).encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        saved = _decoded(state)
        structure, trust = saved["structure"], saved["structure"]["trust"]
        self.searched_points, self.scales_stated = saved["searched_points"], saved["scales_stated"]
        self.output_warp, self.form = structure["output_warp"], Form(**structure["form"])
        self.others = tuple(Member.of(**member) for member in saved.get("others", ()))
        self.varying, self.is_unbiased = (
            saved.get(key, False) for key in ("varying", "is_unbiased")
        )
        odd = trust.get("odd", ())
        self.trust = Trust(
            tuple(Source(*source) for source in trust["ignored"]),
            tuple((Source(*source), factor) for source, factor in trust["rescaled"]),
            tuple(Outlier(tuple(x), order, tuple(y)) for x, order, y in trust["outliers"]),
            tuple(Oddity(tuple(x), tuple(map(tuple, near)), *rest) for x, near, *rest in odd),
        )


def _decoded(state: Tensor) -> dict[str, Any]:
    return json.loads(bytes(state.byte().tolist()))
