"""Public data sets for the examples.

Each file is downloaded once, from the pinned URL in ``datasets.json``, and checked against its SHA-256. Set the
environment variable ``DEKL_DATA`` to choose the folder; the default is the user's cache. ``docs/data.md`` credits the
sources.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pooch
import torch
from scipy.io import loadmat
from torch import Tensor

REGISTRY = json.loads(Path(__file__).with_suffix(".json").read_text())
UCI_NAMES = ("boston", "concrete", "energy", "kin8nm", "naval", "power", "protein", "wine", "yacht")


class DataUnavailableError(OSError):
    """A file is absent and cannot be downloaded, or it is not the expected one."""


def data_folder() -> Path:
    """Return the folder that holds the files."""
    return Path(os.environ.get("DEKL_DATA") or pooch.os_cache("gpytorch_dekl")).expanduser()


def fetch(name: str) -> Path:
    """Return the path of a verified file, downloading it if it is absent. A file that is there is never replaced."""
    url, sha256 = REGISTRY[name]["url"], REGISTRY[name]["sha256"]
    folder = data_folder()
    path = folder / name
    remedy = f"Download {url} and save it as {name} in {folder}, or set DEKL_DATA to a folder that has it."
    if not path.exists():
        try:
            pooch.retrieve(url, f"sha256:{sha256}", fname=name, path=folder)
        except (OSError, ValueError) as error:
            raise DataUnavailableError(f"Could not fetch {name} ({error}). {remedy}") from error
    elif (found := pooch.file_hash(str(path))) != sha256:
        raise DataUnavailableError(f"{name} has the SHA-256 hash {found}, but {sha256} is expected. {remedy}")
    return path


def load_uci(name: str) -> tuple[Tensor, Tensor]:
    """Return the float64 inputs and targets of one of the paper's nine regression sets."""
    if name not in UCI_NAMES:
        raise ValueError(f"name must be one of {UCI_NAMES}, got {name!r}.")
    table = torch.from_numpy(np.loadtxt(fetch(f"uci_{name}.txt")))
    target = 16 if name == "naval" else -1  # Naval's last column is a second target, which the benchmark leaves out.
    return table[:, :target], table[:, target]


def num_uci_splits(name: str) -> int:
    """Return how many standard splits a set has."""
    return 5 if name == "protein" else 20


def standard_splits(num_rows: int, num_splits: int = 20) -> list[tuple[Tensor, Tensor]]:
    """Return the train and test indices of the 90/10 splits of Hernández-Lobato and Adams (2015)."""
    random = np.random.RandomState(1)
    orders = [torch.from_numpy(random.permutation(num_rows)) for _ in range(num_splits)]
    num_train = round(0.9 * num_rows)
    return [(order[:num_train], order[num_train:]) for order in orders]


class Split(NamedTuple):
    """Float32 rows, standardised by the training part. ``y * y_scale + y_mean`` is in the target's own units."""

    train_x: Tensor
    train_y: Tensor
    test_x: Tensor
    test_y: Tensor
    y_mean: Tensor
    y_scale: Tensor


def standardize(x: Tensor, y: Tensor, train: Tensor, test: Tensor) -> Split:
    """Split the rows by index, and scale every column to the training part's mean and standard deviation."""
    (x_mean, x_scale), (y_mean, y_scale) = _moments(x[train].double()), _moments(y[train].double())
    x, y = ((x - x_mean) / x_scale).float(), ((y - y_mean) / y_scale).float()
    return Split(x[train], y[train], x[test], y[test], y_mean.float(), y_scale.float())


def _moments(values: Tensor) -> tuple[Tensor, Tensor]:
    constant = values.amax(0) == values.amin(0)  # Rounding can give a constant column a nonzero deviation.
    return values.mean(0), values.std(0).masked_fill(constant, 1)


def uci_split(name: str, split: int = 0) -> Split:
    """Return one standard split of a UCI set, standardised."""
    x, y = load_uci(name)
    if not 0 <= split < num_uci_splits(name):
        raise ValueError(f"{name} has the splits 0 to {num_uci_splits(name) - 1}, got {split}.")
    return standardize(x, y, *standard_splits(len(y), split + 1)[split])


def load_mnist() -> tuple[Tensor, Tensor]:
    """Return 5,000 digits ``(N, 1, 28, 28)`` in [0, 1] and their labels, in a fixed shuffled order."""
    table = torch.tensor(pd.read_csv(fetch("mnist_5k.csv.gz"), header=None).to_numpy())
    table = table[np.random.RandomState(0).permutation(len(table))]  # The file is sorted by label.
    return table[:, :-1].float().view(-1, 1, 28, 28) / 255, table[:, -1].long()


def load_olivetti() -> tuple[Tensor, Tensor]:
    """Return 400 faces ``(N, 1, 64, 64)`` in [0, 1], and the subject that each one shows."""
    faces = torch.tensor(loadmat(fetch("olivettifaces.mat"))["faces"], dtype=torch.float32)
    return faces.T.reshape(400, 1, 64, 64).mT / 255, torch.arange(400) // 10


def load_bike() -> tuple[pd.DataFrame, Tensor]:
    """Return the calendar and weather of 17,379 hours, and the number of bicycles hired in each."""
    table = pd.read_csv(fetch("bike_hour.csv"))
    # casual and registered sum to the target.
    return table.drop(columns=["instant", "dteday", "casual", "registered", "cnt"]), torch.tensor(
        table["cnt"].to_numpy()
    )


def load_bike_series() -> tuple[Tensor, Tensor]:
    """Return the same hours as a series, in which a few are absent: the hours since 2011 ``(N, 1)``, and the hires."""
    table = pd.read_csv(fetch("bike_hour.csv"))
    days = (pd.to_datetime(table["dteday"], format="mixed") - pd.Timestamp("2011-01-01")).dt.days
    return torch.tensor((24 * days + table["hr"]).to_numpy()).float()[:, None], torch.tensor(table["cnt"].to_numpy())


def load_energy_two_targets() -> tuple[Tensor, Tensor]:
    """Return 768 buildings ``(N, 8)``, and their heating and cooling loads ``(N, 2)``."""
    table = torch.tensor(pd.read_csv(fetch("energy_two_targets.csv")).iloc[:, :10].dropna().to_numpy())
    return table[:, :8], table[:, 8:]


def load_motorcycle() -> tuple[Tensor, Tensor]:
    """Return 133 times ``(N, 1)`` in ms after a simulated crash, and the head's acceleration in g."""
    table = pd.read_csv(fetch("mcycle.csv"))
    return torch.tensor(table[["times"]].to_numpy()), torch.tensor(table["accel"].to_numpy())
