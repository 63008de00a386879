"""The estimators and their peers on fifteen real tables. Finished runs are skipped."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.distributions import Categorical

from examples.benchmarks.runs import make_benchmark_parser
from examples.benchmarks.table_peers import LEVELS, METHODS, Prediction, Task
from examples.results_file import ResultsFile, save_table
from examples.tables import CLASSIFICATION_TABLES, REGRESSION_TABLES, load_table
from gpytorch_dekl import Scores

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


def crps(quantiles: np.ndarray, y: np.ndarray) -> float:
    """Return twice the mean pinball loss at ``LEVELS``."""
    errors = y[:, None] - quantiles
    return 2 * np.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean()


def log_loss(probabilities: np.ndarray, y: np.ndarray) -> float:
    """Every class gets a probability of at least 1e-6, so that no single row decides the mean."""
    return Scores.of(Categorical(torch.tensor(probabilities.clip(1e-6))), torch.tensor(y)).nll


def coverage(quantiles: np.ndarray, y: np.ndarray, level: float) -> float:
    low, high = (quantiles[:, np.isclose(LEVELS, (1 + sign * level) / 2).argmax()] for sign in (-1, 1))
    return np.mean((low <= y) & (y <= high))


def scores(prediction: Prediction, y: np.ndarray) -> dict[str, float]:
    values, quantiles = prediction.values, prediction.quantiles
    found = dict.fromkeys([*METRICS, "90%", "50%"], np.nan) | {"seconds": prediction.seconds}
    if values.ndim == 2:
        return found | {"log loss": log_loss(values, y)}
    if quantiles is not None:
        found |= {"crps": crps(quantiles, y), "90%": coverage(quantiles, y, 0.9), "50%": coverage(quantiles, y, 0.5)}
    return found | {"rmse": np.sqrt(np.mean((values - y) ** 2))}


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
                summary[name] = np.exp(np.log(values.div(values["CatBoost"], axis=0)).mean())
            if metric == "seconds":
                continue
            table = as_text(values)
            if metric == "crps":
                table["DEKL's 90% interval"] = by_method(sampled, "90%")["DEKL"].map("{:.1%}".format)
            save_table(table.reset_index(), folder / f"tables_{metric.replace(' ', '_')}.md")
    if summary:
        table = pd.DataFrame(summary).T[list(values)].map("{:.2f}".format).replace("nan", "")
        save_table(table.reset_index(names="Over CatBoost"), folder / "tables_summary.md")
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
    torch.set_num_threads(1)
    results, settings = ResultsFile(args.output / "tables.csv"), {"steps": args.steps or 0}
    jobs = [(name, method, False) for method in args.methods for name in args.tables]
    if not args.no_whole:
        jobs += [(name, method, True) for name, method, _ in jobs if name in LARGEST and method in ON_LARGEST]
    for name, method, whole in jobs:
        key = {"table": name, "method": method, "whole": whole}
        if (method != "NGBoost" or name in REGRESSION_TABLES) and not results.find(settings, **key):
            task, y = split(name, whole=whole, steps=args.steps)
            results.append([{**key, **settings, **scores(METHODS[method](task), y)}])
    if results.find(method="DEKL"):
        report(pd.DataFrame(results.find()), args.output)


if __name__ == "__main__":
    main()
