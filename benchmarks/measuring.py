"""Clocks and memory gauges."""

import json
import multiprocessing
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """The result of `work`, and its time."""
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def seconds(work: Callable[[], Any], repeats: int = 5, warm_up: bool = True) -> float:
    """The median time of `work`."""
    return statistics.median([timed(work)[1] for _ in range(repeats + warm_up)][warm_up:])


def peak_bytes(device: str) -> int:
    """The most memory that this process has held on `device`."""
    if device != "cpu":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux reports KiB


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """`work(*arguments)`, where `peak_bytes` has no history."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(work, *arguments).result()


def in_release(commit: str, module: str, *arguments: str) -> Any:
    """What a benchmark prints as JSON, when it is run on the package as it was at `commit`."""
    root = Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "package.tar")
        subprocess.run(
            ["git", "archive", "-o", archive, commit, "gpytorch_degp"], cwd=root, check=True
        )
        shutil.unpack_archive(archive, folder)
        shutil.copytree(root / "benchmarks", Path(folder, "benchmarks"))
        command = [sys.executable, "-m", module, *arguments]
        return json.loads(
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout
        )
