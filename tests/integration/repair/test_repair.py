import pytest

import perdure
from perdure import AlreadyStarted, Graph, RepairRefused, WorkflowFailed
from tests.integration.repair import app
from tests.integration.repair.app import SignalWaiter, call_counts, failing_steps, idempotency_keys
from tests.support.polling import wait_until

CODEC = "tests.integration.payloads.test_default_factories:RandomizedCodec"


@pytest.fixture(autouse=True)
def clear_recorded_calls():
    for collection in call_counts, idempotency_keys, failing_steps:
        collection.clear()


async def wait_for_call(name):
    await wait_until(lambda: call_counts[name], f"a call of step {name}")


async def run_until_failure(client, workflow, *args, failing_step, **options):
    failing_steps.add(failing_step)
    handle = await client.start(workflow, *args, **options)
    with pytest.raises(WorkflowFailed):
        await handle.result()
    failing_steps.clear()
    return handle


async def test_a_retry_repeats_only_the_failed_step_and_keeps_the_original(engine):
    async with engine(app) as client:
        handle = await run_until_failure(client, app.chain, ["a", "b", "c"], failing_step="b")
        original = await handle.history()
        retried = await handle.retry()
        assert await retried.result() == ["a", "b", "c"]
        assert call_counts == {"a": 1, "b": 2, "c": 1}
        assert idempotency_keys["b"][0] == idempotency_keys["b"][1]
        assert await client.handle(handle.id).result() == ["a", "b", "c"]
        assert await client.handle(handle.id, run_id=handle.run_id).history() == original
        assert (await retried.describe()).forked_from.run_id == handle.run_id
        with pytest.raises(RepairRefused, match="completed"):
            await retried.retry()


async def test_a_retry_can_fail_and_be_retried_again(embedded_engine):
    async with embedded_engine(app) as client:
        handle = await run_until_failure(client, app.chain, ["a", "b", "c"], failing_step="a")
        failing_steps.add("c")
        with pytest.raises(WorkflowFailed):
            await (await handle.retry()).result()
        failing_steps.clear()
        assert await (await handle.retry()).result() == ["a", "b", "c"]
        assert call_counts == {"a": 2, "b": 1, "c": 2}
        assert idempotency_keys["c"][0] == idempotency_keys["c"][1]


async def test_steps_that_another_branch_completed_after_the_failure_are_not_repeated(
    embedded_engine,
):
    async with embedded_engine(app) as client:
        handle = await run_until_failure(client, app.branches, failing_step="a")
        assert await (await handle.retry()).result() == ["a", "b1b2"]
        assert call_counts == {"a": 2, "b1": 1, "b2": 1}


async def test_a_retry_reuses_later_results_under_an_encrypting_codec(engine):
    async with engine(app, codec=CODEC) as client:
        handle = await run_until_failure(client, app.later_calls, failing_step="a")
        retried = await handle.retry()
        assert await retried.result() == ["charge", "same", "same", "failed=False", "child"]
    expected = {"a": 2, "charge": 1, "same": 2, "failed=True": 1, "failed=False": 1, "child": 1}
    assert call_counts == expected


async def test_a_client_without_the_codec_cannot_match_later_calls(embedded_engine):
    async with embedded_engine(app, codec=CODEC) as client:
        handle = await run_until_failure(client, app.later_child, failing_step="a")
        async with perdure.connect(**embedded_engine.settings) as client_without_codec:
            with pytest.raises(RepairRefused, match="PERDURE_CODEC"):
                await client_without_codec.handle(handle.id).retry()


async def test_a_retry_also_retries_the_failed_child_and_the_terminated_child(engine):
    async with engine(app) as client:
        handle = await run_until_failure(client, app.parent_of_two, failing_step="c2")
        with pytest.raises(WorkflowFailed):
            await client.handle("sibling").result()
        retried = await handle.retry()
        await client.handle("sibling").signal("add_message", "go")
        assert await retried.result() == [["c1", "c2"], ["sibling", "go"]]
        assert (call_counts["c1"], call_counts["c2"], call_counts["sibling-after"]) == (1, 2, 1)


@pytest.mark.parametrize(
    ("workflow", "failing_step", "reason"),
    [(app.booking, "ship", "compensated"), (app.at_most_once, "charge", "must not run twice")],
)
async def test_an_unsafe_retry_needs_force(embedded_engine, workflow, failing_step, reason):
    async with embedded_engine(app) as client:
        handle = await run_until_failure(client, workflow, failing_step=failing_step)
        with pytest.raises(RepairRefused, match=reason):
            await handle.retry()
        assert call_counts[failing_step] == 1
        await (await handle.retry(force=True)).result()
        assert call_counts[failing_step] == 2


@pytest.mark.parametrize(
    ("operation", "status"), [("signal", "completed"), ("cancel", "cancelled")]
)
async def test_a_retry_sends_a_failed_request_to_another_workflow_again(engine, operation, status):
    async with engine(app) as client:
        handle = await run_until_failure(
            client, app.call_other_workflow, operation, failing_step=None
        )
        target = await client.start(SignalWaiter, "x", id="target")
        await (await handle.retry()).result()
        await wait_until(target.describe, predicate=lambda run: run.status == status)
        assert call_counts["cleanup"] == 1


async def test_a_retry_of_a_terminated_run_keeps_its_signals(embedded_engine):
    async with embedded_engine(app) as client:
        handle = await client.start(SignalWaiter, "x", id="x")
        await handle.signal(SignalWaiter.add_message, "hello")
        await handle.terminate()
        retried = await handle.retry()
        await retried.signal(SignalWaiter.add_message, "go")
        assert await retried.result() == ["x", "hello", "go"]


async def test_a_fork_from_any_event_completes(embedded_engine):
    async with embedded_engine(app) as client:
        handle = await client.start(app.branches)
        assert await handle.result() == ["a", "b1b2"]
        history = await handle.history()
        forks = [await handle.fork(event.id) for event in history]
        assert [await fork.result() for fork in forks] == [["a", "b1b2"]] * len(history)
        assert await handle.history() == history
        call_counts.clear()
        await (await handle.fork(len(history))).result()
        assert not call_counts


async def test_a_fork_is_independent_and_leaves_open_children_to_the_source(engine):
    async with engine(app) as client:
        source = await client.start(app.parent_of_two, id="source")
        await wait_for_call("c2")
        await wait_for_call("sibling-before")
        last_event_id = len(await source.history())
        terminated_fork = await source.fork(last_event_id)
        await terminated_fork.terminate()
        fork = await source.fork(last_event_id, id="fork")
        with pytest.raises(AlreadyStarted):
            await source.fork(last_event_id, id="fork")
        with pytest.raises(ValueError, match="event_id must be from 1 to"):
            await source.fork(10_000)
        await client.handle("sibling").signal("add_message", "go")
        assert await fork.result() == await source.result()
        assert call_counts["sibling-after"] == 1


async def test_a_paused_run_records_signals_and_starts_nothing(engine):
    async with engine(app) as client:
        handle = await client.start(SignalWaiter, "x", id="x")
        await wait_for_call("x-before")
        await handle.pause()
        await handle.signal(SignalWaiter.add_message, "go")
        await client.run(app.chain, ["unrelated"])
        assert ((await handle.describe()).status, call_counts["x-after"]) == ("paused", 0)
        await handle.resume()
        assert await handle.result() == ["x", "go"]


async def test_retry_now_ends_the_backoff(embedded_engine):
    async with embedded_engine(app) as client:
        handle = await client.start(app.retrying)

        async def is_retrying():
            return [activity.state for activity in (await handle.describe()).activities] == [
                "retrying"
            ]

        await wait_until(is_retrying)
        await handle.retry_now()
        assert await handle.result() == 2


async def test_bulk_repair_with_a_dry_run(embedded_engine):
    async with embedded_engine(app) as client:
        for workflow_id in "one", "two":
            await run_until_failure(
                client, app.chain, ["a"], failing_step="a", id=workflow_id, tags=["batch"]
            )
        await run_until_failure(
            client, app.at_most_once, failing_step="charge", id="unsafe", tags=["batch"]
        )
        await run_until_failure(client, app.chain, ["a"], failing_step="a", id="untagged")
        dry_run_results = await client.repair("retry", tags=["batch"], dry_run=True)
        messages = {result.id: result.note.split(":")[0] for result in dry_run_results}
        assert messages == {"one": "would retry", "two": "would retry", "unsafe": "refused"}
        assert call_counts["a"] == 3
        results = await client.repair("retry", tags=["batch"])
        assert {result.id for result in results if result.done} == {"one", "two"}
        assert await client.handle("one").result() == ["a"]
        assert (await client.handle("untagged").describe()).status == "failed"
        repeat_results = await client.repair("retry", tags=["batch"], type="chain")
        assert not any(result.done for result in repeat_results)


async def test_a_retried_graph_resumes_at_the_task_that_stopped_it(embedded_engine):
    graph = Graph()
    graph.add("a", app.graph_step)
    graph.add("b", app.graph_step, after=["a"])
    graph.add("c", app.graph_step, after=["b"])
    async with embedded_engine(app) as client:
        handle = await run_until_failure(client, graph, failing_step="b")
        await (await handle.retry()).result()
    assert call_counts == {"a": 1, "b": 2, "c": 1}
