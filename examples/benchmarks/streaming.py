"""The time and memory of the exact evidence with its gradient, and of conditioning, as the rows grow."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from examples.benchmarks.measure import isolated
from examples.results_file import make_parser, save_table
from gpytorch_dekl import DEKL, MLPEnsemble, fit, log_evidence

CHUNK_SIZE, WIDTH = 4096, 8
ONE_EPOCH = "One epoch of `fit`, which holds rows out"


class FileChunks(Dataset):
    """Reads one chunk of a raw float32 table at a time. The last column is the target."""

    def __init__(self, path: Path, num_rows: int) -> None:
        self.path, self.num_rows = path, num_rows

    def __len__(self) -> int:
        return -(-self.num_rows // CHUNK_SIZE)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        count = min(CHUNK_SIZE, self.num_rows - index * CHUNK_SIZE) * (WIDTH + 1)
        table = np.fromfile(self.path, np.float32, count, offset=4 * index * CHUNK_SIZE * (WIDTH + 1))
        table = torch.from_numpy(table).view(-1, WIDTH + 1)
        return table[:, :-1], table[:, -1]


def prepare(task: str, source: str, path: Path, num_rows: int) -> Callable[[], object]:
    model, table = DEKL(MLPEnsemble(WIDTH)), np.memmap(path, np.float32, "r", shape=(num_rows, WIDTH + 1))
    data = (
        DataLoader(FileChunks(path, num_rows), batch_size=None)
        if source == "DataLoader"
        else (table[:, :-1], table[:, -1])
    )
    log_evidence(model, (torch.ones(2, WIDTH), torch.ones(2)), noise=0.1, chunk_size=1).backward()  # Loads the code.
    if task == ONE_EPOCH:
        mll, few = VariationalELBO(GaussianLikelihood(), model, num_rows), (torch.randn(9, WIDTH), torch.randn(9))
        fit(copy.deepcopy(mll), few, callback=lambda _: True)
        return lambda: len(fit(mll, data, batch_size=CHUNK_SIZE, callback=lambda _: True, progress=False))
    if task == "`condition`":
        return lambda: model.condition(data, noise=0.1, chunk_size=CHUNK_SIZE).num_features
    return lambda: log_evidence(
        model, data, noise=torch.tensor(0.1, requires_grad=True), chunk_size=CHUNK_SIZE
    ).backward()


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, "build/benchmarks", device=False)
    parser.add_argument("--rows", nargs="+", type=int, default=[10**6, 10**7], help="sizes of the data")
    args = parser.parse_args(argv)
    gradient, rows = "`log_evidence` and its gradient", []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.bin"
        np.random.default_rng(0).standard_normal((max(args.rows), WIDTH + 1), np.float32).tofile(path)
        cases = [(task, "DataLoader", count) for task in (gradient, "`condition`") for count in args.rows]
        cases += [(task, "`numpy.memmap`", args.rows[0]) for task in (gradient, ONE_EPOCH)]
        for task, source, count in cases:
            seconds, megabytes, *_ = isolated(prepare, task, source, path, count)
            rows.append(
                {
                    "task": task,
                    "source": source,
                    "rows": f"{count:,}",
                    "seconds": f"{seconds:.1f}",
                    "Added MB": f"{megabytes:.0f}",
                }
            )
    save_table(pd.DataFrame(rows), args.output / "streaming.md")


if __name__ == "__main__":
    main()
