"""Widens the variances, which are too sure of hyperparameters that came from the same data."""

from scipy import stats

from ..models.base import DerivativeModel
from ..validation import Z_95, leave_one_out

MAX_PARAMETERS_PER_POINT = 3  # past this, their priors hold them more than the data does


def variance_scale(model: DerivativeModel) -> float:
    """max(1, z̄²) × (1 + p/n) × (t/1.96)², for p hyperparameters and n points with values.

    z̄² is the mean squared standardised leave-one-out error. The other factors are those of a
    regression's prediction interval: for p estimated coefficients, and an estimated variance.
    The errors are correlated, so Student's t gets half the usual degrees of freedom.
    """
    prior, data = model.prior, model.marginal_likelihood.data
    if (n := len(data.point[data.orders == 0].unique())) < 3:
        return 1.0
    result = leave_one_out(model)
    squares = float((result.errors.square() / result.variance).nan_to_num(1, 1).mean())
    modules = [prior.kernel, prior.mean_module, *[prior.warp] * prior.warp.enabled]
    count = sum(p.numel() for module in modules for p in module.parameters() if p.requires_grad)
    estimation = 1 + min(count / n, MAX_PARAMETERS_PER_POINT)
    return max(1.0, squares) * estimation * float(stats.t.ppf(0.975, (n + 1) / 2) / Z_95) ** 2
