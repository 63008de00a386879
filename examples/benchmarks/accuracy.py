"""DEKLRegressor and its peers on the nine UCI sets. Finished runs are skipped."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from examples.benchmarks.peers import METHODS
from examples.benchmarks.runs import make_benchmark_parser, score, warm_up
from examples.datasets import UCI_NAMES, uci_split
from examples.metrics import FORMATS
from examples.paper.report import PUBLISHED
from examples.results_file import ResultsFile, grid, save_figure, save_table

OURS = "DEKLRegressor"
# For each large set, the splits that DEKLRegressor runs. Small sets have 20.
LARGE = {"kin8nm": 5, "naval": 5, "power": 5, "protein": 2}


def num_splits(dataset: str, method: str) -> int:
    if method == OURS:
        return LARGE.get(dataset, 20)
    is_left_out = method == "Exact GP" or (method == "`cross_fit`" and dataset in ("naval", "protein"))
    return 5 if dataset not in LARGE else 0 if is_left_out else 2


def own_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Return our means and standard errors over all splits, beside the better of the paper's two DEKL variants."""
    rows = []
    for dataset, own in runs[runs["method"] == OURS].groupby("dataset"):
        paper = PUBLISHED.loc[dataset].loc[["DEKL-I", "DEKL-O"]].min()
        digits = 6 if own["rmse"].mean() < 0.001 else 4 if own["rmse"].mean() < 0.1 else 3
        rows.append(
            {
                "Data set": dataset.capitalize(),
                "Splits": len(own),
                "rmse": f"{own['rmse'].mean():.{digits}f}",
                "The RMSE's standard error": f"{own['rmse'].sem():.{digits}f}",
                "Paper's RMSE": f"{paper['rmse']:.2f}",
                "nll": f"{own['nll'].mean():.2f}",
                "The NLL's standard error": f"{own['nll'].sem():.2f}",
                "Paper's NLL": f"{paper['nll']:.2f}",
                "95% coverage": f"{own['coverage'].mean():.1%}",
            }
        )
    return pd.DataFrame(rows)


def peer_table(means: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return a column per method. The best RMSE or NLL of a row is bold."""
    values = means[metric].unstack()
    values = values[[method for method in METHODS if method in values]].rename(index=str.capitalize)
    text = values.map(FORMATS[metric].format).mask(values.isna(), "")
    if metric in ("rmse", "nll"):
        text = text.mask(values.eq(values.min(axis=1), axis=0), "**" + text + "**")
    return text.reset_index(names="Data set")


def report(runs: pd.DataFrame, folder: Path) -> None:
    save_table(own_table(runs), folder / "accuracy.md")
    shared = runs[runs["split"] < runs["dataset"].map(lambda dataset: num_splits(dataset, "vbll"))]
    means = shared.groupby(["dataset", "method"])[list(FORMATS)].mean()
    for metric in ("rmse", "nll", "coverage"):
        save_table(peer_table(means, metric), folder / f"peers_{metric}.md")

    figure = Figure(figsize=(10, 8), layout="constrained")
    for ax, (dataset, own) in zip(figure.subplots(3, 3).flat, means.groupby("dataset"), strict=False):
        for (_, method), row in own.iterrows():
            place = list(METHODS).index(method)
            ax.plot(row["seconds"], row["nll"], f"C{place}{'*PosD^v'[place]}", ms=8 if place else 15, label=method)
        ax.set(title=dataset.capitalize(), xlabel="Seconds", ylabel="Test NLL", xlim=0)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(METHODS))
    save_figure(figure, folder / "nll_against_time.png")


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--datasets", nargs="+", choices=UCI_NAMES, default=UCI_NAMES, help="data sets")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), help="methods")
    parser.add_argument("--splits", type=int, default=20, help="use at most this many splits")
    args = parser.parse_args(argv)
    warm_up(args.methods)

    def run(dataset: str, method: str, split: int) -> dict:
        return score(method, uci_split(dataset, split), args.steps)[0]

    jobs = grid(dataset=args.datasets, method=args.methods, split=range(args.splits))
    jobs = [job for job in jobs if job["split"] < num_splits(job["dataset"], job["method"])]
    report(ResultsFile(args.output / "accuracy.csv").complete(jobs, run, steps=args.steps), args.output)


if __name__ == "__main__":
    main()
