"""Train one DEKL model whose learners are spread over processes, and time it.

    torchrun --standalone --nproc-per-node 2 examples/sharded_training.py

Each process takes one thread, or one GPU if there are enough. With --checkpoint, a killed run resumes.
"""

import argparse
import os
import statistics
import time
from datetime import timedelta
from itertools import pairwise

import torch
import torch.distributed as dist
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import VariationalELBO

from gpytorch_dekl import DEKL, MLPEnsemble, fit
from gpytorch_dekl.distributed import ShardedEnsemble


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--learners", type=int, default=8, help="learners over all processes")
    parser.add_argument("--width", type=int, default=1024, help="width of each learner's two hidden layers")
    parser.add_argument("--epochs", type=int, default=8, help="epochs of ten steps")
    parser.add_argument("--checkpoint", help="a file to resume from")
    args = parser.parse_args(argv)

    use_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if use_gpus else "cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if use_gpus else "gloo", timeout=timedelta(minutes=2))
    rank, size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # The same rows on every rank,
    x = torch.randn(3072, 8).to(device)
    y = x[:, 0].sin() + x[:, 1] * x[:, 2] / 2 + 0.1 * torch.randn(3072).to(device)
    torch.manual_seed(1 + rank)  # and different learners.
    local = MLPEnsemble(8, (args.width, args.width), num_learners=len(range(rank, args.learners, size)))
    model = DEKL(ShardedEnsemble(local))
    mll = VariationalELBO(GaussianLikelihood(), model, num_data=2560).to(device)

    times = []
    options = {"epochs": args.epochs, "batch_size": 256, "checkpoint": args.checkpoint}
    fit(mll, (x[:2560], y[:2560]), callback=lambda _: times.append(time.perf_counter()), **options)
    with torch.no_grad():
        rmse = (model(x[2560:]).mean - y[2560:]).square().mean().sqrt()  # Every rank takes part in a prediction.
    if rank == 0:
        print(f"{size} process(es) on {device.type}: test RMSE {rmse:.3f}")
        if len(times) > 1:
            print(f"{100 * statistics.median(end - start for start, end in pairwise(times)):.1f} ms a step")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
