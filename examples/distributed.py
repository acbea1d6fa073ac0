"""An ensemble across processes: `torchrun --nproc-per-node 2 examples/distributed.py`."""

import os

import torch
from torch import distributed

from gpytorch_degp import DerivativeGP, MultiSubmodel, fit

gpus, ranks = torch.cuda.device_count(), int(os.environ["LOCAL_WORLD_SIZE"])
device = f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu"
if gpus:
    torch.cuda.set_device(device)
distributed.init_process_group("nccl" if gpus >= ranks else "gloo")  # NCCL cannot share a GPU

torch.manual_seed(0)  # every rank needs the same data
X = torch.rand(24, 3, dtype=torch.float64).to(device)
model = DerivativeGP(X, X.sin().sum(-1), grad=X.cos(), warp=None, output_warp=None)
weighted = MultiSubmodel(model, groups=4, distributed=True)
fit(weighted, consider=(), progress=distributed.get_rank() == 0)
mean = weighted.posterior([0.5, 0.5, 0.5]).mean  # every rank takes part
if distributed.get_rank() == 0:
    print(f"{mean.item():.3f}")
distributed.destroy_process_group()
