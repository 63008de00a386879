"""One scored and timed run of a regressor."""

import argparse
import time

import torch

from examples.benchmarks.peers import BESIDE_REFINE, METHODS, STRESSED
from examples.datasets import Split
from examples.metrics import regression_scores
from examples.results_file import make_parser


def make_benchmark_parser(description: str) -> argparse.ArgumentParser:
    """Return a parser with ``--output`` and ``--steps``."""
    parser = make_parser(description, "build/benchmarks", device=False)
    parser.add_argument("--steps", type=int, help="cut every model's training to this many steps")
    return parser


def score(method: str, data: Split, steps: int | None) -> tuple[dict, torch.Tensor, torch.Tensor]:
    """Return the test scores with the processor time, and the predicted means and variances."""
    start = time.process_time()
    mean, variance = (METHODS | STRESSED | BESIDE_REFINE)[method](data.train_x, data.train_y, data.test_x, steps)
    seconds = time.process_time() - start
    return {**regression_scores(mean, variance, data.test_y, data.y_scale), "seconds": seconds}, mean, variance


def warm_up(methods: list[str]) -> None:
    """Keep imports and first calls out of the times."""
    torch.manual_seed(0)
    x, y = torch.randn(100, 2), torch.randn(100)
    for method in methods:
        METHODS[method](x, y, x[:5], 2)
