"""Client workloads. `await workload(client, id, random)` uses only ids that start with `id`.

A workload records the replies that it receives, and returns once its workflows have closed. It
raises only on a reply that no fault justifies, so the client's timeout must exceed every outage.
"""

import asyncio
from contextlib import aclosing, suppress

import perdure
from perdure.shared.protocol.value_types import OPEN_STATUSES
from tests.support.checkers import app, streams
from tests.support.checkers.invariants import Invariant
from tests.support.checkers.operation_log import OperationType, record_operation

RETRY_INTERVAL_S = 0.3
_SUM_WORKFLOWS = (
    *(app.chain, app.fan_out, app.payments, app.timers),
    *(app.timeouts, app.continuations, app.countdown, app.children),
)
_STATUS_BY_ERROR = {
    perdure.WorkflowCancelled: "cancelled",
    perdure.WorkflowTerminated: "terminated",
    perdure.WorkflowTimedOut: "timed_out",
    perdure.WorkflowFailed: "failed",
}


def record_violation(id, invariant, detail):
    record_operation(OperationType.VIOLATION, id, invariant, detail)


def expect_value(id, actual, *allowed, invariant=Invariant.ONCE):
    if actual not in allowed:
        expected = " or ".join(map(repr, allowed))
        record_violation(id, invariant, f"got {actual!r}, expected {expected}")


async def expect_outcome(handle, *allowed, invariant=Invariant.ONCE):
    outcome = await wait_for_outcome(handle)
    expect_value(handle.id, outcome, *allowed, invariant=invariant)
    return outcome


async def start_workflow(client, id, workflow, *args, **options):
    record_operation(OperationType.START_REQUESTED, id, "start")
    handle = await client.start(workflow, *args, id=id, **options)
    record_operation(OperationType.START_ACKNOWLEDGED, id, handle.run_id)
    return handle


async def wait_for_outcome(handle):
    """Returns the result, or the status of a workflow that closed without one."""
    try:
        outcome, status = await retry_while_stuck(handle.result), "completed"
    except tuple(_STATUS_BY_ERROR) as error:
        outcome = status = _STATUS_BY_ERROR[type(error)]
    record_operation(OperationType.OUTCOME_RECEIVED, handle.id, handle.run_id, status)
    return outcome


async def retry_while_stuck(call):
    """Retries `call` while its run is temporarily stuck because its deciders crashed repeatedly."""
    while True:
        try:
            return await call()
        except perdure.WorkflowStuck as error:
            if "DeciderLost" not in str(error):
                raise
        await asyncio.sleep(RETRY_INTERVAL_S)


async def _sleep_randomly(random):
    await asyncio.sleep(random.choice((0, 0.02, 0.1, 0.5)) * random.random())


def _record_event_read(id, run_id, event):
    record_operation(OperationType.EVENT_READ, id, run_id, [event.id, event.type, event.time_ms])


def _choose_sum_workflow(random):
    """Returns a workflow, its arguments and its expected result."""
    workflow = random.choice(_SUM_WORKFLOWS)
    count = random.randint(2, 7 if workflow is app.fan_out else 4)
    args = [count, random.choice((0, 0.03, 0.15, 0.6))]
    if workflow in (app.fan_out, app.payments, app.timeouts):
        args.append(random.choice(("", "", *app.LIMITS)))
    return workflow, args, sum(range(count))


async def run_minimal_workload(client, id, random):
    """Runs three activities that return immediately, which is the cheapest way to add load."""
    await expect_outcome(await start_workflow(client, id, app.fan_out, 3, 0), 3)


async def run_uninterrupted_workload(client, id, random):
    workflow, args, total = _choose_sum_workflow(random)
    options = {"priority": random.choice((0, 0, 1, -1)), "delay": random.choice((0, 0, 0.3))}
    handle = await start_workflow(client, id, workflow, *args, **options)
    await _sleep_randomly(random)
    run = await client.reader.get_run(id)
    [last_event] = await client.handle(id, run_id=run.run_id).history(run.last_event_id - 1, 1)
    _record_event_read(id, run.run_id, last_event)
    await expect_outcome(handle, total)


async def run_payment_workload(client, id, random):
    count, duration_s = random.randint(2, 4), random.choice((0, 0.05, 0.5))
    record_operation(OperationType.START_REQUESTED, id, "start")
    total = await retry_while_stuck(
        lambda: client.run(app.payments, count, duration_s, id=id, if_exists="attach")
    )
    expect_value(id, total, sum(range(count)))


async def run_interrupted_workload(client, id, random):
    """Pauses, cancels, terminates or times out a workflow, then may rerun, retry or delete it."""
    workflow, args, total = _choose_sum_workflow(random)
    action = random.choice(("pause", "cancel", "terminate", "time out"))
    timeout_s = random.uniform(0.05, 1) if action == "time out" else None
    handle = await start_workflow(client, id, workflow, *args, timeout=timeout_s)
    allowed = [total, "timed_out"] if timeout_s else [total]
    await _sleep_randomly(random)
    with suppress(perdure.WorkflowClosed):
        if action == "pause" or random.random() < 0.2:
            await handle.pause()
            await _sleep_randomly(random)
            await handle.retry_now()
            await handle.resume()
        if action == "cancel":
            await handle.cancel()
            allowed = ["cancelled"]
        elif action == "terminate":
            await handle.terminate()
            allowed = ["terminated"]
    outcome = await expect_outcome(handle, *allowed)

    next_action = random.choice(("rerun", "retry", "delete", None))
    if next_action == "rerun":
        rerun = await start_workflow(client, id, app.chain, 3, 0.3, if_exists="rerun")
        await expect_outcome(rerun, 3)
    elif next_action == "retry" and outcome != total:
        with suppress(perdure.RepairRefused):
            # A retry does not always restart a child that closed with its parent.
            statuses = ["timed_out"] * bool(timeout_s) + ["failed"] * (workflow is app.children)
            await expect_outcome(await handle.retry(), total, *statuses)
    elif next_action == "delete":
        record_operation(OperationType.DELETION_REQUESTED, id)
        while await client.reader.get_run(id):
            with suppress(perdure.WorkflowOpen):  # the run may still have outbox entries
                await handle.delete()
                record_operation(OperationType.DELETION_ACKNOWLEDGED, id)
            await asyncio.sleep(RETRY_INTERVAL_S)


async def run_retry_workload(client, id, random):
    handle = await start_workflow(client, id, app.order, random.random() < 0.5)
    await expect_outcome(handle, "failed")
    await expect_outcome(await handle.retry(), 10)


async def run_fork_workload(client, id, random):
    workflow, args, total = _choose_sum_workflow(random)
    handle = await start_workflow(client, id, workflow, *args)
    await _sleep_randomly(random)
    await _sleep_randomly(random)
    run = await client.reader.get_run(id)
    source = client.handle(id, run_id=run.run_id)
    with suppress(perdure.RepairRefused):
        record_operation(OperationType.START_REQUESTED, f"{id}-fork", "fork")
        fork = await source.fork(random.randint(1, run.last_event_id), id=f"{id}-fork")
        record_operation(OperationType.START_ACKNOWLEDGED, fork.id, fork.run_id)
        # A fork shares the open children of its source run, which may close them.
        await expect_outcome(fork, total, *["failed"] * (workflow is app.children))
    await expect_outcome(handle, total)


async def run_competing_starts_workload(client, id, random):
    """Starts one id three times concurrently. Exactly one start must succeed."""

    async def try_start():
        await _sleep_randomly(random)
        with suppress(perdure.AlreadyStarted):
            return await client.start(app.chain, 2, 0, id=id)

    record_operation(OperationType.START_REQUESTED, id, "start")
    handles = list(filter(None, await asyncio.gather(try_start(), try_start(), try_start())))
    expect_value(id, len(handles), 1)
    await expect_outcome(handles[0], 1)


async def run_mailbox_workload(client, id, random):
    """Sends signals, updates and queries from several senders, across continue-as-new."""
    start_signal = {"signal": app.Mailbox.put, "signal_args": ["first:0"]}
    messages_per_run = random.choice((2, 5, 100))
    handle = await start_workflow(client, id, app.Mailbox, messages_per_run, [], **start_signal)
    record_operation(OperationType.MESSAGE_ACKNOWLEDGED, id, "first:0")
    acknowledged, returned_indexes = ["first:0"], {}

    async def send_message(message, delayed=None):
        """Sends an update if `delayed` is a bool, and otherwise a signal."""
        try:
            if message.startswith("start"):
                options = start_signal | {"signal_args": [message]}
                await client.start(app.Mailbox, 1, [], id=id, **options)
            elif delayed is None:
                await handle.signal(app.Mailbox.put, message)
            else:
                returned_indexes[message] = await handle.update(app.Mailbox.add, message, delayed)
        except perdure.UpdateRejected, perdure.WorkflowClosed, perdure.WorkflowStuck:
            record_operation(OperationType.MESSAGE_REJECTED, id, message)
        except perdure.OutcomeUnknown:
            if delayed is None:  # only an update can be accepted and then interrupted
                raise
        else:
            record_operation(OperationType.MESSAGE_ACKNOWLEDGED, id, message)
            acknowledged.append(message)

    async def send_signals(sender):
        async with asyncio.TaskGroup() as group:  # concurrent signals must keep their order
            for number in range(random.randint(1, 6)):
                group.create_task(send_message(f"{sender}:{number}"))
                if random.random() < 0.4:
                    await _sleep_randomly(random)

    async def send_updates(sender):
        for number in range(random.randint(0, 3)):
            await _sleep_randomly(random)
            prefix = random.choice((sender, sender, sender, "invalid", "bug"))
            await send_message(f"{prefix}:{number}", random.random() < 0.3)

    async def pause_then_query():
        # The query follows the resume, because a paused run replies without its latest messages.
        if random.random() < 0.3:
            await _sleep_randomly(random)
            await handle.pause()
            await _sleep_randomly(random)
            await handle.resume()
        await _sleep_randomly(random)
        expected = list(acknowledged)
        contents = await retry_while_stuck(lambda: handle.query(app.Mailbox.contents))
        missing = [message for message in expected if message not in contents]
        expect_value(id, missing, [], invariant=Invariant.DURABLE)
        for message in contents:
            record_operation(OperationType.MESSAGE_READ, id, message)

    async def signal_from_workflow():
        count = random.randint(1, 4)
        sender = await start_workflow(client, f"{id}-sender", app.signal_sender, id, count)
        await expect_outcome(sender, count)
        for number in range(count):
            record_operation(OperationType.MESSAGE_ACKNOWLEDGED, id, f"signal_sender:{number}")

    awaiter = await start_workflow(client, f"{id}-awaiter", app.result_awaiter, id)
    await asyncio.gather(
        *map(send_signals, ("a", "start")),
        *map(send_updates, ("u", "v")),
        pause_then_query(),
        signal_from_workflow(),
    )
    await asyncio.gather(send_message("end"), send_signals("late"), send_updates("later"))
    messages = await wait_for_outcome(handle)
    actual_indexes = {message: messages.index(message) for message in returned_indexes}
    expect_value(id, actual_indexes, returned_indexes)
    await expect_outcome(awaiter, messages)


async def run_mailbox_retry_workload(client, id, random):
    """Terminates a mailbox while messages are in flight, and then retries it."""
    handle = await start_workflow(client, id, app.Mailbox, random.choice((2, 100)), [])

    async def send_message(method, handler, message, *args):
        await _sleep_randomly(random)
        try:
            await method(handler, message, *args)
        except perdure.WorkflowClosed, perdure.WorkflowStuck:
            record_operation(OperationType.MESSAGE_REJECTED, id, message)
        except perdure.OutcomeUnknown:
            if method == handle.signal:
                raise
        else:
            record_operation(OperationType.MESSAGE_ACKNOWLEDGED, id, message)

    async def terminate_mailbox():
        await _sleep_randomly(random)
        await handle.terminate()

    await asyncio.gather(
        *(send_message(handle.signal, app.Mailbox.put, f"s{index}:0") for index in range(3)),
        send_message(handle.update, app.Mailbox.add, "u0:0", True),
        send_message(handle.update, app.Mailbox.add, "u1:0", False),
        terminate_mailbox(),
    )
    retry = await handle.retry()
    await retry.signal(app.Mailbox.put, "end")
    expect_value(id, "end" in await wait_for_outcome(retry), True)


async def run_rejection_workload(client, id, random):
    """Removes the cause of each rejection immediately, so that a late copy could be accepted."""
    handle, message = client.handle(id), "early:0"
    with suppress(perdure.WorkflowNotFound):
        if random.random() < 0.5:
            await handle.signal(app.Mailbox.put, message)
        else:
            await handle.update(app.Mailbox.add, message, False)
    record_operation(OperationType.MESSAGE_REJECTED, id, message)
    sender = await start_workflow(client, f"{id}-sender", app.signal_sender, id, 1)
    await expect_outcome(sender, "failed")
    record_operation(OperationType.MESSAGE_REJECTED, id, "signal_sender:0")
    await start_workflow(client, id, app.Mailbox, 100, [])

    deleted = await start_workflow(client, f"{id}-deleted", app.countdown, 0)
    with suppress(perdure.AlreadyStarted):
        await client.start(app.countdown, 0, id=deleted.id)
    await expect_outcome(deleted, 0)
    record_operation(OperationType.DELETION_REQUESTED, deleted.id)
    await deleted.delete()
    record_operation(OperationType.DELETION_ACKNOWLEDGED, deleted.id)

    await handle.signal(app.Mailbox.put, "end")
    await expect_outcome(handle, ["end"], invariant=Invariant.FINAL)


async def run_message_id_workload(client, id, random):
    """Sends each message three times, in several ways, across continue-as-new."""
    args = random.choice((1, 2, 100)), []

    async def send_update(message, is_delayed):
        await _sleep_randomly(random)
        options = {"update": app.Mailbox.add, "update_args": [message, is_delayed]}
        if (method := random.choice(("update", "start_update", "start"))) == "start":
            started = await client.start(app.Mailbox, *args, id=id, update_id=message, **options)
            return await started.get_start_update_result()
        result = await getattr(handle, method)(app.Mailbox.add, message, is_delayed, id=message)
        return result if method == "update" else await result.result()

    async def deliver_message(message, is_delayed):
        """Returns the update's result. The id makes it safe to retry after any error."""
        while True:
            with suppress(perdure.OutcomeUnknown, perdure.WorkflowStuck):
                if message.startswith("update"):
                    return await send_update(message, is_delayed)
                await _sleep_randomly(random)
                return await handle.signal(app.Mailbox.put, message, id=message)
            await asyncio.sleep(RETRY_INTERVAL_S)

    options = {"update": app.Mailbox.add, "update_args": ["update0:0", False]}
    handle = await start_workflow(client, id, app.Mailbox, *args, update_id="update0:0", **options)
    messages = ["update0:0", "update1:0", "update2:0", "signal0:0", "signal1:0"] * 3
    results = await asyncio.gather(*(deliver_message(m, m == "update1:0") for m in messages))
    await handle.signal(app.Mailbox.put, "end")
    contents = await wait_for_outcome(handle)
    expect_value(id, sorted(contents), sorted({*messages, "end"}))
    expect_value(id, results, [contents.index(m) if "update" in m else None for m in messages])


async def run_task_workload(client, id, random):
    """Runs a standalone task, which may be retried, limited, delayed or cancelled."""
    options = {
        "limit": random.choice((None, *app.LIMITS.values())),
        "delay": random.choice((0, 0.3)),
    }
    args = 7, random.choice((0, 0.3)), random.randint(0, 2)
    task = random.choice((app.process_value, perdure.activity.named(app.process_value.name)))
    handle = await start_workflow(client, id, task, *args, **options)
    if is_cancelled := random.random() < 0.4:
        await _sleep_randomly(random)
        with suppress(perdure.WorkflowClosed):
            await handle.cancel()
    outcome = await wait_for_outcome(handle)
    # An attempt that fails after the cancel request is not retried.
    statuses = ["cancelled", "failed"] * is_cancelled
    expect_value(id, outcome if isinstance(outcome, str) else outcome[0], 7, *statuses)


async def run_limited_runs_workload(client, id, random):
    async def run_workflow(index):
        options = {"limit": perdure.Limit(id, concurrency=1), "delay": random.choice((0, 0.2))}
        args = app.exclusive_user, id, index % 2
        handle = await start_workflow(client, f"{id}-{index}", *args, **options)
        if is_cancelled := random.random() < 0.3:
            await _sleep_randomly(random)
            with suppress(perdure.WorkflowClosed):
                await handle.cancel()
        await expect_outcome(handle, 0, *["cancelled"] * is_cancelled)

    await asyncio.gather(*map(run_workflow, range(3)))


async def run_watch_workload(client, id, random):
    workflow, args, _ = _choose_sum_workflow(random)
    handle = await start_workflow(client, id, workflow, *args)
    previous = None
    async for change in handle.watch():
        is_same_run = previous is not None and previous.run_id == change.run_id
        expect_value(id, change.event.id, previous.event.id + 1 if is_same_run else 1)
        previous = change
        if random.random() < 0.1:
            _record_event_read(id, change.run_id, change.event)
    expect_value(id, previous.event.type, "WorkflowExecutionCompleted")


async def run_stream_workload(client, id, random):
    failure_counts = [
        [random.choice((0, 0, 1, 2)) for _ in range(random.choice((1, 1, 2, 3)))]
        for _ in range(random.randint(1, 3))
    ]
    interval_s = random.choice((0, 0.01, 0.2))
    handle = await start_workflow(client, id, streams.stream_rounds, failure_counts, interval_s, [])

    async def read_stream(label, reconnect_probability):
        values, cursor, is_finished = [], None, False
        while not is_finished:
            async with aclosing(handle.read_stream(streams.STREAM_NAME, after=cursor)) as items:
                async for item in items:
                    values.append(item.value)
                    cursor = item.cursor
                    if random.random() < reconnect_probability:
                        await _sleep_randomly(random)
                        break
                else:
                    is_finished = True
        record_operation(OperationType.STREAM_READ, id, label, values)

    await asyncio.gather(read_stream("live", 0), read_stream("live", 0.3))
    await wait_for_outcome(handle)
    await read_stream("later", 0.1)


async def run_approval_workload(client, id, random):
    handle = await start_workflow(client, id, app.approval)
    while not (task_token := _find_deferred_task_token(await handle.describe())):
        await asyncio.sleep(RETRY_INTERVAL_S)
    await client.heartbeat_activity(task_token)
    await client.complete_activity(task_token, 7)
    with suppress(perdure.StaleToken):
        await client.complete_activity(task_token, 8)
        record_violation(id, Invariant.ONCE, "a task token completed its activity twice")
    await expect_outcome(handle, 7)


def _find_deferred_task_token(description):
    deferred = (activity for activity in description.activities if activity.state == "deferred")
    return next((activity.heartbeat for activity in deferred), None)


async def run_graph_workload(client, id, random):
    graph, totals = perdure.Graph(), {}
    for name in "abcde":
        parents = [parent for parent in totals if random.random() < 0.5]
        graph.add(name, app.run_graph_task, after=parents)
        totals[name] = 1 + sum(totals[parent] for parent in parents)
    results = await wait_for_outcome(await start_workflow(client, id, graph))
    expect_value(id, {name: result[0] for name, result in results.items()}, totals)


async def run_schedule_workload(client, id, random):
    overlap = random.choice(("allow", "skip", "queue", "replace"))
    await client.schedules.create(id, app.chain, 1, 0.6, every=1, overlap=overlap)
    await asyncio.sleep(random.uniform(1, 2.5))
    schedule = await retry_while_stuck(lambda: client.schedules.describe(id))
    await client.schedules.delete(id)
    expect_value(id, len(set(schedule.recent)), len(schedule.recent))
    for workflow_id in schedule.recent:
        await expect_outcome(client.handle(workflow_id), 0, *["cancelled"] * (overlap == "replace"))


async def run_stuck_workload(client, id, random):
    handle = await start_workflow(client, id, app.buggy)
    with suppress(perdure.WorkflowStuck):
        result = await handle.result()
        record_violation(id, Invariant.CONTAINED, f"got {result!r}, expected WorkflowStuck")
    await _sleep_randomly(random)
    await handle.terminate()
    await expect_outcome(handle, "terminated", invariant=Invariant.CONTAINED)


async def run_poison_workload(client, id, random):
    """Crashes from 2 to about 12 workers, so it is not in `WORKLOADS`."""
    handle = await start_workflow(client, id, app.poison_task)
    await expect_outcome(handle, "WorkerLost", invariant=Invariant.CONTAINED)


# A repeated workload is chosen more often.
WORKLOADS = (
    *[run_uninterrupted_workload, run_interrupted_workload] * 4,
    *[run_mailbox_workload, run_payment_workload] * 2,
    run_minimal_workload,
    run_message_id_workload,
    run_task_workload,
    run_limited_runs_workload,
    run_retry_workload,
    run_fork_workload,
    run_competing_starts_workload,
    run_approval_workload,
    run_graph_workload,
    run_schedule_workload,
    run_stuck_workload,
    run_mailbox_retry_workload,
    run_watch_workload,
    run_stream_workload,
    run_rejection_workload,
)


def get_workload_name(workload):
    return workload.__name__.removeprefix("run_").removesuffix("_workload")


async def use_every_limit(client, id, random):
    for key in app.LIMITS:
        await client.run(app.fan_out, 1, 0, key, id=f"{id}-{key}")


async def finish_open_workflows(client):
    """Terminates or resumes the runs that wait for a client, in case their workload was stopped."""
    for run in [run async for run in client.list(status=sorted(OPEN_STATUSES))]:
        with suppress(perdure.WorkflowClosed, perdure.WorkflowNotFound):
            if run.type in app.CLIENT_DRIVEN_TYPES:
                await client.handle(run.id).terminate()
            elif run.status == "paused":
                await client.handle(run.id).resume()
