"""The one rule of choice: how well a fit predicts held-out points, less a price for complexity."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from ..kernels.warps import AsinhWarp
from ..operators import SUMS
from ..prior.description import BENT
from ..prior.prior import Prior
from ..prior.structure import Structure
from ..prior.terms import TERMS, Form
from ..solvers.solver import HeldOut
from .held_out import comparable_errors
from .problem import Fit, Problem
from .starts import noise_levels
from .training_data import TrainingData

# In nats. A feature of the kernel costs the user nothing, noise gives up exactness, and distrust
# accuses the user's data. A short scale wins a tie with noise at two orders, but not at one; a
# subspace pays as much, since only the values can judge it. A bowl is free: it is only tried if it
# explains most of the slopes, of which there are many.
FEATURE_PRICE, NOISE_PRICE, TERM_PRICE, DISTRUST_PRICE = 1.5, 2.5, 3.5, 5.0
TERM_PRICES = {"additive": FEATURE_PRICE, "bowl": 0.0}  # where it is not the usual one
# Per point, for what is mostly slack for the kernel: noise under `FAINT` of the size, or a short
# scale that is under `UNRESOLVED` of the long one and yet is no ripple that rules the slopes.
SLACK_PRICE, FAINT, UNRESOLVED = 0.5, 2e-3, 0.03
DROWNING = 0.7  # noise of this share of the size is half of the variance
NO_SKILL = 0.95  # held-out errors of this share of the data are those of guessing zero
STANDARD_ERRORS = 0.5  # by which the dearer fit must lead, so that chance goes to the simpler
SEQUENTIAL_VOTE = 0.25  # nats per point at most, which settles near ties and no more
CLEAR_LEAD = 0.5  # nats per point, or errors a third lower; a smaller lead could be luck
MIN_FOLDS = 3  # fewer give no standard error
NEGLIGIBLE = 0.1  # an error below this share of a fit's root mean square is no merit


@dataclass(eq=False)
class Candidate:
    """A fit, and how it does on points that it has not seen."""

    problem: Problem
    fit: Fit
    _advantages: dict["Candidate", float] = field(default_factory=dict)

    @property
    def structure(self) -> Structure:
        return self.fit.structure

    @property
    def view(self) -> TrainingData:
        return self.problem.view(self.structure.trust)

    @cached_property
    def price(self) -> float:
        """What this fit must gain to be chosen over the plain one, in nats."""
        structure, form = self.structure, self.structure.form
        features = structure.warp, structure.output_warp
        noise = NOISE_PRICE * len(structure.noisy)
        if self.view.data.max_order == 0 < self.problem.data.max_order:
            # Useless derivatives suggest ripples, and then exact values are the bolder claim.
            noise = DISTRUST_PRICE * (0 not in structure.noisy)
        unheeded = self.drowns_derivatives or self._wastes_derivatives()
        return (
            FEATURE_PRICE * (sum(features) - structure.tied)
            + noise
            + SLACK_PRICE * self._has_slack() * len(self.problem.data.points)
            + sum(TERM_PRICES.get(name, TERM_PRICE) for name in TERMS if getattr(form, name))
            + DISTRUST_PRICE * (len(structure.trust) + unheeded)
        )

    @property
    def drowns_derivatives(self) -> bool:
        """Such noise is distrust in all but name, and must not be the cheaper way to it."""
        levels = noise_levels(self.problem, self.fit)
        return any(level > DROWNING for order, level in levels.items() if order)

    @cached_property
    def held_out(self) -> HeldOut:
        """The rows of the view, each without its point and that point's near repeats."""
        return self.problem.held_out(self.fit, self.view.folds)

    @property
    def error(self) -> float:
        """The held-out values' root mean square error over their spread; NaN without any."""
        errors = self._errors[0, self.problem.data.orders == 0]
        return float(errors.square().nanmean().sqrt() / self.view.size[0])

    @cached_property
    def informing_rows(self) -> float:
        """How many rows decided the hyperparameters, each counted by its share of signal."""
        return float(self._signal_shares[1].sum())

    @cached_property
    def overfit_factor(self) -> float:
        """The factor by which warps that have seen the held-out rows make their errors too small.

        It is (N − 1)/(N − p − 1), as in generalised cross-validation. N leaves out the d + 1 rows
        that go to a plane, which a long lengthscale gives for free, and p the warps that are idle.
        """
        structure, model = self.structure, self.problem.model
        if not (structure.warp or structure.output_warp):
            return 1.0
        used, rows = float(self.fit.free), self.informing_rows - self.problem.data.dim - 2
        if structure.warp and isinstance(warp := model.warp.map, AsinhWarp):
            used -= 2 * self.problem.using(self.fit, lambda _: float((warp.strength < BENT).sum()))
        return max(rows / max(rows - used, 1), 1)

    def advantage(self, other: "Candidate") -> float:
        """The nats by which this fit is to be preferred, on the rows that both take as they are."""
        if other not in self._advantages:
            self._advantages[other] = self._compared(other)
        return self._advantages[other]

    def _compared(self, other: "Candidate") -> float:
        rows, extra = (self._errors + other._errors).isfinite().all(0), self.price - other.price
        own, others = self.structure.form, other.structure.form
        if (own.subspace, own.bowl) != (others.subspace, others.bowl):
            rows &= self.problem.data.orders == 0  # these terms are made from all the gradients
        points, folds = self.problem.folds[rows].unique(return_inverse=True)
        if len(points) < MIN_FOLDS:
            return -extra
        gains, is_value = (
            other._losses(rows) - self._losses(rows),
            self.problem.data.orders[rows] == 0,
        )
        on_values, on_derivatives = (
            _means(gains[kind], folds[kind], len(points)) for kind in (is_value, ~is_value)
        )
        # Derivatives sharpen the comparison, but a bounded vote keeps them from overruling values.
        by_point = on_values + (2 * on_derivatives).tanh()
        # Cheap runs are all predicted well enough. Together, they count as much as the real ones.
        wanted = _means(self.problem.wanted[rows].to(gains), folds, len(points))
        if 0 < (share := float(wanted.mean())) < 0.5:
            by_point = by_point * (wanted + (1 - wanted) * share / (1 - share))
        doubt = STANDARD_ERRORS * float(by_point.std()) * math.sqrt(len(points))
        lead = float(by_point.sum()) + len(points) * self.sequential_lead(other)
        return lead - extra - math.copysign(doubt, extra) * (extra != 0)

    def trails_clearly(self, other: "Candidate") -> bool:
        return self.advantage(other) < -CLEAR_LEAD * len(self.problem.data.points)

    def sequential_lead(self, other: "Candidate") -> float:
        """A bounded vote per point for the likelihood, which predicts each row from earlier ones.

        It is far less noisy than leaving points out, but is no fair judge of terms that were made
        from the gradients, or of noise where the gradients can outvote the values.
        """

        def kind(fit: Fit) -> tuple:
            form, noisy = fit.structure.form, self.problem.data.max_order and fit.structure.noisy
            return fit.trained_on, noisy, fit.structure.tied, form.subspace, form.bowl

        if self.fit.trained_on is None or kind(self.fit) != kind(other.fit):
            return 0.0
        gain = other.fit.loss + other.fit.free - self.fit.loss - self.fit.free  # as in AIC
        return SEQUENTIAL_VOTE * math.tanh(2 * gain / len(self.problem.data.points))

    @cached_property
    def _errors(self) -> Tensor:
        errors = comparable_errors(self.problem, self.fit, self.held_out)
        return errors / self.problem.lengths  # so that all the rows of an order have one unit

    @cached_property
    def _signal_shares(self) -> tuple[Tensor, Tensor]:
        """Each training row's order, and its share of variance that informs the lengthscales.

        Neither noise nor a scale too short for the points to resolve says much about them.
        """
        plain = replace(self.structure, form=Form())  # a subspace has seen the rows that it drops
        data = self.view.training(plain, cheap=False).informing

        def shares(prior: Prior) -> Tensor:
            system = prior.system(data)
            signal = system.covariance.variances(data.blocks)
            found = signal / (signal + system.noise)
            if prior.form.rough:
                weights, ratios = prior.terms.rough.scales()
                short = weights[1] / weights[0] / ratios[1] ** (2 * data.degrees)
                found = found / (1 + short * (data.orders > 0) * (ratios[1] < UNRESOLVED))
            return found.nan_to_num()

        if self.structure.noisy or self.structure.form.rough:
            return data.orders, self.problem.using(self.fit, shares)
        return data.orders, torch.ones_like(data.values)

    def _wastes_derivatives(self) -> bool:
        """Derivatives that no other point predicts are ripples, for which a short scale is needed.

        On a grid it is the other way round: they may be all that shows of a wave between the nodes.
        """
        data, errors = self.problem.data, self._errors[0]
        rows = (data.orders > 0) & errors.isfinite()
        given = (data.values / self.problem.lengths)[rows]
        unpredicted = bool(errors[rows].norm() > NO_SKILL * given.norm())
        return unpredicted and bool(self.structure.form.rough) == bool(self.problem.grid_step)

    def _has_slack(self) -> bool:
        def has_idle_short_scale(prior: Prior) -> bool:
            (weights, ratios), data = prior.terms.rough.scales(), self.view.data
            variances = prior.covariance.variances(data.blocks)
            short, slopes = weights[1] / ratios[1] ** 2, data.orders == 1
            ripple = variances[slopes].sum() * short / (short + weights[0])
            given = prior.output.forward(data)[0][slopes].square().sum()
            return bool(ratios[1] < UNRESOLVED and ripple <= DROWNING**2 * given)

        if min(noise_levels(self.problem, self.fit).values(), default=1) < FAINT:
            return True
        return bool(self.structure.form.rough) and self.problem.using(
            self.fit, has_idle_short_scale
        )

    def _losses(self, rows: Tensor) -> Tensor:
        """Minus the log density of each error, for a Laplace distribution of calibrated width."""
        (errors, spreads), orders = self._errors[:, rows], self.problem.data.orders[rows]

        def by_order(entries: Tensor) -> Tensor:
            return _means(entries, orders, SUMS + 1)[orders]

        floor = NEGLIGIBLE * by_order(errors**2).sqrt()
        errors, spreads = errors.hypot(floor), (spreads * by_order(errors / spreads)).hypot(floor)
        spreads = spreads * by_order(errors / spreads)
        # The hyperparameters have seen the held-out rows: this is AICc's correction, per row. An
        # input's warp counts once, as its tilt is idle until it bends. Derivatives that are mostly
        # noise cannot be overfitted.
        free = self.fit.free - self.structure.warp * self.problem.data.dim
        optimism = free / max(self.informing_rows - free - 1, 0.1)
        own_orders, shares = self._signal_shares
        followed = _means(shares, own_orders, SUMS + 1)[orders]
        return spreads.log() + errors / spreads + optimism * followed.where(orders > 0, 1)


def winner(candidates: list[Candidate]) -> Candidate:
    """Starting from the simplest, each candidate in turn challenges the best so far."""
    usable = [candidate for candidate in candidates if math.isfinite(candidate.fit.loss)]
    best, *others = sorted(usable or candidates[:1], key=lambda candidate: candidate.price)
    for other in others:
        if other.advantage(best) > 0:
            best = other
    return best


def _means(entries: Tensor, labels: Tensor, count: int) -> Tensor:
    """For each label below `count`; zero where there are no entries."""
    return entries.new_zeros(count).scatter_reduce(0, labels, entries, "mean", include_self=False)
