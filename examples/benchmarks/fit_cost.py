"""The time and memory of DEKLRegressor's fit as the rows grow, and of SVGP-DKL's on the fewest rows."""

from collections.abc import Callable
from functools import partial

import pandas as pd
import torch
from sklearn.datasets import make_friedman1

from examples.benchmarks.measure import isolated
from examples.benchmarks.peers import METHODS
from examples.benchmarks.runs import make_benchmark_parser, warm_up
from examples.datasets import standardize
from examples.results_file import save_table


def prepare(method: str, num_rows: int, steps: int | None) -> Callable[[], object]:
    x, y = map(torch.from_numpy, make_friedman1(num_rows, n_features=8, noise=1.0, random_state=0))
    data = standardize(x, y, torch.arange(num_rows), torch.arange(10))
    warm_up([method])
    return partial(METHODS[method], data.train_x, data.train_y, data.test_x, steps)


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[1000, 10_000, 100_000], help="sizes of the data")
    args = parser.parse_args(argv)
    rows = []
    for method, num_rows in [("SVGP-DKL", args.rows[0]), *(("DEKLRegressor", count) for count in args.rows)]:
        seconds, megabytes, _ = isolated(prepare, method, num_rows, args.steps)
        rows.append(
            {"method": method, "rows": f"{num_rows:,}", "seconds": f"{seconds:.1f}", "Added MB": f"{megabytes:.0f}"}
        )
    save_table(pd.DataFrame(rows), args.output / "fit_cost.md")


if __name__ == "__main__":
    main()
