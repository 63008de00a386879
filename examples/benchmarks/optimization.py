"""Bayesian optimisation with DEKLSurrogate, SingleTaskGP and no model. Finished runs are skipped."""

import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import pandas as pd
import torch
from botorch import test_functions
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.model import Model
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.utils.sampling import draw_sobol_samples
from gpytorch.mlls import ExactMarginalLogLikelihood
from matplotlib.figure import Figure
from torch import Tensor
from tqdm.auto import tqdm

from examples.datasets import load_uci
from examples.results_file import ResultsFile, make_parser, save_figure, save_table
from gpytorch_dekl.botorch import fit_surrogate

NUM_INITIAL, REFIT_EVERY = 10, 5


@dataclass
class Continuous:
    """Maximise one of BoTorch's test functions in its box."""

    function: test_functions.SyntheticTestFunction

    def __post_init__(self) -> None:
        self.bounds, self.optimum = self.function.bounds, self.function.optimal_value

    def blind(self, count: int, seed: int) -> tuple[Tensor, Tensor]:
        X = draw_sobol_samples(self.bounds, count, q=1, seed=seed)[:, 0]
        return X, self.function(X)[:, None]

    def choose(self, acquisition: LogExpectedImprovement) -> tuple[Tensor, Tensor]:
        options = {"options": {"maxiter": 20}, "retry_on_optimization_warning": False}
        X, _ = optimize_acqf(acquisition, self.bounds, q=1, num_restarts=4, raw_samples=256, **options)
        return X, self.function(X)[:, None]


class Mixtures:
    """Find the strongest of the Concrete rows. No row is tested twice."""

    def __init__(self) -> None:
        self.X, strength = load_uci("concrete")
        self.Y, self.bounds, self.optimum = strength[:, None], torch.stack(self.X.aminmax(dim=0)), strength.max().item()

    def blind(self, count: int, seed: int) -> tuple[Tensor, Tensor]:
        order = torch.randperm(len(self.X), generator=torch.Generator().manual_seed(seed))
        self.untested = order[count:]
        return self.X[order[:count]], self.Y[order[:count]]

    @torch.no_grad()
    def choose(self, acquisition: LogExpectedImprovement) -> tuple[Tensor, Tensor]:
        row = self.untested[acquisition(self.X[self.untested, None]).argmax(0, keepdim=True)]
        self.untested = self.untested[self.untested != row]
        return self.X[row], self.Y[row]


PROBLEMS = {
    "Branin": lambda: Continuous(test_functions.Branin(negate=True)),
    "Hartmann-6": lambda: Continuous(test_functions.Hartmann(negate=True)),
    "Levy-20": lambda: Continuous(test_functions.Levy(dim=20, negate=True)),
    # In its usual box, Levy's optimum is near the centre. Here it is a fifth of the way in from a corner.
    "Levy-20, off centre": lambda: Continuous(test_functions.Levy(20, negate=True, bounds=[(-3, 17), (-15, 5)] * 10)),
    "Styblinski-Tang-20": lambda: Continuous(test_functions.StyblinskiTang(dim=20, negate=True)),
    "Concrete": Mixtures,
}


def fit_gp(X: Tensor, Y: Tensor, *, bounds: Tensor) -> Model:
    gp = SingleTaskGP(X, Y, input_transform=Normalize(X.size(-1), bounds=bounds))
    return fit_gpytorch_mll(ExactMarginalLogLikelihood(gp.likelihood, gp)).model


METHODS = {"DEKLSurrogate": fit_surrogate, "SingleTaskGP": fit_gp, "No model": None}


def search(name: str, method: str, seed: int, budget: int) -> dict:
    """Return the processor time, and the regret after each evaluation."""
    torch.manual_seed(seed)
    problem, start = PROBLEMS[name](), time.process_time()
    X, Y = problem.blind(NUM_INITIAL if METHODS[method] else budget, seed)
    while len(Y) < budget:
        if (len(Y) - NUM_INITIAL) % REFIT_EVERY == 0:
            model = METHODS[method](X, Y, bounds=problem.bounds)
        new_X, new_Y = problem.choose(LogExpectedImprovement(model, best_f=Y.max()))
        X, Y = torch.cat([X, new_X]), torch.cat([Y, new_Y])
        model = model.condition_on_observations(new_X, new_Y)
    regret = " ".join(f"{value:.4g}" for value in problem.optimum - Y[:, 0].cummax(0).values)
    return {"seconds": time.process_time() - start, "regret": regret}


def report(runs: pd.DataFrame, folder: Path) -> None:
    figure, rows = Figure(figsize=(12, 6.5), layout="constrained"), []
    for place, (name, own) in enumerate(runs.groupby("problem", sort=False)):
        ax, final, cells = figure.add_subplot(2, 3, place + 1), {}, {}
        for method, group in own.groupby("method", sort=False):
            regrets = group["regret"].str.split(expand=True).astype(float)
            mean, error, steps = regrets.mean(), regrets.sem(), regrets.columns + 1
            ax.plot(steps, mean, label=method)
            ax.fill_between(steps, mean - error, mean + error, alpha=0.2)
            final[method], cells[method] = mean.iloc[-1], f"{mean.iloc[-1]:.3g} ± {error.iloc[-1]:.2g}"
        ax.set(title=name, xlabel="Evaluations", ylabel="Regret", yscale="log" if name == "Branin" else "linear")
        seconds = own.groupby("method")["seconds"].mean()
        cells["DEKL / no model"] = f"{final['DEKLSurrogate'] / final['No model']:.2f}"
        cells["Seconds, DEKL and GP"] = f"{seconds['DEKLSurrogate']:.0f} and {seconds['SingleTaskGP']:.0f}"
        rows.append({"problem": name, **cells})
    figure.axes[0].legend()
    save_figure(figure, folder / "regret.png")
    save_table(pd.DataFrame(rows), folder / "regret.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, "build/benchmarks", device=False)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS), help="problems")
    parser.add_argument("--seeds", type=int, default=5, help="repeats of each search")
    parser.add_argument("--budget", type=int, default=40, help="evaluations in a search")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    results, settings = ResultsFile(args.output / "regret.csv"), {"budget": args.budget}
    fit_surrogate(torch.rand(3, 1), torch.rand(3, 1), num_steps=1)  # Keeps first calls out of the times.
    for name, seed, method in tqdm(list(product(args.problems, range(args.seeds), METHODS)), unit="run"):
        if not results.find(settings, **(key := {"problem": name, "method": method, "seed": seed})):
            results.append([key | settings | search(name, method, seed, args.budget)])
    report(pd.DataFrame(results.find()), args.output)


if __name__ == "__main__":
    main()
