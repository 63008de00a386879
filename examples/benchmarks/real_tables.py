"""The estimators and their peers on fifteen real tables. Finished runs are skipped."""

from pathlib import Path

import numpy as np
import pandas as pd

from examples.benchmarks.runs import make_benchmark_parser
from examples.benchmarks.table_peers import METHODS, Prediction, Task
from examples.metrics import LEVELS, coverage, crps, geometric_mean, log_loss, rmse
from examples.results_file import ResultsFile, grid, save_table
from examples.tables import CLASSIFICATION_TABLES, REGRESSION_TABLES, load_table

SAMPLE_SIZE = 6000
# The largest tables are also run whole, by the quicker methods.
LARGEST, ON_LARGEST = ("diamonds", "flights", "adult"), ("DEKL", "CatBoost", "LightGBM")
METRICS = {"crps": "CRPS", "rmse": "RMSE", "log loss": "Log loss", "seconds": "Seconds to fit"}


def split(name: str, *, whole: bool, steps: int | None = None) -> tuple[Task, np.ndarray]:
    """Return a task on two thirds of a random sample, and the targets of the other third."""
    x, y = load_table(name)
    num_classes = y.nunique() if name in CLASSIFICATION_TABLES else 0
    y = pd.factorize(y, sort=True)[0] if num_classes else y.to_numpy(dtype=float)
    rows = np.random.RandomState(0).permutation(len(y))[: None if whole else SAMPLE_SIZE]
    train, test = np.split(rows, [2 * len(rows) // 3])
    return Task(x.iloc[train], y[train], x.iloc[test], num_classes, steps), y[test]


def central_coverage(quantiles: np.ndarray, y: np.ndarray, level: float) -> float:
    low, high = (quantiles[:, np.isclose(LEVELS, (1 + sign * level) / 2).argmax()] for sign in (-1, 1))
    return coverage(low, high, y)


def scores(prediction: Prediction, y: np.ndarray) -> dict[str, float]:
    values, quantiles = prediction.values, prediction.quantiles
    found = dict.fromkeys([*METRICS, "90%", "50%"], np.nan) | {"seconds": prediction.seconds}
    if values.ndim == 2:
        return found | {"log loss": log_loss(values, y)}
    if quantiles is not None:
        found |= {"crps": crps(quantiles, y)}
        found |= {f"{level:.0%}": central_coverage(quantiles, y, level) for level in (0.9, 0.5)}
    return found | {"rmse": rmse(values, y)}


def by_method(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    values = runs.dropna(subset=metric).pivot(index="table", columns="method", values=metric)
    return values[[method for method in METHODS if method in values]].rename(index="`{}`".format)


def as_text(values: pd.DataFrame) -> pd.DataFrame:
    """Round to four digits, and make each row's lowest bold."""
    text = values.map(lambda value: np.format_float_positional(value, 4, fractional=False, trim="-"))
    return text.mask(values.eq(values.min(axis=1), axis=0), "**" + text + "**").mask(values.isna(), "")


def report(runs: pd.DataFrame, folder: Path) -> None:
    sampled, whole, summary = runs[~runs["whole"]], runs[runs["whole"]], {}
    for metric, name in METRICS.items():
        if len(values := by_method(sampled, metric)):
            if "CatBoost" in values:
                summary[name] = geometric_mean(values.div(values["CatBoost"], axis=0))
            if metric == "seconds":
                continue
            table = as_text(values)
            if metric == "crps":
                table["Coverage of DEKL's 90% interval"] = by_method(sampled, "90%")["DEKL"].map("{:.1%}".format)
            save_table(table.reset_index(), folder / f"tables_{metric.replace(' ', '_')}.md")
    if summary:
        table = pd.DataFrame(summary).T[list(values)].map("{:.2f}".format).replace("nan", "")
        save_table(table.reset_index(names="Score over CatBoost's"), folder / "tables_summary.md")
    if len(whole):
        whole = whole.assign(seconds=whole["seconds"].round())
        parts = {name: as_text(part) for metric, name in METRICS.items() if len(part := by_method(whole, metric))}
        save_table(pd.concat(parts, names=["score"]).reset_index(), folder / "tables_whole.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--tables", nargs="+", default=[*REGRESSION_TABLES, *CLASSIFICATION_TABLES], help="tables")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), help="methods")
    parser.add_argument("--no-whole", action="store_true", help="leave out the runs on all rows")
    args = parser.parse_args(argv)

    def run(table: str, method: str, whole: bool) -> dict:
        task, y = split(table, whole=whole, steps=args.steps)
        return scores(METHODS[method](task), y)

    def can_run(table: str, method: str, whole: bool) -> bool:
        if whole:
            return not args.no_whole and table in LARGEST and method in ON_LARGEST
        return method != "NGBoost" or table in REGRESSION_TABLES

    jobs = [job for job in grid(whole=[False, True], method=args.methods, table=args.tables) if can_run(**job)]
    runs = ResultsFile(args.output / "tables.csv").complete(jobs, run, steps=args.steps)
    if "DEKL" in set(runs["method"]):
        report(runs, args.output)


if __name__ == "__main__":
    main()
