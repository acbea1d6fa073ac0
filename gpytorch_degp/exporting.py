"""The mean as a graph of torch's own operations, which needs nothing from this package."""

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from .models.base import DerivativeModel
from .models.multi_output import MultiOutputGP, outputs_of
from .models.nearby import Nearby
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
        """The mean at `X`, `(n, d)` → `(n,)` or `(n, m)`, in the user's units and in float64."""
        return self.traced(X.double().contiguous())


@torch.inference_mode(False)
def export(model: DerivativeModel | MultiOutputGP) -> FrozenMean:
    """A frozen, differentiable module for the model's mean, which `torch.export` can save.

    It takes any number of points, with their columns in the model's order and codes for categories.
    Its memory grows with the number of points times that of the data's.
    """
    if not isinstance(model, DerivativeModel | MultiOutputGP) or model.batch_shape:
        raise ValueError(
            "model must be a DerivativeGP, a MultiSubmodel or a MultiOutputGP, with no batches of "
            "data."
        )
    models = outputs_of(model)
    with torch.no_grad():  # new ones, as updates since the last would be traced solve by solve
        predictors = [each.new_predictor(each.calibrated_prior()) for each in models]
    if any(isinstance(each.root, Nearby) for each in predictors):
        raise ValueError(
            'solver="vecchia" cannot be exported, as torch has no search tree. Use save.'
        )

    def mean(X: Tensor) -> Tensor:
        means = [each.unit * each.mean(Rows(X)) + each.offset for each in predictors]
        return torch.stack(means, -1) if isinstance(model, MultiOutputGP) else means[0]

    # The tracer would take a count that equals d for d itself.
    example = models[0].scaling.lower.repeat(models[0].data.dim + 1, 1).requires_grad_()
    mean(example)  # fills what is cached, with real tensors
    return FrozenMean(make_fx(mean, tracing_mode="symbolic", _allow_non_fake_inputs=True)(example))
