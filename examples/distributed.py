"""An ensemble across processes: `torchrun --nproc-per-node 2 examples/distributed.py`."""

import os

import torch
from torch import distributed

from gpytorch_degp import DerivativeGP, MultiSubmodel, fit

device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
distributed.init_process_group("gloo" if device == "cpu" else "nccl")

torch.manual_seed(0)  # every rank needs the same data
X = torch.rand(24, 3, dtype=torch.float64).to(device)
model = DerivativeGP(X, X.sin().sum(-1), grad=X.cos(), warp=None)
weighted = MultiSubmodel(model, groups=4, distributed=True)
fit(weighted, progress=distributed.get_rank() == 0)
mean = weighted.posterior([0.5, 0.5, 0.5]).mean  # every rank takes part
if distributed.get_rank() == 0:
    print(f"{mean.item():.3f}")
distributed.destroy_process_group()
