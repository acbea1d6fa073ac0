"""A radial kernel times one in each input, which gives every order of interaction."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import product

import torch
from torch import Tensor

from ..operators.calculus import Function
from ..operators.rows import Rows, Slot
from .additive import gaussian_derivatives
from .covariance import Covariance, Pairing
from .radial import profile_derivatives, squared_distances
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
    """k = profile(‖Δz‖²) Πᵢ (1 − aᵢ + aᵢ exp(−Δwᵢ²/2λᵢ²)), where any `warp` gives w from x.

    That is ψ(h) exp q, for h = ‖Δz‖²/2 and a sum q over the inputs. Its derivative is a sum over
    the ways to split the rays into parts, each of which differentiates either h or q.
    """

    profile: Function
    coordinates: Callable[[Rows], list[Rows]]  # the chain rule through x → z
    factors: Callable[[], tuple[Tensor, Tensor]]  # a and λ, each (*batch, d)
    warp: InputWarp | None

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        left = _Side(a, self)
        right, every = left if b is a else _Side(b, self), pairing is Pairing.ALL
        gaps = left.w[..., :, None, :] - right.w.unsqueeze(-3 if every else -2)
        count, total = len(a.slots), len(a.slots) + len(b.slots)
        share, length = (part[..., None, None, :] for part in self.factors())
        logs = log_factors(gaps, share, length, total)
        centre = right.z.detach().sum(-2, keepdim=True) / max(b.shape[0], 1)
        z1, z2 = left.z - centre, right.z - centre
        s = squared_distances(z1, z2) if every else (z1 - z2).square().sum(-1, keepdim=True)
        z1, z2, product = z1[..., None, :], z2[..., None, :], logs[0].sum(-1).exp()
        ends = [
            factor * (t * product)[..., :, None, :, None]
            for t in profile_derivatives(self.profile, s, total)
        ]

        @cache
        def per_input(p: int, q: int) -> Tensor:
            """Of q's term for each input, p times in x and q in x′, `(..., n, m, d)`."""
            terms = (
                (-1) ** j * logs[i + j] * (u[..., :, None, :] * v.unsqueeze(-3 if every else -2))
                for i, u in left.bell[p].items()
                for j, v in right.bell[q].items()
            )
            return reduce(torch.add, terms)

        @cache
        def along(part: tuple[int, ...]) -> tuple[Tensor, Tensor]:
            """The derivatives of h and of q along those slots."""
            i, j = tuple(k for k in part if k < count), tuple(k - count for k in part if k >= count)
            of_h = -pairing.dot(left.of_z(i) if i else z1, right.of_z(j) if j else z2)
            if not j:
                of_h = of_h + pairing.left(left.of_half_square(i, z1))
            if not i:
                of_h = of_h + pairing.right(right.of_half_square(j, z2))
            table, u, v = per_input(len(i), len(j)), left.rays(i), right.rays(j)
            if not every:
                return of_h, pairing.left((u * v * table).sum(-1))
            weighted = (table[..., None, :] * v[..., None, :, :, :]).flatten(-3, -2)
            return of_h, (u @ weighted.mT).unflatten(-1, (b.shape[0], v.shape[-2]))

        @cache
        def applied(chosen: tuple[int, ...]) -> Tensor:
            """Those slots on k, and on k with each derivative of ψ that is still needed."""
            if not chosen:
                batch = torch.broadcast_shapes(a.batch_shape, b.batch_shape, ends[0].shape[:-4])
                return torch.stack([end.expand(*batch, *end.shape[-4:]) for end in ends])
            first, needed, terms = chosen[0], total - len(chosen) + 1, []
            for ways, own, rest in _splits(chosen[1:]):
                (of_h, of_q), lower = along((first, *own)), applied(rest)
                term = torch.addcmul(of_h * lower[1 : needed + 1], of_q, lower[:needed])
                terms.append(term if ways == 1 else ways * term)
            if (idle := (a.slots + b.slots)[first].idle) is not None:
                side = pairing.left if first < count else pairing.right
                terms.append(side(idle) * applied(chosen[1:])[:needed])
            return reduce(torch.add, terms)

        found = applied(tuple(sorted([*a.slot_kinds(), *(count + k for k in b.slot_kinds())])))
        applied = None  # type: ignore[assignment]  # a cycle would keep every table until collected
        return found[0]

    def copies(self, d: int) -> int:
        return 16


class _Side:
    """What `Interactions` needs of one set of rows. Parts of its slots are sorted tuples."""

    def __init__(self, rows: Rows, kernel: Interactions) -> None:
        self.rows, self.coordinates, self._known = rows, kernel.coordinates, dict[tuple, Tensor]()
        self.z, (self.w, self.bell) = self.coordinates(Rows(rows.X))[0].X, _chain(rows, kernel.warp)

    def rays(self, part: tuple[int, ...]) -> Tensor:
        """The product of their rays, `(..., n or 1, k or 1, d)`."""
        one = self.w.new_ones(1, 1, self.w.shape[-1])
        return math.prod((self.rows.slots[i].ray for i in part), start=one)

    def of_z(self, part: tuple[int, ...]) -> Tensor:
        """The derivative of z along them: the one term of the chain rule with a single slot."""
        if part not in self._known:
            slots = tuple(Slot(self.rows.slots[i].ray) for i in part)
            terms = self.coordinates(replace(self.rows, slots=slots))
            single = (term.slots[0].ray for term in terms if len(term.slots) == 1)
            self._known[part] = next(single, self.z.new_zeros(1, 1, self.z.shape[-1]))
        return self._known[part]

    def of_half_square(self, part: tuple[int, ...], z: Tensor) -> Tensor:
        """That of ‖z‖²/2, for `z` `(..., n, 1, F)`."""
        terms = (
            ways * (self.of_z((part[0], *own)) * (self.of_z(rest) if rest else z)).sum(-1)
            for ways, own, rest in _splits(part[1:])
        )
        return reduce(torch.add, terms)


def _chain(rows: Rows, warp: InputWarp | None) -> tuple[Tensor, list[dict[int, Tensor]]]:
    """w; and for each order p, the weight of each order in w within the pth derivative in x."""
    orders, one = range(len(rows.slots) + 1), rows.X.new_ones(1, 1)
    if warp is None:
        return rows.X, [{p: one} for p in orders]
    w, bell = warp.derivatives(rows.X, len(rows.slots)), [{0: one}]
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
        ways = math.prod(map(math.comb, counts.values(), taken, strict=True))
        found.append((ways, tuple(own.elements()), tuple((counts - own).elements())))
    return found
