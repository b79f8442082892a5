"""Samples the CPU time and memory of processes through the operating system."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import psutil

SAMPLE_INTERVAL_S = 0.1


def read_cpu_s(process: psutil.Process) -> float:
    """Includes exited children, such as Redis's AOF rewrites, except for the benchmark process."""
    times = process.cpu_times()
    children_s = 0 if process.pid == os.getpid() else times.children_user + times.children_system
    return times.user + times.system + children_s


class UsageMonitor:
    """Measures each role's resource usage during a `with` block.

    A role's CPU time is the sum over its processes, and its memory is that of its largest process.
    `get_pids` is called for every sample, so processes may start and exit during the block.
    """

    def __init__(self, get_pids: Callable[[], Mapping[str, Sequence[int]]]) -> None:
        self.cpu_s: dict[str, float] = {}
        self.peak_mb: dict[str, float] = {}
        self.latest_mb: dict[str, float] = {}
        self._get_pids = get_pids
        self._cpu_s_by_pid: dict[int, float] = {}
        self._stopped = threading.Event()
        self._sampler = threading.Thread(target=self._run_sampler, daemon=True)

    def _record_sample(self) -> None:
        for role, pids in self._get_pids().items():
            resident_mb = [0.0]
            for pid in pids:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process = psutil.Process(pid)
                    previous_s = self._cpu_s_by_pid.get(pid, 0)
                    current_s = self._cpu_s_by_pid[pid] = read_cpu_s(process)
                    self.cpu_s[role] = self.cpu_s.get(role, 0) + current_s - previous_s
                    resident_mb.append(process.memory_info().rss / 1e6)
            self.latest_mb[role] = max(resident_mb)
            self.peak_mb[role] = max(self.peak_mb.get(role, 0), *resident_mb)

    def _run_sampler(self) -> None:
        while not self._stopped.wait(SAMPLE_INTERVAL_S):
            self._record_sample()

    def __enter__(self) -> Self:
        self._record_sample()
        self.cpu_s = dict.fromkeys(self.cpu_s, 0.0)
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._sampler.join()
        self._record_sample()
