"""The rules that choose between exact and noisy data, and between plain and warped inputs."""

from collections.abc import Callable
from functools import partial

from .objective import Candidate, State, best_of, noise_hurdles, state_of
from .optimisers import GLOBAL, evolve
from .search import ANY_NOISE, NOISE_LEVELS, USUAL_NOISE, Search

HEAVY_NOISE_HURDLE = 40.0  # nats over the exact fit, for noise past the usual limit
SHARP_WARP_HURDLE = 0.1  # nats per row, for each nat (at least two) that the warp's prior loses
MAX_WARPED_ORDER = 2  # the chain rule has 25 terms at third order, and 225 at fourth


def choose(search: Search, initial: State) -> list[Candidate]:
    """The best fit of each kind that the model allows. Their scores include the hurdles."""
    search.prior.modules.load_state_dict(initial)
    warp = search.prior.warp
    earlier = [initial] if warp.enabled else []
    if not warp.automatic:
        states = earlier + search.warp_starts(initial) if earlier else [initial]
        return _exact_and_noisy(search, states, search.starts)
    plain = _exact_and_noisy(search, [search.with_warp(initial, False)], search.starts)
    if search.likelihood.data.max_order > MAX_WARPED_ORDER or search.tied is not None:
        return plain
    states = earlier + search.warp_starts(best_of(*plain).state)
    return plain + _exact_and_noisy(search, states, (search.starts + 1) // 2)


def pruned(search: Search, candidate: Candidate, max_noise: float) -> Candidate:
    """`candidate` without the noise levels that do not earn their hurdle."""
    hurdles, noise = noise_hurdles(search.likelihood.data), search.prior.noise
    for order in search.optional.nonzero()[:, 0].tolist():
        search.prior.modules.load_state_dict(candidate.state)
        if noise.active[order]:
            noise.active[order] = False
            trial = search.judged(search.score(state_of(search.prior)))
            if trial.score < candidate.score:
                candidate = trial._replace(converged=candidate.converged)
            elif trial.score < candidate.score + hurdles[order] / 2:
                candidate = best_of(candidate, search.descend(trial.state, max_noise))
    return candidate


def _exact_and_noisy(search: Search, states: list[State], starts: int) -> list[Candidate]:
    exact = _exact(search, [search.with_noise(state, None) for state in states], starts)
    exact = sharpened(search, exact)
    noisy = _noisy(search, exact, states) if search.optional.any() else None
    return [exact] if noisy is None else [exact, sharpened(search, noisy)]


def sharpened(
    search: Search, candidate: Candidate, descend: Callable[[State], Candidate] | None = None
) -> Candidate:
    """`candidate`, or else a warp past its usual limits that gains a great deal."""
    descend = descend or partial(search.descend, max_noise=search.noise_limit(candidate))
    warp = search.prior.warp
    search.prior.modules.load_state_dict(candidate.state)
    before = warp.map.penalty().item()
    for values in warp.map.sharper(search.inputs) if warp.enabled else []:
        trial = descend(search.with_warp(candidate.state, True, values))
        search.prior.modules.load_state_dict(trial.state)
        hurdle = SHARP_WARP_HURDLE * max(2, warp.map.penalty().item() - before)
        if trial.score < candidate.score - hurdle * len(search.likelihood.data):
            return trial
    return candidate


def _exact(search: Search, states: list[State], starts: int) -> Candidate:
    pool = [other for state in states for other in (state, *search.with_lengthscales(state))]
    ranked = search.screen(pool)[: starts - starts // 3]
    if starts > 2:
        ranked += search.screen(search.with_lengthscales(ranked[0].state, 1.0))[: starts // 3]
    if search.method == GLOBAL:
        ranked.append(evolve(search.objective(ranked[0].state), search.rng))
    return best_of(*(search.descend(start.state) for start in ranked))


def _noisy(search: Search, exact: Candidate, states: list[State]) -> Candidate | None:
    """Noise stays modest unless it gains far more. `None` if the fit has no use for it."""
    loud = search.with_noise(exact.state, NOISE_LEVELS[0])
    pool = [loud, *search.with_lengthscales(loud), *filter(search.noise, states)]
    tried = [search.screen(pool)[0], search.with_best_noise(exact)]
    noisy = best_of(*(search.descend(start.state, USUAL_NOISE) for start in tried if start))
    limit = USUAL_NOISE
    if search.noise(noisy.state) > 0.99 * USUAL_NOISE:
        heavy = search.descend(noisy.state)
        if heavy.score < exact.score - HEAVY_NOISE_HURDLE:
            noisy, limit = heavy, ANY_NOISE
    hurdle = noise_hurdles(search.likelihood.data)[search.optional].sum()
    if noisy.score - hurdle > exact.score - 1:
        return None
    noisy = pruned(search, noisy, limit)
    return noisy if search.noise(noisy.state) else None
