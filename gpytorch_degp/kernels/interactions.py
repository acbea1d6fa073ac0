"""A product of kernels in single inputs, which has every order of interaction."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from itertools import product

import torch
from torch import Tensor

from ..operators.rows import Rows
from .additive import gaussian_derivatives
from .covariance import Covariance, Pairing
from .warps import InputWarp


def log_factors(gaps: Tensor, share: Tensor, length: Tensor, order: int) -> list[Tensor]:
    """log(1 − share + share × exp(−gaps²/2 length²)), and its derivatives up to `order`."""
    bells = gaussian_derivatives(gaps, share, length, order)
    drop = bells[0] - share
    found, ratios = [drop.log1p()], [bell / (1 + drop) for bell in bells]
    for p in range(1, order + 1):
        lower = (math.comb(p - 1, j) * ratios[j] * found[p - j] for j in range(1, p))
        found.append(reduce(torch.sub, lower, ratios[p]))
    return found


@dataclass
class Interactions(Covariance):
    """k = Πᵢ (1 − aᵢ + aᵢ exp(−Δwᵢ²/2λᵢ²)), for the inputs w that any `warp` gives.

    log k is a sum over the inputs. So a derivative of k is a sum, over the ways to split its rays
    into parts, of products of derivatives of log k, each of which is a sum over the inputs.
    """

    factors: Callable[[], tuple[Tensor, Tensor]]  # a and λ, each (*batch, d)
    warp: InputWarp | None

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        (w1, left), (w2, right) = self._chain(a), self._chain(b)
        every = pairing is Pairing.ALL
        gaps = w1[..., :, None, :] - w2[..., None, :, :] if every else (w1 - w2)[..., None, :]
        parts = (part[..., None, None, :] for part in self.factors())
        logs = log_factors(gaps, *parts, len(a.slots) + len(b.slots))
        slots, first_right = a.slots + b.slots, len(a.slots)
        kinds = [*a.slot_kinds(), *(first_right + kind for kind in b.slot_kinds())]

        @cache
        def per_input(p: int, q: int) -> Tensor:
            """Of log k's term for each input, p times in x and q in x′, `(..., n, m, d)`."""
            terms = (
                (-1) ** j * logs[i + j] * u[..., :, None, :] * v.unsqueeze(-3 if every else -2)
                for i, u in left[p].items()
                for j, v in right[q].items()
            )
            return reduce(torch.add, terms)

        @cache
        def of_log(part: tuple[int, ...]) -> Tensor:
            u, v = ([slots[i].ray for i in part if (i < first_right) == s] for s in (True, False))
            one = gaps.new_ones(1, 1, gaps.shape[-1])
            table, u, v = per_input(len(u), len(v)), *(math.prod(s, start=one) for s in (u, v))
            if not every:
                return pairing.left((u * v * table).sum(-1))
            applied = (table[..., None, :] * v[..., None, :, :, :]).flatten(-3, -2)
            return (u @ applied.mT).unflatten(-1, (b.shape[0], v.shape[-2]))

        @cache
        def applied(chosen: tuple[int, ...]) -> Tensor:
            if not chosen:
                return factor * logs[0].sum(-1).exp()[..., :, None, :, None]
            first, splits = chosen[0], _splits(chosen[1:])
            terms = [n * of_log((first, *own)) * applied(rest) for n, own, rest in splits]
            if (idle := slots[first].idle) is not None:
                side = pairing.left if first < first_right else pairing.right
                terms.append(side(idle) * applied(chosen[1:]))
            return reduce(torch.add, terms)

        return applied(tuple(sorted(kinds)))

    def copies(self, d: int) -> int:
        return 16

    def _chain(self, rows: Rows) -> tuple[Tensor, list[dict[int, Tensor]]]:
        """w; and for each order p, the weight of each order in w within the pth derivative in x."""
        orders, one = range(len(rows.slots) + 1), rows.X.new_ones(1, 1)
        if self.warp is None:
            return rows.X, [{p: one} for p in orders]
        w, bell = self.warp.derivatives(rows.X, len(rows.slots)), [{0: one}]
        for p in orders[1:]:  # the recurrence of Bell's polynomials
            bell.append({})
            for i in range(1, p + 1):
                for j, lower in bell[p - i].items():
                    bell[p][j + 1] = bell[p].get(j + 1, 0) + math.comb(p - 1, i - 1) * w[i] * lower
        return w[0], bell


@cache
def _splits(kinds: tuple[int, ...]) -> list[tuple[int, tuple[int, ...], tuple[int, ...]]]:
    """The ways to take some of these sorted `kinds`: how many look alike, those, and the rest."""
    counts, found = Counter(kinds), []
    for taken in product(*(range(count + 1) for count in counts.values())):
        own = Counter(dict(zip(counts, taken, strict=True)))
        ways = math.prod(map(math.comb, counts.values(), taken))
        found.append((ways, tuple(own.elements()), tuple((counts - own).elements())))
    return found
