import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

from ..helpers import close
from .two_ranks import results


def test_two_ranks_match_one_process(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run(
        [*torchrun, *address, "-m", "tests.solvers.two_ranks", tmp_path],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        check=True,
        timeout=300,
    )
    expected, _ = results(distributed=False)
    for rank, share in enumerate([2, 1]):
        found, held = torch.load(tmp_path / f"{rank}.pt")
        assert held == share
        for key, tensors in expected.items():
            for ours, plain in zip(found[key], tensors, strict=True):
                tolerance = 1e-3 if "fitted" in str(key) else 1e-8  # a fit stops near its optimum
                close(ours, plain, atol=tolerance, rtol=tolerance)
