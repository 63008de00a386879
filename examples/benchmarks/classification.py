"""DEKLClassifier beside scikit-learn's MLP and gradient boosting, by five-fold cross-validation on its bundled data."""

import time
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from examples.benchmarks.runs import make_benchmark_parser
from examples.metrics import CLASS_FORMATS, class_scores
from examples.results_file import ResultsFile, grid, mean_table, save_table
from gpytorch_dekl.sklearn import DEKLClassifier

DATASETS = ("Iris", "Wine", "Breast cancer", "Digits")
METHODS = {
    "DEKLClassifier": lambda steps: DEKLClassifier(num_steps=steps, progress=False, random_state=0),
    "MLP": lambda steps: make_pipeline(StandardScaler(), MLPClassifier(max_iter=steps or 2000, random_state=0)),
    "Gradient boosting": lambda _: HistGradientBoostingClassifier(early_stopping=True, random_state=0),
}


def run(data: str, method: str, steps: int | None) -> dict:
    X, y = getattr(datasets, f"load_{data.lower().replace(' ', '_')}")(return_X_y=True)
    start, folds = time.process_time(), StratifiedKFold(shuffle=True, random_state=0)
    with threadpool_limits(1):
        probabilities = cross_val_predict(METHODS[method](steps), X, y, cv=folds, method="predict_proba")
    seconds = (time.process_time() - start) / folds.n_splits
    return class_scores(torch.from_numpy(probabilities), torch.from_numpy(y)) | {"seconds": seconds}


def report(runs: pd.DataFrame, folder: Path) -> None:
    table = mean_table(runs, ["data", "method"], CLASS_FORMATS | {"seconds": "{:.1f}"}, METHODS)
    save_table(table, folder / "classification.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=DATASETS, help="data sets")
    args = parser.parse_args(argv)
    results, jobs = ResultsFile(args.output / "classification.csv"), grid(data=args.datasets, method=METHODS)
    report(results.complete(jobs, partial(run, steps=args.steps), steps=args.steps), args.output)


if __name__ == "__main__":
    main()
