"""DEKLRegressor's time to fit and to predict(return_std=True), on one thread and two, beside another checkout's."""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module, util
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from examples.benchmarks.measure import interleaved_medians, isolated, seconds
from examples.benchmarks.runs import make_benchmark_parser
from examples.datasets import uci_split
from examples.results_file import save_table
from gpytorch_dekl.sklearn import DEKLRegressor


def regressor_of(checkout: Path) -> type:
    """Import another version of the package beside this one."""
    spec = util.spec_from_file_location("other_dekl", checkout / "gpytorch_dekl" / "__init__.py")
    sys.modules[spec.name] = package = util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return import_module("other_dekl.sklearn").DEKLRegressor


def prepare(regressor: DEKLRegressor, x: np.ndarray, num_rows: int) -> Callable[[], object]:
    rows = np.resize(x, (num_rows, x.shape[1]))
    regressor.predict(rows[:1], return_std=True)
    return lambda: len(regressor.predict(rows, return_std=True))


def on_threads(call: Callable[[], object], num_threads: int) -> float:
    torch.set_num_threads(num_threads)
    elapsed = seconds(call)
    torch.set_num_threads(1)
    return elapsed


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--datasets", nargs="+", default=["concrete", "kin8nm"], help="data sets")
    parser.add_argument("--against", type=Path, help="a checkout of another version")
    parser.add_argument("--rows", type=int, default=20_000, help="the rows of a large call")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    options, table = {"num_steps": args.steps, "random_state": 0, "progress": False}, []
    others = [regressor_of(args.against)(**options)] if args.against else []
    DEKLRegressor(num_steps=1).fit(np.eye(3), np.arange(3))  # Keeps first calls out of the times.
    for name in args.datasets:
        split, regressor = uci_split(name), DEKLRegressor(**options)
        x, y = split.train_x.double().numpy(), split.train_y.double().numpy()
        two, one = (on_threads(partial(regressor.fit, x, y), count) for count in (2, 1))
        fitted = [regressor, *(other.fit(x, y) for other in others)]
        row = {"data": f"{name.capitalize()}, {len(x):,} rows", "Fit, s": f"{one:.1f}", "On two threads": f"{two:.1f}"}
        for label, num_rows, rounds in (
            ("One row, ms", 1, args.rows // 40 + 1),
            ("1,000 of many rows, ms", args.rows, 7),
        ):
            ours, *other = interleaved_medians(seconds, [prepare(each, x, num_rows) for each in fitted], rounds)
            gain = f" ({other[0] / ours:.1f}×)" if other else ""
            row[label] = f"{1000 * ours / max(1, num_rows / 1000):.2f}{gain}"
        (two,) = interleaved_medians(partial(on_threads, prepare(regressor, x, args.rows)), [2], rounds=7)
        row["The same on two threads"] = f"{1e6 * two / args.rows:.2f}"
        cost = isolated(partial(prepare, regressor, x, 50 * args.rows))
        table.append(row | {f"MB added by {50 * args.rows:,} rows": f"{cost.megabytes:.0f}"})
    save_table(pd.DataFrame(table), args.output / "estimator_speed.md")


if __name__ == "__main__":
    main()
