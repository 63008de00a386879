"""fit and refine with no options, on six UCI sets in their own units. Finished runs are skipped."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import VariationalELBO

from examples.benchmarks.refinement import DATASETS, PLAIN
from examples.benchmarks.runs import make_benchmark_parser
from examples.datasets import load_uci, standard_splits, standardize
from examples.metrics import in_own_units
from examples.results_file import ResultsFile, save_table
from gpytorch_dekl import DEKL, MLPEnsemble, evaluate, fit, refine

ALL, OVERFITTED = "All rows", "300 rows, 400 epochs"
# The training rows of each setting.
SETTINGS = {ALL: None, "30 rows": 30, "100 rows": 100, "300 rows": 300, OVERFITTED: 300}
# Runs on the same splits, in standardised units and with validation rows.
REFERENCES = Path(__file__).with_name("results") / "refined.csv"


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

    torch.manual_seed(split)
    start = time.process_time()
    model, likelihood = DEKL(MLPEnsemble(x.size(-1))), GaussianLikelihood()
    fit(VariationalELBO(likelihood, model, num_data=len(train)), rows, progress=False, **options)
    for method in ("fit", "refine"):
        model, likelihood = refine(model, likelihood, rows) if method == "refine" else (model, likelihood)
        seconds = time.process_time() - start
        found = in_own_units(evaluate(model, likelihood, (test_x, test_y)), y_scale)
        yield {"method": method, **found, "seconds": seconds}


def report(runs: pd.DataFrame, folder: Path) -> None:
    """Write the scores on all rows beside the references, and the coverage in every setting."""
    means = runs.groupby(["setting", "method", "dataset"])[["rmse", "coverage", "seconds"]].mean()
    references = pd.read_csv(REFERENCES).groupby(["method", "dataset"])["rmse"].mean()
    fitted, refined = means.loc[ALL, "fit"], means.loc[ALL, "refine"]
    rmse = {"300 epochs": references[PLAIN], "`fit`": fitted["rmse"], "`refine`": refined["rmse"]}
    rmse = pd.DataFrame(rmse | {"SVGP-DKL": references["SVGP-DKL"]}).dropna()
    table = rmse.map("{:.3g}".format).rename(index=str.capitalize)
    table.loc["Over SVGP-DKL"] = np.exp(np.log(rmse.div(rmse["SVGP-DKL"], axis=0)).mean()).map("{:.3f}".format)
    table["Seconds"] = refined["seconds"].map("{:.0f}".format).rename(index=str.capitalize)
    save_table(table.fillna("").reset_index(names="Data set"), folder / "defaults_rmse.md")

    coverage = means["coverage"].map("{:.1%}".format).unstack("method")
    cells = (coverage["fit"] + " / " + coverage["refine"]).unstack("setting").rename(index=str.capitalize)
    cells = cells[[setting for setting in SETTINGS if setting in cells]]
    save_table(cells.reset_index(names="Data set"), folder / "defaults_coverage.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--datasets", nargs="+", default=DATASETS, help="UCI sets")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="settings")
    parser.add_argument("--splits", type=int, default=5, help="splits of a set")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    results, steps = ResultsFile(args.output / "defaults.csv"), {"steps": args.steps or 0}
    for setting in args.settings:
        for dataset, split in ((dataset, split) for dataset in args.datasets for split in range(args.splits)):
            key = {"setting": setting, "dataset": dataset, "split": split}
            if not results.find(steps, **key):
                results.append([key | steps | row for row in scores(dataset, split, setting, args.steps)])
    if results.find(setting=ALL):
        report(pd.DataFrame(results.find()), args.output)


if __name__ == "__main__":
    main()
