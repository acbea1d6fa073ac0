"""Refuses work that the memory cannot hold, before it starts."""

from pathlib import Path

import psutil
import torch

from ..data.dataset import Dataset
from ..operators.rows import Rows

SMALL = 2**25  # numbers; any machine holds these, and asking takes longer than a small solve
CGROUP = Path("/sys/fs/cgroup")
# A container's limit, its use, and the statistic for the part of that which is only a file cache;
# under cgroups 2, and under 1.
CGROUP_FILES = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
]


def require_memory(entries: float, rows: Dataset | Rows, advice: str) -> None:
    """Refuse at once if `entries` float64 numbers do not fit in the free memory beside `rows`."""
    count, points = (len(rows), rows.points) if isinstance(rows, Dataset) else (rows.size, rows.X)
    if entries >= SMALL and 8 * entries > (free := free_bytes(points.device)):
        raise MemoryError(
            f"{count:,} rows need about {8 * entries / 2**30:,.1f} GiB of memory, and "
            f"{free / 2**30:,.1f} GiB is free. Use {advice}, or fewer points."
        )


def free_bytes(device: torch.device) -> int:
    """On the CPU, the least that the machine, a container and `ulimit -v` leave."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = [psutil.virtual_memory().available]
    if psutil.LINUX:
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            free.append(limit - process.memory_info().vms)
        free += [left for names in CGROUP_FILES if (left := _left_in_cgroup(*names)) is not None]
    return max(min(free), 0)


def _left_in_cgroup(limit_file: str, use_file: str, cache: str) -> int | None:
    path = CGROUP / limit_file
    if not path.exists() or not (limit := path.read_text().strip()).isdigit():
        return None
    statistics = dict(map(str.split, path.with_name("memory.stat").read_text().splitlines()))
    return int(limit) - int((CGROUP / use_file).read_text()) + int(statistics.get(cache, 0))
