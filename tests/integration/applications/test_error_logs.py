"""What reaches Sentry, through an in-process transport."""

import asyncio
import logging
import time

import pytest
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

from perdure import Retry, WorkflowFailed, WorkflowStuck, activity, testing, workflow
from tests.integration.applications import app
from tests.support.polling import wait_until


@pytest.fixture
def errors(request):
    """The type and the innermost function of each exception that Sentry has received."""
    errors = []

    class MemoryTransport(Transport):
        def capture_envelope(self, envelope):
            if event := envelope.get_event():
                exception = event["exception"]["values"][-1]
                frames = exception.get("stacktrace", {}).get("frames", [{}])
                errors.append((exception["type"], frames[-1].get("function")))

    integrations = getattr(request, "param", [])
    sentry_sdk.init(
        transport=MemoryTransport(), default_integrations=False, integrations=integrations
    )
    yield errors
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)


@pytest.mark.parametrize("location", app.ACTIVITIES)
async def test_only_the_last_attempt_is_an_error(errors, caplog, location):
    async with testing.environment(app) as env:
        with pytest.raises(WorkflowFailed):
            await env.client.run(app.inspect_one, location, "crash")
    assert errors == [("ZeroDivisionError", "inspect_attempt")]
    assert [record.levelno for record in caplog.records] == [logging.WARNING, logging.ERROR]


@pytest.mark.parametrize(
    ("errors", "expected_count"),
    [([LoggingIntegration(event_level=logging.ERROR)], 1), ([LoggingIntegration()], 0)],
    indirect=["errors"],
)
async def test_a_logging_integration_decides_what_is_reported(errors, expected_count):
    async with testing.environment(app) as env:
        with pytest.raises(WorkflowFailed):
            await env.client.run(app.inspect_one, "task", "crash")
    assert len(errors) == expected_count


async def test_a_business_failure_is_not_an_error(errors):
    async with testing.environment(app) as env:
        with pytest.raises(WorkflowFailed, match="translated"):
            await env.client.run(app.inspect_one, "task", "unknown")
    assert errors == []


async def test_a_final_timeout_is_one_error(errors):
    @activity.define(timeout=0.01, retry=Retry(attempts=2))
    async def hang() -> None:
        await asyncio.Event().wait()

    @workflow.define
    async def call_activity() -> None:
        try:
            await hang()
        finally:
            await asyncio.sleep(1)

    async with testing.environment(hang, call_activity) as env:
        with pytest.raises(WorkflowFailed):
            await env.client.run(call_activity)
    assert errors == [("ActivityError", None)]


@workflow.define
async def raise_bug() -> None:
    raise KeyError("bug")


@workflow.define
async def read_clock() -> float:
    return time.time()


@pytest.mark.parametrize(
    ("definition", "error_type"), [(raise_bug, "KeyError"), (read_clock, "NondeterminismError")]
)
async def test_a_stuck_run_is_one_error_however_often_it_is_retried(
    engine, errors, definition, error_type
):
    async with engine(definition) as client:
        handle = await client.start(definition)
        for _ in range(4):  # Each wait makes the decision task run again.
            with pytest.raises(WorkflowStuck):
                await handle.result()
        await wait_until(lambda: errors)
    assert errors == [(error_type, definition.__name__)]


async def test_a_run_that_another_build_continues_is_no_error(services_engine, errors, caplog):
    @workflow.define(name="raise_bug")
    async def fixed() -> None:
        pass

    async with services_engine(fixed), services_engine(raise_bug) as client:
        await wait_until(lambda: _count_deciders(client, 2))
        while not any("unless another build" in message for message in caplog.messages):
            await asyncio.gather(*(client.run(raise_bug) for _ in range(20)))
    assert errors == []


async def _count_deciders(client, expected_count):
    return sum(worker.role == "decider" for worker in await client.workers()) == expected_count
