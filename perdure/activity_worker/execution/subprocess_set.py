"""The subtask that stands for the subprocesses of an attempt."""

import os
import secrets
import signal
import time
from contextlib import suppress
from functools import cache

import psutil

from perdure.activity_worker.execution import process_trees
from perdure.activity_worker.execution.attempt import Attempt, Subtask

SIGKILL_DELAY_S = 1.0  # after SIGTERM


@cache
def _get_reaper(worker_pid: int) -> process_trees.Reaper:
    return process_trees.Reaper()


class SubprocessSet(Subtask):
    """Has the processes started until its interruption. Those of cleanup code form another set."""

    def __init__(self, attempt: Attempt) -> None:
        self.marker = secrets.token_hex(8)
        self.is_interrupted = False
        self._ids = {self.marker}
        self._root_ids: dict[int, str] = {}  # by pid
        self._must_kill = False
        self._terminated_at_s: float | None = None
        self._reaper = _get_reaper(os.getpid())
        self._reaper.set_tree(self.marker, self._ids)
        super().__init__(attempt, is_background=True)

    @classmethod
    def get_or_create(cls, attempt: Attempt) -> SubprocessSet:
        for subtask in list(attempt.subtasks):
            if isinstance(subtask, cls) and not subtask.is_interrupted:
                return subtask
        return cls(attempt)

    def add_process(self, pid: int) -> None:
        for old_pid in list(self._root_ids):
            if not psutil.pid_exists(old_pid):
                self._ids.discard(self._root_ids.pop(old_pid, ""))
        with suppress(psutil.Error):
            self._root_ids[pid] = id = process_trees.build_process_id(psutil.Process(pid))
            self._ids.add(id)
        if self in self.attempt.subtasks:
            self._reaper.set_tree(self.marker, self._ids.copy())

    def interrupt(self, is_final: bool) -> None:
        """Takes effect in `signal_processes`."""
        self.is_interrupted, self._must_kill = True, is_final

    def signal_processes(self, table: process_trees.ProcessTable) -> bool:
        """Sends the signal that is due, if any. Returns whether any process was running."""
        processes, now_s = table.find_tree(self._ids), time.monotonic()
        if self._must_kill or now_s > (self._terminated_at_s or now_s) + SIGKILL_DELAY_S:
            process_trees.signal_processes(processes, signal.SIGKILL)
        elif self.is_interrupted and self._terminated_at_s is None:
            self._terminated_at_s = now_s
            process_trees.signal_processes(processes, signal.SIGTERM)
        return bool(processes)

    def detach(self, _future: object = None) -> None:
        super().detach()
        self._reaper.set_tree(self.marker, set())
