"""The mean as a graph of torch's own operations, which needs nothing from this package."""

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from .models.base import DerivativeModel
from .rows import Rows


class FrozenMean(torch.nn.Module):
    """What `export` returns."""

    def __init__(self, traced: GraphModule) -> None:
        super().__init__()
        for name in {node.target for node in traced.graph.find_nodes(op="get_attr")}:
            constant = getattr(traced, name).detach().clone()
            delattr(traced, name)
            traced.register_buffer(name, constant)
        self.traced = traced

    def forward(self, X: Tensor) -> Tensor:
        """The mean at `X`, `(n, d)` → `(n,)`, in the user's units and in float64."""
        return self.traced(X.double().contiguous())


@torch.inference_mode(False)
def export(model: DerivativeModel) -> FrozenMean:
    """A frozen, differentiable module for the model's mean, which `torch.export` can save.

    It takes any number of points, with their columns in the model's order. Its memory grows with
    the number of points times that of the data's.
    """
    if not isinstance(model, DerivativeModel) or model.batch_shape:
        raise ValueError(
            "model must be a DerivativeGP or a MultiSubmodel, with no batches of data."
        )
    with torch.no_grad():  # a new one, as updates since the last would be traced solve by solve
        predictor = model.new_predictor(model.calibrated_prior())

    def mean(X: Tensor) -> Tensor:
        return predictor.unit * predictor.mean(Rows(X)) + predictor.offset

    # The tracer would take a count that equals d for d itself.
    example = model.scaling.lower.repeat(model.data.dim + 1, 1).requires_grad_()
    mean(example)  # fills what is cached, with real tensors
    return FrozenMean(make_fx(mean, tracing_mode="symbolic", _allow_non_fake_inputs=True)(example))
