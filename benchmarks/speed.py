"""Time and memory against GPyTorch's `RBFKernelGrad` model. A step is one loss and gradient."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from botorch.acquisition import qKnowledgeGradient
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood
from scipy.linalg import lapack

from gpytorch_degp import (
    DerivativeGP,
    Directional,
    MultiSubmodel,
    Partial,
    fit,
    gradient,
    hessian,
    observe,
)

from .functions import FUNCTIONS
from .measuring import in_new_process, peak_bytes, seconds
from .peer import PeerGP

SIZES = [("OTL", 30), ("Borehole", 80), ("Morris", 100), ("Morris", 200)]
MORRIS = FUNCTIONS["Morris"]


def step_of(model: torch.nn.Module) -> Callable[[], None]:
    return lambda: model.loss().backward()


def model_of(name: str, n: int, device: str, **options: object) -> DerivativeGP:
    X, y, G = FUNCTIONS[name].sample(n, 1000, device)
    return DerivativeGP(X, y, grad=G, **{"warp": None, **options})


def step_memory(name: str, n: int, device: str, peer: bool) -> int:
    """The growth in peak memory over two steps, once a tiny one has loaded the libraries."""
    steps = [
        PeerGP(*FUNCTIONS[name].sample(size, 1000, device)).step
        if peer
        else step_of(model_of(name, size, device))
        for size in (3, n)
    ]
    steps[0]()
    before = peak_bytes(device)
    steps[1](), steps[1]()
    return peak_bytes(device) - before


def steps(device: str) -> None:
    print("| n | d | Step, ms | Peer, ms | Times faster | Peak MiB | N×N matrices | Peer, MiB |")
    for name, n in SIZES:
        d = FUNCTIONS[name].dim
        ours = seconds(step_of(model_of(name, n, device)))
        peer = seconds(PeerGP(*FUNCTIONS[name].sample(n, 1000, device)).step, 3)
        memory = [in_new_process(step_memory, name, n, device, p) for p in (False, True)]
        print(
            f"| {n} | {d} | {1e3 * ours:.0f} | {1e3 * peer:.0f} | {peer / ours:.1f} "
            f"| {memory[0] / 2**20:.0f} | {memory[0] / (8 * (n * (d + 1)) ** 2):.1f} "
            f"| {memory[1] / 2**20:.0f} |",
            flush=True,
        )
    if device != "cpu":
        print(f"Step at n = 1,000: {seconds(step_of(model_of('Morris', 1000, device))):.2f} s")


def lapack_seconds(size: int) -> float:
    A = torch.randn(size, size, dtype=torch.float64)
    K = (A @ A.mT + size * torch.eye(size)).numpy().T
    return seconds(lambda: lapack.dpotri(lapack.dpotrf(K, lower=1)[0], lower=1, overwrite_c=1))


def report(work: str, ours: float, reference: str, theirs: float) -> None:
    print(
        f"| {work} | {1e3 * ours:.2f} | {reference} | {1e3 * theirs:.2f} | {ours / theirs:.3g} |",
        flush=True,
    )


def morris(device: str) -> None:
    print("| Work | ms | Reference | ms | Ratio |")
    X, y, G = MORRIS.sample(100, 1000, device)
    model, peer = model_of("Morris", 100, device), PeerGP(X, y, G)
    step, peer_step = seconds(step_of(model)), seconds(peer.step, 3)
    report("Step", step, "peer step", peer_step)
    report("Step", step, "LAPACK potrf + potri, CPU", lapack_seconds(2100))
    report(
        "Step, 10 groups", seconds(step_of(MultiSubmodel(model, 10)), 20), "peer step", peer_step
    )
    for name, options in (
        ("a given RBF", {"covar_module": ScaleKernel(RBFKernel(ard_num_dims=20))}),
        ("defaults", {}),
    ):
        fresh = DerivativeGP(X, y, grad=G, **options)
        time = seconds(partial(fit, fresh, progress=False), 1, warm_up=False)
        report(f"Whole fit, {name}", time, "peer step", peer_step)

    X_test = MORRIS.design(250, 99).to(device)

    def predict(points: torch.Tensor, operators: list | None = None) -> object:
        posterior = model.posterior(points, operators=operators)
        return posterior.mean, posterior.variance

    theirs = seconds(partial(peer.predict, X_test), 3)
    every = partial(predict, X_test, [Partial(), *gradient(20)])
    report("Mean and variance of 250 values and gradients", seconds(every), "peer", theirs)
    report("The same of the values alone", seconds(partial(predict, X_test)), "peer", theirs)

    nine = observe(MORRIS, X[:9], [*gradient(20), *hessian(20)])  # 2,079 rows
    rays = [Directional(ray) for ray in torch.randn(20, 100, 20, dtype=X.dtype, device=device)]
    for work, data in ("full Hessians", nine), ("per-point rays", observe(MORRIS, X, rays)):
        other = DerivativeGP(data[0].X, MORRIS(data[0].X), derivatives=data, warp=None)
        report(f"Step, {work}", seconds(step_of(other)), "gradient step", step)

    few, many = (MORRIS.design(count, 99).to(device) for count in (10_000, 100_000))
    times = [seconds(partial(predict, points), 1) for points in (few, many)]
    report("Prediction at 100,000 points", times[1], "10,000 points", times[0])


def prediction_memory(count: int, device: str) -> int:
    model, X = model_of("Morris", 100, device), MORRIS.design(count, 99).to(device)
    assert model.posterior(X).variance.min() > 0
    return peak_bytes(device)


def prediction(device: str) -> None:
    for count in 10_000, 100_000:
        peak = in_new_process(prediction_memory, count, device)
        print(f"Peak memory, predicting {count:,} points: {peak / 2**20:.0f} MiB")


def knowledge_gradient(device: str) -> None:
    def backward(acquisition: qKnowledgeGradient, X: torch.Tensor) -> None:
        acquisition(X).sum().backward()

    function = FUNCTIONS["Rosenbrock-4"]
    X, y, _ = function.sample(300, 0, device)
    models = model_of("Rosenbrock-4", 60, device), SingleTaskGP(X, y[:, None])
    for restarts in 1, 10:
        candidates = torch.rand(restarts, 17, 4, dtype=X.dtype, device=device, requires_grad=True)
        ours, theirs = (
            seconds(partial(backward, qKnowledgeGradient(m, 16), candidates), 9) for m in models
        )
        report(f"qKG and gradient, {restarts} candidates", ours, "`SingleTaskGP`", theirs)


def refits(device: str) -> None:
    """One more point: the median over nine designs, each with its models already built."""
    for name, n in ("Branin", 10), ("Branin", 20), ("Hartmann-6", 30):
        times = []
        for seed in range(9):
            X, y, G = FUNCTIONS[name].sample(n + 1, seed, device)
            earlier, model = (DerivativeGP(X[:k], y[:k], grad=G[:k]) for k in (n, n + 1))
            fit(earlier, progress=False)
            peer = SingleTaskGP(X, y[:, None])
            works = (
                partial(fit, model, start_from=earlier, progress=False),
                partial(fit_gpytorch_mll, ExactMarginalLogLikelihood(peer.likelihood, peer)),
            )
            times.append([seconds(work, 1, warm_up=False) for work in works])
        ours, theirs = torch.tensor(times).median(0).values.tolist()
        report(f"Refit, {name} with {n} points", ours, "`SingleTaskGP`", theirs)


def one_point(device: str) -> None:
    for name, n in ("Branin", 20), ("Borehole", 16), ("Hartmann-6", 30):
        X, y, G = FUNCTIONS[name].sample(n, 0, device)
        model, peer = DerivativeGP(X, y, grad=G), SingleTaskGP(X, y[:, None])
        fit(model, progress=False)
        point, operators = X.mean(0, keepdim=True), [Partial(), *gradient(X.shape[1])]
        ours = seconds(partial(model.predict, point[0].cpu().numpy(), operators), 500)
        with torch.no_grad():
            theirs = seconds(lambda peer=peer, point=point: peer.posterior(point).mean, 500)
        report(f"One value and gradient, {name}", ours, "`SingleTaskGP`'s mean", theirs)


PARTS = {
    part.__name__: part
    for part in (steps, morris, refits, one_point, knowledge_gradient, prediction)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](arguments.device)
