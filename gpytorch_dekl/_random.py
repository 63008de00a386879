"""Seeded work that leaves the caller's random state alone."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Torch's default generators belong to the process, so threads must take turns.
_LOCK = threading.RLock()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and of ``device``, and put their states back afterwards."""
    on_gpu = device.type == "cuda"
    with _LOCK, torch.random.fork_rng(devices=[device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield
