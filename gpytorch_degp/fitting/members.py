"""The fixed list of models that a fit averages, and where the search for each one starts."""

from dataclasses import replace

from ..data.trust import Trust
from ..prior.features import LEARNED_INPUT_WARP, LEARNED_OUTPUT_WARP
from ..prior.structure import Structure
from ..prior.terms import TERM_CONFLICTS, TERMS, Form
from .design import has_few_levels
from .guesses import SHORTER, with_guess
from .problem import Fit, Problem
from .starts import (
    QUIET,
    STRETCHES,
    stretched,
    typical,
    with_any_noise,
    with_input_warp,
    with_output_warp,
)
from .training import trained

MEMBERS = [
    Structure(warp=True, output_warp=True, form=Form(tail=1, metric=2, product=1)),
    Structure(warp=True, output_warp=True, form=Form(additive=1, rough=1)),
    Structure(form=Form(product=1, additive=1)),
    Structure(output_warp=True, form=Form(subspace=1)),
]
"""Beside the plain kernel. Any other term is a member on its own."""

FOR_FIELDS = Structure(warp=True, form=Form(product=1, rough=1, metric=4))
"""One more, since the many modes of a field can decide more parameters."""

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


def member_fits(problem: Problem, plain: Fit) -> list[Fit]:
    """Each of the members that the data and the user allow, given the noisy `plain_fit`."""
    trust, fits, seen = plain.structure.trust, [], set()
    base = with_any_noise(problem, typical(problem, plain), QUIET, QUIET)
    base = stretched(problem, base, STRETCHES[0])
    listed = {name for member in MEMBERS for name in member.form.used}
    alone = [Structure(form=Form(**{name: 1})) for name in TERMS if name not in listed]
    alone += [] if problem.given.pooled is None else [FOR_FIELDS]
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
        start = start and with_guess(problem, start, name, size)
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
