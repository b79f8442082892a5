"""Finds and signals the processes that an attempt started, and their descendants.

A tree is a set of ids. One is a marker in the environment of its processes, which identifies them
even after their parent has exited. Each other id identifies one process. A process group would be
simpler, but it would hide the processes from the terminal and from signals to the worker's group.
"""

import os
import signal
import sys
import threading
from collections import defaultdict
from contextlib import suppress

import psutil

MARKER_VARIABLE = "PERDURE_ATTEMPT"

# Reads its stdin, which closes however the worker exits, and passes the last line to this module.
# Until then it is a shell, which needs far less memory than an interpreter.
REAPER_SCRIPT = (
    "trap '' HUP INT TERM; while read -r line; do ids=$line; done; "
    f'[ -z "$ids" ] || exec "$0" -P -m {__name__} $ids'
)


def build_process_id(process: psutil.Process) -> str:
    """Includes the start time, because a pid can be reused."""
    return f"{process.pid}@{process.create_time()}"


class ProcessTable:
    """A snapshot of the machine's live processes."""

    def __init__(self) -> None:
        self._by_id: dict[str, list[psutil.Process]] = defaultdict(list)
        self._by_parent_pid: dict[int, list[psutil.Process]] = defaultdict(list)
        for pid in psutil.pids():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    self._by_id[build_process_id(process)].append(process)
                    self._by_parent_pid[process.ppid()].append(process)
                    if marker := process.environ().get(MARKER_VARIABLE):
                        self._by_id[marker].append(process)

    def find_tree(self, ids: set[str]) -> list[psutil.Process]:
        """Returns parents first, so that a shell is signalled before its command exits.

        Adds each process to `ids`, because it may have no marker and may lose its parent.
        """
        unvisited = [process for id in ids.copy() for process in self._by_id.get(id, ())]
        processes: set[psutil.Process] = set()
        while unvisited:
            if (process := unvisited.pop()) not in processes:
                processes.add(process)
                unvisited += self._by_parent_pid.get(process.pid, ())
        ids.update(map(build_process_id, processes))
        return sorted(processes, key=lambda process: (process.create_time(), process.pid))


def signal_processes(processes: list[psutil.Process], signal_number: int) -> int:
    """Returns how many processes received the signal."""
    signalled_count = 0
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signal_number)
            signalled_count += 1
    return signalled_count


def kill_tree(ids: set[str]) -> None:
    """Repeats until no process is left, because one may fork before the signal reaches it."""
    while signal_processes(ProcessTable().find_tree(ids), signal.SIGKILL):
        pass


class Reaper:
    """A process that kills the trees of the attempts that are running when the worker dies."""

    def __init__(self) -> None:
        self._trees: dict[str, str] = {}  # each tree's ids, by its marker
        self._lock = threading.RLock()
        self._owner_pid = os.getpid()
        read_end, self._descriptor = os.pipe()
        arguments = ["/bin/sh", "-c", REAPER_SCRIPT, sys.executable]
        redirect_stdin = (os.POSIX_SPAWN_DUP2, read_end, 0)
        os.posix_spawn("/bin/sh", arguments, os.environ, file_actions=[redirect_stdin], setpgroup=0)
        os.close(read_end)
        os.register_at_fork(after_in_child=self._close_in_child)

    def set_tree(self, marker: str, ids: set[str]) -> None:
        """Thread-safe. Empty `ids` remove the tree. Does nothing in a forked child."""
        if os.getpid() == self._owner_pid:
            with self._lock, suppress(BrokenPipeError):
                self._trees[marker] = " ".join(ids)
                if not ids:
                    del self._trees[marker]
                os.write(self._descriptor, " ".join(self._trees.values()).encode() + b"\n")

    def _close_in_child(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1


if __name__ == "__main__":
    kill_tree(set(sys.argv[1:]))
