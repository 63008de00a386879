"""Time the sharded example under torchrun, on one process and on two, as its learners grow."""

import re
import subprocess
import sys
from functools import partial

import pandas as pd

from examples import sharded_training
from examples.benchmarks.measure import interleaved_medians
from examples.results_file import make_parser, save_table


def milliseconds(num_processes: int, width: int, epochs: int) -> float:
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={num_processes}"]
    command = [sys.executable, "-m", *launcher, sharded_training.__file__, f"--width={width}", f"--epochs={epochs}"]
    return float(re.search(r"(\S+) ms a step", subprocess.check_output(command, text=True))[1])


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, "build/benchmarks", device=False)
    parser.add_argument("--widths", nargs="+", type=int, default=[64, 512, 1024], help="widths of the hidden layers")
    parser.add_argument("--epochs", type=int, default=6, help="epochs of ten steps in a run")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each kind")
    args = parser.parse_args(argv)
    rows = []
    for width in args.widths:
        one, two = interleaved_medians(partial(milliseconds, width=width, epochs=args.epochs), (1, 2), args.rounds)
        cells = {"One process, ms": f"{one:.1f}", "Two processes, ms": f"{two:.1f}", "Speed-up": f"{one / two:.2f}×"}
        rows.append({"Hidden layers": f"{width}, {width}", **cells})
    save_table(pd.DataFrame(rows), args.output / "sharding.md")


if __name__ == "__main__":
    main()
