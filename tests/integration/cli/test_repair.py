import asyncio
import getpass
import json
import os
import sys
from contextlib import asynccontextmanager

import pytest

from tests.integration.cli import app


@pytest.fixture
async def start_run(client):
    """Starts a run that stays open."""
    return lambda workflow_id: client.start(app.greet, "x", id=workflow_id, delay=3_600)


async def list_ids(client, status):
    return [run.id async for run in client.list(status=status)]


async def test_a_saved_plan_selects_exactly_its_runs(cli, client, start_run):
    await start_run("shown")
    result = await cli("repair", "terminate", "--save-plan", "plan.json")
    assert "would terminate" in result.stdout
    await start_run("later")
    assert "not from a dry run" in (await cli("repair", "pause", "--plan", "plan.json")).error_line
    [outcome] = (await cli("repair", "terminate", "--plan", "plan.json", "--json")).json
    assert (outcome["id"], outcome["done"]) == ("shown", True)
    assert await list_ids(client, "running") == ["later"]


async def test_the_workflow_of_a_schedule_is_not_paused_or_forked(cli, client):
    await client.schedules.create("nightly", app.greet, "x", cron="0 3 * * *")
    for command, *arguments in ["pause"], ["fork", 1, "--force"]:
        result = await cli(command, "perdure:schedule:nightly", *arguments)
        assert "use the schedule's operations" in result.error_line


@pytest.mark.parametrize("content", [None, {}, ["shown"]])
async def test_a_file_that_is_not_a_plan_is_rejected(cli, tmp_path, content):
    (tmp_path / "plan.json").write_text(json.dumps(content))
    assert "of a dry run" in (await cli("repair", "terminate", "--plan", "plan.json")).error_line


@asynccontextmanager
async def open_prompt():
    """Yields the process of `perdure repair` and its terminal, once it asks for confirmation."""
    controller_fd, terminal_fd = os.openpty()
    command = sys.executable, "-m", "perdure", "repair", "terminate", "--all"
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal_fd)
    process = await asyncio.create_subprocess_exec(*command, **streams)
    os.close(terminal_fd)
    try:
        output = b""
        while b"[y/N]" not in output:
            output += await asyncio.to_thread(os.read, controller_fd, 4096)
        assert b"Apply terminate to 1 run?" in output
        yield process, controller_fd
        await process.wait()
    finally:
        os.close(controller_fd)


async def test_on_a_terminal_only_the_confirmed_runs_change(client, start_run):
    await start_run("shown")
    async with open_prompt() as (process, terminal_fd):
        os.write(terminal_fd, b"\n")
    assert process.returncode == 1
    async with open_prompt() as (process, terminal_fd):
        await start_run("later")
        os.write(terminal_fd, b"y\n")
    assert process.returncode == 0
    assert await list_ids(client, "running") == ["later"]


async def test_the_history_names_the_user_of_a_command(cli, start_run):
    await start_run("x")
    await cli("pause", "x", "--name", "laptop")
    await cli("repair", "terminate", "--all", "--name", "laptop")
    lines = (await cli("history", "x")).stdout.splitlines()
    suffix = f" by cli:{getpass.getuser()}@laptop"
    assert [line.split()[3] for line in lines if line.endswith(suffix)] == [
        "WorkflowExecutionPaused",
        "WorkflowExecutionTerminated",
    ]
