"""The time and memory of one call."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    result: Any
    peak_megabytes: float


def seconds(function: Callable[[], object]) -> float:
    """Return a call's wall time, with any work that it has queued on a GPU."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


def interleaved_medians(measure: Callable[[Any], float], subjects: Sequence[object], rounds: int) -> list[float]:
    """Return each subject's median. They take turns, so that a drift in the machine's speed touches all alike."""
    table = [[measure(subject) for subject in subjects] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*table, strict=True)]


def tensor_megabytes(function: Callable[[], object]) -> float:
    """Return the most that a call adds to the memory of live tensors, on the GPU if one is in use."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.max_memory_allocated()
        function()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]")) / 1e6


def fresh_processes() -> multiprocessing.context.BaseContext:
    """Return a source of processes that have run nothing. A fork server imports the libraries once for all of them."""
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(["gpytorch_dekl.sklearn", "torch._dynamo", "pandas", "matplotlib.figure"])
    return context


def isolated(prepare: Callable[..., Callable[[], object]], *arguments: object) -> Cost:
    """In a fresh process on one thread, call what ``prepare`` returns, and measure it.

    The megabytes are what it adds to the peak of resident memory, and the peak is the whole process's. Both need Linux.
    """
    with ProcessPoolExecutor(1, fresh_processes()) as pool:
        return pool.submit(_measure, prepare, *arguments).result()


def _measure(prepare: Callable[..., Callable[[], object]], *arguments: object) -> Cost:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    function, results = prepare(*arguments), []
    before = _peak_bytes(reset=True)
    elapsed = seconds(lambda: results.append(function()))
    return Cost(elapsed, (_peak_bytes() - before) / 1e6, results[0], _peak_bytes() / 1e6)


def _peak_bytes(*, reset: bool = False) -> float:
    if sys.platform != "linux":
        return float("nan")
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
