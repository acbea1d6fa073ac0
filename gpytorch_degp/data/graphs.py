"""What autograd's graph of a user's tensor still allows."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Parameter


def is_differentiable(tensor: Tensor) -> bool:
    """Whether it requires a gradient, and no earlier backward pass has freed its graph."""
    try:
        for node in _nodes(tensor):
            for name in dir(node):
                if name.startswith(("_saved_", "saved_tensors")):
                    getattr(node, name)
    except RuntimeError:
        return False
    return tensor.requires_grad


def is_from_parameter(tensor: Tensor) -> bool:
    """Whether it was computed from an `nn.Parameter`."""
    return any(isinstance(getattr(node, "variable", None), Parameter) for node in _nodes(tensor))


def _nodes(tensor: Tensor) -> Iterator[Any]:
    waiting: list[Any] = [tensor.grad_fn]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node
