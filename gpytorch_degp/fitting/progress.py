"""What a fit needs from the whole process, borrowed so that other code and threads never notice."""

import sys
import threading
from contextlib import ExitStack

from threadpoolctl import ThreadpoolController
from tqdm import tqdm

PROGRESS_DELAY = 5  # seconds


class _Bar(tqdm):
    """Without tqdm's watcher thread, or its lock, which fixes multiprocessing's start method."""

    monitor_interval = 0
    _lock = threading.RLock()


def progress_bar(wanted: bool, name: str, unit: str, total: int | None = None) -> tqdm:
    """It only shows where someone is watching: in a terminal or a notebook."""
    stream = sys.stderr
    watched = stream is not None and (stream.isatty() or "ipykernel" in type(stream).__module__)
    hidden = not (wanted and watched)
    return _Bar(
        desc=name, total=total, unit=unit, delay=PROGRESS_DELAY, leave=False, disable=hidden
    )


class _OneBlasThread:
    """SciPy's BLAS threads would spin against torch's, for vectors too short to need them.

    The limit is the whole process's, so the first fit to start sets it and the last lifts it.
    """

    def __init__(self) -> None:
        self._blas = ThreadpoolController().select(prefix="libscipy_openblas")
        self._lock, self._users, self._limit = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit.enter_context(self._blas.limit(limits=1))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.close()


one_blas_thread = _OneBlasThread()
