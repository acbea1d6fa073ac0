"""A step, a fit, a prediction and minibatches on one device, beside GPyTorch there and the CPU."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gpytorch_degp import DerivativeGP, Partial, fit, gradient

from . import variational
from .functions import FUNCTIONS
from .measuring import seconds, timed
from .peer import PeerGP

MORRIS = FUNCTIONS["Morris"]
PEER_STEPS = 50  # of Adam, as in GPyTorch's tutorial on derivatives
Times = dict[str, float]


def ours(X: Tensor, y: Tensor, G: Tensor, test: Tensor) -> Times:
    def predict() -> object:
        posterior = plain.posterior(test, operators=[Partial(), *gradient(MORRIS.dim)])
        return posterior.mean, posterior.variance

    plain = DerivativeGP(X, y, grad=G, warp=None)
    return {
        "Step": seconds(lambda: plain.loss().backward(), 3),
        "Prediction": seconds(predict, 3),
        "Fit": timed(partial(fit, DerivativeGP(X, y, grad=G), progress=False))[1],
    }


def peer(X: Tensor, y: Tensor, G: Tensor, test: Tensor) -> Times:
    def train() -> None:
        optimiser = torch.optim.Adam(model.parameters(), 0.1)
        for _ in range(PEER_STEPS):
            model.step()
            optimiser.step()

    model = PeerGP(X, y, G)
    return {
        "Step": seconds(model.step, 3),
        "Prediction": seconds(partial(model.predict, test), 3),
        "Fit": timed(train)[1],
    }


def exact(method: Callable[..., Times], n: int, device: str) -> Times:
    return method(*MORRIS.sample(n, 1000, device), MORRIS.design(250, 99).to(device))


def on_minibatches(method: Callable[..., variational.Result], time: float, device: str) -> str:
    """The error after so many seconds, and the number of steps."""
    torch.manual_seed(0)
    parts = *MORRIS.sample(40_000, 0, device), *MORRIS.sample(2000, 99, device)[:2]
    *given, truth = (part.float() for part in parts)
    options = argparse.Namespace(seconds=time, rate=0.02, inducing=None, natural=False)
    mean, *_, steps = method(*given, options)
    return f"{(mean - truth).square().mean().sqrt() / truth.std():.3f} in {steps} steps"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--points", type=int, nargs="+", default=[100, 300])
    parser.add_argument("--seconds", type=float, default=15, help="of training on minibatches")
    arguments = parser.parse_args()
    device = arguments.device
    exact(ours, 5, device)  # a device loads its libraries at their first use
    print(f"| Work | On {device} | GPyTorch on {device} | On the CPU |")
    for n in arguments.points:
        columns = exact(ours, n, device), exact(peer, n, device), exact(ours, n, "cpu")
        for work in columns[0]:
            cells = " | ".join(f"{column[work]:.3g} s" for column in columns)
            print(f"| {work}, {n * (MORRIS.dim + 1):,} rows | {cells} |", flush=True)
    runs = (variational.ours, device), (variational.peer, device), (variational.ours, "cpu")
    cells = " | ".join(on_minibatches(method, arguments.seconds, on) for method, on in runs)
    print(f"| Error after {arguments.seconds:g} s of minibatches | {cells} |")


if __name__ == "__main__":
    main()
