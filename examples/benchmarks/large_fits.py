"""Default fits on many rows, classes and targets, each in a fresh process on one thread. Finished runs are skipped."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import make_friedman1

from examples.benchmarks.measure import isolated
from examples.benchmarks.runs import make_benchmark_parser
from examples.metrics import rmse
from examples.results_file import ResultsFile, mean_table, save_table
from gpytorch_dekl.sklearn import DEKLClassifier, DEKLRegressor

NUM_COLUMNS, NUM_TEST = 20, 10_000
# Each is a number of rows, of classes and of targets, and a method.
JOBS = [
    *((rows, 0, 1, method) for rows in (10_000, 100_000) for method in ("DEKL", "CatBoost")),
    (10_000, 1000, 1, "DEKL"),
    *((10_000, 0, targets, "DEKL") for targets in (10, 100)),
]


def make_data(num_rows: int, num_classes: int, num_targets: int) -> tuple[np.ndarray, np.ndarray]:
    """Return Gaussian clusters and their labels, or noise-free targets: Friedman's function of different columns."""
    random = np.random.RandomState(0)
    if num_classes:
        labels = random.permutation(num_rows) % num_classes
        return 2 * random.randn(num_classes, NUM_COLUMNS)[labels] + random.randn(num_rows, NUM_COLUMNS), labels
    x, _ = make_friedman1(num_rows, NUM_COLUMNS, random_state=0)
    a, b, c, d, e = x.T[np.array([random.permutation(NUM_COLUMNS)[:5] for _ in range(num_targets)]).T]
    return x, (10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e).T.squeeze()


def prepare(num_rows: int, num_classes: int, num_targets: int, method: str, steps: int | None) -> Callable[[], dict]:
    x, truth = make_data(NUM_TEST + num_rows, num_classes, num_targets)
    y = truth if num_classes else truth + np.random.RandomState(1).standard_normal(truth.shape)
    if method == "CatBoost":
        from catboost import CatBoostRegressor

        model = CatBoostRegressor(iterations=steps, thread_count=1, verbose=False, allow_writing_files=False)
    else:
        model = (DEKLClassifier if num_classes else DEKLRegressor)(num_steps=steps, random_state=0, progress=False)

    def run() -> dict:
        start = time.process_time()
        predicted, wanted = model.fit(x[NUM_TEST:], y[NUM_TEST:]).predict(x[:NUM_TEST]), truth[:NUM_TEST]
        error = np.mean(predicted != wanted) if num_classes else rmse(predicted, wanted)
        return {"error": error, "seconds": time.process_time() - start}

    return run


def describe(num_classes: int, num_targets: int) -> str:
    if num_classes:
        return f"{num_classes:,} classes"
    return "One target" if num_targets == 1 else f"{num_targets} targets"


def report(runs: pd.DataFrame, folder: Path) -> None:
    runs = runs.sort_values(["targets", "classes", "rows"])
    tasks = [describe(run.classes, run.targets) for run in runs.itertuples()]
    runs = runs.assign(task=tasks, rows=runs["rows"].map("{:,}".format), peak=runs["peak"] / 1000)
    formats = {"error": "{:.3f}", "seconds": "{:.0f}", "peak": "{:.2f}"}
    table = mean_table(runs, ["task", "rows", "method"], formats, ["DEKL", "CatBoost"])
    save_table(table.rename(columns={"peak": "Peak GB"}), folder / "large_fits.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--methods", nargs="+", default=["DEKL", "CatBoost"], help="methods")
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this")
    args = parser.parse_args(argv)

    def run(rows: int, classes: int, targets: int, method: str) -> dict:
        cost = isolated(prepare, rows, classes, targets, method, args.steps)
        return cost.result | {"peak": cost.peak_megabytes}

    jobs = []
    for *sizes, method in (job for job in JOBS if job[-1] in args.methods):
        rows, classes, targets = (math.ceil(size / args.shrink) for size in sizes)
        jobs.append({"rows": rows, "classes": classes, "targets": targets, "method": method})
    report(ResultsFile(args.output / "large_fits.csv").complete(jobs, run, steps=args.steps), args.output)


if __name__ == "__main__":
    main()
