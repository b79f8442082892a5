"""Runs Perdure's commands as subprocesses, with captured logs, and always reaps them."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from tests.support.managed_process import ManagedProcess

CHECKOUT = Path(__file__).parents[2]


class Processes:
    """Starts `python -m perdure ...` under `env`, and kills the processes when the `with` ends.

    Commands run in the checkout, so an app is named like `tests.chaos.app`. If the block raises,
    the tail of each log is added to the exception.
    """

    def __init__(self, env: Mapping[str, str], cwd: Path = CHECKOUT) -> None:
        # The developer's own settings must never point a test at real servers.
        inherited = {
            name: os.environ[name] for name in os.environ if not name.startswith("PERDURE_")
        }
        self.env = {**inherited, "PYTHONPATH": str(CHECKOUT), "PYTHONUNBUFFERED": "1", **env}
        self.started_processes: list[ManagedProcess] = []
        self._cwd = cwd
        self._cleanup = contextlib.ExitStack()
        self._log_directory = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))

    def start(self, command: str, *arguments: object, **env: str) -> ManagedProcess:
        """Returns immediately, without waiting for the command to be ready."""
        process = ManagedProcess(
            [sys.executable, "-m", "perdure", command, *map(str, arguments)],
            self._log_directory / f"{command}-{len(self.started_processes)}.log",
            env={**self.env, **env},
            cwd=self._cwd,
        )
        self.started_processes.append(process)
        return self._cleanup.enter_context(process)

    def start_coordinator(self, *arguments: object, **env: str) -> ManagedProcess:
        return self.start("coordinator", *arguments, **env)

    def start_decider(self, *arguments: object, **env: str) -> ManagedProcess:
        return self.start("decider", *arguments, **env)

    def start_worker(self, *arguments: object, **env: str) -> ManagedProcess:
        return self.start("worker", *arguments, **env)

    def start_services(
        self, *apps: object
    ) -> tuple[ManagedProcess, ManagedProcess, ManagedProcess]:
        return self.start_coordinator(), self.start_decider(*apps), self.start_worker(*apps)

    def read_logs(self) -> str:
        return "\n".join(
            f"--- {process.log_path.stem}\n{process.log[-4000:]}"
            for process in self.started_processes
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        with self._cleanup:
            if error is not None:
                error.add_note(self.read_logs())
