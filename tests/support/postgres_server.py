"""A private PostgreSQL server on a free loopback port, used like `tests.support.servers`."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil

from tests.support import server_binaries
from tests.support.managed_process import LOOPBACK, ManagedProcess
from tests.support.polling import wait_until_sync
from tests.support.servers import Server

SUPERUSER = "admin"
SYSTEM_USER = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.


def require_postgres_binary(program: str) -> Path:
    """Returns `program` from the server's own directory, after installing it if it is missing."""
    return Path(server_binaries.require_binary("initdb", "postgresql")).resolve().with_name(program)


class PostgresServer(Server):
    """Has PostgreSQL's default settings, which are durable. `options` override them.

    With `primary`, it starts as a standby of that server.
    """

    program = "postgres"

    def __init__(self, primary: PostgresServer | None = None, **options: object) -> None:
        super().__init__()
        self.data_directory = self.directory / "data"
        self.options = {
            "listen_addresses": LOOPBACK,
            "port": self.port,
            "unix_socket_directories": "",
            "dynamic_shared_memory_type": "mmap",  # so that SIGKILL leaves nothing in /dev/shm
            **options,
        }
        self._primary = primary
        if SYSTEM_USER:
            shutil.chown(self.directory, SYSTEM_USER)

    @property
    def url(self) -> str:
        return f"postgresql://{SUPERUSER}@{LOOPBACK}:{self.port}/postgres"

    def start(self) -> None:
        if not self.data_directory.exists():
            self._create_data_directory()
        options = [f"--{name}={value}" for name, value in self.options.items()]
        command = [require_postgres_binary("postgres"), "-D", self.data_directory, *options]
        log_path = self.directory / "output.log"
        self.process = ManagedProcess(command, log_path, cwd=self.directory, user=SYSTEM_USER)
        self._cleanup.callback(self._shut_down, self.process, signal.SIGQUIT)
        self.process.wait_until(self._is_ready, "PostgreSQL to accept connections")

    def stop(self) -> None:
        self._shut_down(self.process, signal.SIGINT)  # SIGTERM would wait for the clients.

    def kill(self) -> None:
        processes = self._suspend_processes()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.kill()
        # The next start fails while any process is attached to the shared memory.
        wait_until_sync(lambda: not any(map(_is_running, processes)), "PostgreSQL to exit")

    def pause(self) -> None:
        self._suspend_processes()

    def resume(self) -> None:
        for process in self._list_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    def restart_as_standby(self, primary: PostgresServer) -> None:
        """Replaces the data of this server, which must not be running, with that of `primary`."""
        shutil.rmtree(self.data_directory)
        self._primary = primary
        self.start()

    def require_synchronous_standby(self) -> None:
        self.run_sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        self.run_sql("SELECT pg_reload_conf()")
        query = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
        wait_until_sync(lambda: self.run_sql(query), "a synchronous standby")

    def run_sql(self, statement: str, url: str | None = None) -> str:
        return self.run_program("psql", "-XqAt", "--command", statement, url or self.url).strip()

    def run_program(self, program: str, *arguments: str | Path) -> str:
        command = [require_postgres_binary(program), *arguments]
        return subprocess.check_output(command, user=SYSTEM_USER, cwd=self.directory, text=True)

    def _create_data_directory(self) -> None:
        common_options: list[str | Path] = ["--no-sync", "--pgdata", self.data_directory]
        if self._primary is None:
            self.run_program("initdb", *common_options, "--auth=trust", f"--username={SUPERUSER}")
        else:
            options = ["--write-recovery-conf", "--checkpoint=fast", "--dbname", self._primary.url]
            self.run_program("pg_basebackup", *common_options, *options)

    def _is_ready(self) -> bool:
        command = [require_postgres_binary("pg_isready"), "--quiet", "--dbname", self.url]
        return subprocess.run(command).returncode == 0

    def _list_processes(self) -> list[psutil.Process]:
        """Each child of the server starts its own session, so a group signal misses it."""
        server = psutil.Process(self.pid)
        return [server, *server.children()]

    def _suspend_processes(self) -> list[psutil.Process]:
        self.process.pause()  # first, so that it starts no further child
        processes = self._list_processes()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        return processes

    def _shut_down(self, process: ManagedProcess, signal_number: int) -> None:
        """Unlike SIGKILL, this ends the server's children and frees its shared memory."""
        with process:
            if process.returncode is None:
                self.resume()
                process.send_signal(signal_number)
                process.wait()


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
