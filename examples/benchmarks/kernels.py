"""refine with a kernel of the user's, beside GPyTorch's exact GP and SVGP with the same one. Finished runs are skipped.

It also times condition under a softmax, beside refining again.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gpytorch
import pandas as pd
import torch
from gpytorch.kernels import Kernel, MaternKernel, PeriodicKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood, VariationalELBO
from torch import Tensor, nn

from examples.benchmarks.runs import make_benchmark_parser
from examples.datasets import load_bike_series
from examples.metrics import FORMATS
from examples.results_file import ResultsFile, grid, mean_table, save_table
from examples.sentences import banking_questions, embed
from examples.stock_dkl import SparseGP
from examples.tables import load_table
from gpytorch_dekl import DEKL, CategoricalLikelihood, MLPEnsemble, evaluate, fit, refine

Rows = tuple[Tensor, Tensor]
Fitted = tuple[nn.Module, GaussianLikelihood]
WEEK, NUM_INDUCING = 168, 512
# This study has too many rows for the exact GP, and is the only one whose times matter.
LARGE = "California, all"


class Problem(NamedTuple):
    """Rows with standardised targets, a new kernel for each method, and whether a network trains before refine."""

    train: Rows
    test: Rows
    kernel: Callable[[], Kernel]
    has_network: bool = True


class Tanimoto(Kernel):
    """The bits that two fingerprints share, over the bits that either has."""

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: object) -> Tensor:
        if diag:
            shared, total = (x1 * x2).sum(-1), (x1 + x2).sum(-1)
        else:
            shared, total = x1 @ x2.mT, x1.sum(-1)[..., None] + x2.sum(-1)[..., None, :]
        return shared / (total - shared)


def standardized(x: Tensor, y: Tensor, is_train: Tensor, is_test: Tensor) -> tuple[Rows, Rows]:
    y = (y - y[is_train].mean()) / y[is_train].std()
    return (x[is_train], y[is_train]), (x[is_test], y[is_test])


def at_random(x: Tensor, y: Tensor, num_train: int, num_test: int) -> tuple[Rows, Rows]:
    order = torch.randperm(len(y))
    return standardized(x, y, order[:num_train], order[num_train : num_train + num_test])


def rentals(seed: int) -> Problem:
    """The logarithm of four weeks' hires, and of the next week's. Each seed starts 17 weeks later."""
    hours, hires = load_bike_series()
    hours = hours - WEEK * (10 + 17 * seed)

    def periodic(period: int) -> Kernel:
        kernel = PeriodicKernel()
        kernel.period_length = period
        kernel.raw_period_length.requires_grad_(False)
        return kernel

    def kernel() -> Kernel:
        weather = MaternKernel(nu=0.5)
        weather.lengthscale = 24
        return ScaleKernel(periodic(24)) + ScaleKernel(periodic(24) * periodic(WEEK)) + ScaleKernel(weather)

    week = hours[:, 0] // WEEK
    return Problem(*standardized(hours, hires.log(), (week >= 0) & (week < 4), week == 4), kernel)


def fingerprints(smiles: pd.Series) -> Tensor:
    """Return Morgan fingerprints of radius 2, in 1,024 bits."""
    from rdkit import Chem
    from rdkit.Chem.rdFingerprintGenerator import GetMorganGenerator

    generator = GetMorganGenerator(radius=2, fpSize=1024)
    return torch.stack([torch.tensor(generator.GetFingerprintAsNumPy(Chem.MolFromSmiles(s))) for s in smiles]).float()


def molecules(name: str, seed: int) -> Problem:
    table, target = load_table(name)
    x, y = fingerprints(table["smiles"]), torch.tensor(target.to_numpy()).float()
    return Problem(*at_random(x, y, round(0.8 * len(y)), len(y)), lambda: ScaleKernel(Tanimoto()), has_network=False)


def houses() -> Rows:
    """The coordinates in degrees, and then the other numbers, of which the totals are logarithms. y is one too."""
    table, target = load_table("california")
    numbers = table.drop(columns="ocean_proximity")
    x = torch.tensor(numbers.fillna(numbers.median()).to_numpy()).float()
    x[:, 3:] = x[:, 3:].log()
    x[:, 2:] = (x[:, 2:] - x[:, 2:].mean(0)) / x[:, 2:].std(0)
    x[:, :2] -= x[:, :2].mean(0)
    return x, torch.tensor(target.to_numpy()).float().log()


def coordinates(seed: int) -> Problem:
    x, y = houses()
    return Problem(*at_random(x[:, :2], y, 1000, 2000), lambda: ScaleKernel(MaternKernel(nu=0.5)))


def all_houses(seed: int) -> Problem:
    def kernel() -> Kernel:
        spatial = MaternKernel(nu=0.5, active_dims=[0, 1])
        return ScaleKernel(spatial) + ScaleKernel(MaternKernel(ard_num_dims=6, active_dims=range(2, 8)))

    x, y = houses()
    return Problem(*at_random(x, y, round(0.8 * len(y)), len(y)), kernel)


# Each study's problem, and its number of seeds.
STUDIES = {
    "Rentals": (rentals, 3),
    "ESOL": (partial(molecules, "esol"), 2),
    "FreeSolv": (partial(molecules, "freesolv"), 3),
    "California, coordinates": (coordinates, 2),
    LARGE: (all_houses, 1),
}


def refined(problem: Problem, steps: int | None, *, has_kernel: bool = True) -> Fitted:
    (x, y), likelihood = problem.train, GaussianLikelihood()
    model = DEKL(nn.Identity(), num_features=x.size(-1))
    if problem.has_network:
        model = DEKL(MLPEnsemble(x.size(-1)))
        fit(VariationalELBO(likelihood, model, num_data=len(y)), problem.train, callback=lambda run: len(run) == steps)
    return refine(model, likelihood, problem.train, kernel=problem.kernel() if has_kernel else None)


class ExactGP(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor, kernel: Kernel) -> None:
        super().__init__(x, y, GaussianLikelihood())
        self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), kernel

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def exact_gp(problem: Problem, steps: int | None) -> Fitted:
    """Maximise the evidence by up to 60 steps of L-BFGS, in float64."""
    x, y = (part.double() for part in problem.train)
    model = ExactGP(x, y, problem.kernel()).double()
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=steps or 60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = -mll(model(x), y)
        value.backward()
        return value

    optimizer.step(loss)
    return model, model.likelihood


def svgp(problem: Problem, steps: int | None) -> Fitted:
    """Take about 600 steps of Adam on 1,024 rows, at a rate that falls from 0.03. Inducing fingerprints stay fixed."""
    (x, y), likelihood = problem.train, GaussianLikelihood()
    model = SparseGP(nn.Identity(), x[torch.randperm(len(x))[:NUM_INDUCING]], problem.kernel())
    model.variational_strategy.inducing_points.requires_grad_(problem.has_network)
    mll, num_batches = VariationalELBO(likelihood, model, num_data=len(y)), -(-len(y) // 1024)
    if num_batches == 1:  # So many inducing points among so few rows break the Cholesky factor in float32.
        mll, x, y = mll.double(), x.double(), y.double()
    epochs = steps or round(600 / num_batches)
    optimizer = torch.optim.Adam(mll.parameters(), lr=0.03)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * num_batches)
    fit(mll, (x, y), epochs=epochs, batch_size=1024, optimizer=optimizer, scheduler=scheduler)
    return model, likelihood


METHODS = {
    "`refine`": refined,
    "`refine`, no `kernel=`": partial(refined, has_kernel=False),
    "Exact GP": exact_gp,
    "SVGP": svgp,
}


def run(data: str, method: str, seed: int, steps: int | None) -> dict:
    """Return the scores, and the processor time of all the training."""
    problem = STUDIES[data][0](seed)
    with gpytorch.settings.fast_computations(False, False, False):  # The exact GP is then exact.
        start = time.process_time()
        torch.set_flush_denormal(method == "SVGP")  # Its float32 kernel underflows, which is slow otherwise.
        model, likelihood = METHODS[method](problem, steps)
        torch.set_flush_denormal(False)
        seconds = time.process_time() - start
        scores = evaluate(model, likelihood, tuple(part.numpy() for part in problem.test))
    return {"rmse": scores.rmse, "nll": scores.nll, "coverage": scores.coverage, "seconds": seconds}


def more_labels(seed: int) -> Iterator[dict]:
    """A head of 12 intents learns from 100 questions, and then from 300 more."""
    questions = banking_questions(num_rows=750, num_intents=12, seed=seed)
    x, labels = embed(questions.train[:400]), questions.train_labels[:400]
    test, head = (embed(questions.test), questions.test_labels), DEKL(nn.Identity(), num_features=384, num_outputs=12)
    first, likelihood = refine(head, CategoricalLikelihood(12), (x[:100], labels[:100]))
    methods = {
        "The first 100 rows": lambda: (first, likelihood),
        "`condition`": lambda: (first.condition(x[100:], labels[100:], likelihood=likelihood), likelihood),
        "`refine` again": lambda: refine(head, CategoricalLikelihood(12), (x, labels)),
    }
    for method, update in methods.items():
        start = time.process_time()
        fitted = update()
        seconds, scores = time.process_time() - start, evaluate(*fitted, test)
        yield {"method": method, "nll": scores.nll, "accuracy": scores.accuracy, "seconds": seconds}


def report(runs: pd.DataFrame, labels: pd.DataFrame, folder: Path) -> None:
    if len(runs):
        formats = FORMATS | {"rmse": "{:.3f}", "seconds": "{:.0f}"}
        runs = runs.assign(seconds=runs["seconds"].where(runs["data"] == LARGE))
        save_table(mean_table(runs, ["data", "method"], formats, METHODS), folder / "kernels.md")
    if len(labels):
        formats = {"nll": "{:.3f}", "accuracy": "{:.1%}", "seconds": "{:.2f}"}
        save_table(mean_table(labels, ["method"], formats), folder / "more_labels.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--studies", nargs="*", choices=STUDIES, default=list(STUDIES), help="studies of kernels")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), help="their methods")
    parser.add_argument("--seeds", type=int, default=5, help="use at most this many seeds")
    parser.add_argument("--heads", type=int, default=5, help="the seeds of the study of condition")
    args = parser.parse_args(argv)

    def can_run(data: str, method: str, seed: int) -> bool:
        return seed < STUDIES[data][1] and (data, method) != (LARGE, "Exact GP")

    jobs = [job for job in grid(data=args.studies, seed=range(args.seeds), method=args.methods) if can_run(**job)]
    runs = ResultsFile(args.output / "kernels.csv").complete(jobs, partial(run, steps=args.steps), steps=args.steps)
    labels = ResultsFile(args.output / "more_labels.csv").complete(grid(seed=range(args.heads)), more_labels)
    report(runs, labels, args.output)


if __name__ == "__main__":
    main()
