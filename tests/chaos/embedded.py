"""Scenarios for the embedded engine: SIGKILL under load, and a full disk.

The module is also the scenarios' subprocess. `load DB NAME` runs workloads until it is killed, and
`fill DIRECTORY` runs the full-disk scenario in the mount namespace of a small file system.
"""

import asyncio
import contextlib
import errno
import os
import subprocess
import sys
from pathlib import Path
from random import Random

import perdure
from tests.chaos import app
from tests.chaos.cluster import (
    APPS,
    CLIENT_TIMEOUT_S,
    OPERATION_LOG_NAME,
    STALL_TIMEOUT_S,
    create_log_directory,
)
from tests.chaos.load import assert_invariants, generate_load, wait_until_start_accepted
from tests.support.checkers import operation_log, workloads
from tests.support.managed_process import ManagedProcess
from tests.support.polling import wait_until
from tests.support.processes import CHECKOUT

MODULE_COMMAND = (sys.executable, "-m", "tests.chaos.embedded")
# Takes a mount point and a command. The mount is private to the command, and ends with it.
_MOUNT_SCRIPT = 'mount -t tmpfs -o size=128m tmpfs "$0" && exec "$@"'
TMPFS_COMMAND = ("unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNT_SCRIPT)


async def run_repeated_kills(random, kill_count=30):
    with create_log_directory() as directory:
        db, log_path = directory / "perdure.db", directory / OPERATION_LOG_NAME
        options = {
            "env": os.environ | {operation_log.PATH_VARIABLE: str(log_path)},
            "cwd": CHECKOUT,
        }
        for index in range(kill_count):
            command = [*MODULE_COMMAND, "load", db, f"process{index}"]
            log_bytes = log_path.stat().st_size
            with ManagedProcess(command, directory / "engine.log", **options) as process:
                await wait_until(
                    lambda previous_bytes=log_bytes: log_path.stat().st_size > previous_bytes,
                    "the engine to record an operation",
                    STALL_TIMEOUT_S,
                )
                await asyncio.sleep(random.choice((0.1, 0.5, 2)) * random.random())
                assert process.returncode is None, process.log
        async with perdure.embedded(*APPS, db=db) as client:
            return {"kills": kill_count, **await assert_invariants(client)}


def can_mount_tmpfs(mount_point):
    with contextlib.suppress(FileNotFoundError):
        return subprocess.run([*TMPFS_COMMAND, mount_point, "true"]).returncode == 0
    return False


async def run_full_disk():
    with create_log_directory() as directory:
        (mount_point := directory / "disk").mkdir()
        command = [*TMPFS_COMMAND, mount_point, *MODULE_COMMAND, "fill", mount_point]
        with ManagedProcess(command, directory / "engine.log", cwd=CHECKOUT) as process:
            assert await asyncio.to_thread(process.wait, CLIENT_TIMEOUT_S) == 0, process.log[-4000:]
            failure_count = process.log.count("disk is full")
            assert failure_count, "expected a commit to fail with 'disk is full'"
            return {"commit failures": failure_count}


async def _run_until_killed(db, name):
    async with (
        perdure.embedded(*APPS, db=db) as client,
        generate_load(client, Random(name), minimal_count=5, mixed_count=10, id_prefix=name),
    ):
        await asyncio.Event().wait()


def _write_until_disk_full(path):
    with path.open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(2**20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise


async def _run_on_small_disk(mount_point):
    filler_path = Path(mount_point) / "filler"
    with create_log_directory():
        async with perdure.embedded(*APPS, db=Path(mount_point) / "perdure.db") as client:
            holders = [await client.start(app.PayloadHolder, "") for _ in range(8)]
            selected = [workloads.run_uninterrupted_workload, workloads.run_payment_workload] * 15
            workload_tasks = [
                asyncio.create_task(workload(client, f"open-{index}", Random(index)))
                for index, workload in enumerate(selected)
            ]
            await wait_until(
                lambda: len(operation_log.current.read()) > 100,
                "the workloads to start",
                STALL_TIMEOUT_S,
            )
            _write_until_disk_full(filler_path)
            # These signals exceed the space that is already allocated to the write-ahead log.
            signal_tasks = [
                asyncio.create_task(holder.signal("release", "x" * 2_000_000)) for holder in holders
            ]
            await asyncio.sleep(2.5)
            assert not all(task.done() for task in signal_tasks)

            # With less than the reserve free, open runs finish and starts are rejected.
            os.truncate(filler_path, filler_path.stat().st_size - 60 * 2**20)
            await asyncio.gather(*workload_tasks, *signal_tasks)
            assert [await holder.result() for holder in holders] == [0] * len(holders)
            try:
                await client.start(app.probe)
            except perdure.LimitExceeded as error:
                assert "MiB free" in str(error)
            else:
                raise AssertionError("expected LimitExceeded for a start on a nearly full disk")

            filler_path.unlink()
            await wait_until_start_accepted(client)
            print(await assert_invariants(client))


if __name__ == "__main__":
    asyncio.run({"load": _run_until_killed, "fill": _run_on_small_disk}[sys.argv[1]](*sys.argv[2:]))
