"""The systems that the `compare` suite measures.

Each module defines `open_system(variant, directory, **options)`, an async context manager that
starts private servers. It yields a `Runner` and a description of the versions and settings used.
"""

import importlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import uvloop

from benchmarks.harness.load import CALLER_COUNT, SUSTAINED_WARM_UP_S, Timing, measure_load
from benchmarks.harness.workloads import WORKLOADS
from tests.support.managed_process import ManagedProcess
from tests.support.postgres_server import PostgresServer, require_postgres_binary
from tests.support.processes import CHECKOUT


class NotInstalledError(Exception):
    """A peer is not installed, so it is skipped."""


@dataclass(frozen=True)
class System:
    title: str
    module: str
    variant: str = ""
    packages: tuple[str, ...] = ()
    options: dict[str, int] = field(default_factory=dict)


SYSTEMS = {
    "perdure-services": System("Perdure, services", "perdure", "services"),
    "perdure-node": System("Perdure, one node", "perdure", "node"),
    "perdure-embedded": System("Perdure, embedded", "perdure", "embedded"),
    "perdure-postgres": System("Perdure on Postgres", "perdure", "postgres", ("asyncpg",)),
    "restate-dispatched": System(
        "Restate, steps dispatched", "restate", "dispatched", ("restate", "granian", "aiohttp")
    ),
    "restate-in-process": System(
        "Restate, steps in process", "restate", "in_process", ("restate", "granian", "aiohttp")
    ),
    "dbos-postgres": System("DBOS on Postgres", "dbos", "postgres", ("dbos",)),
    "dbos-sqlite": System("DBOS on SQLite", "dbos", "sqlite", ("dbos",)),
    "celery": System("Celery (no history)", "celery", packages=("celery",)),
    "temporal": System("Temporal (in memory)", "temporal", packages=("temporalio",)),
}


def find_executable(name: str, provider: str, *patterns: str) -> str:
    """Searches the directories that match `patterns`, relative to `sys.prefix`, and then PATH."""
    directories = [
        str(directory)
        for pattern in patterns
        for directory in sorted(Path("/").glob(str(Path(sys.prefix, pattern).relative_to("/"))))
    ]
    executable = shutil.which(name, path=os.pathsep.join([*directories, *os.get_exec_path()]))
    if executable is None:
        raise NotInstalledError(f"`{name}` ({provider}) is not installed")
    return executable


def create_postgres_server() -> PostgresServer:
    """Returns the server that Perdure and DBOS both use. It flushes every commit to disk."""
    try:
        require_postgres_binary("postgres")
    except FileNotFoundError:
        raise NotInstalledError("PostgreSQL is not installed") from None
    return PostgresServer(shared_buffers="1GB", max_wal_size="4GB")


def start_python_module(
    directory: Path, module: str, *arguments: str, **env: str
) -> ManagedProcess:
    command = [sys.executable, "-m", module, *arguments]
    return ManagedProcess(
        command, directory / f"{module}.log", env={**os.environ, **env}, cwd=CHECKOUT
    )


@dataclass(frozen=True)
class Measurement:
    description: str
    timings: dict[str, Timing]  # by workload name; empty if the system was skipped


def measure_in_subprocess(system: System, workloads: list[str], duration_s: float) -> Measurement:
    """Uses a new process, so that no system inherits another's imports, threads or heap.

    The workloads must have the same `fsync_delay_ms`. strace adds it, even to static binaries.
    """
    command = [sys.executable, "-m", __name__]
    if delay_ms := WORKLOADS[workloads[0]].fsync_delay_ms:
        options = "-f -qq -o /dev/null --seccomp-bpf -e trace=fsync,fdatasync"
        injection = f"--inject=fsync,fdatasync:delay_exit={1000 * delay_ms}"
        command = [
            find_executable("strace", "Debian's strace"),
            *options.split(),
            injection,
            *command,
        ]
    with tempfile.NamedTemporaryFile() as output_file:
        arguments = msgspec.json.encode([system, workloads, duration_s]).decode()
        command += [arguments, output_file.name]
        subprocess.run(command, cwd=CHECKOUT, stdout=sys.stderr, check=True)
        return msgspec.json.decode(output_file.read(), type=Measurement)


def measure_system(system: System, workloads: list[str], duration_s: float) -> Measurement:
    for package in system.packages:
        if importlib.util.find_spec(package) is None:
            raise NotInstalledError(f"the Python package `{package}` is not installed")
    module = importlib.import_module(f"{__name__}.{system.module}")

    async def main(directory: Path) -> Measurement:
        context = module.open_system(system.variant, directory, **system.options)
        async with context as (runner, description):
            # A system's lazy initialization on its first workflow must not consume its warm-up.
            await WORKLOADS["latency"].build_call(runner)(0)
            timings = {}
            # The heaviest come last, so that their background work delays no other workload.
            for name in sorted(workloads, key=lambda name: WORKLOADS[name].caller_count):
                call, caller_count = (
                    WORKLOADS[name].build_call(runner),
                    WORKLOADS[name].caller_count,
                )
                warm_up_s = SUSTAINED_WARM_UP_S if caller_count == CALLER_COUNT else 0
                timings[name] = await measure_load(call, caller_count, duration_s, warm_up_s)
            return Measurement(description, timings)

    with tempfile.TemporaryDirectory(prefix="perdure-bench-") as directory:
        return uvloop.run(main(Path(directory)))
