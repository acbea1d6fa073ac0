"""The time and memory of the public functions, at a small and a large size, beside a floor.

The floor is what LAPACK needs for the same job: so many factorisations of the data's covariance,
and so many triangular solves with the factor. Peak memory is measured on Linux only.
"""

import argparse
import io
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import LinearMean
from gpytorch.mlls import VariationalELBO
from scipy.linalg import blas, lapack
from torch import Tensor

import gpytorch_degp as gp
from gpytorch_degp import acquisition, adaptive, optimize, plots, uq
from gpytorch_degp.jetgp import from_jetgp
from gpytorch_degp.sklearn import DerivativeGPRegressor

from .adaptive import simulator
from .functions import Function
from .measuring import seconds

SIZES = {"small": (15, 3), "large": (80, 10)}
TESTS = 2000
QUICK = 0.3  # seconds; quicker work is timed again, once it is warm


class Job(NamedTuple):
    work: Callable[[], Any]
    factorisations: int = 0
    solves: int = 0


def fin(x: Tensor) -> Tensor:
    """The heat that leaves a fin whose sections have these thicknesses, roughly."""
    resistance = (1 / (0.2 + x)).cumsum(-1) / x.shape[-1]
    return ((-resistance).exp() * (1 + x * x.roll(1, -1)).sqrt()).sum(-1)


def curves_of(y: Tensor, G: Tensor, waves: Tensor) -> tuple[Tensor, Tensor]:
    """A field, and its Jacobians."""
    phases = y[:, None] * waves
    return phases.sin(), (phases.cos() * waves)[..., None] * G[:, None]


class Cauchy(gp.RadialKernel):
    def profile(self, s: Tensor) -> Tensor:
        return 1 / (1 + s)


class Exponential(gp.SmoothKernel):
    def formula(self, x1: Tensor, x2: Tensor) -> Tensor:
        return (x1 * x2).mean(-1).exp()


def with_gradient(function: Callable[[Tensor], Tensor], X: Tensor) -> Callable[[], Any]:
    X = X.clone().requires_grad_()
    return lambda: torch.autograd.grad(function(X).sum(), X)


def drawn(plot: Callable, *arguments: Any) -> None:
    plot(*arguments)
    plt.savefig(io.BytesIO())
    plt.close("all")


def jobs(n: int, d: int, folder: Path) -> dict[str, Job]:
    f, box = Function(fin, [(0, 1)] * d), [(0.0, 1.0)] * d
    (X, y, G), test, rows = f.sample(n, 0), f.design(TESTS, 1), n * (d + 1)
    built = partial(gp.DerivativeGP, X, y, grad=G)
    gp.fit(model := built(), progress=False)
    gp.save(model, path := folder / "model.pt")
    ensemble, slopes, few = gp.MultiSubmodel(model, 4), gp.gradient(d), test[:10, None]
    waves = torch.linspace(0, 1, 1000, dtype=X.dtype)
    curves = curves_of(y, G, waves)
    field = gp.FieldGP(X, curves[0], grad=curves[1])
    gp.fit(field, progress=False)
    pair = gp.MultiOutputGP(X, curves[0][:, 499::500], grad=curves[1][:, 499::500])
    more, paths = f.sample(2, 2), partial(draw_matheron_paths, model, torch.Size([16]))
    sampler, frozen = SobolQMCNormalSampler(torch.Size([16])), gp.export(model)
    knowledge = acquisition.qDerivativeKnowledgeGradient(model, 16)

    def conditioned() -> Any:
        return model.condition_on_observations(*more[:2], grad=more[2]).predict(test[:1])

    def updated(several: Any, outputs: slice) -> Any:
        values, jacobians = (part[:, outputs] for part in curves_of(*more[1:], waves))
        return several.condition_on_observations(more[0], values, grad=jacobians).predict(test[:1])

    def asked(study: Any) -> Any:
        study.tell(X, y, G)
        return study.ask(2)

    def own(**options: Any) -> Job:
        """A training step and a prediction, with another kernel or mean, or other data."""

        def work() -> None:
            (other := built(**options)).loss().backward()
            other.predict(test[:200], return_std=True)

        return Job(work, 4, 200)

    def reloaded(study: Any) -> Any:
        study.tell(X, y, G)
        study.save(folder / "study.pt")
        return study.load(folder / "study.pt").history

    def with_levels(**role: Any) -> None:
        level = (torch.arange(n) % 3).to(X)
        points, values = torch.column_stack([X, level]), y + level * X[:, 0]
        slopes = G + level[:, None] * (torch.arange(d) == 0)
        gp.fit(gp.DerivativeGP(points, values, grad=slopes, **role), progress=False)

    def minibatch() -> None:
        (-elbo(*sparse.minibatch(X, y, G))).backward()

    sparse, run, middle = gp.VariationalDerivativeGP(X[:n]), simulator(fin), np.full(d, 0.5)
    elbo = VariationalELBO(GaussianLikelihood(), sparse, rows).to(X)
    minibatch()
    regressor, rbf = DerivativeGPRegressor().fit(X, y, grad=G), RBFKernel().to(X)
    operators, swap = [gp.Partial(), *slopes], [[1, 0, *range(2, d)]]
    kernels = {
        "HalfIntegerMaternKernel": gp.HalfIntegerMaternKernel(2.5),
        "GeneralMaternKernel": gp.GeneralMaternKernel(2.7),
        "RadialKernel": Cauchy(),
        "SmoothKernel": Exponential(),
        "SymmetricKernel": gp.SymmetricKernel(RBFKernel(), swap),
        "WarpedKernel, AsinhWarp": gp.WarpedKernel(RBFKernel(), gp.AsinhWarp(d)),
        "WarpedKernel, KumaraswamyWarp": gp.WarpedKernel(RBFKernel(), gp.KumaraswamyWarp(d)),
    }
    extras = {
        "Observed, laplacian": gp.observe(fin, test[:n], gp.laplacian(d)),
        "Directional": gp.observe(fin, test[:n], gp.Directional(test[-n:])),
        "Bounded": [gp.Bounded(gp.Partial(), test[:n], lower=0)],
    }
    jets = [y[:, None], *G.mT[..., None]], [[[[i + 1, 1]] for i in range(d)]]

    return {
        **{name: own(covar_module=ScaleKernel(kernel)) for name, kernel in kernels.items()},
        **{name: own(derivatives=given) for name, given in extras.items()},
        "Trend": own(mean_module=gp.Trend(1)),
        "DerivativeKernel": Job(lambda: gp.DerivativeKernel(rbf, operators)(X).to_dense(), 1),
        "DerivativeMean": Job(partial(gp.DerivativeMean(LinearMean(d).to(X), operators), X), 0, 1),
        "from_jetgp": Job(partial(from_jetgp, X, *jets), 1),
        "DerivativeGP": Job(built, 1),
        "observe": Job(partial(gp.observe, fin, X, gp.hessian(d)), 1),
        "loss and its gradient": Job(lambda: model.clone().loss().backward(), 3),
        "fit": Job(lambda: gp.fit(built(), progress=False), 300),
        "fit(start_from=)": Job(lambda: gp.fit(built(), start_from=model, progress=False), 20),
        "fit with categories": Job(partial(with_levels, cat_dims=[d]), 300),
        "fit with fidelities": Job(partial(with_levels, fidelity_dim=d), 300),
        "fit with an equation": Job(
            lambda: gp.fit(built(derivatives=extras["Observed, laplacian"]), progress=False), 300
        ),
        "fit of MultiSubmodel": Job(
            lambda: gp.fit(gp.MultiSubmodel(built(), 4), progress=False), 300
        ),
        "fit of FieldGP": Job(
            lambda: gp.fit(gp.FieldGP(X, curves[0], grad=curves[1]), progress=False), 300
        ),
        "fit of MultiOutputGP": Job(partial(gp.fit, pair, progress=False), 600),
        "DerivativeGPRegressor.fit": Job(lambda: DerivativeGPRegressor().fit(X, y, grad=G), 300),
        "DerivativeGPRegressor.predict": Job(partial(regressor.predict, test), 0, TESTS),
        "DerivativeGPRegressor.sample_y": Job(partial(regressor.sample_y, test[:500]), 0, 500),
        "VariationalDerivativeGP.minibatch": Job(minibatch, 1),
        "VariationalDerivativeGP.predict": Job(partial(sparse.predict, test), 0, TESTS),
        "predict, one point": Job(partial(model.predict, test[0].numpy()), 0, 1),
        "predict": Job(partial(model.predict, test), 0, TESTS),
        "predict with std": Job(partial(model.predict, test, return_std=True), 0, TESTS),
        "predict gradients with std": Job(
            partial(model.predict, test[:200], slopes, True), 0, 200 * d
        ),
        "predict Hessians": Job(partial(model.predict, test[:40], gp.hessian(d)), 0, 20 * d * d),
        "MultiSubmodel.predict with std": Job(
            partial(ensemble.predict, test, return_std=True), 0, TESTS
        ),
        "FieldGP.predict with std": Job(partial(field.predict, test, return_std=True), 0, TESTS),
        "MultiSubmodel.weights": Job(partial(ensemble.weights, test), 0, TESTS),
        "submodel_posteriors": Job(
            lambda: [each.variance for each in ensemble.submodel_posteriors(test)], 0, TESTS
        ),
        "MultiOutputGP.predict with std": Job(
            partial(pair.predict, test, return_std=True), 0, 2 * TESTS
        ),
        "MultiOutputGP.condition_on_observations": Job(
            partial(updated, pair, slice(499, None, 500)), 2
        ),
        "FieldGP.condition_on_observations": Job(partial(updated, field, slice(None)), 1),
        "FieldGP.combine": Job(lambda: field.combine(waves).predict(test[:1]), 1),
        "rsample": Job(lambda: model.posterior(test[:500]).rsample(torch.Size([16])), 0, 500),
        "quantile": Job(lambda: model.posterior(test).quantile(torch.tensor(0.9)), 0, TESTS),
        "draw_matheron_paths": Job(lambda: paths()(test), 0, TESTS),
        "condition_on_observations": Job(conditioned, 1),
        "fantasize": Job(lambda: model.fantasize(few, sampler).posterior(few).mean, 0, 20),
        "leave_one_out": Job(partial(gp.leave_one_out, model), 0, rows),
        "check_gradients": Job(partial(gp.check_gradients, model), 100),
        "save": Job(partial(gp.save, model, path), 1),
        "load": Job(lambda: gp.load(path).predict(test[:1]), 1),
        "load_state_dict": Job(lambda: built().load_state_dict(model.state_dict()), 1),
        "export": Job(partial(gp.export, model), 1),
        "an exported model": Job(partial(frozen, test), 0, TESTS),
        "LogEI": Job(with_gradient(LogExpectedImprovement(model, y.max()), few), 0, 20),
        "qLogNEI": Job(with_gradient(qLogNoisyExpectedImprovement(model, X), few), 0, 20),
        "d-KG": Job(with_gradient(knowledge, test[:170].view(10, 17, d)), 0, 20 * (d + 17)),
        "qDerivativeVarianceReduction": Job(
            with_gradient(acquisition.qDerivativeVarianceReduction(model, test[:128]), few),
            0,
            128 + 20 * d,
        ),
        "most_uncertain_direction": Job(
            partial(acquisition.most_uncertain_direction, model, test[:200]), 0, 200 * d
        ),
        "uq.expected_error": Job(partial(uq.expected_error, model, box), 0, TESTS),
        "uq.moments": Job(partial(uq.moments, model, box), 0, TESTS),
        "uq.moments of a field": Job(partial(uq.moments, field, box), 0, TESTS),
        "uq.sobol_indices": Job(partial(uq.sobol_indices, model, box), 0, TESTS * d),
        "uq.active_subspace": Job(partial(uq.active_subspace, model, box), 0, TESTS * d),
        "uq.failure_probability": Job(
            partial(uq.failure_probability, model, box, above=float(y.max())), 0, 10 * TESTS
        ),
        "Learner.ask": Job(lambda: asked(adaptive.Learner(box)), 300),
        "Optimizer.ask": Job(lambda: asked(optimize.Optimizer(box)), 300),
        "Learner.save and load": Job(lambda: reloaded(adaptive.Learner(box)), 1),
        "Optimizer.save and load": Job(lambda: reloaded(optimize.Optimizer(box)), 1),
        "minimize, n runs": Job(
            partial(optimize.minimize, run, middle, bounds=box, max_evaluations=n), n
        ),
        "learn, ten runs": Job(partial(adaptive.learn, run, box, max_evaluations=10), 300),
        "learn_failure, ten runs": Job(
            partial(adaptive.learn_failure, run, box, float(y.max()), max_evaluations=10), 300
        ),
        "plot_slice": Job(partial(drawn, plots.plot_slice, model), 0, 200),
        "plot_surface": Job(partial(drawn, plots.plot_surface, model), 0, TESTS),
        "plot_leave_one_out": Job(partial(drawn, plots.plot_leave_one_out, model), 0, rows),
        "plot_submodels": Job(partial(drawn, plots.plot_submodels, ensemble), 0, 200),
        "plot_weights": Job(partial(drawn, plots.plot_weights, ensemble), 0, 200),
        "plot_field": Job(partial(drawn, plots.plot_field, field, test[0]), 0, 1),
    }


def resident(field: str) -> float:
    """In MiB."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measured(work: Callable[[], Any]) -> tuple[float, float]:
    """Its seconds, and by how many MiB it raises the peak memory."""
    Path("/proc/self/clear_refs").write_text("5")
    before, time = resident("VmRSS"), seconds(work, 1, warm_up=False)
    return seconds(work, 3, warm_up=False) if time < QUICK else time, resident("VmHWM") - before


def floors(rows: int) -> tuple[float, float]:
    """The seconds of one factorisation, and of one solve among many."""
    B = np.random.default_rng(0).normal(size=(TESTS, rows)).T  # in LAPACK's order
    factorising = partial(lapack.dpotrf, (B @ B.T).T, lower=1)
    solving = partial(blas.dtrsm, 1, factorising()[0], B, lower=1)
    return seconds(factorising), seconds(solving) / TESTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="which work to time")
    parser.add_argument("--sizes", nargs="+", default=list(SIZES))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    plt.switch_backend("Agg")
    ours, theirs = (
        seconds(
            partial(subprocess.run, [sys.executable, "-c", f"import {name}"], check=True), 1, False
        )
        for name in ("gpytorch_degp", "botorch")
    )
    print(f"Importing takes {ours:.1f} s, and BoTorch alone {theirs:.1f} s.")
    print("| Work | Size | ms | Floor, ms | Peak MiB |")
    for size in arguments.sizes:
        n, d = SIZES[size]
        factorising, solving = floors(n * (d + 1))
        with tempfile.TemporaryDirectory() as folder:
            for name, job in jobs(n, d, Path(folder)).items():
                if re.search(arguments.pattern, name):
                    time, memory = measured(job.work)
                    floor = job.factorisations * factorising + job.solves * solving
                    cells = f"{1e3 * time:.1f} | {1e3 * floor:.2f} | {memory:.0f}"
                    print(f"| {name} | {size} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
