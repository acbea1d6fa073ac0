"""Points that wait for their results, and the loop that gets those from a simulator."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from .evaluations import Evaluations

MATCHING = 1e-3  # of the width; a pending point that was rounded for a simulator is still that one
STOPPED = {"success": False, "status": 99, "message": "The search was stopped."}


class AskAndTell(ABC):
    """Subclasses propose runs, each of which has a `point`, and take their results."""

    history: Evaluations
    _pending: list[Any]

    @property
    def pending(self) -> NDArray:
        """The points that were asked for and not yet told, `(p, d)`."""
        return np.array([p.point for p in self._pending]).reshape(-1, self.history.X.shape[1])

    def ask(self, q: int = 1) -> NDArray:
        """q points to evaluate, `(q, d)`, which are pending until they are told.

        If a local optimisation finds that it has ended, there are none, and `result` says why.
        """
        if not isinstance(q, int | np.integer) or q < 1:
            raise ValueError(f"q is {q!r}; expected 1 or more.")
        before = len(self._pending)
        while len(self._pending) < before + q and (proposal := self._proposal()):
            self._pending.append(proposal)
        return self.pending[before:]

    @abstractmethod
    def _proposal(self) -> Any:
        """The next run, given the history and the pending ones; or `None`."""

    def _matching(self, x: NDArray, width: NDArray) -> int | None:
        """The number of the pending run at `x`."""
        gaps = (np.abs(self.pending - x) / width).max(-1)
        return int(gaps.argmin()) if (gaps < MATCHING).any() else None

    def _answered(self, x: NDArray, width: NDArray) -> Any:
        """That run, which is then no longer pending."""
        number = self._matching(x, width)
        return None if number is None else self._pending.pop(number)


def driven[T](advance: Callable[[], dict | None], final: Callable[..., T], bar: tqdm) -> T:
    """Runs a search so that no result is lost, however it ends.

    Args:
        advance: Makes one run, and gives numbers to show; or `None` if the search is over.
        final: Gives the result, with any changes to it by name.
    """
    with bar:
        try:
            while (shown := advance()) is not None:
                bar.set_postfix(shown, refresh=False)
                bar.update()
            return final()
        except KeyboardInterrupt:
            return final(**STOPPED)
        except Exception as error:
            error.result = final(**STOPPED)  # type: ignore[attr-defined]
            error.add_note("The evaluations so far are in this exception's attribute `result`.")
            raise
