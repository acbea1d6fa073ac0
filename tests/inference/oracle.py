"""The posterior of any method, written out with dense matrices and autograd.

Every method predicts the kernel's function by weights λ(x) on the data. The oracle reads the
hyperparameters from a model, and also an ensemble's weights and the choice of neighbours.
"""

import torch
from scipy import stats
from torch.func import jacfwd, jacrev, vmap

from ..helpers import tensor


def kernel_of(model):
    """k(a, b), for the default kernel and at most one discrete column, which is the last."""
    scaling, kernel, discrete = model.scaling, model.covar_module, model.discrete
    size, lengths = kernel.outputscale.detach(), kernel.base_kernel.lengthscale.detach()[0]

    def bell(gap):
        return torch.exp(-gap.square().sum() / 2)

    def formula(a, b):
        a, b = ((x - scaling.lower) / scaling.span for x in (a, b))
        if discrete is None:
            return size * bell((a - b) / lengths)
        (column,), gap, share = discrete.columns, (a - b)[:-1], discrete.logit[0].sigmoid()
        u, v = (torch.stack([1 - x[-1], x[-1]]) for x in (a, b))  # there are two levels
        shared, own = (u @ weights @ weights.mT @ v for weights in column.mixing())
        quadratic = (1 + 4 * (a - 0.5)[:-1] @ (b - 0.5)[:-1] / len(a)) ** 2
        rest = share * bell(gap / discrete.log_lengthscale.exp()) + (1 - share) * quadratic
        return size * (shared * bell(gap / lengths[:-1]) + own * rest)

    return formula


def warps_of(model):
    """From f to the kernel's function, and back."""
    level, spread, warp = model.scaling.y_mean, model.scaling.y_std, model.output_warp
    if model.scaling.logarithmic:
        return lambda y: (y.log() - level) / spread, lambda z: (level + spread * z).exp()
    if model.structure.output_warp:
        return (
            lambda y: warp((y[..., None] - level) / spread)[..., 0],
            lambda z: level + spread * warp.inverse(z[..., None])[0][..., 0],
        )
    return lambda y: (y - level) / spread, lambda z: level + spread * z


class Oracle:
    """For exact values and gradients. Rows run point by point: the value, then each partial."""

    @torch.no_grad()
    def __init__(self, model, X, y, G, bound=None):
        self.model, self.X, self.width, self.bound = model, X, 1 + G.shape[1], bound
        self.kernel, (self.forward, self.inverse) = kernel_of(model), warps_of(model)
        self.constant, self.K = model.mean_module.constant, self.covariance(X, X)
        self.point = torch.arange(len(X)).repeat_interleave(self.width)
        self.is_value = torch.arange(len(self.K)) % self.width == 0
        latent = self.forward(y) - self.constant, vmap(jacrev(self.forward))(y)[:, None] * G
        self.data = torch.column_stack(latent).flatten()

    def covariance(self, A, B):
        def extended(f, x, differentiate):
            slopes = differentiate(f)(x)[..., : self.width - 1]
            return torch.cat([f(x)[..., None], slopes], -1)

        def block(a, b):
            return extended(lambda b: extended(lambda a: self.kernel(a, b), a, jacrev), b, jacfwd)

        blocks = vmap(vmap(block, (None, 0)), (0, None))(A, B)
        return blocks.transpose(1, 2).reshape(len(A) * self.width, -1)

    def kriging(self, cross, rows):
        weights = torch.zeros_like(cross)
        weights[:, rows] = torch.linalg.solve(self.K[rows][:, rows], cross[:, rows].mT).mT
        return weights

    def neighbours(self, x):
        """The points in order of their distance, and how many of them predict."""
        if self.model.method.NAME != "vecchia":
            return torch.arange(len(self.X)), len(self.X)
        solved = self.model.given_data()[0]
        near = self.model.data.points[solved.neighbours.nearest(x[None], len(self.X))[0]]
        return torch.cdist(near, self.X).argmin(-1), solved.count

    def submodels(self):
        """The rows of each."""
        if not hasattr(self.model, "weights"):
            return [torch.ones_like(self.is_value)]
        owners = self.model.weights(self.X).argmax(-1)[self.point]
        return [self.is_value | (owners == k) for k in owners.unique()]

    def weights(self, x, cross):
        """λ and its partials, `(width, N)`, from their covariances with the data."""
        order, count = self.neighbours(x)
        near = torch.isin(self.point, order[:count])
        parts = torch.stack([self.kriging(cross, rows & near) for rows in self.submodels()])
        if len(parts) == 1:
            return parts[0]
        slopes = torch.autograd.functional.jacobian(lambda x: self.model.weights(x)[0], x)
        shares, slopes = self.model.weights(x)[0], slopes[:, : self.width - 1]
        through_shares = torch.cat([0 * cross[:1], slopes.mT @ parts[:, 0]])
        return torch.einsum("k,kwn->wn", shares, parts) + through_shares

    @torch.no_grad()
    def latent(self, X):
        """The mean and the covariance of the errors, in the kernel's units."""
        cross = self.covariance(X, self.X)
        W = torch.cat(list(map(self.weights, X, cross.split(self.width), strict=True)))
        mean = (W @ self.data).view(len(X), -1)
        mean[:, 0] += self.constant
        return mean, self.covariance(X, X) - W @ cross.mT - cross @ W.mT + W @ self.K @ W.mT

    @torch.no_grad()
    def posterior(self, X):
        """The mean, `(n, width)`, and the joint covariance, in the user's units."""

        def restored(row):
            return torch.cat([self.inverse(row[:1]), jacrev(self.inverse)(row[0]) * row[1:]])

        mean, covariance = self.latent(torch.cat([X, self.bound[0]]) if self.bound else X)
        jacobian = torch.block_diag(*vmap(jacrev(restored))(mean))
        mean, covariance = vmap(restored)(mean).flatten(), jacobian @ covariance @ jacobian.mT
        size = len(X) * self.width
        if self.bound:  # one lower limit on a value, for which the moments are known exactly
            spread = covariance[size, size].sqrt()
            cut = float((self.bound[1] - mean[size]) / spread)
            shift, share = tensor(stats.truncnorm.stats(cut, torch.inf))
            gain = covariance[size] / spread
            mean, covariance = mean + shift * gain, covariance - (1 - share) * gain.outer(gain)
        return mean[:size].view(len(X), -1), covariance[:size, :size]

    @torch.no_grad()
    def held_out(self):
        """Each value's mean and variance without its point, `(2, n)`."""
        found, submodels = [], self.submodels()
        for i, x in enumerate(self.X):
            (order, count), row = self.neighbours(x), i * self.width
            own = next(rows for rows in submodels if rows[row + 1])
            rest = own & torch.isin(self.point, order[order != i][:count])
            weights = self.kriging(self.K[row, None], rest)[0]
            mean, variance = (
                self.constant + weights @ self.data,
                self.K[row, row] - weights @ self.K[row],
            )
            found.append([self.inverse(mean), jacrev(self.inverse)(mean) ** 2 * variance])
        return tensor(found).mT


class Mixture:
    """The moments of a weighted choice among the oracles of a model's members."""

    def __init__(self, model, *data):
        self.weights = tensor([weight for weight, _ in model.members()])
        self.members = [Oracle(each, *data) for _, each in model.members()]
        self.model, self.width = model, self.members[0].width

    def posterior(self, X):
        means, covariances = map(
            torch.stack, zip(*(m.posterior(X) for m in self.members), strict=True)
        )
        flat = means.flatten(1)
        squares = torch.tensordot(self.weights, covariances + flat[..., None] * flat[:, None], 1)
        mean = self.weights @ flat
        return mean.view_as(means[0]), squares - mean.outer(mean)

    def held_out(self):
        means, variances = torch.stack([each.held_out() for each in self.members], 1)
        mean = self.weights @ means
        return torch.stack([mean, self.weights @ (variances + means**2) - mean**2])
