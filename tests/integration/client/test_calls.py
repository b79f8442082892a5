import asyncio
import json
from datetime import date
from decimal import Decimal
from itertools import chain

import msgspec
import pytest

import perdure
from perdure.starter.visibility.export import event_from_json, event_to_json
from tests.integration.client import app
from tests.integration.client.app import Cart, Declined, Invoice, Relay
from tests.support.polling import wait_until


async def test_results_are_typed_only_if_the_workflow_is_known(engine):
    invoice = Invoice(Decimal("9.90"), date(2030, 1, 2))
    async with engine(app) as client:
        assert await client.run(app.billing, invoice, id="bill") == invoice
        assert await client.handle("bill", workflow=app.billing).result() == invoice
        assert await client.handle("bill").result() == {"total": "9.90", "due": "2030-01-02"}
        assert await client.run("doubling", 21) == 42


async def test_a_start_by_name_uses_the_definitions_defaults(embedded_engine):
    async with embedded_engine(app, queues=["default", "night"]) as client:
        for options, queue in (({}, "night"), ({"queue": "default"}, "default")):
            handle = await client.start("nightly", **options)
            run = await handle.describe()
            assert (run.queue, run.priority) == (queue, 4)
            assert await handle.result() == "done"


async def test_an_id_is_an_idempotency_key(engine):
    async with engine(app) as client:
        first = await client.start(app.doubling, 1, id="{é}:*")
        assert await first.result() == 2
        with pytest.raises(perdure.AlreadyStarted):
            await client.start(app.doubling, 5, id=first.id)
        assert await client.run(app.doubling, 5, id=first.id, if_exists="attach") == 2
        assert await client.run(app.doubling, 5, id=first.id, if_exists="rerun") == 10
        assert await first.result() == 2
        assert (await client.handle(first.id, run_id=first.run_id).describe()).result == 2


async def test_each_outcome_raises_its_own_exception(engine):
    async with engine(app) as client:
        with pytest.raises(perdure.WorkflowFailed, match="negative total") as raised:
            await client.run(app.billing, Invoice(Decimal(-1), date.min), id="bill")
        assert isinstance(raised.value.__cause__, Declined)
        with pytest.raises(perdure.WorkflowFailed, match="negative total"):
            await client.handle("bill").result()
        with pytest.raises(perdure.WorkflowStuck, match="return 1 / 0"):
            await client.run(app.dividing_by_zero)
        with pytest.raises(perdure.WorkflowTimedOut):
            await client.run(app.sleeping, 60.0, timeout=0.01)

        cancelled, terminated = [await client.start(app.sleeping, 60.0) for _ in range(2)]
        await cancelled.cancel()
        await terminated.terminate("obsolete")
        with pytest.raises(perdure.WorkflowCancelled):
            await cancelled.result()
        for handle in (terminated, client.handle(terminated.id)):
            with pytest.raises(perdure.WorkflowTerminated, match="obsolete"):
                await handle.result()
        with pytest.raises(perdure.WorkflowClosed):
            await terminated.signal("anything")
        for method_name in ("result", "describe", "history", "cancel", "delete"):
            with pytest.raises(perdure.WorkflowNotFound, match="missing-id"):
                await getattr(client.handle("missing-id"), method_name)()


async def test_signals_queries_and_updates(engine):
    async with engine(app) as client:
        cart = await client.start(Cart, signal=Cart.put, signal_args=["pen"])
        assert await cart.update(Cart.add, "ink") == 2
        assert await cart.query(Cart.item, 0) == "pen"
        with pytest.raises(perdure.UpdateRejected, match="needs a name"):
            await cart.update("add", "")
        with pytest.raises(Declined, match="over budget"):
            await cart.update(Cart.add, "gold")
        with pytest.raises(perdure.QueryFailed, match="IndexError"):
            await cart.query(Cart.item, 9)
        assert "wait_until" in json.dumps(await cart.stack())
        await cart.signal(Cart.close)
        assert await cart.result() == ["pen", "ink"]
        assert await cart.query("item", 1) == "ink"


async def test_concurrent_calls_keep_their_order_and_a_slow_update_blocks_none(engine):
    items = [str(number) for number in range(600)]
    async with engine(app) as client:
        cart = client.handle("cart", workflow=Cart)
        results = await asyncio.gather(
            client.start(Cart, id="cart"),
            cart.update(Cart.wait_until_closed),
            *(cart.signal(Cart.put, item) for item in items),
            cart.query(Cart.item, -1),
            cart.signal(Cart.close),
            cart.result(),
        )
        assert (results[1], results[-3], results[-1]) == (600, "599", items)


@pytest.mark.parametrize(
    ("target", "args", "options", "error", "message"),
    [
        ("dubling", [1], {}, perdure.UnknownWorkflow, "known types are Cart, .*doubling"),
        ("doubling", ["x"], {}, perdure.PayloadError, "number"),
        ("doubling", [], {}, perdure.PayloadError, "number"),
        (app.doubling, ["x"], {}, perdure.PayloadError, "number"),
        (app.double, [1], {"update": "add"}, TypeError, "is an activity"),
        (app.echo, ["x" * 3_000_000], {}, perdure.PayloadError, "over the limit"),
        (app.doubling, [1], {"number": 1}, TypeError, "positional"),
        (app.doubling, [1], {"id": ""}, ValueError, "workflow id"),
        (app.doubling, [1], {"id": "perdure:x"}, ValueError, "reserved"),
        (app.doubling, [1], {"if_exists": "skip"}, ValueError, "if_exists"),
        (app.doubling, [1], {"delay": -1}, ValueError, "delay"),
        (app.doubling, [1], {"priority": 2**40}, ValueError, "priority"),
        (Cart, [], {"signal": "put", "signal_args": "pen"}, TypeError, "signal_args"),
    ],
    ids=lambda value: str(value)[:12],
)
async def test_an_invalid_start_creates_no_run(perdure_env, target, args, options, error, message):
    async with perdure_env(app) as env:
        with pytest.raises(error, match=message):
            await env.client.start(target, *args, **options)
        assert [run async for run in env.client.list()] == []


async def test_describe_reports_pending_operations(engine):
    async with engine(app, name="worker-1") as client:
        handle = await client.start(app.busy, tags=["night"], priority=3)
        run = await wait_until(
            handle.describe,
            predicate=lambda run: (
                run.children
                and run.children[0].run_id
                and any(activity.progress for activity in run.activities)
                and any(activity.last_failure for activity in run.activities)
            ),
        )
        crawl, flaky, missing = run.activities
        assert (crawl.state, crawl.worker, crawl.heartbeat) == ("running", "worker-1", {"page": 7})
        assert (flaky.state, flaky.attempt, missing.served) == ("retrying", 2, False)
        assert (run.status, run.tags, run.priority) == ("running", ("night",), 3)
        assert len(run.timers) == 1
        reasons = "\n".join(run.waiting_for)
        for fragment in (
            "25% done",
            "connection reset",
            "no worker serves this activity",
            "sleeping 'sleeper'",
        ):
            assert fragment in reasons
        [initiated] = await handle.history(after=run.children[0].event_id - 1, limit=1)
        assert initiated.type == "StartChildWorkflowExecutionInitiated"
        assert (await client.handle("sleeper").describe()).parent.workflow_id == handle.id
        assert json.loads(msgspec.json.encode(run))["activities"][2]["name"] == "missing"

        workers = {worker.role: worker for worker in await client.workers()}
        assert (workers["worker"].name, workers["worker"].running) == ("worker-1", 1)
        queues = {queue.name: queue for queue in await client.queues()}
        assert (queues["missing"].waiting, queues["missing"].workers) == (1, 0)


async def test_describe_shows_stuck_delayed_unserved_and_rejected(embedded_engine):
    async with embedded_engine(app) as client:
        stuck = await wait_until(
            (await client.start(app.dividing_by_zero)).describe, predicate=lambda run: run.stuck
        )
        assert stuck.status == "stuck" and "1 / 0" in stuck.stuck.traceback
        delayed = await client.start(app.echo, "", delay=3600)
        assert "delayed start" in (await delayed.describe()).waiting_for[0]
        unserved = await client.start(app.echo, "", queue="elsewhere")
        assert "no decider serves" in (await unserved.describe()).waiting_for[0]
        with pytest.raises(perdure.SignalRejected, match="no signal 'unknown_signal'"):
            await client.start(Cart, id="cart", signal="unknown_signal")
        cart = await client.start(Cart, id="cart")
        await wait_until(
            cart.describe, predicate=lambda run: run.waiting_for == ["a signal or an update"]
        )


async def test_history_pages_and_exports(engine):
    async with engine(app) as client:
        handle = await client.start(app.doubling, 4)
        await handle.result()
        history = await handle.history()
        assert [event.id for event in history] == list(range(1, len(history) + 1))
        assert await handle.history(after=2, limit=3) == history[2:5]
        exported = json.loads(json.dumps([event_to_json(event) for event in history]))
        assert (exported[0]["input"], exported[-1]["result"]) == ([4], 8)
        assert [event_from_json(fields) for fields in exported] == history


async def test_handles_and_watches_follow_continue_as_new(engine):
    async with engine(app) as client:
        namespace_watch = client.watch()
        first_change = asyncio.ensure_future(anext(namespace_watch))
        await client.workers()  # the response proves that the coordinator has the subscription
        handle = await client.start(Relay, 2, "done", id="relay")
        changes = []
        async for change in handle.watch():
            changes.append(change)
            if change.event.id == 1 and len({earlier.run_id for earlier in changes}) < 3:
                await handle.signal(Relay.step)
        assert await handle.result() == "done"

        run_ids = list(dict.fromkeys(change.run_id for change in changes))
        histories = [await client.handle("relay", run_id=run_id).history() for run_id in run_ids]
        assert [change.event for change in changes] == list(chain.from_iterable(histories))
        assert (await handle.describe()).continued_from == run_ids[1]
        assert [await first_change] + [await anext(namespace_watch) for _ in changes[1:]] == changes
        await namespace_watch.aclose()


async def test_an_activity_is_completed_by_task_token(engine):
    async with engine(app) as client:

        async def start_deferred_activity():
            app.task_tokens.clear()
            handle = await client.start(app.awaiting_approval)
            await wait_until(
                handle.describe, predicate=lambda run: "by token" in run.waiting_for[0]
            )
            return handle, app.task_tokens[0]

        handle, token = await start_deferred_activity()
        assert await client.heartbeat_activity(token, "in review") is False
        await client.complete_activity(token, 7)
        assert await handle.result() == 7
        with pytest.raises(perdure.StaleToken):
            await client.complete_activity(token, 8)

        handle, token = await start_deferred_activity()
        await client.fail_activity(token, Declined("no"))
        with pytest.raises(perdure.WorkflowFailed) as raised:
            await handle.result()
        assert isinstance(raised.value.__cause__, Declined)

        handle, token = await start_deferred_activity()
        await handle.cancel()
        with pytest.raises(perdure.WorkflowCancelled):
            await handle.result()
        with pytest.raises(perdure.StaleToken):
            await client.heartbeat_activity(token)


async def test_pause_resume_retry_now_and_delete(engine):
    async with engine(app) as client:
        handle = await client.start(app.retrying)
        await wait_until(
            handle.describe, predicate=lambda run: "connection reset" in run.waiting_for[0]
        )
        await handle.pause()
        assert (await handle.describe()).status == "paused"
        with pytest.raises(perdure.WorkflowOpen):
            await handle.delete()
        await handle.resume()
        await handle.retry_now()
        assert await handle.result() == 2
        await handle.delete()
        with pytest.raises(perdure.WorkflowNotFound):
            await handle.describe()
        assert [run async for run in client.list()] == []
