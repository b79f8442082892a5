import asyncio
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import quote

import httpx
import jsonschema
import pytest

from perdure import Unavailable
from perdure.shared.protocol.limits import check_tags
from perdure.starter import starts
from tests.integration.console import app
from tests.integration.console.conftest import serve_console
from tests.support.polling import wait_until

OPERATION_IDS_FILE = Path(__file__).with_name("operation_ids.txt")


async def get_json(http, path, **query):
    response = await http.get(f"api/{path}", params=query)
    assert response.status_code == 200, response.text
    return response.json()


async def post_json(http, path, **body):
    response = await http.post(f"api/{path}", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def get_ids(page):
    return [run["id"] for run in page["runs"]]


async def test_a_run_from_start_to_result(http):
    response_body = await post_json(http, "runs", workflow="Cart", id="cart", tags=["vip"])
    assert await post_json(http, "runs/cart/update", name="add", args=["pen"]) == {"result": 1}
    assert await post_json(http, "runs/cart/query", name="size") == {"result": 1}
    [task] = (await get_json(http, "runs/cart/stack"))["tasks"]
    assert "wait_until" in task["frames"][-1]["source"]
    await post_json(http, "runs/cart/signal", name="close")
    assert await get_json(http, "runs/cart/result") == {"result": ["pen"]}
    run = await get_json(http, "runs/cart")
    assert (run["run_id"], run["status"]) == (response_body["run_id"], "completed")
    assert get_ids(await get_json(http, "runs", tag="vip", status="completed")) == ["cart"]
    assert (await http.delete("api/runs/cart")).status_code == 200
    assert get_ids(await get_json(http, "runs")) == []


async def test_message_ids_and_update_with_start(http):
    start = {
        "workflow": "Cart",
        "id": "c",
        "update": "add",
        "update_args": ["pen"],
        "update_id": "1",
    }
    update = {"name": "add", "args": ["ink"], "id": "2"}
    for _ in range(2):
        assert (await post_json(http, "runs", **start))["update_result"] == 1
        assert await post_json(http, "runs/c/update", **update, wait=False) == {"result": None}
        assert await post_json(http, "runs/c/update", **update) == {"result": 2}
    response = await http.post("api/runs/c/signal", json={"name": "close", "id": "2"})
    assert (response.status_code, response.json()["error"]) == (409, "MessageIdConflict")


async def test_a_standalone_task_with_a_limit(http):
    body = {"workflow": "echo", "activity": True, "args": [{"$py": 1}], "id": "t", "wait": True}
    response_body = await post_json(http, "runs", **body, limit={"key": "k", "rate": 1})
    assert response_body["result"] == {"$py": 1}
    assert (await http.get("api/runs/t/outline")).status_code == 200
    assert (await http.post("api/runs", json=body | {"limit": {"key": "k"}})).status_code == 400


async def test_an_outage_after_a_start_is_not_reported_as_having_no_effect(http, monkeypatch):
    body = {"workflow": "run_echo", "args": [1], "id": "echo", "if_exists": "attach", "wait": True}
    with monkeypatch.context() as patch:
        patch.setattr(starts, "unwrap_outcome", Mock(side_effect=Unavailable("no store")))
        response = await http.post("api/runs", json=body)
    assert (response.status_code, response.json()["error"]) == (504, "OutcomeUnknown")
    run_id = (await get_json(http, "runs/echo"))["run_id"]
    assert await post_json(http, "runs", **body) == {"id": "echo", "run_id": run_id, "result": 1}


async def test_any_id_and_any_value_round_trip_unchanged(http):
    value = {"big": 2**70, "$py": "set", "text": "<b>é</b>"}
    for workflow_id in "a/b/history", "50%2F?#&+ é", "line\nbreak":
        body = await post_json(
            http, "runs", workflow="run_echo", args=[value], id=workflow_id, wait=True
        )
        assert body["result"] == value
        assert (await get_json(http, f"runs/{quote(workflow_id, safe='')}"))["id"] == workflow_id
    await post_json(http, "runs", workflow="run_echo", args=[1], id="..")
    assert (await get_json(http, "runs/-", id=".."))["id"] == ".."


async def test_a_non_json_result_is_the_same_in_every_route(http):
    response_body = await post_json(
        http, "runs", workflow="return_non_json_values", id="values", wait=True
    )
    assert response_body["result"][:2] == ["1.50", [3]]
    assert (await get_json(http, "runs/values"))["result"] == response_body["result"]
    assert (await get_json(http, "runs/values/history"))["events"][-1]["result"] == response_body[
        "result"
    ]


async def test_errors_have_a_status_and_name_their_cause(http):
    await post_json(http, "runs", workflow="Cart", id="cart")
    app.declined_cards.add("0002")
    for path, body, status, expected_message in [
        ("runs", {"workflow": "Cart", "id": "cart"}, 409, "cart"),
        ("runs", {"workflow": "pay", "args": [5]}, 400, "card"),
        ("runs", {"workflow": "pay", "arg": []}, 400, "body.arg"),
        ("runs", {"workflow": "Cart", "timeout": -1}, 400, "timeout"),
        ("runs", {"workflow": "perdure.graph", "args": [{}]}, 400, "rootTaskId"),
        ("runs", {"workflow": "pay", "args": ["0002"], "wait": True}, 422, "declined"),
        ("runs/absent/cancel", {}, 404, "absent"),
        ("runs/cart/update", {"name": "add", "args": [""]}, 422, "item must not be empty"),
        ("runs/cart/retry", {}, 409, "nothing to retry"),
        ("repairs", {"action": "terminate"}, 400, "dry_run"),
    ]:
        response = await http.post(f"api/{path}", json=body)
        assert response.status_code == status, response.text
        assert expected_message in response.json()["message"]
    assert (await http.get("api/runs/absent/export")).status_code == 404
    for query in "status=lost", "cursor=x", "limit=0", "since=soon", "stauts=failed":
        assert (await http.get(f"api/runs?{query}")).status_code == 400, query
    for text in b"{", b"[" * 100_000, b"\xff", b'{"workflow": "Cart", "id": "\\ud800"}':
        headers = {"Content-Type": "application/json"}
        response = await http.post("api/runs", content=text, headers=headers)
        assert response.status_code == 400, response.text


async def test_lists_are_paged_and_include_retry_statuses(client, http):
    await client.start(app.transfer, id="retrying")
    await client.start(app.divide_by_zero, id="stuck")
    for index in range(3):
        await client.start(app.Cart, id=f"cart-{index}")
    page = await wait_until(
        lambda: get_json(http, "runs"), predicate=lambda page: len(page["trouble"]) == 2
    )
    statuses = {run["id"]: page["trouble"].get(run["run_id"]) for run in page["runs"]}
    assert "call_bank, attempt 2: ConnectionError" in statuses["retrying"]["summary"]
    assert "ZeroDivisionError" in statuses["stuck"]["summary"]
    assert get_ids(await get_json(http, "runs", retrying=True, limit=1)) == ["retrying"]
    first_page = await get_json(http, "runs", limit=3)
    assert get_ids(first_page) + get_ids(
        await get_json(http, "runs", cursor=first_page["cursor"])
    ) == get_ids(page)


async def test_history_is_paged_and_summarized(client, http):
    await client.run(app.fan_out, 30, id="fan-out")
    events, after = [], 0
    while after is not None:
        page = await get_json(http, "runs/fan-out/history", after=after, limit=40)
        events, after = events + page["events"], page["after"]
    assert [event["id"] for event in events] == [
        event.id for event in await client.handle("fan-out").history()
    ]
    assert (await get_json(http, "runs/fan-out/outline"))["total"] == len(events)
    assert (await get_json(http, "runs/fan-out/outline", decisions=False))["total"] == 2 + 3 * 30
    [row] = (await get_json(http, "runs/fan-out/outline", search="ECHO [17]"))["rows"]
    assert events[row["id"] - 1]["input"] == [17]
    spans = await get_json(http, "runs/fan-out/timeline", offset=28)
    assert (spans["total"], len(spans["rows"])) == (30, 2)


async def test_the_timeline_follows_a_run_through_its_attempts(client, http):
    handle = await client.start(app.transfer, id="t")
    await wait_until(lambda: get_json(http, "runs", retrying=True), predicate=get_ids)
    [span] = (await get_json(http, "runs/t/timeline"))["rows"]
    assert span["state"] == "open"
    await post_json(http, "runs/t/retry-now")
    assert await handle.result() == 2
    [span] = (await get_json(http, "runs/t/timeline", troubled=True))["rows"]
    assert (span["state"], span["attempts"]) == ("completed", 2)
    times = [span[f"{name}_ms"] for name in ("opened", "started", "last_attempt", "closed")]
    assert times == sorted(times)


async def test_a_graph_is_started_from_json_and_lists_failed_tasks_first(http):
    await post_json(
        http, "runs", workflow="perdure.graph", args=[app.build_failing_graph().to_json()], id="g"
    )
    assert (await http.get("api/runs/g/result")).status_code == 422
    graph = await get_json(http, "runs/g/graph", limit=1)
    assert graph["counts"] == {"completed": 1, "failed": 1, "skipped": 1}
    assert ([task["id"] for task in graph["tasks"]], graph["left_out"]) == (["failing"], 2)


async def test_a_wait_ends_when_the_client_disconnects_or_the_server_stops(client):
    await client.start(app.Cart, id="cart")

    def list_open_calls():
        return list(client.rpc_client._calls)

    async with httpx.AsyncClient(trust_env=False, timeout=60) as caller:
        async with serve_console(client) as http:
            url = http.base_url.join("api/runs/cart/result")
            cancelled_request = asyncio.create_task(caller.get(url))
            await wait_until(list_open_calls)
            cancelled_request.cancel()
            await wait_until(lambda: not list_open_calls())
            open_request = asyncio.create_task(caller.get(url))
            await wait_until(list_open_calls)
        assert (await open_request).status_code == 504


async def test_responses_match_the_openapi_schemas(client, http):
    await client.start(app.transfer, id="t")
    await client.schedules.create("nightly", app.run_echo, 1, cron="0 3 * * *")
    await wait_until(lambda: get_json(http, "runs", retrying=True), predicate=get_ids)
    document = await get_json(http, "openapi.json")

    def validate_body(path, body):
        content = document["paths"][f"/api/{path}"]["get"]["responses"]["200"]["content"]
        schema = content["application/json"]["schema"] | {"components": document["components"]}
        jsonschema.Draft202012Validator(schema).validate(body)

    run_suffixes = ["", "/history", "/export", "/outline", "/timeline", "/stack"]
    paths = ["runs", "workflows", "workers", "queues", "schedules", "about"]
    for path in paths + [f"runs/{{workflow_id}}{suffix}" for suffix in run_suffixes]:
        validate_body(path, await get_json(http, path.format(workflow_id="t")))
    with pytest.raises(jsonschema.ValidationError):
        validate_body("runs", {"runs": [{}]})


async def test_encoded_arguments_cannot_be_passed_through_a_schedule(http):
    start = await http.post("api/runs", json={"workflow": "perdure.schedule", "args": [{}]})
    update = await http.post("api/runs/perdure:schedule:s/update", json={"name": "replace"})
    for response in (start, update):
        assert response.status_code == 400
        assert "a schedule's own run" in response.text


async def test_tags_are_read_by_the_client(http):
    await post_json(http, "runs", workflow="Cart", id="cart", tags=["a,b", "c", "a,b"])
    assert (await get_json(http, "runs/cart"))["tags"] == ["a,b", "c"]
    with pytest.raises(ValueError) as expected:
        check_tags([""])
    response = await http.post("api/runs", json={"workflow": "Cart", "tags": [""]})
    assert (response.status_code, response.json()["message"]) == (400, str(expected.value))


async def test_operation_ids_do_not_change(http):
    """Generated clients name their methods after these ids."""
    paths = (await get_json(http, "openapi.json"))["paths"]
    operation_ids = [item["operationId"] for path in paths.values() for item in path.values()]
    assert sorted(operation_ids) == OPERATION_IDS_FILE.read_text().split()


async def test_watch_resumes_from_its_cursor_across_continue_as_new(client, http):
    handle = await client.start(app.continue_then_run_child, True, id="chain")
    expected = [(item.run_id, item.event.id) async for item in handle.watch()]
    page, actual = await get_json(http, "runs/chain/watch", run_id=handle.run_id, limit=2), []
    while page["cursor"]:
        actual += [(item["run_id"], item["event"]["id"]) for item in page["events"]]
        page = await get_json(http, "runs/chain/watch", after=page["cursor"], limit=2)
    assert actual == expected
    assert (await http.get("api/runs/chain/watch?after=first")).status_code == 400
