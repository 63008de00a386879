"""Time a training step against stock SVGP-DKL, and predict a million rows. Everything runs on one CPU thread."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from torch import Tensor, nn

from examples.datasets import uci_split
from examples.stock_dkl import SparseGP
from gpytorch_dekl import DEKL, MLPEnsemble, fit

BATCH_SIZE = 128


def hand_written_loop(model: nn.Module, x: Tensor, y: Tensor) -> Callable[..., None]:
    """Return a function that trains by GPyTorch's usual loop, with default Adam."""
    mll = VariationalELBO(GaussianLikelihood(), model, num_data=len(y))
    optimizer = torch.optim.Adam(mll.parameters())

    def train(epochs: int) -> None:
        for _ in range(epochs):
            for rows in torch.randperm(len(y)).split(BATCH_SIZE):
                optimizer.zero_grad()
                (-mll(model(x[rows]), y[rows])).backward()
                optimizer.step()

    return train


def through_fit(batch_shape: tuple[int, ...], x: Tensor, y: Tensor) -> Callable[..., object]:
    """Return a function that trains DEKL models by ``fit``, set-up and checks included."""
    model = DEKL(MLPEnsemble(x.size(-1), batch_shape=batch_shape))
    mll = VariationalELBO(GaussianLikelihood(batch_shape=batch_shape), model, num_data=len(y))
    return partial(fit, mll, (x, y), batch_size=BATCH_SIZE, progress=False)


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_steps(epochs: int, rounds: int) -> None:
    x, y, *_ = uci_split("kin8nm")
    extractor = nn.Sequential(nn.Linear(8, 250), nn.ReLU(), nn.Linear(250, 5))
    contestants = {
        "Stock SVGP-DKL": (1, hand_written_loop(SparseGP(extractor, extractor(x[:100])), x, y)),
        "DEKL, hand-written loop": (1, hand_written_loop(DEKL(MLPEnsemble(8)), x, y)),
        "DEKL, fit": (1, through_fit((), x, y)),
        "DEKL, fit, batch of 20": (20, through_fit((20,), x, y)),
    }
    # Interleaved, so that a drift in the machine's speed touches all alike. The first round warms up.
    times = [[seconds(partial(train, epochs=epochs)) for _, train in contestants.values()] for _ in range(rounds + 1)]
    medians = [statistics.median(column) for column in zip(*times[1:], strict=True)]
    steps = epochs * -(-len(y) // BATCH_SIZE)
    print("| Training | ms per model and step | Speed-up |\n|---|---|---|")
    for (name, (models, _)), median in zip(contestants.items(), medians, strict=True):
        print(f"| {name} | {1000 * median / steps / models:.2f} | {medians[0] * models / median:.1f}× |")


@torch.no_grad()
def time_prediction(num_rows: int) -> None:
    model, likelihood, x = DEKL(MLPEnsemble(8)).eval(), GaussianLikelihood(), torch.randn(num_rows, 8)
    elapsed = seconds(lambda: likelihood(model(x)).confidence_region())
    print(f"\nMeans and variances of {num_rows:,} rows, in one call: {elapsed:.1f} s")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3, help="epochs per timing")
    parser.add_argument("--rounds", type=int, default=7, help="timings of each contestant")
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows to predict")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    time_steps(args.epochs, args.rounds)
    time_prediction(args.rows)


if __name__ == "__main__":
    main()
