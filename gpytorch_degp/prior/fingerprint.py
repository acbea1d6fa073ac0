"""Everything that a prediction depends on, so that a model can tell when its factor is stale."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..operators.rows import Rows
from .means import is_constant

_SETTINGS = int, float, str, bool


def fingerprint(model: Any) -> list[Any]:
    """Equal for as long as the predictions are. It has values, as `.data` leaves no trace."""
    modules: list[Any] = [model]
    found, tensors = [model.measurements, model.record.form, model.record.trust], []
    found += model.record.others
    terms = model.terms._modules
    unused = {None, *(terms[name] for name, size in vars(model.record.form).items() if not size)}
    for module in modules:  # torch's own iterators would be most of a small prediction's time
        modules += [child for child in module._modules.values() if child not in unused]
        tensors += [*module._parameters.values(), *module._buffers.values()]
        found += [v for k, v in vars(module).items() if type(v) in _SETTINGS and k != "training"]
    if not (model.has_default_kernel and is_constant(model.mean_module)):
        tensors += [v for module in modules for v in vars(module).values() if isinstance(v, Tensor)]
        tensors += _behaviour(model)
    return [*found, *modules[1:], *contents(tensors)]


def contents(tensors: Iterable[Tensor | None]) -> list[bytes]:
    """Their numbers, with one copy from each device."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        if tensor is not None:
            by_device.setdefault(tensor.device, []).append(tensor.reshape(-1))
    return [torch.cat(parts).numpy(force=True).tobytes() for parts in by_device.values()]


def _behaviour(model: Any) -> list[Tensor]:
    """The prior at a few points. A user's function may read state that no module holds."""
    points, prior = model.data.points[:: max(len(model.data.points) // 2, 1)], model.prior
    rows = Rows(torch.cat([points, points.lerp(points.mean(0), 0.02)]))
    return [prior.covariance.matrix(rows, rows), prior.mean(rows)] if len(points) else []
