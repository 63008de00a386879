"""DEKLClassifier beside scikit-learn's MLP and gradient boosting, by five-fold cross-validation on its bundled data."""

import time

import pandas as pd
import torch
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from torch.distributions import Categorical

from examples.benchmarks.runs import make_benchmark_parser
from examples.metrics import class_columns
from examples.results_file import ResultsFile, save_table, side_by_side
from gpytorch_dekl import Scores
from gpytorch_dekl.sklearn import DEKLClassifier

DATASETS = ("iris", "wine", "breast_cancer", "digits")


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=DATASETS, help="data sets")
    args = parser.parse_args(argv)
    results, settings = ResultsFile(args.output / "classification.csv"), {"steps": args.steps or 0}
    methods = {
        "DEKLClassifier": DEKLClassifier(num_steps=args.steps, progress=False, random_state=0),
        "MLP": make_pipeline(StandardScaler(), MLPClassifier(max_iter=args.steps or 2000, random_state=0)),
        "Gradient boosting": HistGradientBoostingClassifier(early_stopping=True, random_state=0),
    }
    torch.set_num_threads(1)
    for dataset, method in ((dataset, method) for dataset in args.datasets for method in methods):
        key = {"data": dataset.replace("_", " ").capitalize(), "method": method}
        if results.find(settings, **key):
            continue
        X, y = getattr(datasets, f"load_{dataset}")(return_X_y=True)
        start, folds = time.process_time(), StratifiedKFold(shuffle=True, random_state=0)
        with threadpool_limits(1):
            probabilities = cross_val_predict(methods[method], X, y, cv=folds, method="predict_proba")
        seconds = round((time.process_time() - start) / folds.n_splits, 1)
        scores = Scores.of(Categorical(torch.from_numpy(probabilities)), torch.from_numpy(y))
        results.append([{**key, **settings, **class_columns(scores), "seconds": seconds}])
    runs = pd.DataFrame(results.find()).set_index(["data", "method"])
    cells = runs["nll"].map("{:.3f}".format) + runs["seconds"].map(" ({:.1f} s)".format)
    save_table(side_by_side(cells).reset_index(), args.output / "classification.md")


if __name__ == "__main__":
    main()
