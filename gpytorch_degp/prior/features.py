"""Which features go together. Each method and each kernel term adds its own `Conflicts`."""

from collections.abc import Mapping, Set
from enum import StrEnum
from typing import NamedTuple

import torch

from ..data.dataset import Dataset
from ..operators import SUMS

MAX_WARPED_ORDER = 2  # the chain rule has 25 terms at third order, and 225 at fourth


class Feature(StrEnum):
    """What a model, its data or a call may have, in the words that errors and the manual use."""

    BOUNDS = "Bounded"
    FIDELITY = "fidelity_dim"
    ENSEMBLE = "MultiSubmodel"
    OUTPUTS = "MultiOutputGP"
    SYMMETRY = "a SymmetricKernel"
    INPUT_TRANSFORM = "an input_transform that is not affine"
    OWN_KERNEL = "a given kernel"
    FROZEN_KERNEL = "a frozen kernel"
    OWN_MEAN = "a given or frozen mean"
    OWN_NOISE = "frozen noise"
    ONLY_DISCRETE = "only discrete columns"
    SUMS = "sums of operators as data"
    LONE_DERIVATIVES = "derivatives without a value"
    LONE_ORDER = "an order of derivatives that never has a value"
    SKIPPED_ORDERS = "higher derivatives without the lower ones"
    CURVATURE = "data above order 1"
    HIGH_ORDER = f"data above order {MAX_WARPED_ORDER}"
    TWO_VALUES = "fewer than three distinct values"
    WIDE = "data that only the span solver can hold"
    ITERATED = "the iterative solver past its subset"
    EXPORT = "export"
    TORCH_FUNC = "torch.func"


class Conflicts(NamedTuple):
    """The features that do not go with the thing called `name`, each with the reason."""

    name: str
    reasons: Mapping[Feature, str]

    def refusal(self, features: Set[Feature]) -> str | None:
        """Why it cannot go with these; or `None` if it can."""
        for feature, reason in self.reasons.items():
            if feature in features:
                return f"{self.name} cannot take {feature}: {reason}."
        return None

    def check(self, features: Set[Feature]) -> None:
        if refusal := self.refusal(features):
            raise ValueError(refusal)


def features_of(data: Dataset) -> set[Feature]:
    """Those of the data alone."""
    lone = data.value_rows < 0
    found = {
        Feature.SUMS: data.has_sums,
        Feature.LONE_DERIVATIVES: lone.any(),
        Feature.LONE_ORDER: not torch.isin(data.orders[lone], data.orders[~lone]).all(),
        Feature.SKIPPED_ORDERS: (~data.composable & ~lone & (data.orders != SUMS)).any(),
        Feature.CURVATURE: data.max_order > 1,
        Feature.HIGH_ORDER: data.max_order > MAX_WARPED_ORDER,
        Feature.TWO_VALUES: len(data.values[data.orders == 0].unique()) <= 2,
    }
    return {feature for feature, present in found.items() if present}


LOGARITHM = Conflicts(
    'output_warp="log"',
    {
        Feature.SUMS: "the chain rule needs each term",
        Feature.LONE_DERIVATIVES: "the chain rule needs the value beside each derivative",
        Feature.SKIPPED_ORDERS: "the chain rule needs the lower derivatives",
    },
)
LEARNED_OUTPUT_WARP = Conflicts(
    'output_warp="auto"',
    {
        **{each: LOGARITHM.reasons[each] for each in (Feature.SUMS, Feature.SKIPPED_ORDERS)},
        Feature.LONE_ORDER: "the chain rule needs some values to learn their noise",
        **dict.fromkeys(
            [Feature.OWN_KERNEL, Feature.FROZEN_KERNEL, Feature.OWN_MEAN, Feature.OWN_NOISE],
            "those describe f itself",
        ),
        Feature.FIDELITY: "a warp that suits the cheap runs may spoil their tie to the real ones",
        Feature.HIGH_ORDER: "the chain rule has too many terms",
        Feature.TWO_VALUES: "every warp would fit them",
    },
)
INPUT_WARP = Conflicts(
    "A warp of the inputs", {Feature.SYMMETRY: "it would undo the symmetry, so use warp=None"}
)
LEARNED_INPUT_WARP = Conflicts(
    'warp="auto"',
    {
        **dict.fromkeys(
            [Feature.OWN_KERNEL, Feature.INPUT_TRANSFORM], "that decides how inputs act"
        ),
        Feature.ONLY_DISCRETE: "there is nothing to warp",
        Feature.WIDE: "with noise, it would rule that solver out",
        Feature.HIGH_ORDER: "the chain rule has too many terms",
    },
)
