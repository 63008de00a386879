"""fit_prior and fit_surrogate(related=) on tasks that were left out whole. Finished runs are skipped."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import gpytorch
import pandas as pd
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import MultiTaskGP
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor, nn

from examples.benchmarks.optimization import fit_gp
from examples.benchmarks.search_problems import Screen
from examples.metrics import regression_scores
from examples.results_file import ResultsFile, grid, make_parser, mean_table, save_table
from examples.tables import load_table
from gpytorch_dekl import DEKL, MLPEnsemble, fit_prior
from gpytorch_dekl.botorch import fit_surrogate

Task = tuple[Tensor, Tensor]
Adapt = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
# Each screen, and the columns whose values make a task.
SCREENS = {
    "Buchwald-Hartwig": ("buchwald_hartwig", ["aryl halide"]),
    "Direct arylation": ("direct_arylation", ["Temp_C", "Concentration"]),
}
OURS, TAUGHT_ROWS, SHOTS, BUDGET, NUM_INITIAL = "`fit_prior`", 60, (5, 20), 60, 3


def screen_tasks(name: str) -> tuple[list[Task], Callable[[Tensor], Tensor]]:
    """Return each task's reagents as codes with its yields, and a function from codes to indicators."""
    table, yields = load_table(SCREENS[name][0])
    keys = SCREENS[name][1]
    reagents = table.drop(columns=[*keys, *(column for column in table if f"{column}_SMILES" in table)])
    codes, y = (
        torch.tensor(reagents.apply(lambda column: pd.factorize(column)[0]).to_numpy(float)),
        torch.tensor(yields.to_numpy(float)),
    )
    sizes = reagents.nunique().tolist()

    def indicators(x: Tensor) -> Tensor:
        return torch.cat(
            [nn.functional.one_hot(column.long(), size) for column, size in zip(x.mT, sizes, strict=True)], dim=-1
        ).double()

    return [(codes[rows], y[rows]) for rows in table.groupby(keys).indices.values()], indicators


def some_rows(task: Task, count: int) -> Task:
    rows = torch.randperm(len(task[1]))[:count]
    return task[0][rows], task[1][rows]


def by_fit_prior(tasks: list[Task]) -> Adapt:
    model = DEKL(MLPEnsemble(tasks[0][0].size(-1)))
    prior, likelihood = fit_prior(
        model, GaussianLikelihood(), [(x.float(), y.float()) for x, y in tasks], progress=False
    )

    def adapt(x: Tensor, y: Tensor, test_x: Tensor) -> tuple[Tensor, Tensor]:
        prediction = likelihood(prior.condition(x.float(), y.float(), noise=likelihood.noise)(test_x.float()))
        return prediction.mean, prediction.variance

    return adapt


def moments(model: gpytorch.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    posterior = model.posterior(x, observation_noise=True)
    return posterior.mean[:, 0], posterior.variance[:, 0]


def by_single_task_gp(_: list[Task]) -> Adapt:
    return lambda x, y, test_x: moments(fit_gp(x, y[:, None], bounds=torch.stack(test_x.aminmax(dim=0))), test_x)


def by_multi_task_gp(tasks: list[Task]) -> Adapt:
    """Its matrix between the tasks has rank 2, and it takes at most 60 steps of L-BFGS."""

    def adapt(x: Tensor, y: Tensor, test_x: Tensor) -> tuple[Tensor, Tensor]:
        parts = [nn.functional.pad(rows, (0, 1), value=number) for number, (rows, _) in enumerate([(x, y), *tasks])]
        targets = torch.cat([y, *(values for _, values in tasks)])[:, None]
        model = MultiTaskGP(torch.cat(parts), targets, task_feature=-1, output_tasks=[0], rank=2)
        fit_gpytorch_mll(
            ExactMarginalLogLikelihood(model.likelihood, model), optimizer_kwargs={"options": {"maxiter": 60}}
        )
        return moments(model, test_x)

    return adapt


def by_deep_kernel(tasks: list[Task]) -> Adapt:
    """An RBF kernel on a 1-40-40-2 network, trained on the tasks' evidence by 1,500 steps of Adam."""
    network = nn.Sequential(nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 2))
    kernel, likelihood = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel()), GaussianLikelihood()
    optimizer = torch.optim.Adam(nn.ModuleList([network, kernel, likelihood]).double().parameters(), lr=0.005)
    inputs, targets = map(torch.stack, zip(*tasks, strict=True))

    def covariance(x: Tensor) -> Tensor:
        return kernel(network(x)).to_dense() + likelihood.noise * torch.eye(x.size(-2))

    for chosen in torch.randint(len(tasks), (1500, 16)):
        optimizer.zero_grad()
        normal = torch.distributions.MultivariateNormal(0 * targets[chosen], covariance(inputs[chosen]))
        normal.log_prob(targets[chosen]).mean().neg().backward()
        optimizer.step()

    def adapt(x: Tensor, y: Tensor, test_x: Tensor) -> tuple[Tensor, Tensor]:
        joint, count = covariance(torch.cat([x, test_x])), len(y)
        gain = torch.linalg.solve(joint[:count, :count], joint[:count, count:]).mT
        return gain @ y, (joint[count:, count:] - gain @ joint[:count, count:]).diagonal()

    return adapt


def score(adapt: Adapt, task: Task, shots: int) -> dict[str, float]:
    """Adapt to a task's first rows, and predict the others. The RMSE is in the task's own units."""
    x, y = task
    mean, variance = adapt(x[:shots], y[:shots], x[shots:])
    return {"rows": shots, **regression_scores(mean, variance, y[shots:])}


ON_SCREENS = {OURS: by_fit_prior, "`SingleTaskGP`": by_single_task_gp, "`MultiTaskGP`": by_multi_task_gp}
ON_SINUSOIDS = {OURS: by_fit_prior, "RBF deep kernel": by_deep_kernel}


def few_shots(data: str, task: int, method: str) -> Iterator[dict]:
    torch.manual_seed(task)
    tasks, indicators = screen_tasks(data)
    tasks = [(indicators(x), y) for x, y in tasks]
    new = some_rows(tasks.pop(task), 1000)
    adapt = ON_SCREENS[method]([some_rows(each, TAUGHT_ROWS) for each in tasks])
    return (score(adapt, new, shots) for shots in SHOTS)


def sinusoid(num_rows: int, *, is_unlike: bool = False) -> Task:
    """The tasks of Finn et al. (2017), with noise of 0.1. An unlike one has twice the frequency, and a slope."""
    x, (amplitude, phase) = 10 * torch.rand(num_rows, 1).double() - 5, torch.rand(2).tolist()
    curve = (0.1 + 4.9 * amplitude) * ((1 + is_unlike) * x[:, 0] + math.pi * phase).sin() + 0.3 * is_unlike * x[:, 0]
    return x, curve + 0.1 * torch.randn(num_rows)


def sinusoids(data: str, task: int, method: str) -> Iterator[dict]:
    torch.manual_seed(1)
    taught = [sinusoid(20) for _ in range(200)]
    like, unlike = [sinusoid(105) for _ in range(50)], [sinusoid(120, is_unlike=True) for _ in range(50)]
    adapt = ON_SINUSOIDS[method](taught)
    for name, tasks, shots in ((data, like, 5), ("Unlike sinusoids", unlike, 20)):
        yield {"data": name} | pd.DataFrame(score(adapt, each, shots) for each in tasks).mean().to_dict()


def experiments(task: Task, fit: Callable[[Tensor, Tensor], gpytorch.Module], seed: int) -> int:
    """Return how many a search needs to reach the best 5%, from three at random. It fits again after every ten."""
    screen = Screen(*task)
    X, Y = screen.blind(NUM_INITIAL, seed)
    goal, model = screen.Y.quantile(0.95), None
    while Y.max() < goal and len(Y) < BUDGET:
        model = fit(X, Y) if (len(Y) - NUM_INITIAL) % 10 == 0 else model.condition_on_observations(X[-1:], Y[-1:])
        new_X, new_Y = screen.choose(LogExpectedImprovement(model, best_f=Y.max()))
        X, Y = torch.cat([X, new_X]), torch.cat([Y, new_Y])
    return int((Y[:, 0] < goal).cumprod(0).sum()) + 1


SEARCHES = ("With `related`", "With `related` shuffled", "Without", "`SingleTaskGP`")


def search(task: int, seed: int, method: str) -> dict:
    seed += 2 * task
    torch.manual_seed(seed)
    tasks, indicators = screen_tasks("Buchwald-Hartwig")
    x, y = tasks.pop(task)
    related = [(points, values[:, None]) for points, values in (some_rows(each, TAUGHT_ROWS) for each in tasks)]
    shuffled = [(points, values[torch.randperm(len(values))]) for points, values in related]
    surrogate = partial(fit_surrogate, bounds=torch.stack(x.aminmax(dim=0)), cat_dims=range(x.size(-1)))
    methods = {
        "With `related`": ((x, y), partial(surrogate, related=related)),
        "With `related` shuffled": ((x, y), partial(surrogate, related=shuffled)),
        "Without": ((x, y), surrogate),
        "`SingleTaskGP`": ((indicators(x), y), partial(fit_gp, bounds=torch.stack(indicators(x).aminmax(dim=0)))),
    }
    order = torch.randperm(len(y))
    (points, values), fit = methods[method]
    torch.manual_seed(seed)
    mean, variance = moments(fit(points[order[:20]], values[order[:20], None]), points[order[20:]])
    rmse = regression_scores(mean, variance, values[order[20:]])["rmse"]
    return {"experiments": experiments((points, values), fit, seed), "rmse": rmse}


def timing(tasks: int) -> dict:
    taught, start = [sinusoid(50) for _ in range(tasks)], time.process_time()
    by_fit_prior(taught)
    return {"seconds": time.process_time() - start}


def report(shots: pd.DataFrame, searches: pd.DataFrame, timings: pd.DataFrame, folder: Path) -> None:
    if len(shots):
        formats, methods = {"rmse": "{:.3g}", "coverage": "{:.0%}"}, ON_SCREENS | ON_SINUSOIDS
        table = mean_table(shots.astype({"rows": int}), ["data", "rows", "method"], formats, methods)
        save_table(table, folder / "few_shots.md")
    if len(searches):
        searches = searches.assign(error=searches.groupby("method")["experiments"].transform("sem"))
        names = {
            "experiments": "Experiments to the best 5%",
            "error": "Standard error",
            "rmse": "RMSE after 20 at random",
        }
        table = mean_table(searches, ["method"], dict.fromkeys(names, "{:.1f}"), SEARCHES)
        save_table(table.rename(columns=names), folder / "related_searches.md")
    if len(timings):
        table = mean_table(timings, ["tasks"], {"seconds": "{:.0f}"})
        save_table(table.rename(columns={"tasks": "Tasks of 50 rows"}), folder / "prior_timings.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, "build/benchmarks", device=False)
    studies = ["screens", "sinusoids", "searches", "timings"]
    parser.add_argument("--studies", nargs="+", choices=studies, default=studies, help="studies")
    parser.add_argument(
        "--tasks",
        nargs="+",
        type=int,
        default=range(1, 15, 2),
        help="those that are left out in turn. The method was developed on the even ones",
    )
    parser.add_argument("--methods", nargs="+", choices=ON_SCREENS, default=list(ON_SCREENS), help="on the screens")
    args = parser.parse_args(argv)
    warnings.simplefilter("ignore")

    def complete(study: str, name: str, jobs: list[dict], run: Callable) -> pd.DataFrame:
        return ResultsFile(args.output / f"{name}.csv").complete(jobs if study in args.studies else [], run)

    jobs = grid(data=SCREENS if "screens" in args.studies else [], task=args.tasks, method=args.methods)
    complete(
        "screens", "few_shots", [job for job in jobs if job["task"] < len(screen_tasks(job["data"])[0])], few_shots
    )
    shots = complete("sinusoids", "few_shots", grid(data=["Sinusoids"], task=[0], method=ON_SINUSOIDS), sinusoids)
    searches = complete("searches", "related_searches", grid(task=args.tasks, seed=range(2), method=SEARCHES), search)
    report(shots, searches, complete("timings", "prior_timings", grid(tasks=[250, 1000, 4000]), timing), args.output)


if __name__ == "__main__":
    main()
