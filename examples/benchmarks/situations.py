"""Error bars on real data that is not clean and independent. Finished runs are skipped."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.stats import norm
from sklearn.model_selection import TimeSeriesSplit
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

from examples.benchmarks.peers import STRESSED
from examples.benchmarks.runs import make_benchmark_parser
from examples.datasets import load_bike, load_uci, standardize
from examples.metrics import auroc, coverage, rmse
from examples.results_file import ResultsFile, grid, mean_table, save_table
from examples.sentences import banking_questions, embed
from examples.tables import load_table
from gpytorch_dekl.sklearn import DEKLClassifier, DEKLRegressor

OURS, LEVEL, HOURS_A_WEEK = "DEKLRegressor", 0.9, 168
MAX_EXACT_ROWS = 1000


class Situation(NamedTuple):
    """A table, the rows to fit, the rows that come later, and the rows to test.

    ``DEKLRegressor`` takes the later rows by ``update``. The peers are fitted again with them.
    """

    x: np.ndarray
    y: np.ndarray
    train: np.ndarray
    later: np.ndarray
    test: np.ndarray
    groups: np.ndarray | None = None
    cv: TimeSeriesSplit | None = None
    is_weekly: bool = False


def shuffled(name: str) -> tuple[np.ndarray, np.ndarray]:
    x, y = (part.numpy() for part in load_uci(name))
    order = np.random.RandomState(0).permutation(len(y))
    return x[order], y[order]


def concrete(*, code: float | None = None, slip: float | None = None) -> Situation:
    """Perhaps with a code in one training target, or with one later target times ``slip``."""
    (x, y), (train, later, test) = shuffled("concrete"), np.split(np.arange(1030), [700, 701])
    y[7] = code or y[7]
    y[later] *= slip or 1
    return Situation(x, y, train, later if slip else later[:0], test)


def hot_days(num_later: int) -> Situation:
    """Fit a power plant's output below 20 °C, and test it above 30 °C."""
    x, y = shuffled("power")
    hot = np.flatnonzero(x[:, 0] > 30)
    return Situation(x, y, np.flatnonzero(x[:, 0] < 20)[:2000], hot[:num_later], hot[50:])


def new_mixtures(*, with_groups: bool) -> Situation:
    """Each mixture of concrete was crushed at several ages."""
    x, y = shuffled("concrete")
    mixture = np.unique(x[:, :7], axis=0, return_inverse=True)[1]
    is_new = np.random.RandomState(0).rand(len(y))[mixture] < 0.3
    train = np.flatnonzero(~is_new)
    return Situation(x, y, train, train[:0], np.flatnonzero(is_new), mixture[train] if with_groups else None)


def later_hours(**options: object) -> Situation:
    table, counts = load_bike()
    train, test = np.split(np.arange(len(table)), [round(0.7 * len(table))])
    return Situation(table.to_numpy(dtype=float), counts.double().numpy(), train, test[:0], test, **options)


# Each situation, and whether the peers have a run of their own in it.
SITUATIONS: dict[str, tuple[Callable[[], Situation], bool]] = {
    "Concrete, clean": (concrete, True),
    "Concrete, one target is -9999": (lambda: concrete(code=-9999), True),
    "Concrete, one later target is ten times too large": (lambda: concrete(slip=10), True),
    "Concrete, new mixtures": (lambda: new_mixtures(with_groups=False), True),
    "Concrete, new mixtures, with `groups`": (lambda: new_mixtures(with_groups=True), False),
    "Power, hot days": (lambda: hot_days(0), True),
    "Power, hot days, after 50 of them": (lambda: hot_days(50), True),
    "Bikes, later hours": (later_hours, True),
    "Bikes, with `cv`": (lambda: later_hours(cv=TimeSeriesSplit()), False),
    "Bikes, with weekly `calibrate` and `update`": (lambda: later_hours(is_weekly=True), False),
}


def own_prediction(situation: Situation, steps: int | None) -> np.ndarray:
    """Return the means and the intervals' ends, ``(3, N)``."""
    x, y, train, later, test = situation[:5]
    model = DEKLRegressor(num_steps=steps, cv=situation.cv, random_state=0, progress=False)
    model.fit(x[train], y[train], groups=situation.groups)
    if len(later):
        model.update(x[later], y[later])
    parts = []
    for rows in np.split(test, range(HOURS_A_WEEK, len(test), HOURS_A_WEEK)):
        parts.append([model.predict(x[rows]), *model.predict_interval(x[rows], LEVEL)])
        if situation.is_weekly:
            model.calibrate(x[rows], y[rows]).update(x[rows], y[rows])
    return np.concatenate(parts, axis=-1)


def peer_prediction(method: str, situation: Situation, steps: int | None) -> np.ndarray:
    x, y, train, later, test = situation[:5]
    if method == "Exact GP" and len(train) > MAX_EXACT_ROWS:
        train = np.random.RandomState(0).permutation(train)[:MAX_EXACT_ROWS]
    data = standardize(*map(torch.from_numpy, (x, y, np.concatenate([later, train]), test)))
    mean, variance = STRESSED[method](data.train_x, data.train_y, data.test_x, steps)
    mean, stddev = (mean * data.y_scale + data.y_mean).numpy(), (variance.sqrt() * data.y_scale).numpy()
    return np.stack([mean, *norm.interval(LEVEL, mean, stddev)])


def letters() -> tuple[np.ndarray, ...]:
    """Return 4,000 rows of twenty letters and their labels, other rows of those, and rows of the other six."""
    x, y = load_table("letter")
    random = np.random.RandomState(0)
    is_seen, x = y.isin(random.permutation(y.unique())[:20]).to_numpy(), StandardScaler().fit_transform(x)
    seen = random.permutation(np.flatnonzero(is_seen))
    return x[seen[:4000]], y.to_numpy()[seen[:4000]], x[seen[4000:6000]], x[~is_seen][:2000]


def intents() -> tuple[np.ndarray, ...]:
    questions = banking_questions()
    x, test, unseen = (embed(texts).numpy() for texts in (questions.train, questions.test, questions.unseen))
    return x, questions.train_labels.numpy(), test, unseen


NOVELTIES = {"Letters": letters, "Banking77 intents": intents}


def run(situation: str, method: str, steps: int | None) -> dict:
    rows = SITUATIONS[situation][0]()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        mean, low, high = own_prediction(rows, steps) if method == OURS else peer_prediction(method, rows, steps)
    y, warns = rows.y[rows.test], method == OURS and any(each.category is UserWarning for each in caught)
    return {"rmse": rmse(mean, y), "coverage": coverage(low, high, y), "width": np.median(high - low), "warns": warns}


def novelty(data: str, steps: int | None) -> dict:
    x, y, seen, unseen = NOVELTIES[data]()
    model = DEKLClassifier(num_steps=steps, random_state=0, progress=False).fit(x, y)
    neighbours = NearestNeighbors(n_neighbors=1).fit(x)
    of_seen, of_unseen = model.novelty_score(seen), model.novelty_score(unseen)
    return {
        "AUROC of `novelty_score`": auroc(of_seen, of_unseen),
        "AUROC of the nearest neighbour": auroc(*(neighbours.kneighbors(rows)[0][:, 0] for rows in (seen, unseen))),
        "Seen classes above 1": np.mean(of_seen > 1),
        "Unseen above 1": np.mean(of_unseen > 1),
        "Confidence in unseen": model.predict_proba(unseen).max(1).mean(),
    }


def report(runs: pd.DataFrame, novelties: pd.DataFrame, folder: Path) -> None:
    if len(runs):
        runs = runs.sort_values("situation", key=lambda names: names.map(list(SITUATIONS).index))
        formats = {"rmse": "{:.3g}", "coverage": "{:.0%}", "width": "{:.0f}", "warns": "{:.0f}"}
        table = mean_table(runs, ["situation", "method"], formats, STRESSED)
        table["warns"] = table["warns"].map({"0": "", "1": "Yes"})
        save_table(
            table.rename(columns={"coverage": "90% coverage", "width": "Median width"}), folder / "situations.md"
        )
    if len(novelties):
        save_table(novelties.drop(columns="steps").round(2), folder / "novelty.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--methods", nargs="+", choices=STRESSED, default=list(STRESSED), help="methods")
    parser.add_argument("--only", default="", help="run only what has this text in its name")
    args = parser.parse_args(argv)
    jobs, steps = grid(situation=[name for name in SITUATIONS if args.only in name], method=args.methods), args.steps
    jobs = [job for job in jobs if job["method"] == OURS or SITUATIONS[job["situation"]][1]]
    runs = ResultsFile(args.output / "situations.csv").complete(jobs, partial(run, steps=steps), steps=steps)
    jobs = grid(data=[name for name in NOVELTIES if args.only in name])
    novelties = ResultsFile(args.output / "novelty.csv").complete(jobs, partial(novelty, steps=steps), steps=steps)
    report(runs, novelties, args.output)


if __name__ == "__main__":
    main()
