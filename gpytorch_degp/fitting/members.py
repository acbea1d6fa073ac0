"""The fixed list of models that a fit averages, and where the search for each one starts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..data.trust import Source, Trust
from ..prior.features import LEARNED_INPUT_WARP, LEARNED_OUTPUT_WARP
from ..prior.structure import Structure
from ..prior.terms import TERM_CONFLICTS, TERMS, Form
from .design import has_few_levels
from .optimisers import GLOBAL
from .problem import Fit, Parameters, Problem
from .slopes import bowl_of, leading_directions, main_directions
from .starts import (
    LOUD,
    QUIET,
    STRETCHES,
    simplest,
    stretched,
    typical,
    with_any_noise,
    with_input_warp,
    with_output_warp,
    with_term,
)
from .training import ROUGH, evolved, trained, with_levels_related
from .training_data import CHEAP_ROWS

MEMBERS = [
    Structure(warp=True, output_warp=True, form=Form(tail=1, metric=2, product=1)),
    Structure(warp=True, output_warp=True, form=Form(additive=1, rough=1)),
    Structure(form=Form(product=1, additive=1)),
    Structure(output_warp=True, form=Form(subspace=1)),
]
"""Beside the plain kernel. Any other term is a member on its own."""

FINER = {"additive", "product", "rough"}  # terms for detail, which a few levels cannot show
# Parameters for each input, and in all. A member with as many as there are rows could match any
# held-out point, so it gives up these features, in this order.
COUNTS = {
    "metric": (1, 0),
    "product": (2, 0),
    "additive": (2, 0),
    "warp": (2, 0),
    "rough": (0, 2),
    "tail": (0, 1),
    "output_warp": (0, 2),
}
SHORTER = [-1.0, -2.0, -3.0]  # log lengthscales to try for the terms in single inputs


def pilot(problem: Problem, trust: Trust) -> Fit:
    """A quick fit of the plain kernel, with noise wherever that may be."""
    if trust not in problem.pilots:
        starts = _plain_starts(problem, trust)
        # Noise on the values and on the derivatives are rival explanations, with a ridge between.
        loud = [with_any_noise(problem, starts[1], *pair) for pair in [(LOUD, QUIET), (QUIET, 1)]]
        quiet = [with_any_noise(problem, start, QUIET, QUIET) for start in starts]
        problem.pilots[trust] = trained(problem, quiet + loud, ROUGH)
    return problem.pilots[trust]


def plain_fit(problem: Problem, trust: Trust, noisy: bool, hints: Sequence[Parameters]) -> Fit:
    """The plain kernel, with or without optional noise. `hints` may be better than any guess."""
    given, guesses = simplest(problem, trust), _plain_starts(problem, trust)
    starts = [given, *map(given.starting_at, hints)]
    starts += [
        stretched(problem, guesses[0], problem.rng.lognormal(-1)) for _ in range(problem.starts - 1)
    ]
    if noisy:
        first = pilot(problem, trust).having(trust=trust)
        starts = [first, *(with_any_noise(problem, start, QUIET, QUIET) for start in starts)]
    else:
        starts += guesses
    if problem.method == GLOBAL:
        starts += evolved(problem, starts)
    # Without noise, the likelihood has more optima.
    searches = problem.starts + (not noisy and len(problem.data) <= CHEAP_ROWS / 2)
    return with_levels_related(problem, trained(problem, starts, searches=searches))


def from_values(problem: Problem, trust: Trust) -> Fit:
    """The `pilot` of the values alone."""
    orders = problem.data.orders.unique().tolist()
    return pilot(problem, replace(trust, ignored=tuple(Source(o) for o in orders if o)))


def _plain_starts(problem: Problem, trust: Trust) -> list[Fit]:
    guess = typical(problem, simplest(problem, trust))
    return [stretched(problem, guess, factor) for factor in STRETCHES]


def member_fits(problem: Problem, plain: Fit) -> list[Fit]:
    """Each of the members that the data and the user allow, given the noisy `plain_fit`."""
    trust, fits, seen = plain.structure.trust, [], set()
    base = with_any_noise(problem, typical(problem, plain), QUIET, QUIET)
    base = stretched(problem, base, STRETCHES[0])
    listed = {name for member in MEMBERS for name in member.form.used}
    alone = [Structure(form=Form(**{name: 1})) for name in TERMS if name not in listed]
    for member in Structure(), *(() if problem.hides_wave else (*MEMBERS, *alone)):
        starts = _starts(problem, base, _allowed(problem, member, trust))
        if not starts or (structure := starts[0].structure) in seen:
            continue
        seen.add(structure)
        if structure == plain.structure:
            fits.append(plain)
            continue
        if not structure.form.additive:  # those would never leave noise that stands in for them
            kept = plain.parameters.keys() - _own_parameters(problem)
            starts.append(starts[0].starting_at({name: plain.parameters[name] for name in kept}))
        if replace(problem.initial.structure, noisy=()) == replace(structure, noisy=()):
            starts.append(starts[0].starting_at(problem.initial.parameters))
        fits.append(trained(problem, starts))
    if not fits:
        raise ValueError(f"require has {problem.required}, which this data or solver cannot take.")
    return fits


def may_warp_output(problem: Problem, trust: Trust) -> bool:
    refusal = LEARNED_OUTPUT_WARP.refusal(problem.features(trust))
    return problem.model.chooses_output_warp and not refusal and problem.is_rest_composable


def may_have(problem: Problem, term: str, trust: Trust) -> bool:
    """Whether the user, the data and the method allow a term."""
    wanted = problem.chooses_kernel and term in problem.considered | problem.required
    return wanted and not TERM_CONFLICTS[term].refusal(problem.features(trust))


def _allowed(problem: Problem, member: Structure, trust: Trust) -> Structure:
    """`member` with the required terms, and without what it may not have."""
    view, required = problem.view(trust), problem.required
    sizes = dict.fromkeys(required, 1) | member.form.used
    sizes = {name: size for name, size in sizes.items() if may_have(problem, name, trust)}
    if "subspace" in sizes and "metric" in sizes:  # both set the kernel's coordinates
        del sizes["subspace" if "metric" in required else "metric"]
    useful = "subspace" in sizes or not member.form.subspace  # that member has no other purpose
    sizes["output_warp"] = member.output_warp and useful and may_warp_output(problem, trust)
    refusal = LEARNED_INPUT_WARP.refusal(problem.features(trust))
    sizes["warp"] = member.warp and problem.chooses_warp and not refusal
    if has_few_levels(problem.data.points):  # with no slopes, a warp could move each level at will
        unseen = FINER if view.data.max_order else FINER | {"warp"}
        sizes |= dict.fromkeys(unseen - required, 0)
    rows, d = int(view.distinct.sum()), view.data.dim
    for name in (name for name in COUNTS if name not in required):
        if d + sum(sizes.get(k, 0) * (a * d + b) for k, (a, b) in COUNTS.items()) >= rows:
            sizes[name] = 0
    return Structure(bool(sizes.pop("warp")), bool(sizes.pop("output_warp")), Form(**sizes))


def _starts(problem: Problem, base: Fit, member: Structure) -> list[Fit]:
    """None, if the data gives no guess for one of its terms."""
    if problem.required - member.form.used.keys():
        return []
    start: Fit | None = with_input_warp(problem, base) if member.warp else base
    if start and member.output_warp:
        start = with_output_warp(problem, start)
    for name, size in member.form.used.items():
        start = start and GUESSES.get(name, _as_built)(problem, start, name, size)
    if start is None:
        return []
    terms = problem.model.terms
    if member.form.additive or member.form.product:
        term = terms.additive if member.form.additive else terms.product
        return [start.starting_at(problem.values_for(term, log_lengthscale=x)) for x in SHORTER]
    return [stretched(problem, start, factor / STRETCHES[0]) for factor in STRETCHES[:3]]


def _own_parameters(problem: Problem) -> set[str]:
    """Those that the plain kernel does not use."""
    model = problem.model
    own = model.terms, model.output_warp, *([model.warp] if problem.chooses_warp else [])
    return {problem.name(t) for module in own for t in (*module.parameters(), *module.buffers())}


def _as_built(problem: Problem, fit: Fit, name: str, size: int) -> Fit | None:
    return with_term(problem, fit, name, size)


def _tail(problem: Problem, fit: Fit, name: str, size: int) -> Fit | None:
    return with_term(problem, fit, name, size, log_alpha=1.5)


def _product(problem: Problem, fit: Fit, name: str, size: int) -> Fit | None:
    return with_term(problem, fit, name, size, logit=-3, log_lengthscale=SHORTER[0])


def _additive(problem: Problem, fit: Fit, name: str, size: int) -> Fit | None:
    """Together, as large as the full interaction."""
    return with_term(problem, fit, name, size, logit=-math.log(problem.data.dim))


def _rough(problem: Problem, fit: Fit, name: str, size: int) -> Fit | None:
    return with_term(problem, fit, name, size, log_ratio=-1.5, log_slope=-1)


def _metric(problem: Problem, fit: Fit, name: str, size: int) -> Fit | None:
    """From the gradients. With none, there are too few rows to learn its many entries."""
    view = problem.view(fit.structure.trust)
    directions = main_directions(view.data, view.scaling.span) / 2
    directions[size:] = 0
    if problem.data.dim == 1 or not directions.any():
        return fit
    return with_term(problem, fit, name, size, entries=directions.flatten())


def _subspace(problem: Problem, fit: Fit, name: str, size: int) -> Fit | None:
    """The few directions that hold most of the gradients, if there are such."""
    view = problem.view(fit.structure.trust)
    if (found := leading_directions(view.data, view.scaling.span)) is None:
        return None
    directions, rank, rest = found
    fit = with_term(problem, fit, name, rank, directions=directions, log_rate=0.5, shear=0)
    return stretched(problem, fit, 1 / rest)


def _bowl(problem: Problem, fit: Fit, name: str, size: int) -> Fit | None:
    """With fewer points than inputs, the kernel cannot see the curvature outside their span."""
    data = problem.view(fit.structure.trust).data
    if fit.structure.output_warp or len(data.points) >= data.dim:
        return None
    found = bowl_of(data)
    return None if found is None else with_term(problem, fit, name, size, coefficients=found)


Guess = Callable[[Problem, Fit, str, int], Fit | None]
GUESSES: dict[str, Guess] = {
    each.__name__[1:]: each
    for each in (_tail, _product, _additive, _rough, _metric, _subspace, _bowl)
}
"""By the term's name. Any other term starts from the parameters that it has."""
