"""The local search on CUTEst problems from their standard starts, beside SciPy's methods."""

import argparse
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scipy.optimize
from numpy.typing import NDArray
from optiprofiler.problem_libs.s2mpj import s2mpj_load
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint
from scipy.stats import gmean
from threadpoolctl import threadpool_limits

from gpytorch_degp.optimize import minimize

from .descent import Enough

MAX_INPUTS, MAX_CONSTRAINTS, MAX_FILE = 20, 50, 20_000  # larger files hold slow tables of data
LIMIT, ACCURACY, SHARES = 500, 1e-6, 5
PEERS = {
    "unconstrained": ("BFGS", {"gtol": 1e-10}),
    "bounded": ("L-BFGS-B", {"ftol": 0, "gtol": 1e-10}),
    "constrained": ("SLSQP", {"ftol": 1e-14}),
}


class Run(NamedTuple):
    values: NDArray  # at each new point, with infinity where that is not feasible
    x: NDArray | None
    success: bool
    message: str
    seconds: float  # without the problem's own


def names(share: int) -> list[str]:
    """Every fifth, in the alphabet, of the small problems that have an objective."""
    folder = files("optiprofiler.problem_libs.s2mpj")
    table = pd.read_csv(str(folder / "probinfo_python.csv"))
    table = table.query(f"dim <= {MAX_INPUTS} & mcon <= {MAX_CONSTRAINTS} & isfeasibility == 0")
    sources = {name: folder / f"src/python_problems/{name}.py" for name in table.problem_name}
    return sorted(k for k, path in sources.items() if len(path.read_bytes()) < MAX_FILE)[
        share::SHARES
    ]


class Case:
    """A problem as SciPy takes it, which records each new point."""

    def __init__(self, name: str) -> None:
        self.problem = p = s2mpj_load(name)
        self.x0, self.bounds = np.clip(p.x0, p.xl, p.xu), Bounds(p.xl, p.xu)
        kinds = [
            (p.m_linear_eq, lambda: LinearConstraint(p.aeq, p.beq, p.beq)),
            (p.m_linear_ub, lambda: LinearConstraint(p.aub, ub=p.bub)),
            (p.m_nonlinear_eq, lambda: NonlinearConstraint(*self._timed(p.ceq, p.jceq, 0))),
            (p.m_nonlinear_ub, lambda: NonlinearConstraint(*self._timed(p.cub, p.jcub, -np.inf))),
        ]
        self.constraints = [make() for count, make in kinds if count]
        bounded = np.isfinite([p.xl, p.xu]).any()
        self.kind = "constrained" if self.constraints else "bounded" if bounded else "unconstrained"
        self.own_seconds = 0.0

    def run(self, method: str, x0: NDArray | None = None) -> Run:
        @cache
        def counted(key: bytes) -> tuple[float, NDArray]:
            if len(values) == LIMIT and method != "ours":
                raise Enough
            x, start = np.frombuffer(key).copy(), time.process_time()
            value, slope = self.problem.fun(x), self.problem.grad(x)
            values.append(value if self.problem.maxcv(x) <= ACCURACY and value == value else np.inf)
            self.own_seconds += time.process_time() - start
            return value, slope

        def fun(x: NDArray) -> tuple[float, NDArray]:
            value, slope = counted(x.tobytes())
            return value, slope.copy()

        values: list[float] = []
        x0, start = self.x0 if x0 is None else x0, time.process_time() - self.own_seconds
        given: dict[str, Any] = {"bounds": self.bounds, "constraints": self.constraints}
        try:
            if method == "ours":
                options = {"search": "local", "max_evaluations": LIMIT, "progress": False}
                result = minimize(fun, x0, **options, **given)
            else:
                peer, options = PEERS[self.kind]
                given = {} if peer == "BFGS" else given
                options = options | {"maxiter": LIMIT}
                result = scipy.optimize.minimize(fun, x0, (), peer, True, options=options, **given)
            outcome = result.x, bool(result.success), result.message
        except Enough:
            outcome = None, False, "The evaluations are used up."
        return Run(np.array(values), *outcome, time.process_time() - self.own_seconds - start)

    def is_false(self, run: Run) -> bool:
        """Whether a success is not feasible, or SciPy finds a lower point from there."""
        if not run.success:
            return False
        value = self.problem.fun(run.x)
        lower = self.run("peer", run.x).values.min() < value - 100 * ACCURACY * max(1, abs(value))
        return bool(lower or self.problem.maxcv(run.x) > ACCURACY)

    def _timed(self, fun: Any, jac: Any, lower: float) -> tuple:
        def timed(function: Any) -> Any:
            def call(x: NDArray) -> NDArray:
                start, found = time.process_time(), function(x)
                self.own_seconds += time.process_time() - start
                return found

            return call

        return timed(fun), lower, 0, timed(jac)


def evaluations_to_solve(*runs: Run) -> list[float]:
    """To within 1e-6 of the lowest value that any found, or of its size if that is over 1."""
    best = min(run.values.min(initial=np.inf) for run in runs)
    target = best + ACCURACY * max(1, abs(best)) if np.isfinite(best) else -np.inf
    hits = [np.flatnonzero(run.values <= target) for run in runs]
    return [each[0] + 1 if len(each) else np.inf for each in hits]


def compared(name: str) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        case = Case(name)
        ours, peer = case.run("ours"), case.run("peer")
        row = {"name": name, "kind": case.kind, "false": case.is_false(ours)}
    row |= dict(zip(("ours", "peer"), evaluations_to_solve(ours, peer), strict=True))
    return row | {"success": ours.success, "used": len(ours.values), "seconds": ours.seconds}


def summarise(table: pd.DataFrame) -> None:
    print("| Problems | Count | Solved | By SciPy | Evaluations over SciPy's | Successes | False |")
    for kind, part in [*table.groupby("kind"), ("all", table)]:
        ours, peer = np.isfinite(part.ours), np.isfinite(part.peer)
        ratio = gmean((part.ours / part.peer)[ours & peer])
        counts = f"{len(part)} | {ours.sum()} | {peer.sum()} | {ratio:.2f}"
        print(f"| {kind} | {counts} | {part.success.sum()} | {part['false'].sum()} |")
    print(f"A step takes {1e3 * (table.seconds / table.used).median():.0f} ms, as the median.")


def plot_profile(table: pd.DataFrame, path: Path) -> None:
    """Dolan and Moré's: the share that each solves within a factor of the fewest evaluations."""
    figure, ax = plt.subplots(figsize=(5, 3.2), layout="constrained")
    factors, fewest = np.geomspace(1, 16, 200), table[["ours", "peer"]].min(axis=1)
    for column, label in ("ours", "minimize"), ("peer", "BFGS, L-BFGS-B or SLSQP"):
        shares = [(table[column] / fewest <= factor).mean() for factor in factors]
        ax.plot(factors, shares, label=label)
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set(xlabel="evaluations, over the fewest", ylabel="share of problems solved", ylim=(0, 1))
    ax.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*")
    parser.add_argument("--shares", type=int, nargs="+", default=[3, 4], help="from 0 to 4")
    parser.add_argument("--plot", type=Path, default=Path("profile.png"))
    arguments = parser.parse_args()
    chosen = arguments.problems or [name for share in arguments.shares for name in names(share)]
    with ProcessPoolExecutor() as pool:
        table = pd.DataFrame(pool.map(compared, chosen))
    print(table.to_string(float_format="{:.3g}".format))
    summarise(table)
    plot_profile(table, arguments.plot)


if __name__ == "__main__":
    main()
