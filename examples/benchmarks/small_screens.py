"""DEKLRegressor on a few dozen runs of two reaction screens, with the reagents as text, beside models of indicators."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.linear_model import RidgeCV

from examples.benchmarks.related_tasks import SCREENS
from examples.benchmarks.runs import make_benchmark_parser
from examples.metrics import rmse
from examples.results_file import ResultsFile, grid, save_table
from examples.tables import load_table
from gpytorch_dekl.sklearn import DEKLRegressor

NUM_TEST = 1000


def errors(data: str, runs: int, seed: int, steps: int | None) -> dict[str, float]:
    """Return each method's RMSE on other runs of the same screen."""
    table, yields = load_table(SCREENS[data][0])
    reagents = table.drop(columns=[column for column in table if f"{column}_SMILES" in table]).astype(str)
    indicators, y = pd.get_dummies(reagents).to_numpy(float), yields.to_numpy(float)
    order = np.random.default_rng(seed).permutation(len(y))
    train, test = order[:runs], order[-NUM_TEST:]
    kernel = ConstantKernel() * Matern(3.0, nu=2.5) + WhiteKernel(0.1)
    peers = {"Ridge": RidgeCV(np.logspace(-3, 3, 25)), "GP": GaussianProcessRegressor(kernel, normalize_y=True)}
    means = {label: peer.fit(indicators[train], y[train]).predict(indicators[test]) for label, peer in peers.items()}
    ours = DEKLRegressor(num_steps=steps, progress=False, random_state=seed).fit(reagents.iloc[train], y[train])
    means = {"DEKL": ours.predict(reagents.iloc[test]), **means, "Constant": y[train].mean()}
    return {label: rmse(mean, y[test]) for label, mean in means.items()}


def report(runs: pd.DataFrame, folder: Path) -> None:
    table = runs.drop(columns="seed").groupby(["data", "runs"]).mean()
    ratio = table["DEKL"] / table[["Ridge", "GP"]].min(axis=1)
    table = table.round(1).assign(**{"DEKL over the better peer": ratio.map("{:.2f}".format)})
    save_table(table.reset_index(), folder / "small_screens.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--runs", nargs="+", type=int, default=[24, 36, 48, 96], help="numbers of training runs")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5), help="draws of those runs")
    args = parser.parse_args(argv)
    warnings.simplefilter("ignore")
    results, jobs = ResultsFile(args.output / "small_screens.csv"), grid(data=SCREENS, runs=args.runs, seed=args.seeds)
    report(results.complete(jobs, partial(errors, steps=args.steps)), args.output)


if __name__ == "__main__":
    main()
