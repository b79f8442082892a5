"""Real provider clients, against a loopback server."""

import asyncio
from decimal import Decimal

import pytest
from genai_prices.data_snapshot import DataSnapshot, set_custom_snapshot
from pydantic_ai.capabilities import ModelFallback, NativeTool, RetryOnModelErrors
from pydantic_ai.exceptions import ModelAuthenticationError
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.native_tools import MCPServerTool
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

import perdure
from perdure import workflow
from perdure.testing import environment
from tests.integration.agents.helpers import (
    create_agent,
    define_workflow,
    get_text,
    list_scheduled_activities,
    read_events,
)
from tests.integration.agents.provider_server import API_KEY, Reply, start_provider_server

ANSWER = Reply(("It is ", "sunny", "."))


@pytest.fixture
async def server():
    async with start_provider_server() as server:
        yield server


def create_model(server, provider="openai"):
    options = {"base_url": server.url, "api_key": API_KEY}
    if provider == "openai":
        return OpenAIChatModel("gpt-4o", provider=OpenAIProvider(**options))
    return AnthropicModel("claude-sonnet-5-5", provider=AnthropicProvider(**options))


def get_weather() -> str:
    return "sunny"


@pytest.mark.parametrize("provider", ["openai", "anthropic", "name"])
async def test_a_provider_streams_tokens_and_calls_a_tool(server, provider, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    model = "openai-chat:gpt-4o" if provider == "name" else create_model(server, provider)
    server.replies = [Reply(tool="get_weather"), ANSWER]
    answer = define_workflow(agent := create_agent(model, tools=[get_weather]))
    async with environment(agent, answer) as env:
        handle = await env.client.start(answer, "Weather?")
        assert await handle.result() == "It is sunny."
        assert tuple(filter(None, map(get_text, await read_events(handle)))) == ANSWER.tokens
        assert API_KEY not in repr(await handle.history())
    assert len(server.requests) == 2
    assert "sunny" in str(server.requests[1].body["messages"][-1])


async def test_a_run_replays_after_prices_have_changed(server):
    server.replies = [ANSWER, ANSWER]
    agent = create_agent(create_model(server, "anthropic"))

    @workflow.define
    async def get_first_cost() -> Decimal:
        first = await agent.run("Weather?")
        await agent.run("Tomorrow?", message_history=first.all_messages())
        await asyncio.sleep(3_600)
        return first.response.usage.cost

    async with environment(agent, get_first_cost) as env:
        handle = await env.client.start(get_first_cost)
        await env.advance(60)
        set_custom_snapshot(DataSnapshot([], from_auto_update=False))
        try:
            assert await handle.result() > 0
        finally:
            set_custom_snapshot(None)


async def test_a_live_reader_discards_the_tokens_of_a_broken_response(server, engine):
    server.replies = [Reply(("It is ", "raining"), disconnects=(broken := asyncio.Event())), ANSWER]
    answer = define_workflow(agent := create_agent(create_model(server)))
    async with engine(agent, answer) as client:
        handle, texts = await client.start(answer, "Weather?"), []
        async for item in handle.read_stream("events"):
            texts = texts[: -item.value] if item.is_reset else [*texts, get_text(item.value)]
            if "raining" in texts:
                broken.set()
        assert "".join(texts) == await handle.result() == "It is sunny."


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
@pytest.mark.parametrize(
    ("status", "request_count"), [(400, 1), (401, 1), (422, 1), (408, 3), (429, 3), (500, 3)]
)
async def test_only_the_activity_retries_and_only_transient_errors(
    server, provider, status, request_count, caplog
):
    server.replies = [Reply(status=status)] * 9
    answer = define_workflow(agent := create_agent(create_model(server, provider)))
    async with environment(agent, answer) as env:
        handle = await env.client.start(answer, "Weather?")
        with pytest.raises(perdure.WorkflowFailed, match=rf"status_code: {status}.*\[redacted\]"):
            await handle.result()
        assert API_KEY not in repr(await handle.history()) + caplog.text
    assert len(server.requests) == request_count


async def test_a_retry_waits_for_retry_after(server):
    server.replies = [Reply(status=429, headers={"Retry-After": "900"}), ANSWER]
    answer = define_workflow(agent := create_agent(create_model(server)))
    async with environment(agent, answer) as env:
        handle = await env.client.start(answer, "Weather?")
        await env.advance(890)
        assert len(server.requests) == 1
        await env.advance(20)
        assert len(server.requests) == 2
        assert await handle.result() == "It is sunny."


async def test_a_run_that_failed_on_a_bad_key_is_retried_from_that_request(server):
    server.replies = [Reply(tool="get_weather"), Reply(status=401), ANSWER]
    answer = define_workflow(agent := create_agent(create_model(server), tools=[get_weather]))
    async with environment(agent, answer) as env:
        handle = await env.client.start(answer, "Weather?")
        with pytest.raises(perdure.WorkflowFailed, match="ModelAuthenticationError"):
            await handle.result()
        await handle.retry()
        assert await handle.result() == "It is sunny."
    assert len(server.requests) == 3


async def test_a_workflow_catches_a_model_error_by_its_class(server):
    server.replies = [Reply(status=401)]
    agent = create_agent(create_model(server))

    @workflow.define
    async def get_status() -> int:
        try:
            await agent.run("Weather?")
        except ModelAuthenticationError as error:
            return error.status_code
        return 200

    async with environment(agent, get_status) as env:
        assert await env.client.run(get_status) == 401


async def test_the_librarys_retry_capability_replaces_the_activitys_retries(server):
    server.replies = [Reply(status=500), Reply(status=500), ANSWER]
    agent = create_agent(create_model(server), capabilities=[RetryOnModelErrors()])
    async with environment(agent, answer := define_workflow(agent)) as env:
        handle = await env.client.start(answer, "Weather?")
        assert await handle.result() == "It is sunny."
        assert len(await list_scheduled_activities(handle)) == len(server.requests) == 3


async def test_the_fallback_capability_sees_a_model_error(server):
    server.replies, backup = [Reply(status=401)], TestModel(custom_output_text="backup")
    agent = create_agent(
        create_model(server),
        capabilities=[ModelFallback(backup)],
        durability={"models": {"backup": backup}},
    )
    async with environment(agent, answer := define_workflow(agent)) as env:
        assert await env.client.run(answer, "Weather?") == "backup"


@pytest.mark.parametrize(("second_status", "request_count"), [(400, 2), (503, 6)])
async def test_a_fallback_model_is_retried_if_any_member_may_recover(
    server, second_status, request_count
):
    server.replies = [Reply(status=401), Reply(status=second_status)] * 9
    agent = create_agent(FallbackModel(create_model(server), create_model(server, "anthropic")))
    async with environment(agent, answer := define_workflow(agent)) as env:
        handle = await env.client.start(answer, "Weather?")
        with pytest.raises(perdure.WorkflowFailed, match="FallbackExceptionGroup"):
            await handle.result()
        assert API_KEY not in repr(await handle.history())
    assert len(server.requests) == request_count


async def test_credentials_in_settings_reach_the_provider_but_not_the_history(server):
    server.replies = [ANSWER]
    mcp_server = MCPServerTool(id="docs", url=server.url, authorization_token="mcp-secret")
    agent = create_agent(
        create_model(server, "anthropic"),
        model_settings={"extra_headers": {"X-Gateway-Key": "gateway-secret"}},
        capabilities=[NativeTool(mcp_server)],
    )
    async with environment(agent, answer := define_workflow(agent)) as env:
        handle = await env.client.start(answer, "Weather?")
        assert await handle.result() == "It is sunny."
        assert "-secret" not in repr(await handle.history())
    assert server.requests[0].headers["x-gateway-key"] == "gateway-secret"
    assert server.requests[0].body["mcp_servers"][0]["authorization_token"] == "mcp-secret"


async def test_a_credential_that_is_set_for_one_run_is_rejected(server):
    agent = create_agent(create_model(server))
    answer = define_workflow(agent, model_settings={"extra_headers": {"Authorization": "secret"}})
    async with environment(agent, answer) as env:
        with pytest.raises(perdure.WorkflowStuck, match="credential 'Authorization' was set for"):
            await env.client.run(answer, "Weather?")
    assert server.requests == []
