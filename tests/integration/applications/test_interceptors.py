import asyncio
import threading
import time
from dataclasses import replace

import pytest

import perdure
from perdure import Failure, Interceptor, Retry, WorkflowFailed, activity, testing, workflow
from tests.integration.applications import app
from tests.integration.applications.app import Account, request_id
from tests.integration.worker import subprocess_activities


class Recorder(Interceptor):
    def __init__(self, label, calls):
        self.label, self.calls = label, calls

    async def record_call(self, call, proceed):
        if not workflow.is_replaying():
            self.calls.append(f"{self.label} {call.kind} {call.name}".strip())
        assert call.info.workflow_id.startswith("id")
        return await proceed(call)

    intercept_request = intercept_workflow = intercept_handler = intercept_activity = record_call


async def test_interceptors_run_in_the_order_listed_and_once_per_call(any_engine):
    calls = []
    async with any_engine(app, Recorder("outer", calls), Recorder("inner", calls)) as client:
        handle = await client.start(Account, id="id")
        await handle.query(Account.read)
        await handle.update(Account.write)
        await handle.signal(Account.finish)
        await handle.result()
        await handle.delete()
    expected = [
        *("start Account", "workflow Account", "query read", "query read"),
        *("update write", "update write", "signal finish", "signal finish"),
        *["activity inspect_in_task"] * 3,
        *("workflow get_context", "delete"),
    ]
    assert calls[1::2] == [call.replace("outer", "inner") for call in calls[::2]]
    assert sorted(calls[::2]) == sorted(f"outer {call}" for call in expected)


class Rewriter(Interceptor):
    async def intercept_request(self, call, proceed):
        call.kwargs["tags"] = ["intercepted"]
        return ["request", await proceed(call)]

    async def intercept_workflow(self, call, proceed):
        return [call.info.tags[0], await proceed(replace(call, args=("pid",)))]

    async def intercept_activity(self, call, proceed):
        assert call.args == ("pid",)
        with request_id.set(call.info.attempt):
            return ["activity", await proceed(replace(call, args=("context",)))]


async def test_an_interceptor_changes_arguments_context_and_results(any_engine):
    async with any_engine(app, Rewriter()) as client:
        result = await client.run(app.inspect_all, "database")
    assert result == ["request", ["intercepted", [["activity", ["none", 1]]] * 4]]


async def test_a_global_interceptor_runs_in_the_activitys_own_process():
    async with testing.environment(app, Recorder("local", [])) as env:
        assert await env.client.run(app.inspect_all, "interceptor", id="id") == [True] * 4
        in_main_thread = await env.client.run(app.inspect_all, "main thread", id="id main")
        assert in_main_thread == [True, False, True, True]
        for location in app.ACTIVITIES:
            with pytest.raises(WorkflowFailed, match="translated 'unknown'"):
                await env.client.run(app.inspect_one, location, "unknown", id=f"id {location}")


async def test_a_client_has_its_own_interceptors(embedded_engine):
    calls = []

    def run_workflow():
        interceptors = [Recorder("sync", calls)]
        with perdure.connect_sync(interceptors=interceptors, **embedded_engine.settings) as client:
            client.run(app.get_context, id="id")

    async with embedded_engine(app):
        await asyncio.to_thread(run_workflow)
    assert calls == ["sync run get_context"]


async def test_a_handler_interceptor_can_reject_but_cannot_wait_in_a_query():
    class Authorizer(Interceptor):
        async def intercept_handler(self, call, proceed):
            await asyncio.sleep(1)
            raise Failure(f"{call.name} is forbidden")

    async with testing.environment(app, Authorizer()) as env:
        handle = await env.client.start(Account)
        with pytest.raises(perdure.QueryFailed, match="can only read the run"):
            await handle.query(Account.read)
        with pytest.raises(Failure, match="write is forbidden"):
            await handle.update(Account.write)


async def test_an_observing_interceptor_does_not_let_a_bug_record_cleanup():
    class Reporter(Interceptor):
        async def intercept_workflow(self, call, proceed):
            try:
                with request_id.set(1):
                    return await proceed(call)
            except Exception:
                workflow.logger.warning("reported")
                raise

    @workflow.define
    async def raise_bug() -> None:
        try:
            raise KeyError("bug")
        finally:
            await app.inspect_in_task("pid")

    async with testing.environment(app, raise_bug, Reporter()) as env:
        handle = await env.client.start(raise_bug)
        with pytest.raises(perdure.WorkflowStuck):
            await handle.result()
        assert "ActivityTaskScheduled" not in [event.type for event in await handle.history()]


class Deadline(Interceptor):
    """Times out after `timeout_s`, and records how each call ended."""

    def __init__(self, timeout_s):
        self.timeout_s, self.error_types = timeout_s, []

    async def intercept_activity(self, call, proceed):
        try:
            async with asyncio.timeout(self.timeout_s):
                return await proceed(call)
        except BaseException as error:
            self.error_types.append(type(error))
            raise


@activity.define(process=True, retry=Retry(attempts=1))
def sleep_in_process() -> None:
    time.sleep(600)


@pytest.mark.parametrize("is_process", [False, True])
@pytest.mark.parametrize(
    ("interceptor_s", "activity_s", "error_type"),
    [(None, 0.05, asyncio.CancelledError), (0.05, None, TimeoutError)],
)
async def test_a_timeout_stops_an_intercepted_activity(
    embedded_engine, is_process, interceptor_s, activity_s, error_type
):
    has_stopped, deadline = threading.Event(), Deadline(interceptor_s)

    @activity.define(retry=Retry(attempts=1))
    def poll_in_thread() -> None:
        try:
            while True:
                time.sleep(0.001)
        finally:
            has_stopped.set()

    definition = sleep_in_process if is_process else poll_in_thread

    @workflow.define
    async def call_activity() -> None:
        await definition.with_options(timeout=activity_s)()

    async with embedded_engine(call_activity, definition, deadline) as client:
        with pytest.raises(WorkflowFailed, match="TimeoutError"):
            await client.run(call_activity)
        assert is_process or has_stopped.is_set()
    assert deadline.error_types == [error_type]


async def test_an_interceptor_in_the_worker_sees_a_subprocesss_failure():
    deadline = Deadline(None)

    @workflow.define
    async def call_activity() -> None:
        await subprocess_activities.raise_failure()

    async with testing.environment(call_activity, subprocess_activities, deadline) as env:
        with pytest.raises(WorkflowFailed) as raised:
            await env.client.run(call_activity)
    assert isinstance(raised.value.__cause__, Failure)
    assert deadline.error_types == [type(raised.value.__cause__)]


async def test_misuse_is_explained(embedded_engine):
    with pytest.raises(TypeError, match="intercept_activity must be an async def"):
        type("Blocking", (Interceptor,), {"intercept_activity": lambda *_: None})
    with pytest.raises(TypeError, match="intercept_signal is never called; expected intercept_req"):
        type("Misspelled", (Interceptor,), {"intercept_signal": Recorder.record_call})
    with pytest.raises(perdure.AppError, match=r"pass an instance, Rewriter\(\)"):
        perdure.embedded(Rewriter, **embedded_engine.settings)
    with pytest.raises(TypeError, match="expected an instance of perdure"):
        perdure.connect_sync(interceptors=[Rewriter], **embedded_engine.settings)


async def test_a_blocking_client_on_the_engines_loop_names_the_cause(embedded_engine):
    async with embedded_engine(app):
        with (
            perdure.connect_sync(**embedded_engine.settings) as client,
            pytest.raises(perdure.Unavailable, match=r"would block that engine; .*to_thread"),
        ):
            client.run(app.get_context)


async def test_an_interceptor_does_not_affect_a_continuation_that_waits_for_a_handler():
    @workflow.define
    class Counter:
        count = 0

        async def run(self, generation: int) -> int:
            if not generation:
                await workflow.wait_until(lambda: self.count)
                workflow.continue_as_new(generation + 1)
            return generation

        @workflow.signal
        async def count_twice(self) -> None:
            self.count += 1
            await asyncio.sleep(1)
            self.count += 1

    async with testing.environment(Counter, Recorder("outer", [])) as env:
        assert await env.client.run(Counter, 0, id="id", signal=Counter.count_twice) == 1
