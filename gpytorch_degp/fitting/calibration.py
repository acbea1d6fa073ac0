"""Widens the variances, which are too sure of hyperparameters that came from the same data."""

from scipy import stats

from ..models.likelihood import Likelihood
from ..models.prior import Prior
from ..validation import Z_95, value_errors

MAX_FACTOR = 3  # with more parameters than that takes, priors hold them more than the data does


def variance_scale(prior: Prior, likelihood: Likelihood) -> float:
    """max(1, z̄²) × (1 + p/n) × N/(N − p) × (t/1.96)², for p hyperparameters, n points and N rows.

    z̄² is the mean squared standardised leave-one-out error. The other factors are those of a
    regression's prediction interval, with p estimated coefficients and an estimated variance.
    The errors are correlated, so Student's t gets half the usual degrees of freedom.
    """
    data = likelihood.data
    if (n := len(data.point[data.orders == 0].unique())) < 3:
        return 1.0
    errors, variances = value_errors(prior.frozen(), likelihood)
    squares = float((errors.square() / variances).nan_to_num(1, 1).mean())
    modules = [prior.kernel, prior.mean_module, *[prior.warp] * prior.warp.enabled]
    count = sum(p.numel() for module in modules for p in module.parameters() if p.requires_grad)
    estimation = min(1 + count / n, MAX_FACTOR) / max(1 - count / len(data), 1 / MAX_FACTOR)
    return max(1.0, squares) * estimation * float(stats.t.ppf(0.975, (n + 1) / 2) / Z_95) ** 2
