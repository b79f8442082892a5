"""Agents with the library's test models. The test kit replays each decision, and compares it."""

import asyncio
import uuid
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

import pytest
from mcp.server.mcpserver import MCPServer
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel
from pydantic_ai import Agent, BinaryContent, CustomEvent, ModelRetry, RunContext, Tool, UsageLimits
from pydantic_ai.capabilities import Hooks, Instrumentation
from pydantic_ai.exceptions import UserError
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.instrumented import InstrumentationSettings
from pydantic_ai.models.test import TestModel
from pydantic_ai.profiles import prompt_cache_outlook
from pydantic_ai.toolsets import DynamicToolset, FunctionToolset
from pydantic_ai.usage import RequestUsage

import perdure
from perdure import Failure, activity, workflow
from perdure.integrations.pydantic_ai import PerdureDurability
from perdure.integrations.pydantic_ai.transports import dump_field
from perdure.shared.definitions.app import App
from perdure.testing import environment
from tests.integration.agents.helpers import (
    create_agent,
    define_workflow,
    get_text,
    list_scheduled_activities,
    read_events,
)


@dataclass
class Customer:
    name: str
    since: date


class Forecast(BaseModel):
    city: str
    degrees: int


def get_weather(city: str) -> str:
    return "sunny"


async def test_each_request_and_tool_call_is_an_activity_and_its_events_are_streamed():
    agent = create_agent(TestModel(custom_output_text="It is sunny"), tools=[get_weather])
    async with environment(agent, answer := define_workflow(agent)) as env:
        handle = await env.client.start(answer, "Weather?")
        assert await handle.result() == "It is sunny"
        assert [spec.name for spec in await list_scheduled_activities(handle)] == [
            "support__model.request_stream",
            "support__function_toolset__<agent>.call_tool",
            "support__model.request_stream",
        ]
        events = await read_events(handle)
    kinds = [event["event_kind"] for event in events]
    assert kinds[:4] == ["part_start", "part_end", "function_tool_call", "function_tool_result"]
    assert list(filter(None, map(get_text, events))) == ["It ", "is ", "sunny"]


async def test_deps_arguments_and_output_keep_their_types():
    agent, received = create_agent(TestModel(), deps_type=Customer, output_type=Forecast), []

    @agent.instructions
    def describe_customer(ctx: RunContext[Customer]) -> str:  # not in a thread
        return f"The customer is {ctx.deps.name}."

    @agent.tool
    def save_forecast(ctx: RunContext[Customer], forecast: Forecast, day: date) -> None:
        received.append((ctx.deps, forecast, type(day)))

    @workflow.define
    async def predict(customer: Customer) -> Forecast:
        return (await agent.run("Weather?", deps=customer)).output

    customer, expected = Customer("Ada", date(2020, 1, 1)), Forecast(city="a", degrees=0)
    async with environment(agent, predict) as env:
        assert await env.client.run(predict, customer) == expected
    assert received == [(customer, expected, date)]


async def test_a_tool_reads_the_prompt_and_the_messages():
    agent, received = create_agent(TestModel()), []
    prompt = ["Describe this", BinaryContent(b"\xff\x00", media_type="image/png")]

    @agent.tool
    def inspect_conversation(ctx: RunContext) -> None:
        received.append((ctx.prompt[1].data, [type(message) for message in ctx.messages]))

    @workflow.define
    async def describe() -> None:
        await agent.run(prompt)

    async with environment(agent, describe) as env:
        await env.client.run(describe)
    assert received == [(b"\xff\x00", [ModelRequest, ModelResponse])]


async def test_an_instrumented_agent_replays_and_exports_each_span_once():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrumentation = Instrumentation(InstrumentationSettings(tracer_provider=provider))
    agent = create_agent(TestModel(), tools=[get_weather], capabilities=[instrumentation])
    async with environment(agent, answer := define_workflow(agent)) as env:
        await env.client.run(answer, "Weather?")
    operations = [span.name.split()[0] for span in exporter.get_finished_spans()]
    assert operations == ["chat", "execute_tool", "chat", "invoke_agent"]


async def test_a_dynamic_toolset_is_resolved_in_activities():
    def create_toolset(ctx):
        assert activity.info().attempt == 1  # The guard rejects this call in a workflow.
        return FunctionToolset([get_weather])

    agent = create_agent(TestModel(), toolsets=[DynamicToolset(create_toolset, id="weather")])
    async with environment(agent, answer := define_workflow(agent)) as env:
        assert await env.client.run(answer, "Weather?") == '{"get_weather":"sunny"}'


async def test_a_tool_that_is_not_durable_runs_in_the_workflow():
    agent = create_agent(TestModel())

    @agent.tool_plain(durable=False)
    async def wait_a_week() -> int:
        start = workflow.now()
        await asyncio.sleep(7 * 86_400)
        return (workflow.now() - start).days

    async with environment(agent, answer := define_workflow(agent)) as env:
        assert await env.client.run(answer, "Wait") == '{"wait_a_week":7}'


async def test_the_guard_rejects_a_clock_in_the_library_that_is_not_patched():
    PerdureDurability()

    @workflow.define
    async def get_outlook() -> str:
        messages = [ModelRequest.user_text_prompt("Hello"), ModelResponse([TextPart("Hi")])]
        return prompt_cache_outlook(messages, retention=timedelta(minutes=5))

    async with environment(get_outlook) as env:
        with pytest.raises(perdure.WorkflowStuck, match=r"datetime.now\(\) in a workflow"):
            await env.client.run(get_outlook)


async def test_timestamps_and_ids_are_those_of_the_workflow_and_replay():
    agent, start = create_agent(TestModel(), tools=[get_weather]), datetime(2040, 1, 1, tzinfo=UTC)

    @workflow.define
    async def converse() -> tuple[datetime, list[str]]:
        history = [ModelRequest.user_text_prompt("Hello"), ModelResponse([TextPart("Hi")])]
        runs = [agent.run("Weather?", message_history=history) for _ in range(2)]
        results = await asyncio.gather(*runs)
        await asyncio.sleep(86_400)
        results.append(await agent.run("And now?", message_history=results[0].all_messages()))
        return history[0].parts[0].timestamp, [result.run_id for result in results]

    async with environment(agent, converse, start=start) as env:
        timestamp, run_ids = await env.client.run(converse)
    assert start <= timestamp < start + timedelta(minutes=1)
    assert sorted(set(run_ids)) == run_ids
    assert {uuid.UUID(run_id).version for run_id in run_ids} == {7}


async def test_a_conversation_continues_as_new_with_its_messages():
    agent = create_agent(TestModel(), tools=[get_weather])

    @workflow.define
    async def converse(messages: list[ModelMessage]) -> int:
        result = await agent.run("Weather?", message_history=messages)
        if not messages:
            workflow.continue_as_new(result.all_messages())
        return len(result.all_messages())

    async with environment(agent, converse) as env:
        assert await env.client.run(converse, []) == 6


async def test_the_guard_still_rejects_the_users_clock_in_an_agents_callback():
    agent = create_agent(TestModel(), instructions=lambda: f"It is {datetime.now()}")
    async with environment(agent, answer := define_workflow(agent)) as env:
        with pytest.raises(perdure.WorkflowStuck, match=r"datetime.now\(\) in a workflow"):
            await env.client.run(answer, "Weather?")


async def test_outside_a_workflow_the_agent_is_unchanged():
    agent = create_agent(TestModel(), tools=[get_weather])
    first, second = await agent.run("Weather?"), await agent.run("Weather?")
    assert first.output == '{"get_weather":"sunny"}'
    assert first.run_id != second.run_id


@pytest.mark.parametrize("stream", ["answers", None])
async def test_a_model_that_cannot_stream_is_supported(stream):
    model = FunctionModel(lambda messages, info: ModelResponse([TextPart("whole")]))
    agent = create_agent(model, durability={"stream": stream})
    async with environment(agent, answer := define_workflow(agent)) as env:
        handle = await env.client.start(answer, "Weather?")
        assert await handle.result() == "whole"
        text = "".join(map(get_text, await read_events(handle, "answers")))
    assert text == ("whole" if stream else "")


async def test_run_stream_and_an_event_handler_work():
    kinds = []

    async def record_events(ctx, events):
        kinds.extend([event.event_kind async for event in events])

    model = TestModel(custom_output_text="It is sunny")
    durability = {"event_stream_handler": record_events}
    agent = create_agent(model, tools=[get_weather], durability=durability)

    @workflow.define
    async def stream_answer() -> str:
        async with agent.run_stream("Weather?") as result:
            return [text async for text in result.stream_text()][-1]

    async with environment(agent, stream_answer) as env:
        assert await env.client.run(stream_answer) == "It is sunny"
    assert (kinds.count("function_tool_result"), kinds.count("part_delta")) == (1, 3)


async def test_a_tools_event_keeps_its_fields_if_its_class_is_newer_than_the_agent():
    agent = create_agent(TestModel())
    App(agent)  # compiles the schemas

    @dataclass(kw_only=True)
    class ProgressEvent(CustomEvent):
        percent: int

    @agent.tool
    async def index_files(ctx: RunContext) -> None:
        await ctx.emit(ProgressEvent(percent=50))

    async with environment(agent, answer := define_workflow(agent)) as env:
        events = await read_events(await env.client.start(answer, "Go"))
    assert [event["percent"] for event in events if event["event_kind"] == "custom"] == [50]


async def test_a_binary_result_survives_and_its_large_event_is_omitted():
    image, received = BinaryContent(bytes(range(256)) * 4_000, media_type="image/png"), []
    agent = create_agent(TestModel(custom_output_text="done"))
    agent.tool_plain(name="draw")(lambda: image)

    @workflow.define
    async def draw() -> None:
        received.append((await agent.run("Draw")).all_messages()[2].parts[0].content.data)

    async with environment(agent, draw) as env:
        handle = await env.client.start(draw)
        await handle.result()
        omitted = [event for event in await read_events(handle) if event["event_kind"] == "omitted"]
    assert received[0] == image.data
    assert [event["kind"] for event in omitted] == ["function_tool_result"]


async def test_options_are_set_for_the_model_and_for_each_tool():
    tools = [
        Tool(lambda: 1, name="plain"),
        Tool(lambda: 1, name="tagged", metadata={"perdure": {"retry": perdure.Retry(attempts=2)}}),
        Tool(lambda: 1, name="named"),
    ]
    durability = {
        "options": {"timeout": 10},
        "model_options": {"timeout": 300},
        "tool_options": {"named": {"queue": "gpu", "timeout": 20}},
    }
    agent = create_agent(TestModel(), tools=tools, durability=durability)
    async with environment(agent, answer := define_workflow(agent)) as env:
        handle = await env.client.start(answer, "Go")
        await handle.result()
        specs = await list_scheduled_activities(handle)
    assert [(spec.queue, spec.timeout_ms, spec.retry.attempts) for spec in specs[:4]] == [
        ("default", 300_000, 10),
        ("default", 10_000, 10),
        ("default", 10_000, 2),
        ("gpu", 20_000, 10),
    ]


def test_invalid_options_are_rejected_at_once():
    with pytest.raises(TypeError, match="'timout' is not an option"):
        PerdureDurability(tool_options={"search": {"timout": 1}})
    with pytest.raises(UserError, match="unique `name`"):
        Agent(TestModel(), capabilities=[PerdureDurability()])


async def test_an_exception_retries_the_activity_and_model_retry_asks_the_model():
    agent, attempts = create_agent(TestModel()), []

    @agent.tool
    def search(ctx: RunContext) -> str:
        attempts.append((ctx.retry, activity.info().attempt))
        if len(attempts) < 3:
            raise [ConnectionError("reset"), ModelRetry("try another query")][len(attempts) - 1]
        return "found"

    async with environment(agent, answer := define_workflow(agent)) as env:
        assert await env.client.run(answer, "Go") == '{"search":"found"}'
    assert attempts == [(0, 1), (0, 2), (1, 1)]


class Declined(Failure):
    pass


def decline_payment() -> None:
    raise Declined("no funds")


@pytest.mark.parametrize(
    ("tool", "request_limit", "message"),
    [
        (decline_payment, 9, "Declined: no funds"),
        (get_weather, 1, "UsageLimitExceeded"),
        (Tool(lambda: object(), name="broken"), 9, "cannot be stored as JSON"),
    ],
)
async def test_an_agents_failure_fails_the_run(tool, request_limit, message):
    agent = create_agent(TestModel(), tools=[tool])
    answer = define_workflow(agent, usage_limits=UsageLimits(request_limit=request_limit))
    async with environment(agent, answer) as env:
        with pytest.raises(perdure.WorkflowFailed, match=message):
            await env.client.run(answer, "Go")


async def test_the_usage_of_an_agent_in_a_tool_is_added_to_the_run():
    agent, delegate = create_agent(TestModel()), create_agent(TestModel())

    @agent.tool
    async def ask_delegate(ctx: RunContext) -> str:
        return (await delegate.run("Go", usage=ctx.usage)).output

    @workflow.define
    async def count_requests() -> int:
        return (await agent.run("Go")).usage.requests

    async with environment(agent, count_requests) as env:
        assert await env.client.run(count_requests) == 3


async def test_mcp_discovery_and_calls_are_activities():
    server, calls = MCPServer("weather"), []

    @server.tool()
    def get_wind(city: str) -> str:
        calls.append(city)
        return "calm"

    agent = create_agent(TestModel(), toolsets=[MCPToolset(server, id="weather")])
    async with environment(agent, answer := define_workflow(agent)) as env:
        handle = await env.client.start(answer, "Wind?")
        assert await handle.result() == '{"get_wind":"calm"}'
        names = {spec.name for spec in await list_scheduled_activities(handle)}
    assert {f"support__mcp_server__weather.{name}" for name in ("get_tools", "call_tool")} <= names
    assert calls == ["a"]


async def test_compaction_and_token_counts_are_activities():
    class CompactingModel(TestModel):
        async def compact_messages(self, request_context, *, instructions=None):
            return ModelResponse([TextPart(f"{instructions} {len(request_context.messages)}")])

        async def count_tokens(self, messages, model_settings, model_request_parameters):
            return RequestUsage(input_tokens=1)

    async def compact(ctx, request_context):
        response = await request_context.model.compact_messages(request_context, instructions="of")
        summaries.append(response.text)
        return request_context

    summaries = []
    agent = create_agent(CompactingModel(), capabilities=[Hooks(before_model_request=compact)])
    limits = UsageLimits(input_tokens_limit=1_000, count_tokens_before_request=True)
    async with environment(agent, answer := define_workflow(agent, usage_limits=limits)) as env:
        await (handle := await env.client.start(answer, "Go")).result()
        names = [spec.name.partition(".")[2] for spec in await list_scheduled_activities(handle)]
    assert names == ["compact_messages", "count_tokens", "request_stream"]
    assert set(summaries) == {"of 1"}


async def test_a_cancel_stops_the_running_tool():
    agent, started, stopped = create_agent(TestModel()), asyncio.Event(), asyncio.Event()

    @agent.tool_plain
    async def block() -> None:
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    async with environment(agent, answer := define_workflow(agent)) as env:
        handle = await env.client.start(answer, "Go")
        await started.wait()
        await handle.cancel()
        with pytest.raises(perdure.WorkflowCancelled):
            await handle.result()
        assert stopped.is_set()


def test_sets_are_stored_in_one_order():
    class Query(BaseModel):
        tags: set[str]

    stored = dump_field("tool_args", {"queries": [Query(tags=set("fedcba"))], "order": [2, 1]})
    assert stored == {"queries": [{"tags": list("abcdef")}], "order": [2, 1]}
