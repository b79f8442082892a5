"""The client commands, against an engine in this process."""

import asyncio
import json
import re
from pathlib import Path

import pytest

import perdure
from perdure.cli import progress
from perdure.shared.protocol.limits import check_tags
from tests.integration.cli import app
from tests.support.polling import wait_until

UNSAFE_TEXT = "[red]x[/red] :smile: \x1b]0;title\x07 \x9b2J \u202e\nforged"


async def test_start_prints_the_id_and_result_prints_the_result(cli):
    assert (await cli("start", "greet", "ada", "--id", "g")).stdout == "g\n"
    assert (await cli("result", "g", "--json")).stdout == '"HELLO ADA"\n'


async def test_an_argument_is_json_or_else_a_string(cli):
    Path("value.json").write_text('{"a": [1]}')
    texts = ["7", "-2.5", "null", '"7"', "two words", "007", "NaN", "", "@value.json", "-"]
    result = await cli("start", "echo", *texts, "--wait", stdin="[true]")
    assert result.json == [7, -2.5, None, "7", "two words", "007", "NaN", "", {"a": [1]}, [True]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_json_file_may_use_windows_encodings(cli, encoding):
    Path("value.json").write_bytes('{\r\n "to": "Zoë"\r\n}\r\n'.encode(encoding))
    assert (await cli("start", "echo", "@value.json", "--wait")).json == [{"to": "Zoë"}]


async def test_a_result_without_type_hints_is_plain_json(cli):
    result = await cli("start", "return_untyped", "--wait")
    assert result.json == {"2030-01-02": {"to": "Ada", "grams": 5}, "set": [1]}


async def test_signal_query_and_update(cli):
    await cli("start", "Counter", "--id", "c")
    assert (await cli("update", "c", "add", "-5")).json == -5
    assert "amount must not be 0" in (await cli("update", "c", "add", "0")).error_line
    assert (await cli("query", "c", "total")).json == -5
    assert "total" in (await cli("query", "c", "totals")).error_line
    assert "tests/integration/cli/app.py" in (await cli("describe", "c", "--stack")).stdout
    assert (await cli("signal", "c", "finish")).stdout == ""
    assert (await cli("result", "c")).json == -5


async def test_message_ids(cli):
    await cli("start", "Counter", "--id", "c")
    assert (await cli("update", "c", "add", "5", "--id", "m", "--no-wait")).stdout == ""
    assert (await cli("update", "c", "add", "5", "--id", "m")).json == 5
    assert "already used" in (await cli("signal", "c", "finish", "--id", "m")).error_line


async def test_standalone_tasks_and_limits(cli):
    assert (await cli("start", "--activity", "uppercase", "ada", "--wait")).json == "ADA"
    limit = "--limit", "k", "--limit-concurrency", "1"
    await cli("start", "Counter", "--id", "c", *limit)
    assert (await cli("update", "c", "add", "5")).json == 5
    await cli("start", "Counter", "--id", "d", *limit)
    assert "a permit of its limit" in (await cli("describe", "d")).stdout
    assert "requires --limit" in (await cli("start", "Counter", "--limit-rate", "1")).stderr


async def test_a_start_takes_an_update_or_a_signal(cli):
    update = "start", "Counter", "--id", "c", "--update", "add", "--update-arg"
    assert (await cli(*update, "5", "--update-id", "first")).json == 5
    assert (await cli(*update, "5", "--update-id", "first")).json == 5
    assert (await cli(*update, "2")).json == 7
    assert (await cli("start", "Counter", "--id", "c", "--signal", "finish", "--wait")).json == 7
    assert "requires the update" in (await cli("start", "Counter", "--update-arg", "1")).error_line


async def test_cancel_terminate_and_delete(cli):
    await cli("start", "Counter", "--id", "a")
    await cli("start", "Counter", "--id", "b")
    assert "is running" in (await cli("delete", "a")).error_line
    assert (await cli("cancel", "a", "--json")).json["id"] == "a"
    assert "was cancelled" in (await cli("result", "a")).error_line
    await cli("terminate", "b", "--reason", "a mistake")
    assert "a mistake" in (await cli("result", "b")).error_line
    await cli("delete", "a")
    assert [run["id"] for run in (await cli("list", "--json")).json] == ["b"]


async def test_a_duplicate_id_is_rejected_unless_if_exists_is_set(cli):
    await cli("start", "echo", "1", "--id", "x", "--wait")
    assert "'x'" in (await cli("start", "echo", "2", "--id", "x")).error_line
    command = ["start", "echo", "2", "--id", "x", "--wait", "--if-exists"]
    assert (await cli(*command, "attach")).json == [1]
    assert (await cli(*command, "rerun")).json == [2]


async def test_list_filters(cli, client):
    await client.run(app.echo, id="old", tags=["blue"])
    await client.start(app.Counter, id="new")

    async def list_ids(*options):
        return sorted(run["id"] for run in (await cli("list", "--json", *options)).json)

    assert await list_ids("--since", "1h") == ["new", "old"]
    assert await list_ids("--until", "1h") == []
    assert await list_ids("--status", "COMPLETED") == await list_ids("--tag", "blue") == ["old"]
    assert await list_ids("--type", "Counter") == ["new"]
    truncated = await cli("list", "--limit", "1")
    assert len(truncated.stdout.splitlines()) == 2
    assert "more than 1 run" in truncated.stderr


async def test_history_as_a_table_and_as_json(cli, client):
    await client.run(app.greet, "ada", id="g")
    events = (await cli("history", "g", "--json")).json
    assert [event["id"] for event in events] == list(range(1, len(events) + 1))
    assert events[-1]["type"] == "WorkflowExecutionCompleted"
    assert events[-1]["time"] >= events[0]["time"]
    table = (await cli("history", "g")).stdout
    assert len(table.splitlines()) == len(events)
    assert re.search(r'ActivityTaskCompleted +uppercase "HELLO ADA"', table)
    assert (await cli("watch", "g")).stdout == table
    json_lines = (await cli("watch", "g", "--json")).stdout.splitlines()
    assert [json.loads(line)["event"] for line in json_lines] == events


async def test_describe_and_queues_show_an_activity_without_a_worker(cli, client):
    handle = await client.start(app.call_unserved_activity, id="u")

    async def get_pending_activities():
        return (await handle.describe()).activities

    await wait_until(get_pending_activities)
    assert "no worker serves" in (await cli("describe", "u")).stdout
    assert (await cli("describe", "u", "--json")).json["status"] == "running"
    assert re.search(r"default +activity +missing_activity +1 +0 +0", (await cli("queues")).stdout)
    assert re.search(r"worker +\w+ +serving .* uppercase", (await cli("workers")).stdout)
    members = (await cli("workers", "--json")).json
    assert {member["role"] for member in members} == {"decider", "worker"}


async def test_wait_reports_pending_operations(cli, client, monkeypatch):
    notices = []
    monkeypatch.setattr(progress, "LOG_INTERVALS_S", (0.01, 0.01))
    monkeypatch.setattr(progress, "print_notice", notices.append)
    command_task = asyncio.create_task(
        cli("start", "call_unserved_activity", "--id", "u", "--wait")
    )
    await wait_until(lambda: "no worker serves" in "".join(notices))
    await client.handle("u").terminate()
    assert "terminated" in (await command_task).stderr


async def test_an_activity_is_finished_by_token(cli, client, tmp_path):
    async def start_and_get_token(name):
        path = tmp_path / name
        await client.start(app.complete_by_token, str(path), id=name)
        return await wait_until(lambda: path.exists() and path.read_text())

    good_token = await start_and_get_token("good")
    bad_token = await start_and_get_token("bad")
    assert (await cli("activity", "complete", good_token, "42")).exit_code == 0
    assert (await cli("result", "good")).json == 42
    assert (await cli("activity", "complete", good_token, "43")).error_line
    await cli("activity", "fail", bad_token, "no stock")
    assert "no stock" in (await cli("result", "bad")).error_line
    assert "token" in (await cli("activity", "complete", "malformed")).error_line


async def test_control_characters_and_markup_are_not_interpreted(cli):
    results = [
        await cli(
            "start", "fail", json.dumps(UNSAFE_TEXT), "--id", UNSAFE_TEXT, "--tag", UNSAFE_TEXT
        )
    ]
    results.append(await cli("result", UNSAFE_TEXT))
    for command in (["list"], ["describe", UNSAFE_TEXT], ["history", UNSAFE_TEXT]):
        results += [await cli(*command), await cli(*command, "--json")]
    for result in results:
        text = result.stdout + result.stderr
        assert "[red]x[/red] :smile:" in text
        assert not re.search("[\x07\x1b\x9b\u202e]|\nforged", text)
    assert (await cli("list", "--json")).json[0]["id"] == UNSAFE_TEXT


async def test_schedule_commands(cli):
    timing = ["--cron", "30 9 * * *", "--timezone", "Asia/Tokyo", "--start", "2100-01-01"]
    assert (await cli("schedule", "create", "daily", "echo", "1", *timing)).exit_code == 0
    assert (
        "already exists" in (await cli("schedule", "create", "daily", "echo", *timing)).error_line
    )
    recreate = "schedule", "create", "daily", "echo", "1", *timing, "--if-exists", "update"
    assert (await cli(*recreate)).exit_code == 0
    assert "2100-01-01 09:30:00 JST" in (await cli("schedule", "list")).stdout
    await cli("schedule", "update", "daily", "echo", "2", "--start", "2020-01-01")
    ids = (await cli("schedule", "backfill", "daily", "2020-01-01", "2020-01-03")).stdout.split()
    assert ids == ["daily@2020-01-01T00:30:00Z", "daily@2020-01-02T00:30:00Z"]
    await cli("schedule", "pause", "daily")
    workflow_id = (await cli("schedule", "trigger", "daily", "--force")).stdout.strip()
    assert (await cli("result", workflow_id)).json == [2]
    assert re.search("State +paused", (await cli("schedule", "describe", "daily")).stdout)
    await cli("schedule", "resume", "daily")
    assert (await cli("schedule", "describe", "daily", "--json")).json["paused"] is False
    await cli("schedule", "delete", "daily")
    assert (await cli("schedule", "list", "--json")).json == []
    assert "no schedule 'daily'" in (await cli("schedule", "pause", "daily")).error_line


async def test_a_number_is_stored_with_its_original_digits(cli, client):
    Path("value.json").write_text('{"total": 12345678901234567.89}')
    result = await cli("start", "echo", "19.90", "@value.json", "--id", "e", "--wait")
    assert result.json == [19.9, {"total": 12345678901234567.89}]
    [started_event] = await client.handle("e").history(limit=1)
    assert started_event.input == '[19.90,{"total":12345678901234567.89}]'


async def test_tags_are_read_by_the_client(cli, client):
    await cli("start", "echo", "--id", "e", "--tag", "a,b", "--tag", "c", "--tag", "a,b")
    assert (await client.handle("e").describe()).tags == ("a,b", "c")
    with pytest.raises(ValueError) as expected:
        check_tags([""])
    assert str(expected.value) in (await cli("start", "echo", "--tag", "")).error_line


async def test_check_replays_an_export_with_a_custom_retry_and_no_size_limit(
    cli, tmp_path, monkeypatch
):
    (tmp_path / "backoff_app.py").write_text(
        "from perdure import Retry, activity, workflow\n"
        "@activity.define(retry=Retry(backoff=3.0))\n"
        "async def scale(value: float) -> float: return value\n"
        "@workflow.define\n"
        "async def run_scale() -> float: return await scale(1.0)\n"
    )
    async with perdure.embedded("backoff_app.py") as client:
        await client.run("run_scale", id="scale")
        (tmp_path / "scale.json").write_text((await cli("history", "scale", "--json")).stdout)
    monkeypatch.setattr("perdure.cli.parameters.MAX_MESSAGE_BYTES", 100)
    result = await cli("check", "backoff_app.py", "scale.json")
    assert (result.exit_code, result.stderr) == (0, "1 run checked; 0 would break\n")
