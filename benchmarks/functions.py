"""Standard test functions on the unit cube, and designs to sample them with."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from scipy.stats import qmc
from torch import Tensor


def design(n: int, d: int, seed: int) -> Tensor:
    return torch.from_numpy(qmc.LatinHypercube(d=d, seed=seed).random(n))


def with_gradient(f: Callable[[Tensor], Tensor], X: Tensor) -> tuple[Tensor, Tensor]:
    y = f(X := X.detach().clone().requires_grad_())
    return y.detach(), torch.autograd.grad(y.sum(), X)[0]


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
        return with_gradient(self, unit)

    def design(self, n: int, seed: int) -> Tensor:
        return design(n, self.dim, seed)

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


def _robot_arm(x: Tensor) -> Tensor:
    headings, lengths = x[..., :4].cumsum(-1), x[..., 4:]
    return torch.polar(lengths, headings).sum(-1).abs()


def _ishigami(x: Tensor) -> Tensor:
    return x[..., 0].sin() * (1 + 0.1 * x[..., 2] ** 4) + 7 * x[..., 1].sin() ** 2


def _sobol_g(x: Tensor) -> Tensor:
    damping = x.new_tensor([0, 1, 4.5, 9, 99, 99])
    return (((4 * x - 2).abs() + damping) / (1 + damping)).prod(-1)


def _goldstein_price(x: Tensor) -> Tensor:
    u, v = x.unbind(-1)
    total, gap = u + v, 2 * u - 3 * v
    first = 1 + (total + 1) ** 2 * (19 - 14 * total + 3 * total**2)
    return first * (30 + gap**2 * (18 - 16 * gap + 3 * gap**2))


def _ridge(x: Tensor) -> Tensor:
    random = torch.randn(20, 2, dtype=x.dtype, generator=torch.Generator().manual_seed(1))
    a, b = (x @ torch.linalg.qr(random).Q.to(x)).unbind(-1)
    return (3 * a).sin() + a * b + (b / 2).exp()


def _corner_peak(x: Tensor) -> Tensor:
    return (1 + x @ x.new_tensor([0.9, 0.7, 0.5, 0.4, 0.3, 0.2])) ** -7


def _shock(x: Tensor) -> Tensor:
    return (25 * (x[..., 0] + x[..., 1] ** 2 / 2 - 0.7)).tanh() + x[..., 2]


def _max_stress(x: Tensor) -> Tensor:
    a, b, c, d = x.unbind(-1)
    return (1 / (0.3 + a) + b).maximum(2 * c**2 + d).maximum(1.2 + a * d)


def _friedman(x: Tensor) -> Tensor:
    a, b, c, d, e = x.unbind(-1)
    return 10 * (math.pi * a * b).sin() + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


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
    "Levy-6": Function(_levy, [(-10, 10)] * 6, 0),
    "Ackley-5": Function(_ackley, [(-32.768, 32.768)] * 5, 0),
    "Ackley-3": Function(_ackley, [(-32.768, 32.768)] * 3, 0),
    "Rosenbrock-4": Function(_rosenbrock, [(-2.048, 2.048)] * 4, 0),
    "Styblinski-Tang-4": Function(_styblinski_tang, [(-5, 5)] * 4, 4 * -39.16616570377141),
    "Rosenbrock-8": Function(_rosenbrock, [(-5, 10)] * 8, 0),
    "Styblinski-Tang-8": Function(_styblinski_tang, [(-5, 5)] * 8),
    "Robot arm": Function(_robot_arm, [(0, 2 * math.pi)] * 4 + [(0, 1)] * 4),
    "Ishigami": Function(_ishigami, [(-math.pi, math.pi)] * 3),
    "Sobol G": Function(_sobol_g, [(0, 1)] * 6),
    "Goldstein-Price": Function(_goldstein_price, [(-2, 2)] * 2),
    "Ridge": Function(_ridge, [(-1, 1)] * 20),
    "Corner peak": Function(_corner_peak, [(0, 1)] * 6),
    "Shock": Function(_shock, [(0, 1)] * 3),
    "Max stress": Function(_max_stress, [(0, 1)] * 4),
    "Friedman": Function(_friedman, [(0, 1)] * 5),
}


def errors(
    model: torch.nn.Module, X: Tensor, y: Tensor, with_noise: bool = True
) -> tuple[float, float]:
    """The RMSE at test points, and the share of them inside the 95% intervals."""
    posterior = model.posterior(X, observation_noise=with_noise)
    low, high = posterior.quantile(y.new_tensor([0.025, 0.975]))[..., 0]
    rmse = (posterior.mean[:, 0] - y).square().mean().sqrt()
    return float(rmse), float(((low <= y) & (y <= high)).double().mean())
