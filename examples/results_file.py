"""What the experiments share: their options, one resumable runner, tables and figures."""

import argparse
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from tqdm.auto import tqdm


def make_parser(description: str, output: str = "build/paper", *, device: bool = True) -> argparse.ArgumentParser:
    """Return a parser with ``--output``, and optionally ``--device``."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path(output), help="folder of the result files")
    if device:
        parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where to train")
    return parser


class ResultsFile:
    """A CSV file with one row per finished run."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path

    def find(self, settings: dict | None = None, **key: object) -> list[dict]:
        """Return the rows that match ``key``, which must have been run with ``settings``."""
        rows = pd.read_csv(self.path).to_dict("records") if self.path.exists() else []
        rows = [row for row in rows if all(row[name] == value for name, value in key.items())]
        for name, value in (settings or {}).items():
            if other := {row[name] for row in rows} - {value}:
                raise SystemExit(
                    f"{self.path} has {key} with {name}={other.pop()}, not {value}. Choose another --output."
                )
        return rows

    def append(self, rows: list[dict]) -> None:
        """Add rows in one write, so that an interruption or a second process leaves no half of one."""
        columns = pd.read_csv(self.path, nrows=0).columns if self.path.exists() else None
        text = pd.DataFrame(rows, columns=columns).to_csv(index=False, header=columns is None, float_format="%.6g")
        with self.path.open("a", newline="") as file:
            file.write(text)

    def complete(
        self, jobs: Iterable[dict], run: Callable[..., dict | Iterable[dict]], **settings: object
    ) -> pd.DataFrame:
        """Run the jobs that the file lacks, on one thread, and return all its rows.

        Args:
            jobs: Each has the arguments of ``run``. Its ``seed`` or ``split`` also seeds torch.
            run: Returns a job's scores, or several rows of them.
            settings: What all runs in the file must share. ``None`` is written as 0.
        """
        torch.set_num_threads(1)
        settings = {name: 0 if value is None else value for name, value in settings.items()}
        for job in tqdm(list(jobs), desc=self.path.stem, unit="run", disable=None):
            if not self.find(settings, **job):
                torch.manual_seed(job.get("seed", job.get("split", 0)))
                found = run(**job)
                self.append([job | settings | row for row in ([found] if isinstance(found, dict) else found)])
        return pd.DataFrame(self.find())


def grid(**choices: Iterable) -> list[dict]:
    """Return a job for each combination of the choices."""
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def mean_table(
    runs: pd.DataFrame, keys: list[str], formats: dict[str, str], methods: Iterable[str] = ()
) -> pd.DataFrame:
    """Return the means of some columns as text. The rows are in the order of the runs, or of any methods given."""
    orders = {key: runs[key].unique() for key in keys} | ({"method": list(methods)} if methods else {})
    ordered = runs.astype({key: pd.CategoricalDtype(order) for key, order in orders.items()})
    means = ordered.groupby(keys, observed=True)[list(formats)].mean()
    cells = {name: means[name].map(form.format).mask(means[name].isna(), "") for name, form in formats.items()}
    return pd.DataFrame(cells).reset_index()


def side_by_side(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Turn one column of a :func:`mean_table` into a column for each method."""
    keys = list(table.columns[: table.columns.get_loc("method")])
    wide = table.pivot(index=keys, columns="method", values=column).fillna("")
    return wide.set_axis(list(wide.columns), axis=1).reset_index()


def save_table(table: pd.DataFrame, path: Path) -> None:
    """Write a Markdown table, and print it."""
    special = {"rmse": "RMSE", "nll": "NLL", "vbll": "`vbll`", "laplace-torch": "`laplace-torch`"}
    header = [special.get(name, name[0].upper() + name[1:]) for name in table.columns]
    lines = [header, ["---"] * len(header), *table.astype(str).to_numpy().tolist()]
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    print(text)


def save_figure(figure: Figure, path: Path) -> None:
    """Write a figure, and say where."""
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
    print(f"Wrote {path}")
