"""Time, memory and test scores on Kin8nm for 5 to 1,000 learners, with the diagonal and low-rank posteriors."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from gpytorch.variational import MeanFieldVariationalDistribution

from examples.benchmarks.measure import isolated
from examples.datasets import uci_split
from examples.metrics import FORMATS, regression_scores
from examples.paper.methods import predict
from examples.results_file import ResultsFile, grid, make_parser, mean_table, save_table
from gpytorch_dekl import DEKL, LowRankVariationalDistribution, MLPEnsemble, fit

FAMILIES = {"Diagonal": MeanFieldVariationalDistribution, "Rank 4": partial(LowRankVariationalDistribution, rank=4)}


def prepare(family: str, num_learners: int, epochs: int) -> Callable[[], dict]:
    data = uci_split("kin8nm")

    def run(num_learners: int, epochs: int) -> dict:
        model = DEKL(MLPEnsemble(8, num_learners=num_learners), variational_family=FAMILIES[family])
        mll = VariationalELBO(GaussianLikelihood(), model, num_data=len(data.train_y))
        optimizer = torch.optim.Adam(mll.parameters(), lr=0.02, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
        fit(mll, data[:2], epochs=epochs, optimizer=optimizer, callback=lambda _: schedule.step(), progress=False)
        mean, variance = map(torch.cat, zip(*(predict(mll, rows) for rows in data.test_x.split(128)), strict=True))
        return regression_scores(mean, variance, data.test_y, data.y_scale)

    run(1, 1)  # Loads the code.
    return partial(run, num_learners, epochs)


def report(runs: pd.DataFrame, folder: Path) -> None:
    table = mean_table(runs, ["posterior", "learners"], FORMATS | {"added MB": "{:.0f}"})
    save_table(table, folder / "many_learners.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, "build/benchmarks", device=False)
    parser.add_argument("--learners", nargs="+", type=int, default=[5, 50, 1000], help="numbers of learners")
    parser.add_argument("--epochs", type=int, default=30, help="epochs of every model")
    args = parser.parse_args(argv)

    def run(posterior: str, learners: int) -> dict:
        cost = isolated(prepare, posterior, learners, args.epochs)
        return {"seconds": cost.seconds, "added MB": cost.megabytes} | cost.result

    results, jobs = ResultsFile(args.output / "many_learners.csv"), grid(posterior=FAMILIES, learners=args.learners)
    report(results.complete(jobs, run, epochs=args.epochs), args.output)


if __name__ == "__main__":
    main()
