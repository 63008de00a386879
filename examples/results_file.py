"""What the experiments share: their options, resumable result files, tables and figures."""

import argparse
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure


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
        text = pd.DataFrame(rows).to_csv(index=False, header=not self.path.exists(), float_format="%.6g")
        with self.path.open("a", newline="") as file:
            file.write(text)


def side_by_side(cells: pd.Series) -> pd.DataFrame:
    """Make columns of an index's last level, in the order given. pandas's own ``sort=False`` can misplace values."""
    return cells.unstack().loc[cells.index.droplevel(-1).unique(), cells.index.unique(-1)]


def save_table(table: pd.DataFrame, path: Path) -> None:
    """Write a Markdown table, and print it."""
    special = {"rmse": "RMSE", "nll": "NLL", "vbll": "`vbll`"}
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
