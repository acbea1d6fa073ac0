"""The search: fit candidates in turn, and keep the one that the score prefers."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress

from ..data.trust import Source, Trust
from .candidates import FORMS, PROPOSERS, PRUNING, Proposer, noisier
from .problem import Fit, Parameters, Problem
from .score import NEGLIGIBLE, NOISE_PRICE, Candidate, winner
from .starts import QUIET, exact, first_starts, optional_noise, with_noise
from .suspects import (
    confirmed,
    contradicted_inputs,
    rescaled_orders,
    suspected,
    without_derivatives,
)
from .training import (
    REFIT,
    finished,
    is_outdone,
    screened,
    trained,
    uses_cheap_likelihood,
    with_levels_related,
)

PASSES = 2  # through the forms, since one may only pay once another is there
MAX_FAULTS = 3  # kinds of fault that are looked for, one after the other
# Held-out errors, as shares of the values' spread. An exact fit this `ACCURATE` can hide no gross
# fault. A user's kernel may simply lack f's form, so no data is doubted while it is `PASSABLE`.
ACCURATE, PASSABLE = 0.03, 0.2
# The `overfit_factor` at two parameters for three rows; more training only feeds it.
OVERFITTING = 3.0

Family = list[Candidate]
"""Fits of one form to the same data, which differ in their noise."""


@dataclass
class Search:
    """One fit's search through the structures.

    Args:
        considered: The names of the `PROPOSERS` that are candidates.
        required: Those that the result must have.
        check_sign: Whether derivatives with the wrong sign are looked for.

    Attributes:
        hints: Parameters to start from, beside the usual guesses.
        tried: Every candidate so far.
    """

    problem: Problem
    considered: set[str]
    required: set[str]
    check_sign: bool
    hints: list[Parameters] = field(default_factory=list)
    tried: list[Candidate] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.problem.chooses_kernel:
            if self.required:
                raise ValueError("require needs the default kernel, with nothing in it frozen.")
            self.considered = set()

    def run(self) -> Candidate:
        """The best fit of any structure: first trusting all the data, and then less of it."""
        plain = self._family(first_starts(self.problem, Trust(), self.problem.starts, self.hints))
        best = self._leading(self._grown(self._leading(winner(plain))))
        # A stand-in's hyperparameters fit the whole data so poorly that sound rows look wrong.
        done = None
        if uses_cheap_likelihood(self.problem, best.fit):
            done = best = self._finished(best)
        for _ in range(0 if best.view.mostly_equations else MAX_FAULTS):
            challengers = dict(self._distrusting(plain, best))
            if (new := winner([best, *filter(self._beats_all_trusting, challengers)])) is best:
                break
            if is_negated(new.structure.trust):
                return new
            best, plain = self._leading(new), challengers[new]
        return best if best is done else self._finished(best)

    def allows(self, fit: Fit) -> bool:
        """Whether `fit` has just such terms as the user asks for."""
        terms = {name for name in PROPOSERS if getattr(fit.structure.form, name)}
        chosen = self.required <= terms <= self.considered | self.required
        return chosen or not self.problem.chooses_kernel

    def refitted(self, start: Fit) -> Candidate:
        """The best fit of `start`'s own structure, near its parameters."""
        return Candidate(self.problem, finished(self.problem, start, REFIT))

    def _grown(self, best: Candidate) -> Candidate:
        """`best` with the required terms, and then with each form that improves it."""
        problem = self.problem
        last_tried: dict[Proposer, Candidate] = {noisier: best}  # its family had noise
        for name in sorted(
            name for name in self.required if not getattr(best.structure.form, name)
        ):
            starts = PROPOSERS[name](problem, best.fit)
            if not (starts or best.structure.trust):
                raise ValueError(f"require has {name!r}, which this data or solver cannot take.")
            best = winner(self._trained(starts) or [best])
        left_out = [form for name, form in PROPOSERS.items() if name not in self.considered]
        for form in [form for form in FORMS if form not in left_out] * PASSES:
            before = last_tried.get(form)
            if before is not best and (
                not before or form in PRUNING or before.trails_clearly(best)
            ):
                starts = [start for start in form(problem, best.fit) if self.allows(start)]
                challengers = self._trained(starts, rival=best.fit)
                kept = not is_outdone(problem, best.fit, [each.fit for each in challengers])
                last_tried[form] = best = winner([best, *challengers] if kept else challengers)
                if not best.structure.trust:
                    self._leading(best)
        # The score is no strict order, so one that lost to an earlier leader may beat the last.
        # That could be a mere circle, unless the likelihood agrees.
        rivals = [c for c in self.tried_with(best.structure.trust) if c.sequential_lead(best) > 0]
        return max([best, *rivals], key=lambda each: each.advantage(best))

    def tried_with(self, trust: Trust) -> list[Candidate]:
        """The candidates with that `trust` that could be the result."""
        usable = (c for c in self.tried if math.isfinite(c.fit.loss) and self.allows(c.fit))
        return [candidate for candidate in usable if candidate.structure.trust == trust]

    def _distrusting(self, plain: Family, best: Candidate) -> Iterator[tuple[Candidate, Family]]:
        """Fits that distrust more than `best` does, each with the family that it grew from.

        `plain` is the family of `best`. A suspicion must first win among such plain fits.
        """
        problem, trust, structure = self.problem, best.structure.trust, best.structure
        if not (structure.noisy or structure.form.rough) and best.error < ACCURATE:
            yield from self._revealed_by(best)  # what the plain fit misses is only form
            return
        noisy = max(plain, key=lambda each: (len(each.structure.noisy), -each.fit.loss))
        detective = noisy.fit.having(trust=trust)
        doubts = problem.learns_noise and (
            problem.chooses_kernel or best.error > PASSABLE or best.drowns_derivatives
        )
        if doubts:
            suspicions = list(suspected(problem, detective))
        else:
            suspicions = list(filter(is_negated, rescaled_orders(problem, detective, trust)))
        for fewer in without_derivatives(problem, trust) if doubts else ():
            family = self._family(first_starts(problem, fewer, 1))
            # A fit that drowns its derivatives has already found a form for the rest.
            same = self._moved(best.fit, fewer) if best.drowns_derivatives else []
            alone = winner(family + self._trained(same))
            if not alone.trails_clearly(best) or alone.advantage(winner(plain)) > 0:
                yield from self._challenger(alone, family)
            if not alone.trails_clearly(noisy):  # then the values know as well what to expect
                suspicions += rescaled_orders(problem, alone.fit, trust)
                suspicions += contradicted_inputs(problem, alone.fit, trust)
        families = self._on_trial((first_starts(problem, each, 1) for each in suspicions), trust)
        leader = winner([winner(plain), *families])
        if leader in families and (structure.noisy or not leader.trails_clearly(best)):
            yield from self._challenger(leader, families[leader])
        elif doubts and structure.noisy and best not in plain:
            yield from self._revealed_by(best)

    def _revealed_by(self, best: Candidate) -> Iterator[tuple[Candidate, Family]]:
        """A form can reveal a fault that was lost in the plain fit's own error."""
        suspicions = suspected(self.problem, best.fit) if self.problem.learns_noise else ()
        trials = [self._moved(best.fit, each) for each in suspicions]
        if uses_cheap_likelihood(
            self.problem, best.fit
        ):  # training is dear, so each must help as it is
            firsts = (screened(self.problem, each[:1], cheap=False)[0] for each in trials)
            leads = [Candidate(self.problem, fit).advantage(best) > 0 for fit in firsts]
            trials = list(compress(trials, leads))
        families = self._on_trial(trials, best.structure.trust)
        if (leader := winner([best, *families])) is not best:
            yield from self._challenger(leader, families[leader])

    def _beats_all_trusting(self, challenger: Candidate) -> bool:
        """Comparisons use the rows that both fits keep, so beating the best one is not enough."""
        return all(challenger.advantage(other) > 0 for other in self.tried_with(Trust()))

    def _challenger(self, start: Candidate, family: Family) -> Iterator[tuple[Candidate, Family]]:
        if self.allows((grown := self._grown(start)).fit):
            yield grown, family

    def _on_trial(self, trials: Iterable[list[Fit]], earlier: Trust) -> dict[Candidate, Family]:
        """Each family of starts trained, without any suspicion that proves needless, by winner."""
        families = {}
        for starts in trials:
            if is_negated(starts[0].structure.trust) and not self.check_sign:
                continue
            leader = winner(family := self._family(starts))
            if (trust := confirmed(leader, earlier)) != leader.structure.trust:
                if len(trust) <= len(earlier):
                    continue
                family = self._trained([each.fit.having(trust=trust) for each in family])
            if self.check_sign or not is_negated(trust):
                families[winner(family)] = family
        return families

    def _moved(self, fit: Fit, trust: Trust) -> list[Fit]:
        """Starts in the form of `fit`, with and without its noise, for the data of `trust`."""
        view = self.problem.view(trust)
        noisy = tuple(order for order in fit.structure.noisy if order in view.data.orders)
        start = fit.having(trust=trust, noisy=noisy)
        if not view.suits(start.structure):
            start = start.having(output_warp=False)
        return [start, exact(self.problem, start)]

    def _finished(self, best: Candidate) -> Candidate:
        """Trained to the end, on its own likelihood."""
        problem = self.problem
        if problem.chooses_warp and best.overfit_factor > OVERFITTING:
            return best
        nugget_noise = NEGLIGIBLE * best.error if best.error > 0 else 0.0
        further = Candidate(problem, finished(problem, best.fit, nugget_noise=nugget_noise))
        if uses_cheap_likelihood(problem, best.fit):
            return self._leading(self._with_noise_revised(self._leading(further)))
        overfitted = problem.chooses_kernel and further.trails_clearly(best)
        return self._leading(best if overfitted else further)

    def _with_noise_revised(self, best: Candidate) -> Candidate:
        """A cheap likelihood can miss faint noise, or take its own shortfall for noise."""
        problem, noisy = self.problem, set(best.structure.noisy)
        optional = set(optional_noise(problem, best.structure.trust))
        if optional & noisy:
            (start,) = screened(problem, [exact(problem, best.fit)], cheap=False)
            if start.loss < best.fit.loss + best.price:
                return winner([best, Candidate(problem, start)])
        if orders := optional - noisy:
            levels = [dict.fromkeys(orders, level) for level in (10 * QUIET, QUIET, QUIET / 10)]
            guesses = [with_noise(problem, best.fit, each) for each in levels]
            (start,) = screened(problem, guesses, cheap=False)
            other = Candidate(problem, start)
            if start.loss < best.fit.loss - NOISE_PRICE and other.advantage(best) > 0:
                return Candidate(problem, finished(problem, start))
        return best

    def _trained(self, starts: list[Fit], rival: Fit | None = None) -> list[Candidate]:
        return self._entered(trained(self.problem, starts, rival), rival)

    def _family(self, starts: list[Fit]) -> Family:
        fits = trained(self.problem, starts)
        return self._entered([with_levels_related(self.problem, fit) for fit in fits], None)

    def _entered(self, fits: list[Fit], rival: Fit | None) -> list[Candidate]:
        fits = [fit for fit in fits if not is_outdone(self.problem, fit, [rival, *fits])]
        candidates = [Candidate(self.problem, fit) for fit in fits]
        self.tried += candidates
        return candidates

    def _leading(self, candidate: Candidate) -> Candidate:
        self.problem.progress.best = lambda: candidate.fit
        return candidate


def is_negated(trust: Trust) -> bool:
    """Whether all the first derivatives have the wrong sign."""
    return dict(trust.rescaled).get(Source(1), 1) < 0
