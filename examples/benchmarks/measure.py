"""The time and memory of one call."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch


def seconds(function: Callable[[], object]) -> float:
    """Return a call's wall time, with any work that it has queued on a GPU."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


def isolated(prepare: Callable[..., Callable[[], object]], *arguments: object) -> tuple[float, float]:
    """In a fresh process on one thread, call what ``prepare`` returns. Give its seconds and its added peak megabytes.

    That is the memory of the GPU if one is in use, and else resident memory, which only Linux reports here.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, prepare, *arguments).result()


def _measure(prepare: Callable[..., Callable[[], object]], *arguments: object) -> tuple[float, float]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    function = prepare(*arguments)
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return seconds(function), (torch.cuda.max_memory_allocated() - before) / 1e6
    if not Path("/proc/self/clear_refs").exists():
        return seconds(function), float("nan")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _peak_megabytes()
    return seconds(function), _peak_megabytes() - before


def _peak_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
