"""What refine gains over the plain model, on six UCI sets and on curves with a gap. Finished runs are skipped."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from torch import Tensor

from examples.benchmarks import peers
from examples.benchmarks.accuracy import FORMATS
from examples.benchmarks.gaps import CURVES, curve_scores, curve_split, curve_table
from examples.benchmarks.runs import make_benchmark_parser
from examples.datasets import Split, uci_split
from examples.metrics import regression_scores
from examples.results_file import ResultsFile, save_table
from gpytorch_dekl import DEKL, MLPEnsemble, fit, refine

DATASETS = ("boston", "concrete", "energy", "yacht", "kin8nm", "power")
PLAIN, CONDITIONED, REFINED = "DEKL", "DEKL, all rows", "Refined"
PEERS = {"SVGP-DKL": peers.svgp_dkl, "vbll": peers.vbll, "laplace-torch": peers.laplace}
# SVGP-DKL converges slowly. The others have their usual budgets.
PEER_STEPS = {"SVGP-DKL": 3000}

Run = tuple[str, Tensor, Tensor, float]


def own_runs(data: Split, steps: int | None) -> Iterator[Run]:
    """Train one model, and yield the name, test moments and total seconds of three ways to use it."""
    end, start = round(0.8 * len(data.train_y)), time.process_time()
    rows, validation = zip(data.train_x.tensor_split([end]), data.train_y.tensor_split([end]), strict=True)
    model, likelihood = DEKL(MLPEnsemble(data.train_x.size(-1))), GaussianLikelihood()
    mll = VariationalELBO(likelihood, model, num_data=end)
    fit(mll, rows, validation=validation, epochs=steps or 300, lr=0.01, progress=False)
    training_seconds = time.process_time() - start
    ways = {
        PLAIN: lambda: (model, likelihood),
        CONDITIONED: lambda: (model.condition(*validation, noise=likelihood.noise), likelihood),
        REFINED: lambda: refine(model, likelihood, rows, validation=validation),
    }
    for name, way in ways.items():
        start = time.process_time()
        with torch.no_grad():
            latent, noise = way()
            prediction = noise(latent(data.test_x))
            yield name, prediction.mean, prediction.variance, training_seconds + time.process_time() - start


def runs_of(method: str, data: Split, seed: int, steps: int | None) -> list[Run]:
    torch.manual_seed(seed)
    if method == REFINED:
        return list(own_runs(data, steps))
    start = time.process_time()
    moments = PEERS[method](data.train_x, data.train_y, data.test_x, steps or PEER_STEPS.get(method))
    return [(method, *moments, time.process_time() - start)]


def report(runs: pd.DataFrame, folder: Path) -> None:
    """Write the summary against the plain model."""
    methods = [method for method in (PLAIN, CONDITIONED, REFINED, *PEERS) if method in set(runs["method"])]
    means = runs.groupby(["dataset", "method"])[list(FORMATS)].mean()
    rmse, nll, coverage, seconds = (means[metric].unstack()[methods] for metric in FORMATS)
    summary = {
        "RMSE over plain": np.exp(np.log(rmse.div(rmse[PLAIN], axis=0)).mean()).map("{:.2f}".format),
        "NLL less plain": nll.sub(nll[PLAIN], axis=0).mean().map("{:+.2f}".format),
        "95% coverage": coverage.min().map("{:.0%} to ".format) + coverage.max().map("{:.0%}".format),
        "Seconds": seconds.min().map("{:.0f} to ".format) + seconds.max().map("{:.0f}".format),
    }
    save_table(pd.DataFrame(summary).reset_index(), folder / "refined_summary.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--datasets", nargs="*", default=DATASETS, help="UCI sets")
    parser.add_argument("--curves", nargs="*", default=list(CURVES), help="curves")
    parser.add_argument("--methods", nargs="+", default=[REFINED, *PEERS], help="methods on the UCI sets")
    parser.add_argument("--repeats", type=int, default=5, help="splits of a set, and seeds of a curve")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    settings = {"steps": args.steps or 0}
    results, curves = ResultsFile(args.output / "refined.csv"), ResultsFile(args.output / "refined_curves.csv")
    for split in range(args.repeats):
        for name in args.curves:
            if not curves.find(settings, curve=name, seed=split):
                data, key = curve_split(name, split), {"curve": name, "seed": split, **settings}
                runs = [run for run in runs_of(REFINED, data, split, args.steps) if run[0] != CONDITIONED]
                curves.append([{**key, "method": run[0], **curve_scores(name, data, *run[1:3])} for run in runs])
        for dataset, method in ((dataset, method) for dataset in args.datasets for method in args.methods):
            if not results.find(settings, dataset=dataset, split=split, method=method):
                data, key, rows = uci_split(dataset, split), {"dataset": dataset, "split": split, **settings}, []
                for name, mean, variance, seconds in runs_of(method, data, split, args.steps):
                    scores = regression_scores(mean, variance, data.test_y, data.y_scale)
                    rows.append({**key, "method": name, **scores, "seconds": seconds})
                results.append(rows)
    if args.curves:
        save_table(curve_table(curves), args.output / "refined_curves.md")
    if results.find(method=REFINED):
        report(pd.DataFrame(results.find()), args.output)


if __name__ == "__main__":
    main()
