import asyncio
import json
import sys

import httpx
import pytest

import perdure
from tests.integration.console.conftest import serve_console
from tests.integration.streams import app
from tests.integration.streams.support import get_value
from tests.support.polling import wait_until

SCRIPTS = [["a", "wait:1", "raise"], ["two\nlines", "b"]]
PATH = "api/runs/a%2Fb/streams/tokens"


@pytest.fixture
async def client(embedded_engine):
    async with embedded_engine(app) as client:
        yield client


@pytest.fixture
async def handle(client, tmp_path):
    return await client.start(app.run_scripts, str(tmp_path), [SCRIPTS], id="a/b")


async def iter_events(response):
    fields = {}
    async for line in response.aiter_lines():
        if line and not line.startswith(":"):
            name, _, fields[name] = line.partition(": ")
        elif fields:
            yield fields.get("event", "message"), json.loads(fields["data"]), fields.get("id")
            fields = {}


async def test_sync_client_reads_live(handle, embedded_engine, tmp_path):
    def read_values():
        with perdure.connect_sync(**embedded_engine.settings) as client:
            items = client.handle(handle.id).read_stream("tokens")
            first = next(items)
            (tmp_path / "1").touch()
            return [first.value, *map(get_value, items)]

    assert await asyncio.to_thread(read_values) == ["a", -1, "two\nlines", "b"]


async def test_command_prints_items_and_resumes(handle, embedded_engine, tmp_path):
    def start_command(*options):
        arguments = "stream", handle.id, "tokens", "--db", embedded_engine.settings["db"], *options
        return asyncio.create_subprocess_exec(
            sys.executable, "-m", "perdure", *arguments, stdout=-1, stderr=-1
        )

    live = await start_command("--json")
    first = json.loads(await live.stdout.readline())
    (tmp_path / "1").touch()
    rest = [json.loads(line) for line in (await live.communicate())[0].splitlines()]
    expected = [("a", False), (1, True), ("two\nlines", False), ("b", False)]
    assert [(item["value"], item["is_reset"]) for item in (first, *rest)] == expected
    stdout, _ = await (await start_command("--after", first["cursor"])).communicate()
    assert stdout.decode().splitlines() == ["-- reset: discard the last 1 --", r"two\nlines", "b"]
    invalid = await start_command("--after", "x")
    [error_line] = (await invalid.communicate())[1].decode().splitlines()
    assert invalid.returncode != 0
    assert "the cursor 'x' is invalid" in error_line


async def test_server_sent_events_resume_from_last_event_id(client, handle, tmp_path):
    async with serve_console(client) as http:
        async with http.stream("GET", PATH) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            event, value, cursor = await anext(iter_events(response))
        assert (event, value) == ("message", "a")
        await wait_until(lambda: not client.session.rpc_client._subscribers, "the reader to close")
        headers = {"Last-Event-ID": cursor}
        async with http.stream("GET", f"{PATH}?after=ignored", headers=headers) as response:
            (tmp_path / "1").touch()
            events = [event async for event in iter_events(response)]
        expected = [("reset", 1), ("message", "two\nlines"), ("message", "b"), ("end", None)]
        assert [event[:2] for event in events] == expected
        assert (await http.get(PATH, params={"after": events[-2][2]})).status_code == 204
        response = await http.get(PATH, headers={"Last-Event-ID": "x"})
        assert (response.status_code, response.json()["error"]) == (400, "InvalidCursor")
        assert (await http.get("api/runs/absent/streams/tokens")).status_code == 404


async def test_stopping_server_ends_the_response_without_an_end_event(client, handle, caplog):
    async with httpx.AsyncClient(trust_env=False) as http:
        async with serve_console(client) as console:
            request = http.build_request("GET", f"{console.base_url}{PATH}")
            events = iter_events(await http.send(request, stream=True))
            await anext(events)
        assert [event async for event in events] == []
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []
