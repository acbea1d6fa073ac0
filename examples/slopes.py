"""Draws the README's picture."""

import matplotlib.pyplot as plt
import torch

from gpytorch_degp import DerivativeGP, Partial, fit, observe, plots


def f(X: torch.Tensor) -> torch.Tensor:
    return X[:, 0].sin() + 0.5 * (2.3 * X[:, 0]).cos()


X = torch.tensor([[0.0], [1.2], [2.6], [4.2], [6.4], [7.7]], dtype=torch.float64)
figure, axes = plt.subplots(1, 2, figsize=(9, 3.3), sharey=True, layout="constrained")
slopes = {"values only": [], "with slopes": observe(f, X, Partial(0))}
for (title, derivatives), ax in zip(slopes.items(), axes, strict=True):
    model = DerivativeGP(X, f(X), derivatives=derivatives)
    fit(model)
    plots.plot_slice(model, truth=f, ax=ax).set_title(title)
figure.savefig("docs/images/slopes.png", dpi=100)
