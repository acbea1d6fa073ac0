"""Predictions as a graph of torch's own operations, which needs nothing from this package."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, Proxy, Transformer
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from ..inference.field import FieldProcess
from ..models import FieldGP
from ..models.multi_output import MultiOutputGP, check_model, outputs_of
from ..operators.rows import Rows
from ..prior.levels import unknown_codes

aten = torch.ops.aten


class Exported(Module):
    """What `export` returns."""

    def __init__(self, traced: GraphModule, dim: int) -> None:
        super().__init__()
        for name, constant in list(traced.named_buffers()):  # some are views of far more
            traced.register_buffer(name, constant.detach().clone())
        self.traced, self.dim = traced, dim

    def forward(self, X: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """At `X`, `(n, d)` → `(n,)` or `(n, m)`, in the user's units and in float64."""
        if X.ndim != 2 or X.shape[1] != self.dim:
            raise ValueError(f"X has shape {tuple(X.shape)}; expected (n, {self.dim}).")
        return self.traced(X.double().contiguous())


@torch.inference_mode(False)
def export(model: Any, return_std: bool = False) -> Exported:
    """A frozen, differentiable module for the model's mean, for `torch.export` and `torch.onnx`.

    It takes any number of points, with their columns in the model's order and codes for categories.
    An unknown code gives NaN. Its memory grows with the number of points times that of the data's.

    Args:
        model: A `DerivativeGP`, `MultiSubmodel`, `MultiOutputGP` or `FieldGP`.
        return_std: Whether the module gives the mean and the standard deviation, as a pair. Then,
            or with `Bounded`, it holds two N × N matrices for N rows, whatever the solver.
    """
    check_model(model, FieldGP)
    if model.batch_shape:
        raise ValueError("A model with batches of new data cannot be exported.")
    models = [model.guide] if isinstance(model, FieldGP) else outputs_of(model)
    if (device := models[0].scaling.lower.device).type != "cpu":
        # A trace on a GPU would fix the number of points.
        return export(copy.deepcopy(model).cpu(), return_std).to(device)
    with torch.no_grad():
        processes = (
            [model.process().traceable()]
            if isinstance(model, FieldGP)
            else [each.process(updates=False).traceable() for each in models]
        )

    def predicted(X: Tensor) -> Tensor | tuple[Tensor, ...]:
        results = [_moments(process, X, return_std) for process in processes]
        if isinstance(model, MultiOutputGP):
            results = [[torch.stack(same, -1) for same in zip(*results, strict=True)]]
        return tuple(results[0]) if return_std else results[0][0]

    # These bring in SymPy, which would add a tenth to the time of importing the package.
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import is_concrete_int

    # The tracer would take a count that equals d for d itself.
    example = models[0].scaling.lower.repeat(models[0].data.dim + 1, 1).requires_grad_()
    predicted(example)  # fills what is cached, with real tensors
    # The default table of rewrites drops `detach`, which the gradients need.
    traced = make_fx(predicted, {}, "symbolic", _allow_non_fake_inputs=True)(example)
    if is_concrete_int(traced.graph.find_nodes(op="placeholder")[0].meta["val"].shape[0]):
        raise ValueError("The kernel or the mean fixes the number of points, as len(X) does.")
    with torch.no_grad():
        return Exported(_without_repeats(_Portable(traced).transform()), example.shape[1])


def _moments(process: Any, X: Tensor, return_std: bool) -> list[Tensor]:
    if isinstance(process, FieldProcess):
        fields, weights = process.fields, process.weights(Rows(X)) if return_std else None
        mean = weights.mean if weights else process.mean_weights(Rows(X))
        found = [fields.centre + mean @ fields.matrix]
        found += [weights.variances(fields.matrix, process.scales).sqrt()] if weights else []
    else:
        found = [process.mean(Rows(X)), *([process.variance(Rows(X)).sqrt()] if return_std else [])]
    for unknown in unknown_codes(X, process.prior.discrete, process.prior.scaling).values():
        unknown = unknown if found[0].ndim == 1 else unknown[:, None]
        found = [each.masked_fill(unknown, torch.nan) for each in found]
    return found


class _Portable(Transformer):
    """Works out what does not depend on X, and keeps to what ONNX can do in float64."""

    def placeholder(self, *node: Any) -> Proxy:  # type: ignore[override]
        self.X = super().placeholder(*node)
        return self.X

    def get_attr(self, target: Any, *_: Any) -> Any:  # type: ignore[override]
        return self.fetch_attr(target).detach()

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not any(isinstance(each, Proxy) for each in tree_leaves([args, kwargs])):
            return target(*args, **kwargs)
        if "device" in kwargs:
            kwargs = {**kwargs, "device": self.X.device}
        if target in _ARITHMETIC and isinstance(args[1], float):  # ONNX would round it to float32
            args = args[0], torch.tensor(args[1], dtype=torch.float64)
        if target in _REWRITTEN:
            return _REWRITTEN[target](*args, **kwargs)
        return super().call_function(target, args, kwargs)


def _without_repeats(traced: GraphModule) -> GraphModule:
    """Means and variances take many of the same steps."""
    graph, first = traced.graph, dict[Any, Node]()
    steps = [node for node in graph.nodes if node.op in ("get_attr", "call_function")]
    for node in () if any(step.is_impure() for step in steps) else steps:
        key: Any = node.target, repr(node.args), repr(node.kwargs)
        if node.op == "get_attr":
            constant = getattr(traced, node.target)
            key = constant.shape, constant.dtype, constant.numpy(force=True).tobytes()
        node.replace_all_uses_with(first.setdefault(key, node))
    graph.eliminate_dead_code()
    return GraphModule(traced, graph)


def _solved(A: Tensor, B: Tensor, upper: bool) -> Tensor:
    """By the inverse, with a step of refinement, or the small variances of exact data are lost."""
    A, identity = A.triu() if upper else A.tril(), torch.ones_like(A[..., 0]).diag_embed()
    inverse = torch.linalg.solve_triangular(A, identity, upper=upper)
    first = torch.matmul(inverse, B)
    return first + torch.matmul(inverse, B - torch.matmul(A, first))


def _distances(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return torch.sub(a.unsqueeze(-2), b.unsqueeze(-3)).square().sum(-1).sqrt()


def _asinh(x: Tensor) -> Tensor:
    sign = 1 - 2 * (x < 0).double()  # the logarithm would cancel below zero
    return sign * (sign * x + (x * x + 1).sqrt()).log()


_ARITHMETIC = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor
_REWRITTEN: dict[Any, Callable[..., Tensor]] = {
    aten.linalg_solve_triangular.default: _solved,
    aten._cdist_forward.default: _distances,
    aten.addcmul_.default: torch.addcmul,
    aten.asinh.default: _asinh,
    aten.sinh.default: lambda x: (x.exp() - (-x).exp()) / 2,
    aten.cosh.default: lambda x: (x.exp() + (-x).exp()) / 2,
}
