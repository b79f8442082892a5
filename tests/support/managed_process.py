"""A subprocess with a log file, which cannot outlive the process that started it."""

import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from tests.support.polling import wait_until_sync

LOOPBACK = "127.0.0.1"
_allocated_ports: set[int] = set()


def find_free_port() -> int:
    """Returns an unused loopback port, and never the same one twice in this process."""
    while True:
        with socket.create_server((LOOPBACK, 0)) as probe:
            port: int = probe.getsockname()[1]
        if port not in _allocated_ports:
            _allocated_ports.add(port)
            return port


def accepts_connections(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


class ManagedProcess:
    """Starts `command` immediately, in a new process group, with its output in `log_path`."""

    def __init__(
        self,
        command: Sequence[str | Path],
        log_path: Path,
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        user: str | None = None,
    ) -> None:
        self.log_path = log_path
        # The group leader kills the group when its stdin closes, which happens however this process
        # exits. Unlike atexit, this covers SIGKILL; unlike PDEATHSIG, it covers grandchildren.
        self._group_leader = subprocess.Popen(
            ["sh", "-c", "trap '' HUP; read _; kill -KILL 0"],
            stdin=subprocess.PIPE,
            process_group=0,
        )
        try:
            with log_path.open("ab") as log:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=env,
                    cwd=cwd,
                    user=user,
                    process_group=self._group_leader.pid,
                )
        except BaseException:
            self._group_leader.communicate()
            raise
        self.pid = self._process.pid

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    @property
    def returncode(self) -> int | None:
        """None while the process runs."""
        return self._process.poll()

    def wait(self, timeout_s: float = 60) -> int:
        return self._process.wait(timeout_s)

    def wait_until(
        self, probe: Callable[[], object], description: str, timeout_s: float = 60
    ) -> None:
        """Polls `probe`. On a timeout, or if the process exits first, the error has the log."""
        try:
            wait_until_sync(lambda: probe() or self.returncode is not None, description, timeout_s)
            if self.returncode is not None and not probe():
                raise ChildProcessError(
                    f"exit status {self.returncode} while waiting for {description}"
                )
        except (TimeoutError, ChildProcessError) as error:
            error.add_note(self.log[-4000:])
            raise

    def wait_for_log(self, text: str, timeout_s: float = 60) -> None:
        self.wait_until(lambda: text in self.log, f"{text!r} in the log", timeout_s)

    def send_signal(self, signal_number: int) -> None:
        self._process.send_signal(signal_number)

    def pause(self) -> None:
        self.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self.send_signal(signal.SIGCONT)

    def stop(self, timeout_s: float = 30) -> int:
        """Sends SIGTERM, then SIGKILL after `timeout_s`. Returns the exit status."""
        self._process.terminate()
        self.resume()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(timeout_s)
        return self.kill()

    def kill(self) -> int:
        """Sends SIGKILL to the process and its descendants. Returns the exit status."""
        if self._group_leader.returncode is None:
            os.killpg(self._group_leader.pid, signal.SIGKILL)
            self._group_leader.communicate()
        self._process.kill()  # It may have left the group.
        return self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
