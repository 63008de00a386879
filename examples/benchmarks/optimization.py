"""Bayesian optimisation with DEKLSurrogate, SingleTaskGP and no model. Finished runs are skipped."""

import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.model import Model
from botorch.models.transforms import Normalize
from gpytorch.mlls import ExactMarginalLogLikelihood
from matplotlib.figure import Figure
from scipy.stats import norm
from torch import Tensor

from examples.benchmarks.search_problems import PROBLEMS, Screen
from examples.results_file import ResultsFile, grid, make_parser, save_figure, save_table
from gpytorch_dekl.botorch import fit_surrogate

NUM_INITIAL, REFIT_EVERY = 10, 5
# A screen's intervals of this level are checked on the whole table, after this many experiments.
LEVEL, CHECKED_AFTER = 0.9, 30
METHODS = OURS, EXACT, BLIND = "DEKLSurrogate", "SingleTaskGP", "No model"


def fit_gp(X: Tensor, Y: Tensor, *, bounds: Tensor, start: Model | None = None) -> Model:
    """Fit BoTorch's default model, perhaps from the hyperparameters of an earlier one."""
    parts = {} if start is None else {name: getattr(start, name) for name in ("covar_module", "likelihood")}
    gp = SingleTaskGP(X, Y, input_transform=Normalize(X.size(-1), bounds=bounds), **parts)
    return fit_gpytorch_mll(ExactMarginalLogLikelihood(gp.likelihood, gp)).model


@torch.no_grad()
def coverage(model: Model, screen: Screen) -> float:
    posterior = model.posterior(screen.X[:, None], observation_noise=True)
    scores = (posterior.mean[:, 0] - screen.Y) / posterior.variance[:, 0].sqrt()
    return (scores.abs() <= norm.ppf((1 + LEVEL) / 2)).double().mean().item()


def search(problem: str, method: str, seed: int, budget: int) -> dict:
    """Return the processor time, a screen's coverage, and the regret after each evaluation."""
    problem, start, covered = PROBLEMS[problem](method == EXACT), time.process_time(), torch.nan
    X, Y = problem.blind(budget if method == BLIND else NUM_INITIAL, seed)
    while len(Y) < budget:
        if (len(Y) - NUM_INITIAL) % REFIT_EVERY == 0:
            fit = fit_gp if method == EXACT else partial(fit_surrogate, cat_dims=problem.cat_dims)
            model = fit(X, Y, bounds=problem.bounds)
        if len(Y) == CHECKED_AFTER and isinstance(problem, Screen):
            covered = coverage(model, problem)
        new_X, new_Y = problem.choose(LogExpectedImprovement(model, best_f=Y.max()))
        X, Y = torch.cat([X, new_X]), torch.cat([Y, new_Y])
        model = model.condition_on_observations(new_X, new_Y)
    regret = " ".join(f"{value:.4g}" for value in problem.optimum - Y[:, 0].cummax(0).values)
    return {"seconds": time.process_time() - start, "coverage": covered, "regret": regret}


def report(runs: pd.DataFrame, folder: Path) -> None:
    figure, rows = Figure(figsize=(14, 6.5), layout="constrained"), []
    for place, name in enumerate(name for name in PROBLEMS if name in set(runs["problem"])):
        ax = figure.add_subplot(2, 4, place + 1)
        for method in METHODS:
            own = runs[(runs["problem"] == name) & (runs["method"] == method)]
            regrets = own["regret"].str.split(expand=True).astype(float)
            mean, error, steps = regrets.mean(), regrets.sem(), regrets.columns + 1
            ax.plot(steps, mean, label=method)
            ax.fill_between(steps, mean - error, mean + error, alpha=0.2)
            row = {"problem": name, "method": method, "Final regret": as_text(mean.iloc[-1], 3)}
            row["Standard error"], row["seconds"] = as_text(error.iloc[-1], 2), f"{own['seconds'].mean():.0f}"
            row["90% coverage"] = f"{own['coverage'].mean():.0%}" if own["coverage"].notna().any() else ""
            rows.append(row)
        ax.set(title=name, xlabel="Evaluations", ylabel="Regret", yscale="log" if name == "Branin" else "linear")
    figure.axes[0].legend()
    save_figure(figure, folder / "regret.png")
    save_table(pd.DataFrame(rows), folder / "regret.md")


def as_text(value: float, digits: int) -> str:
    return np.format_float_positional(value, digits, fractional=False, trim="-")


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, "build/benchmarks", device=False)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS), help="problems")
    parser.add_argument("--seeds", type=int, default=10, help="repeats of each search")
    parser.add_argument("--budget", type=int, default=40, help="evaluations in a search")
    args = parser.parse_args(argv)
    fit_surrogate(torch.rand(3, 1), torch.rand(3, 1), num_steps=1)  # Keeps first calls out of the times.
    results, jobs = (
        ResultsFile(args.output / "regret.csv"),
        grid(problem=args.problems, seed=range(args.seeds), method=METHODS),
    )
    report(results.complete(jobs, partial(search, budget=args.budget), budget=args.budget), args.output)


if __name__ == "__main__":
    main()
