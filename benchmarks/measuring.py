"""Clocks and memory gauges."""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch


def seconds(work: Callable[[], Any], repeats: int = 5, warm_up: bool = True) -> float:
    """The median time of `work`."""
    times = []
    for _ in range(repeats + warm_up):
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:])


def peak_bytes(device: str) -> int:
    """The most memory that this process has held on `device`."""
    if device != "cpu":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux reports KiB


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """`work(*arguments)`, where `peak_bytes` has no history."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(work, *arguments).result()
