"""Behaviour that needs real processes: crashes, signals, terminals and pipes."""

import json
import os
import pty
import signal
import subprocess
import sys

import httpx
import pytest

from tests.support.managed_process import find_free_port
from tests.support.polling import wait_until_sync
from tests.support.processes import Processes

APP = "tests.integration.cli.app"
PERDURE = [sys.executable, "-m", "perdure"]
DIVIDE_SOURCE = """
from perdure import workflow
from tests.integration.cli.app import run_step

@workflow.define
async def divide(directory: str) -> float:
    await run_step(directory, "one")
    return 1 / {}
"""


@pytest.fixture
def local_processes(tmp_path):
    with Processes({"PYTHONDONTWRITEBYTECODE": "1"}, tmp_path) as processes:
        yield processes
        print(processes.read_logs())


def read_step_log(directory):
    log = directory / "steps"
    return log.read_text().split() if log.exists() else []


def block_step(directory, name):
    """Creates the file that blocks step `name` until it is deleted, and returns its path."""
    (path := directory / f"block-{name}").touch()
    return path


def wait_for_last_line(process):
    assert process.wait() == 0, process.log
    return process.log.splitlines()[-1]


def test_a_killed_run_resumes_without_redoing_finished_activities(local_processes, tmp_path):
    block_file = block_step(tmp_path, "two")
    command = ("run", f"{APP}:run_steps", tmp_path, "--id", "x")
    first = local_processes.start(*command)
    first.wait_until(lambda: "two" in read_step_log(tmp_path), "the second step")
    first.kill()
    block_file.unlink()
    second = local_processes.start(*command)
    assert json.loads(wait_for_last_line(second)) == [first.pid, second.pid, second.pid]
    assert read_step_log(tmp_path) == ["one", "two", "two", "three"]


def test_fixed_code_resumes_a_stuck_run(local_processes, tmp_path):
    source, command = tmp_path / "buggy.py", ("run", "buggy.py:divide", tmp_path, "--id", "x")
    source.write_text(DIVIDE_SOURCE.format(0))
    stuck_process = local_processes.start(*command)
    assert stuck_process.wait() == 1
    assert "ZeroDivisionError" in stuck_process.log
    assert 'buggy.py", line 8' in stuck_process.log
    source.write_text(DIVIDE_SOURCE.format(4))
    assert wait_for_last_line(local_processes.start(*command)) == "0.25"
    assert read_step_log(tmp_path) == ["one"]


def test_a_terminal_shows_progress_and_ctrl_c_prints_a_resume_hint(local_processes, tmp_path):
    block_step(tmp_path, "two")
    master_fd, terminal_fd = pty.openpty()
    command = [*PERDURE, "run", f"{APP}:run_steps", tmp_path, "--id", "x"]
    env = {**local_processes.env, "TERM": "xterm", "COLUMNS": "200"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": terminal_fd}
    with subprocess.Popen(command, cwd=tmp_path, env=env, **pipes) as process:
        os.close(terminal_fd)
        output = b""
        try:
            while b"activity run_step" not in output:
                output += os.read(master_fd, 4096)
            process.send_signal(signal.SIGINT)
            while b"resume with --id x" not in output:
                output += os.read(master_fd, 4096)
            assert process.wait(20) == 130
            assert process.stdout.read() == b""
        finally:
            process.kill()
            os.close(master_fd)


def test_other_processes_connect_to_dev(local_processes, invoke, tmp_path):
    dev = local_processes.start("dev", APP)
    dev.wait_for_log("ready on perdure.db")
    assert "greet" in dev.log
    assert invoke("start", "greet", "ada", "--wait").json == "HELLO ADA"

    watch_process = subprocess.Popen(
        [*PERDURE, "watch"],
        cwd=tmp_path,
        env=local_processes.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    try:
        watch_process.stdout.close()
        wait_until_sync(
            lambda: invoke("start", "echo") and watch_process.poll() is not None, "a broken pipe"
        )
        assert watch_process.stderr.read() == b""
    finally:
        watch_process.kill()
        watch_process.wait()
        watch_process.stderr.close()
    assert dev.stop() == 0


def test_services_survive_a_killed_worker_and_drain_on_sigterm(
    processes, service_env, invoke, monkeypatch, tmp_path
):
    """Both cases share one test, because the services are slow to start."""
    for name, value in service_env.items():
        monkeypatch.setenv(name, value)
    coordinator, decider, first_worker = processes.start_services(APP)
    decider.wait_for_log("decider for workflows Counter,")
    first_worker.wait_for_log("worker for activities export_token,")
    block_file = block_step(tmp_path, "two")
    last_block_file = block_step(tmp_path, "three")
    assert invoke("start", "run_steps", tmp_path, "--id", "x").stdout == "x\n"
    first_worker.wait_until(lambda: "two" in read_step_log(tmp_path), "the second step")
    first_worker.kill()
    block_file.unlink()

    port = find_free_port()
    second_worker = processes.start_worker(APP, "--name", "successor", "--telemetry-port", port)
    second_worker.wait_until(lambda: "three" in read_step_log(tmp_path), "the third step")
    second_worker.send_signal(signal.SIGTERM)
    second_worker.wait_for_log("stopping")
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
        second_worker.wait_until(lambda: "shutting down" in http.get("/readyz").text, "the drain")
        assert http.get("/healthz").status_code == 200
    last_block_file.unlink()
    assert second_worker.wait() == 0
    assert invoke("result", "x").json == [first_worker.pid, second_worker.pid, second_worker.pid]
    assert read_step_log(tmp_path) == ["one", "two", "two", "three"]
    assert "run_step on successor" in invoke("history", "x").stdout
    assert [decider.stop(), coordinator.stop()] == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [
        (["--help"], {"asyncio", "msgspec", "rich"}),
        (["start", "greet"], {"pydantic", "rich", "redis", "pika", "perdure.decider"}),
    ],
)
def test_a_command_imports_only_what_it_needs(
    local_processes, tmp_path, arguments, forbidden_modules
):
    command = [sys.executable, "-X", "importtime", "-m", "perdure", *arguments]
    result = subprocess.run(
        command, cwd=tmp_path, env=local_processes.env, capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "perdure.cli" in imported
    assert not imported & forbidden_modules
