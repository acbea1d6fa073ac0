"""Standard test functions on the unit cube, and designs to sample them with."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from scipy.stats import qmc
from torch import Tensor


@dataclass
class Function:
    formula: Callable[[Tensor], Tensor]
    box: list[tuple[float, float]]
    minimum: float = math.nan

    @property
    def dim(self) -> int:
        return len(self.box)

    def __call__(self, unit: Tensor) -> Tensor:
        lower, upper = unit.new_tensor(self.box).mT
        return self.formula(lower + (upper - lower) * unit)

    def with_gradient(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        x = unit.detach().clone().requires_grad_()
        y = self(x)
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    def design(self, n: int, seed: int) -> Tensor:
        return torch.from_numpy(qmc.LatinHypercube(d=self.dim, seed=seed).random(n))

    def sample(self, n: int, seed: int, device: str = "cpu") -> tuple[Tensor, Tensor, Tensor]:
        """Points, values and gradients."""
        X = self.design(n, seed).to(device)
        return X, *self.with_gradient(X)


def _borehole(x: Tensor) -> Tensor:
    rw, r, Tu, Hu, Tl, Hl, L, Kw = x.unbind(-1)
    g = (r / rw).log()
    return 2 * math.pi * Tu * (Hu - Hl) / (g * (1 + Tu / Tl) + 2 * L * Tu / (rw**2 * Kw))


def _otl(x: Tensor) -> Tensor:
    Rb1, Rb2, Rf, Rc1, Rc2, beta = x.unbind(-1)
    b = beta * (Rc2 + 9)
    return ((12 * Rb2 / (Rb1 + Rb2) + 0.74) * b + 11.35 * Rf + 0.74 * Rf * b / Rc1) / (b + Rf)


def _morris(x: Tensor) -> Tensor:
    i = torch.arange(1, 21, device=x.device)
    w = torch.where((i == 3) | (i == 5) | (i == 7), 2.2 * x / (x + 0.1), 2 * x) - 1
    a = torch.where(i <= 10, 20, (-1) ** i).to(x)
    b = torch.where(i <= 6, -15, (-1) ** (i[:, None] + i)).triu(1).to(x)
    triples = w[..., torch.combinations(i[:5] - 1, 3)].prod(-1).sum(-1)
    return w @ a + (w @ b * w).sum(-1) + 10 * triples + 5 * w[..., :4].prod(-1)


def _branin(x: Tensor) -> Tensor:
    u, v = x.unbind(-1)
    valley = v - 5.1 * u**2 / (4 * math.pi**2) + 5 * u / math.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * u.cos() + 10


def _hartmann(x: Tensor) -> Tensor:
    from botorch.test_functions import Hartmann

    return Hartmann(6).to(x).evaluate_true(x)


def _levy(x: Tensor) -> Tensor:
    w = 1 + (x - 1) / 4
    inner, last = w[..., :-1], w[..., -1]
    middle = ((inner - 1) ** 2 * (1 + 10 * (math.pi * inner + 1).sin() ** 2)).sum(-1)
    ends = (math.pi * w[..., 0]).sin() ** 2 + (last - 1) ** 2 * (
        1 + (2 * math.pi * last).sin() ** 2
    )
    return middle + ends


def _ackley(x: Tensor) -> Tensor:
    bowl = -20 * (-0.2 * x.square().mean(-1).sqrt()).exp()
    return bowl - (2 * math.pi * x).cos().mean(-1).exp() + 20 + math.e


def _rosenbrock(x: Tensor) -> Tensor:
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (x[..., :-1] - 1) ** 2).sum(-1)


def _styblinski_tang(x: Tensor) -> Tensor:
    return (x**4 - 16 * x**2 + 5 * x).sum(-1) / 2


FUNCTIONS = {
    "OTL": Function(_otl, [(50, 150), (25, 70), (0.5, 3), (1.2, 2.5), (0.25, 1.2), (50, 300)]),
    "Borehole": Function(
        _borehole,
        [
            *[(0.05, 0.15), (100, 50000), (63070, 115600), (990, 1110)],
            *[(63.1, 116), (700, 820), (1120, 1680), (9855, 12045)],
        ],
    ),
    "Morris": Function(_morris, [(0, 1)] * 20),
    "Branin": Function(_branin, [(-5, 10), (0, 15)], 5 / (4 * math.pi)),
    "Hartmann-6": Function(_hartmann, [(0, 1)] * 6, -3.3223680114155147),
    "Levy-4": Function(_levy, [(-10, 10)] * 4, 0),
    "Ackley-3": Function(_ackley, [(-32.768, 32.768)] * 3, 0),
    "Rosenbrock-4": Function(_rosenbrock, [(-2.048, 2.048)] * 4, 0),
    "Styblinski-Tang-4": Function(_styblinski_tang, [(-5, 5)] * 4, 4 * -39.16616570377141),
}


def errors(model: torch.nn.Module, X: Tensor, y: Tensor) -> tuple[float, float]:
    """The RMSE at test points, and the share of them inside the 95% intervals."""
    posterior = model.posterior(X, observation_noise=True)
    error = posterior.mean[:, 0] - y
    covered = error.abs() <= 1.96 * posterior.variance[:, 0].sqrt()
    return float(error.square().mean().sqrt()), float(covered.double().mean())
