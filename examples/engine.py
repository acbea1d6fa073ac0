"""The demo: thrust of a Boeing 777 engine from 25 simulations, with and without their gradients."""

import matplotlib.pyplot as plt
import numpy as np
from smt.examples.b777_engine.b777_engine import get_b777_engine

from gpytorch_degp import DerivativeGP, MultiSubmodel, fit

X, outputs, gradients, _ = get_b777_engine()  # Mach number, altitude in km, throttle
y, G = outputs[:, 0] / 1e3, gradients[:, 0] / 1e3  # kN
order = np.random.default_rng(0).permutation(len(X))
train, test = order[:25], order[-200:]

models = {
    "values only": DerivativeGP(X[train], y[train]),
    "DerivativeGP": DerivativeGP(X[train], y[train], grad=G[train]),
    "MultiSubmodel": MultiSubmodel(DerivativeGP(X[train], y[train], grad=G[train]), groups=3),
}
figure, axes = plt.subplots(1, 3, figsize=(10, 3.2), sharey=True, layout="constrained")
print(f"{'200 held-out points':22}RMSE/std  inside 95% intervals")
for (name, model), ax in zip(models.items(), axes, strict=True):
    fit(model)
    posterior = model.posterior(X[test], observation_noise=True)
    error = posterior.mean[:, 0].numpy() - y[test]
    reach = 1.96 * posterior.variance[:, 0].sqrt().numpy()
    relative = np.sqrt(np.mean(error**2)) / y[test].std()
    print(f"{name:22}{relative:<10.3f}{np.mean(abs(error) < reach):.0%}")
    ax.errorbar(y[test], error, reach, fmt=".", elinewidth=0.4)
    ax.axhline(0, color="k", linewidth=0.8)
    ax.set(title=f"{name}: RMSE/std {relative:.3f}", xlabel="thrust, kN")
axes[0].set_ylabel("error and 95% interval, kN")
figure.savefig("demo.png", dpi=100)
print("Saved demo.png")
