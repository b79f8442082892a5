"""Named tokens, their sessions, and the actor that an action records."""

import asyncio
import re

import pytest

from perdure.console import app as console_app
from perdure.console import parameters, sessions
from perdure.console.tokens import parse_tokens
from perdure.shared.errors import SettingsError
from tests.integration.console import app
from tests.integration.console.conftest import TOKEN, serve_console
from tests.integration.console.test_access import build_auth_header
from tests.support.polling import wait_until

NAMED_TOKENS = "ada:operator:ada-secret,sam:viewer:sam-secret"
OPERATOR, VIEWER = build_auth_header("ada-secret"), build_auth_header("sam-secret")
VIEWER_POST_PATHS = {"/api/login", "/api/logout", "/api/runs/{workflow_id}/query"}


async def log_in(http, secret):
    response = await http.post("api/login", json={"token": secret})
    return build_auth_header(response.json()["session"])


async def get_status_code(http, headers):
    return (await http.get("api/runs", headers=headers)).status_code


def list_actors(history):
    return [(event.type, event.actor) for event in history if getattr(event, "actor", None)]


def test_tokens_are_separated_by_commas_or_whitespace():
    tokens = parse_tokens("shared", "\ufeffada@example.com:operator:a:b,\r\n sam:viewer:c,")
    assert [(token.name, token.role, token.secret) for token in tokens] == [
        ("operator", "operator", b"shared"),
        ("ada@example.com", "operator", b"a:b"),
        ("sam", "viewer", b"c"),
    ]


@pytest.mark.parametrize(
    ("entries", "expected_message"),
    [
        (",", "holds no NAME:ROLE:SECRET"),
        ("hunter2", "entry 1 .* is not NAME:viewer:SECRET"),
        ("a:viewer:x,b:hunter2:viewer", "entry 2 .* is not"),
        ("a:admin:hunter2", "entry 1 .* is not"),
        ("a:viewer:", "entry 1 .* is not"),
        ("a:operator:hunter2,b:viewer:hunter2", "entry 2 .* same secret as the token 'a'"),
        ("a:viewer:shared", "same secret as the token 'operator'"),
    ],
)
def test_an_invalid_entry_is_rejected_without_its_secret(entries, expected_message):
    with pytest.raises(SettingsError, match=expected_message) as error:
        parse_tokens("shared", entries)
    assert "hunter2" not in str(error.value)


async def test_a_viewer_changes_nothing_through_any_route(client, monkeypatch):
    monkeypatch.setattr(console_app.router, "routes", list(console_app.router.routes))

    @console_app.router.post("/api/added-later")
    @console_app.router.put("/added-later")
    async def terminate_cart() -> None:
        await client.handle("cart").terminate()

    handle = await client.start(app.Cart, id="cart")
    await handle.signal("close")
    await handle.result()
    history = await handle.history()
    async with serve_console(client, TOKEN, NAMED_TOKENS) as http:
        paths = (await http.get("api/openapi.json", headers=VIEWER)).json()["paths"]
        assert {"/api/added-later", "/added-later"} < paths.keys()
        for headers in VIEWER, await log_in(http, "sam-secret"):
            for path in paths.keys() - VIEWER_POST_PATHS:
                for method in paths[path]:
                    url = re.sub(r"\{\w+\}", "cart", path)
                    response = await http.request(method, url, headers=headers)
                    assert (response.status_code == 403) == (method != "get"), (method, path)
                    assert response.status_code != 401
        query = await http.post("api/runs/cart/query", json={"name": "size"}, headers=VIEWER)
        assert query.json() == {"result": 0}
        for path in "cart%2Fquery", "cart/cancel?x=/query", "query/cancel":
            assert (await http.post(f"api/runs/{path}", headers=VIEWER)).status_code == 403
    assert await handle.history() == history
    assert [run.id async for run in client.list()] == ["cart"]


async def test_a_logout_ends_one_session_on_every_server_and_after_a_restart(engine):
    async with engine(app) as client:
        async with serve_console(client, TOKEN) as first, serve_console(client, TOKEN) as second:
            ended, remaining = await log_in(first, TOKEN), await log_in(first, TOKEN)
            assert await get_status_code(second, ended) == 200
            assert (await first.post("api/logout", headers=ended)).status_code == 200
            assert [await get_status_code(http, ended) for http in (first, second)] == [401, 401]
            response = await first.post("api/logout", headers=build_auth_header(TOKEN))
            assert response.status_code == 400
        async with serve_console(client, TOKEN) as restarted:
            assert await get_status_code(restarted, ended) == 401
            assert await get_status_code(restarted, remaining) == 200


async def test_a_logout_ends_the_waits_of_its_session(client, monkeypatch):
    monkeypatch.setattr(parameters, "SESSION_CHECK_INTERVAL_S", 0.01)
    await client.start(app.Cart, id="cart")
    async with serve_console(client, TOKEN) as http:
        session = await log_in(http, TOKEN)
        request = asyncio.create_task(http.get("api/runs/cart/result", headers=session))
        await wait_until(lambda: list(client.rpc_client._calls))
        await http.post("api/logout", headers=session)
        assert "the session has ended" in (await request).json()["message"]


async def test_a_removed_or_changed_token_ends_its_sessions(client):
    async with serve_console(client, None, NAMED_TOKENS) as http:
        assert await get_status_code(http, {}) == 401
        session = await log_in(http, "sam-secret")
        about = (await http.get("api/about", headers=session)).json()
        assert (about["actor"], about["role"]) == ("sam", "viewer")
    for named_tokens, expected_status in [
        ("sam:viewer:sam-secret", 200),
        ("ada:operator:ada-secret", 401),
        ("sam:viewer:new-secret", 401),
        ("sam:operator:sam-secret", 401),
    ]:
        async with serve_console(client, None, named_tokens) as http:
            assert await get_status_code(http, session) == expected_status, named_tokens


async def test_a_login_beyond_the_limit_ends_the_oldest_session_of_that_token(client, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSIONS_PER_TOKEN", 2)
    async with serve_console(client, None, NAMED_TOKENS) as http:
        logins = [await log_in(http, f"{name}-secret") for name in ("ada", "sam", "sam", "sam")]
        assert [await get_status_code(http, login) for login in logins] == [200, 401, 200, 200]


async def test_each_action_records_its_actor(engine):
    async with engine(app) as client, serve_console(client, TOKEN, NAMED_TOKENS) as http:

        async def post(path, headers=OPERATOR, **body):
            (await http.post(f"api/runs{path}", json=body, headers=headers)).raise_for_status()

        await post("", workflow="Cart", id="cart", update="add", update_args=["pen"])
        await post("/cart/update", name="add", args=["ink"])
        await post("/cart/pause", build_auth_header(TOKEN))
        await post("/cart/resume")
        await client.handle("cart").pause()
        await post("/cart/signal", name="close")
        await post("/cart/cancel")
        await post("/cart/terminate")
        expected = [
            ("WorkflowExecutionStarted", "ada"),
            ("WorkflowUpdateAccepted", "ada"),
            ("WorkflowUpdateAccepted", "ada"),
            ("WorkflowExecutionPaused", "operator"),
            ("WorkflowExecutionResumed", "ada"),
            ("WorkflowExecutionSignaled", "ada"),
            ("WorkflowExecutionCancelRequested", "ada"),
            ("WorkflowExecutionTerminated", "ada"),
        ]
        assert list_actors(await client.handle("cart").history()) == expected
        await post("/cart/fork", build_auth_header(TOKEN), event_id=1, id="fork")
        fork_actors = list_actors(await client.handle("fork").history())
        assert fork_actors == [expected[0], ("WorkflowExecutionForked", "operator")]
        await post("/cart/retry")
        retry_actors = list_actors(await client.handle("cart").history())
        assert retry_actors == [*expected[:-1], ("WorkflowExecutionForked", "ada")]


async def test_retry_now_records_its_actor_and_the_run_continues(client, http):
    handle = await client.start(app.transfer, id="transfer")
    await wait_until(
        handle.describe, predicate=lambda run: any(item.attempt == 2 for item in run.activities)
    )
    (await http.post("api/runs/transfer/retry-now")).raise_for_status()
    assert await handle.result() == 2
    [event] = [event for event in await handle.history() if getattr(event, "actor", None)]
    assert (event.actor, event.cause) == ("local", "RETRY_NOW")
