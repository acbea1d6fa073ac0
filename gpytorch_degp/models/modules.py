"""The kernel that a model has by default, and what it does with the modules that it is given."""

import gpytorch
import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, RBFKernel, ScaleKernel
from torch import Tensor
from torch.nn import Module, Parameter

from ..kernels import InputWarp, WarpedKernel


def default_kernel(lengthscales: Tensor) -> Kernel:
    """A scaled RBF, whose raw parameters are logarithms."""

    def logarithmic() -> Positive:
        return Positive(transform=torch.exp, inv_transform=torch.log)

    with torch.device(lengthscales.device):
        rbf = RBFKernel(ard_num_dims=len(lengthscales), lengthscale_constraint=logarithmic())
        kernel = ScaleKernel(rbf, outputscale_constraint=logarithmic()).to(lengthscales)
        rbf.lengthscale = lengthscales
    return kernel


def adopt(root: Module, like: Tensor) -> None:
    """Move it to the device and dtype of `like`, except that a user's networks keep their dtype."""
    _make_trainable(root)
    networks = [part.feature_map for part in root.modules() if isinstance(part, WarpedKernel)]
    networks += [] if isinstance(root, gpytorch.Module) else [root]
    own = (
        each for each in networks if isinstance(each, Module) and not isinstance(each, InputWarp)
    )
    kept = {each for network in own for each in (*network.parameters(), *network.buffers())}
    kept |= {each.grad for each in kept if each.grad is not None}
    root._apply(lambda t: t.to(like if t.is_floating_point() and t not in kept else like.device))


def _make_trainable(root: Module) -> None:
    """Replace any tensors that were made in inference mode, which autograd cannot use."""
    for module in root.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.is_inference():
                setattr(module, name, Parameter(parameter.clone(), parameter.requires_grad))
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_inference():
                setattr(module, name, buffer.clone())
