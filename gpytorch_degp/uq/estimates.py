"""Numbers with their uncertainty, and the tables that they print as."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arguments.labels import Names

MOST_PRINTED = 200  # entries


@dataclass(frozen=True, repr=False, eq=False)
class Estimate:
    """A number or an array, with its uncertainty. Index an array by a label or by a number.

    Attributes:
        value: The result for the model's mean.
        surrogate_std: The root mean square by which the results for functions drawn from the model
            differ from it. More simulations lower this.
        sampling_std: Its standard error from the sampling of the inputs. More `samples` lower this.
        labels: The names along the first axis of an array.
    """

    value: Any
    surrogate_std: Any
    sampling_std: Any
    labels: Names = None

    @staticmethod
    def of(replicates: NDArray, deviations: NDArray, labels: Names = None) -> Estimate:
        """From the result on each design, `(R, ...)`, and each drawn function's change to it."""
        # With ddof=3 this is the spread of Student's distribution, since the designs are few.
        sampling = replicates.std(0, ddof=3) / np.sqrt(len(replicates))
        surrogate = np.sqrt(np.where(np.isnan(deviations), np.inf, deviations**2).mean(0))
        return Estimate(replicates.mean(0), surrogate, sampling, labels)

    @property
    def std(self) -> Any:
        """Both kinds of uncertainty together."""
        return np.hypot(self.surrogate_std, self.sampling_std)

    def __getitem__(self, key: Any) -> Estimate:
        labels = self.labels or []
        keys = key if isinstance(key, tuple) and key not in labels else (key,)
        if any(not isinstance(each, int | np.integer) and each not in labels for each in keys):
            raise KeyError(f"{key!r}; expected a number, or one of {labels}.")
        i = tuple(labels.index(each) if each in labels else each for each in keys)
        return Estimate(self.value[i], self.surrogate_std[i], self.sampling_std[i])

    def __float__(self) -> float:
        return float(self.value)

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ± {self.std:{spec}}" if spec else str(self)

    def __repr__(self) -> str:
        if np.ndim(self.value) == 0:
            return _number(self.value, self.std)
        if np.size(self.value) > MOST_PRINTED:
            low, high = np.nanmin(self.value), np.nanmax(self.value)
            return f"Estimate of shape {np.shape(self.value)}, from {low:.3g} to {high:.3g}"
        return table(self.labels or range(len(self.value)), {"": self})


def table(labels: Sequence[Any], columns: dict[str, Estimate]) -> str:
    """A line for each label. An estimate with two axes takes several columns."""
    cells = [["", *map(str, labels)]]
    for name, estimate in columns.items():
        values, stds = (np.reshape(a, (len(labels), -1)).T for a in (estimate.value, estimate.std))
        cells += [
            [name, *map(_number, *pair, strict=True)] for pair in zip(values, stds, strict=True)
        ]
    return _aligned(cells)


def breakdown(rows: dict[str, Estimate]) -> str:
    """A line for each single number, with the two parts of its uncertainty."""
    estimates = rows.values()
    return _aligned(
        [
            ["", *rows],
            ["estimate", *map(repr, estimates)],
            ["from the surrogate", *(f"{each.surrogate_std:.2g}" for each in estimates)],
            ["from sampling", *(f"{each.sampling_std:.2g}" for each in estimates)],
        ]
    )


def _number(value: float, std: float) -> str:
    """With the digits that its uncertainty leaves, and one or two more."""
    ratio = abs(value) / std if std else np.inf
    digits = int(np.clip(np.log10(max(1, np.nan_to_num(ratio))) + 2.5, 2, 7))
    return f"{value:.{digits}g} ± {std:.2g}"


def _aligned(columns: list[list[str]]) -> str:
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    lines = ("   ".join(line).rstrip() for line in zip(*padded, strict=True))
    return "\n".join(filter(None, lines))
