"""A cancelled attempt is reported only when the processes that it started have exited."""

import asyncio
import multiprocessing
import os
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from os import system as imported_system
from pathlib import Path

import pytest

from perdure import activity
from perdure.shared.protocol.messages import (
    AttemptResult,
    CancelAttempt,
)
from tests.integration.worker.support import has_exited
from tests.support.polling import wait_until
from tests.unit.activity_worker.harness import open_worker
from tests.unit.activity_worker.stopping.support import NEVER_S, Spinner, cancel_when


def write_pid_and_sleep(path):
    Path(path).write_text(f"{os.getpid()}\n")
    time.sleep(NEVER_S)


def run_in_multiprocessing(path):
    process = multiprocessing.get_context("spawn").Process(target=write_pid_and_sleep, args=[path])
    process.start()
    process.join()


def run_in_own_process_pool(path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(write_pid_and_sleep, path).result()


SCRIPT = f"echo $$ > {{}}; sleep {NEVER_S}"


def start_orphan(path):
    command = ["sh", "-c", f"sh -c '{SCRIPT.format(path)}' &"]
    subprocess.run(command, start_new_session=True, check=True)
    Spinner().spin()


def run_in_fork(fork, path):
    if (pid := fork()) == 0:
        try:
            write_pid_and_sleep(path)
        finally:
            os._exit(0)
    os.waitpid(pid, 0)


def spawn_orphan(spawn, path):
    os.waitpid(spawn("/bin/sh", ["sh", "-c", f"sh -c '{SCRIPT.format(path)}' &"], None), 0)
    Spinner().spin()


PROCESS_STARTERS = {
    "run": lambda path: subprocess.run(SCRIPT.format(path), shell=True, check=False),
    "ignores SIGTERM": lambda path: subprocess.call(
        ["sh", "-c", "trap '' TERM; " + SCRIPT.format(path)]
    ),
    "no environment": lambda path: subprocess.call(["env", "-i", "sh", "-c", SCRIPT.format(path)]),
    "system": lambda path: os.system(SCRIPT.format(path)),
    "imported system": lambda path: imported_system(SCRIPT.format(path)),
    "fork": lambda path: run_in_fork(os.fork, path),
    "forkpty": lambda path: run_in_fork(lambda: os.forkpty()[0], path),
    "spawnlp": lambda path: os.spawnlp(os.P_WAIT, "sh", "sh", "-c", SCRIPT.format(path)),
    "posix_spawn": lambda path: spawn_orphan(os.posix_spawn, path),
    "posix_spawnp": lambda path: spawn_orphan(os.posix_spawnp, path),
    "orphan": start_orphan,
    "multiprocessing": run_in_multiprocessing,
    "process pool": run_in_own_process_pool,
}


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("mechanism", [*PROCESS_STARTERS, "asyncio"])
async def test_subprocesses_have_exited_before_the_report(mechanism, tmp_path):
    path, steps = tmp_path / "pid", []

    @activity.define
    def in_thread() -> None:
        PROCESS_STARTERS[mechanism](str(path))
        steps.append("continued")

    @activity.define
    async def on_loop() -> None:
        await (await asyncio.create_subprocess_shell(SCRIPT.format(path))).wait()

    with subprocess.Popen(["sleep", str(NEVER_S)]) as unrelated:
        try:
            async with open_worker(in_thread, on_loop) as coordinator:
                name = "on_loop" if mechanism == "asyncio" else "in_thread"
                report = await cancel_when(
                    coordinator, name, lambda: path.exists() and path.read_text()
                )
                assert has_exited(int(path.read_text()))
            assert (report.status, steps, unrelated.poll()) == ("cancelled", [], None)
        finally:
            unrelated.kill()


def wait_for_file(path):
    Path(f"{path}.waiting").touch()
    while not os.path.exists(path):
        time.sleep(0.005)


async def test_a_job_in_a_shared_process_pool_is_awaited_and_the_pool_survives(tmp_path):
    @activity.define
    async def use_the_pool() -> None:
        await asyncio.get_running_loop().run_in_executor(pool, wait_for_file, tmp_path / "go")

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        async with open_worker(use_the_pool) as coordinator:
            task_token = coordinator.dispatch("use_the_pool")
            await wait_until((tmp_path / "go.waiting").exists, timeout_s=60)
            coordinator.send(CancelAttempt(task_token))
            await coordinator.wait_for_heartbeats(3)
            reports = coordinator.list_messages(AttemptResult)
            (tmp_path / "go").touch()
            assert not reports
            await coordinator.wait_for_message(AttemptResult)
            assert await coordinator.get_result("use_the_pool") is None
