"""fit and refine with no options, on six UCI sets in their own units, beside three peers. Finished runs are skipped."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import VariationalELBO

from examples.benchmarks.peers import BESIDE_REFINE
from examples.benchmarks.runs import make_benchmark_parser, score
from examples.datasets import load_uci, standard_splits, standardize, uci_split
from examples.metrics import FORMATS, geometric_mean, in_own_units
from examples.results_file import ResultsFile, grid, mean_table, save_table, side_by_side
from gpytorch_dekl import DEKL, MLPEnsemble, evaluate, fit, refine

DATASETS = ("boston", "concrete", "energy", "yacht", "kin8nm", "power")
ALL, OVERFITTED = "All rows", "300 rows, 400 epochs"
# The training rows of each setting.
SETTINGS = {ALL: None, "30 rows": 30, "100 rows": 100, "300 rows": 300, OVERFITTED: 300}
# SVGP-DKL converges slowly. The others have their usual budgets.
PEER_STEPS = {"SVGP-DKL": 3000}


def scores(dataset: str, split: int, setting: str, steps: int | None) -> Iterator[dict]:
    """Yield the test scores and the total seconds after fit, and after refine."""
    x, y = load_uci(dataset)
    train, test = standard_splits(len(y), split + 1)[split]
    train, options, y_scale = train[: SETTINGS[setting]], {}, 1.0
    rows, test_x, test_y = (x[train].float(), y[train].float()), x[test].float(), y[test].float()
    if setting == OVERFITTED:  # With epochs, fit takes the rows as they are.
        data, options = standardize(x, y, train, test), {"epochs": steps or 400, "lr": 0.01}
        rows, test_x, test_y, y_scale = (data.train_x, data.train_y), data.test_x, data.test_y, data.y_scale
    elif steps:
        options = {"callback": lambda history: len(history) == steps}

    start = time.process_time()
    model, likelihood = DEKL(MLPEnsemble(x.size(-1))), GaussianLikelihood()
    fit(VariationalELBO(likelihood, model, num_data=len(train)), rows, progress=False, **options)
    for method in ("fit", "refine"):
        model, likelihood = refine(model, likelihood, rows) if method == "refine" else (model, likelihood)
        seconds = time.process_time() - start
        found = in_own_units(evaluate(model, likelihood, (test_x, test_y)), y_scale)
        yield {"method": method, **found, "seconds": seconds}


def peer_scores(dataset: str, split: int, method: str, steps: int | None) -> dict:
    return score(method, uci_split(dataset, split), steps or PEER_STEPS.get(method))[0]


def report(runs: pd.DataFrame, of_peers: pd.DataFrame, folder: Path) -> None:
    """Write the scores on all rows beside the peers', and the coverage in every setting."""
    runs = runs.assign(method=runs["method"].map("`{}`".format))
    runs, of_peers = (each.assign(dataset=each["dataset"].str.capitalize()) for each in (runs, of_peers))
    both, methods = pd.concat([runs[runs["setting"] == ALL], of_peers]), ["`fit`", "`refine`", *BESIDE_REFINE]
    table = mean_table(both, ["dataset", "method"], FORMATS, methods).rename(columns={"dataset": "Data set"})
    for metric in ("rmse", "nll"):
        save_table(side_by_side(table, metric), folder / f"defaults_{metric}.md")

    means = both.groupby(["method", "dataset"])[list(FORMATS)].mean()
    rmse, coverage = means["rmse"].unstack("method"), means["coverage"].unstack("method")
    summary = {
        "RMSE over SVGP-DKL's": geometric_mean(rmse.div(rmse["SVGP-DKL"], axis=0)).map("{:.2f}".format),
        "Mean NLL": means["nll"].groupby("method").mean().map("{:.2f}".format),
        "Lowest coverage": coverage.min().map("{:.0%}".format),
        "Highest coverage": coverage.max().map("{:.0%}".format),
        "Mean seconds": means["seconds"].groupby("method").mean().map("{:.0f}".format),
    }
    save_table(pd.DataFrame(summary).reindex(methods).dropna().reset_index(), folder / "defaults.md")

    table = mean_table(runs, ["setting", "method", "dataset"], {"coverage": "{:.0%}"})
    table = table.pivot(index=["setting", "method"], columns="dataset", values="coverage")
    save_table(table.set_axis(list(table.columns), axis=1).reset_index(), folder / "defaults_coverage.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--datasets", nargs="+", default=DATASETS, help="UCI sets")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="settings")
    parser.add_argument("--peers", nargs="+", choices=BESIDE_REFINE, default=list(BESIDE_REFINE), help="peers")
    parser.add_argument("--splits", type=int, default=5, help="splits of a set")
    args = parser.parse_args(argv)
    splits, steps = {"dataset": args.datasets, "split": range(args.splits)}, args.steps
    ours, peers = ResultsFile(args.output / "defaults.csv"), ResultsFile(args.output / "defaults_peers.csv")
    runs = ours.complete(grid(setting=args.settings, **splits), partial(scores, steps=steps), steps=steps)
    of_peers = peers.complete(grid(**splits, method=args.peers), partial(peer_scores, steps=steps), steps=steps)
    if ALL in set(runs["setting"]) and "SVGP-DKL" in set(of_peers["method"]):
        report(runs, of_peers, args.output)


if __name__ == "__main__":
    main()
