"""Times contenders in turns, so that a noisy machine treats all alike, and measures their peak memory."""

import contextlib
import ctypes
import dataclasses
import multiprocessing
import re
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = torch.float16 if DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 0) else torch.bfloat16
OURS = "mnmt"


@dataclasses.dataclass(frozen=True)
class Contender:
    run: Callable[[], object]
    prepare: Callable[[], object] = lambda: None  # before each run, not timed
    parts: int = 1  # it does one of this many equal parts of the job, and its time is multiplied


def seconds(contender: Contender) -> float:
    """On a GPU, the time between two events. Other work is queued first, as it is in training, so that the host
    runs ahead of the device, and so that the inputs have left the cache."""
    contender.prepare()
    if DEVICE == "cpu":
        start = time.perf_counter()
        contender.run()
        return time.perf_counter() - start
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    ballast = torch.empty(2**28, dtype=torch.uint8, device=DEVICE)
    for _ in range(20):
        ballast.zero_()
    begin.record()
    contender.run()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 1000


def peak_bytes(contender: Contender) -> int | None:
    """The most memory in use during a run, above that before it: resident on a CPU, allocated on a GPU."""
    contender.prepare()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        contender.run()
        return torch.cuda.max_memory_allocated() - before
    if sys.platform != "linux":
        contender.run()
        return None
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _high_water_mark()
    contender.run()
    return _high_water_mark() - before


def process_peak_bytes() -> int:
    """The most memory that this process has had in use, of the same kind as `peak_bytes`."""
    return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else _high_water_mark()


def _high_water_mark() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


@dataclasses.dataclass(frozen=True)
class Race:
    benchmark: Any  # pytest-benchmark's fixture: it drives the rounds and stores the results
    rounds: int

    def __call__(self, table: str, case: str, contenders: dict[str, Contender], **facts: object) -> None:
        for contender in contenders.values():
            seconds(contender)  # compiles and warms up
        peaks = {name: peak_bytes(contender) for name, contender in contenders.items()}
        self.times_only(table, case, contenders, self.rounds, peaks=peaks, **facts)

    def times_only(self, table: str, case: str, contenders: dict[str, Contender], rounds: int, **facts: object) -> None:
        """Of contenders that are warm already."""
        times: dict[str, list[float]] = {name: [] for name in contenders}

        def peers() -> None:
            for name in contenders:
                if name != OURS:
                    times[name].append(seconds(contenders[name]))

        self.benchmark.pedantic(lambda: times[OURS].append(seconds(contenders[OURS])), setup=peers, rounds=rounds)
        medians = {name: statistics.median(values) * contenders[name].parts for name, values in times.items()}
        spread = (max(times[OURS]) - min(times[OURS])) / medians[OURS]
        self.benchmark.extra_info.update(table=table, case=case, seconds=medians, spread=spread, **facts)

    def apart(self, table: str, case: str, turns: dict[str, Callable[[], float]]) -> None:
        """Each contender has a process of its own, in which its turn returns its time. The best counts."""
        times: dict[str, list[float]] = {name: [] for name in turns}
        with contextlib.ExitStack() as stack:
            fresh = multiprocessing.get_context("spawn")
            processes = {name: stack.enter_context(ProcessPoolExecutor(1, fresh)) for name in turns}

            def one_round() -> None:
                for name, turn in turns.items():
                    times[name].append(processes[name].submit(turn).result())

            self.benchmark.pedantic(one_round, rounds=self.rounds, warmup_rounds=1)
        best = {name: min(values) for name, values in times.items()}
        self.benchmark.extra_info.update(table=table, case=case, seconds=best, statistic="Best")

    def once(self, table: str, case: str, contenders: dict[str, Contender], **facts: object) -> None:
        """One run of each, for its time and its memory, in a case that is too long to repeat."""
        times: dict[str, float] = {}

        def peak(name: str) -> int | None:
            start = time.perf_counter()
            found = peak_bytes(contenders[name])
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            times[name] = time.perf_counter() - start
            return found

        peaks = self.benchmark.pedantic(lambda: {name: peak(name) for name in contenders}, rounds=1)
        self.benchmark.extra_info.update(table=table, case=case, seconds=times, peaks=peaks, **facts)

    def counts(self, table: str, case: str, counts: dict[str, object]) -> None:
        """Figures that were counted, and not timed."""
        self.benchmark.pedantic(lambda: None, rounds=1)  # it stores nothing of a test that it has not run
        self.benchmark.extra_info.update(table=table, case=case, counts=counts, allocator="")

    def memory_only(self, table: str, case: str, ours: Contender, **facts: object) -> None:
        """One run, whose time is not reported."""
        peak = self.benchmark.pedantic(peak_bytes, args=(ours,), rounds=1)
        self.benchmark.extra_info.update(table=table, case=case, peaks={OURS: peak}, **facts)
