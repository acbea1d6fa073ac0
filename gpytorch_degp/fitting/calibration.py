"""Widens the variances, which are too sure of hyperparameters that came from the same data."""

from scipy import stats

from ..models.likelihood import Likelihood
from ..models.prior import Prior
from ..validation import Z_95, value_errors

MAX_PARAMETERS_PER_POINT = 3  # past this, their priors hold them more than the data does


def variance_scale(prior: Prior, likelihood: Likelihood) -> float:
    """max(1, z̄²) × (1 + p/n) × (t/1.96)², for p hyperparameters and n points with values.

    z̄² is the mean squared standardised leave-one-out error. The other factors are those of a
    regression's prediction interval: for p estimated coefficients, and an estimated variance.
    The errors are correlated, so Student's t gets half the usual degrees of freedom.
    """
    data = likelihood.data
    if (n := len(data.point[data.orders == 0].unique())) < 3:
        return 1.0
    errors, variances = value_errors(prior.frozen(), likelihood)
    squares = float((errors.square() / variances).nan_to_num(1, 1).mean())
    modules = [prior.kernel, prior.mean_module, *[prior.warp] * prior.warp.enabled]
    count = sum(p.numel() for module in modules for p in module.parameters() if p.requires_grad)
    estimation = 1 + min(count / n, MAX_PARAMETERS_PER_POINT)
    return max(1.0, squares) * estimation * float(stats.t.ppf(0.975, (n + 1) / 2) / Z_95) ** 2
