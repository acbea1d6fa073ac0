"""Recognises derivatives that were passed with the wrong sign, such as forces for gradients."""

from dataclasses import replace

import torch

from .choices import choose
from .objective import Candidate, best_of
from .search import Search

SIGN_HURDLE = 12.0  # nats


def check_signs(search: Search, chosen: Candidate) -> None:
    """Raise if the negated derivatives explain the values far better than those given."""
    data = search.likelihood.data
    if (data.orders == 0).sum() < 2 or not (data.orders == 1).any():
        return
    pool = list(search.with_lengthscales(search.with_noise(chosen.state, 0.1))) or [chosen.state]
    given = search.screen(pool)[0]
    for negated in [data.orders == 1, data.orders > 0][: data.max_order]:
        flipped = replace(data, values=torch.where(negated, -data.values, data.values))
        other = replace(search, likelihood=replace(search.likelihood, data=flipped))
        if other.screen(pool)[0].score < given.score:
            gain = chosen.score - best_of(*choose(other, chosen.state)).score
            if gain > SIGN_HURDLE:
                raise ValueError(
                    "The sign of the derivatives seems to be wrong: negated, they explain the "
                    f"values far better (by {gain:.0f} nats). Forces are minus the gradient. "
                    "If the sign is right, pass check_sign=False."
                )
