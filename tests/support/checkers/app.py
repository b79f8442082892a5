"""The workflows and activities that run under faults. Attempts go in the operation log."""

import asyncio
from contextlib import contextmanager, suppress

from perdure import ActivityError, ChildError, Failure, GraphTask, Limit, Retry, activity, workflow
from tests.support.checkers import operation_log
from tests.support.checkers.operation_log import OperationType, record_operation

UNLIMITED_ATTEMPTS = Retry(attempts=None, initial=0.1, maximum=0.5)
THREE_ATTEMPTS = Retry(attempts=3, initial=0.1)
LIMITS = {
    "one": Limit("one", concurrency=1),
    "three": Limit("three", concurrency=3),
    "rate": Limit("rate", rate=4, per=0.5),
}
# Runs of these workflow types stay open until a client acts on them.
CLIENT_DRIVEN_TYPES = ("Mailbox", "approval", "buggy", "perdure.schedule", "Ledger", "Onboarding")

# The activity's argument, and the start time that identifies the attempt in the operation log.
type AttemptResult = list[int]


class Declined(Failure):
    pass


@contextmanager
def _use_resource(resource=None):
    """No other attempt may use `resource`, which defaults to this call, until the block exits."""
    info = activity.info()
    ids = info.workflow_id, resource or f"{info.workflow_id} {info.idempotency_key}"
    call_attempt = [info.run_id, info.activity_id, info.attempt]
    record_operation(OperationType.ATTEMPT_BOUNDARY, *ids, [info.token, call_attempt])
    try:
        yield
    finally:
        record_operation(OperationType.ATTEMPT_BOUNDARY, *ids, [info.token, None])


async def _run_attempt(value, duration_s=0.0, earliest_ms=0, pages=()):
    info = activity.info()
    ids = info.workflow_id, info.idempotency_key
    started_ms = record_operation(
        OperationType.ATTEMPT_STARTED, *ids, [info.activity, value, earliest_ms]
    )
    for page in pages:
        activity.heartbeat(page + 1)
        await asyncio.sleep(0.05)
    if duration_s:
        await asyncio.sleep(duration_s)
    record_operation(OperationType.ATTEMPT_FINISHED, *ids, started_ms)
    return [value, started_ms]


@activity.define(retry=UNLIMITED_ATTEMPTS)
async def process_value(
    value: int,
    duration_s: float = 0,
    failure_count: int = 0,
    earliest_ms: int = 0,
    document: str = "",
) -> AttemptResult:
    assert not document or document.endswith(f" {value}")
    with _use_resource():
        result = await _run_attempt(value, duration_s, earliest_ms)
    if activity.info().attempt <= failure_count:
        raise ConnectionError("injected")
    return result


@activity.define(idempotent=False)
async def charge(value: int, duration_s: float) -> AttemptResult:
    return await _run_attempt(value, duration_s)


@activity.define(retry=UNLIMITED_ATTEMPTS, concurrency=2)
async def crawl(value: int, stall_s: float) -> AttemptResult:
    """Resumes from its last heartbeat. The first attempt stalls, and cancellation is slow."""
    info = activity.info()
    pages = range(info.last_heartbeat or 0, 3)
    with _use_resource(f"{info.workflow_id} crawl {value}"):
        try:
            return await _run_attempt(value, stall_s if info.attempt == 1 else 0, pages=pages)
        except asyncio.CancelledError:
            await asyncio.sleep(0.3)
            raise


@activity.define(retry=UNLIMITED_ATTEMPTS)
async def undo_crawl(value: int, workflow_id: str = "") -> AttemptResult:
    with _use_resource(f"{workflow_id or activity.info().workflow_id} crawl {value}"):
        return await _run_attempt(value)


@activity.define(retry=UNLIMITED_ATTEMPTS)
async def hold_resource(resource: str) -> AttemptResult:
    with _use_resource(resource):
        return await _run_attempt(0, 0.2)


@activity.define(retry=UNLIMITED_ATTEMPTS)
async def authorize(value: int) -> AttemptResult:
    """Fails in the run that first scheduled it, and succeeds in a retry of that run."""
    result, info = await _run_attempt(value), activity.info()
    if info.idempotency_key.startswith(info.run_id):
        raise Declined("injected")
    return result


@activity.define(retry=UNLIMITED_ATTEMPTS)
async def request_approval() -> int:
    """Publishes its task token as a heartbeat, so that a client can complete it."""
    activity.heartbeat(activity.info().token)
    activity.complete_later()


@activity.define(retry=Retry(attempts=1))
async def crash_worker() -> None:
    operation_log.current.crash_worker()
    await asyncio.Event().wait()


@activity.define(retry=UNLIMITED_ATTEMPTS)
async def run_graph_task(task: GraphTask) -> AttemptResult:
    return await _run_attempt(1 + _sum_values(task.parents.values()))


def _sum_values(results):
    return sum(value for value, _ in results)


# Each of the next eight workflows returns sum(range(count)), using different features.


@workflow.define
async def chain(count: int, duration_s: float) -> int:
    """Its inputs are large and similar, so each is stored as a delta against the previous one."""
    results, document = [], " ".join(str(workflow.uuid()) for _ in range(120))
    for value in range(count):
        document += f" {value}"
        results.append(await process_value(value, duration_s, value % 3 // 2, 0, document))
    return _sum_values(results)


@workflow.define
async def fan_out(count: int, duration_s: float, limit_key: str = "") -> int:
    call = process_value.with_options(limit=LIMITS[limit_key]) if limit_key else process_value
    calls = (
        call.with_options(priority=value % 3 - 1)(value, duration_s, int(value == 3))
        for value in range(count)
    )
    return _sum_values(await asyncio.gather(*calls))


@workflow.define
async def payments(count: int, duration_s: float, limit_key: str = "") -> int:
    call = charge.with_options(limit=LIMITS[limit_key]) if limit_key else charge

    async def make_payment(value):
        saga.compensate(process_value, -value)
        with suppress(ActivityError):
            await call(value, duration_s)
        return value

    async with workflow.Saga() as saga:
        first = await make_payment(0)
        return first + sum(await asyncio.gather(*map(make_payment, range(1, count))))


@workflow.define
async def timers(count: int, duration_s: float) -> int:
    """Alternates timers and activity delays, and passes each activity its earliest valid time."""
    results = [await process_value(0)]
    for value in range(1, count):
        call = process_value
        if value % 2:
            await asyncio.sleep(duration_s)
        else:
            call = process_value.with_options(delay=duration_s)
        results.append(await call(value, 0, 0, results[-1][1] + int(1000 * duration_s)))
    return _sum_values(results)


@workflow.define
async def timeouts(count: int, duration_s: float, limit_key: str = "") -> int:
    """Races each type of timeout against the result of an attempt."""
    call = crawl.with_options(limit=LIMITS[limit_key]) if limit_key else crawl
    options = ("timeout", "heartbeat_timeout", "total_timeout", "queue_timeout", None)

    async def call_with_timeout(value):
        option = options[(value + count) % len(options)]
        with suppress(ActivityError, TimeoutError):
            if option is None:
                await asyncio.wait_for(call(value, duration_s), 0.3)
            else:
                await call.with_options(**{option: 0.3}, retry=THREE_ATTEMPTS)(value, duration_s)
            return value
        await undo_crawl(value)
        return value

    return sum(await asyncio.gather(*map(call_with_timeout, range(count))))


@workflow.define
async def continuations(count: int, duration_s: float, total: int = 0) -> int:
    """Continues as new while an activity and a child are still open."""
    if not count:
        return total
    if count % 2:
        await workflow.start_child(chain, 2, duration_s)
    open_activity = asyncio.create_task(process_value(0, duration_s))
    total += (await process_value(count - 1))[0]
    if count % 3 == 0:
        open_activity.cancel()
    return workflow.continue_as_new(count - 1, duration_s, total)


@workflow.define
async def countdown(count: int, duration_s: float = 0, total: int = 0) -> int:
    """Returns or continues as new in its first decision task."""
    return workflow.continue_as_new(count - 1, 0, total + count - 1) if count else total


@workflow.define
async def countdown_parent(count: int) -> int:
    return await workflow.run_child(countdown, count)


@workflow.define
async def children(count: int, duration_s: float) -> int:
    policy = ("terminate", "cancel", "abandon")[count % 3]
    await workflow.start_child(timers, 2, duration_s, on_parent_close=policy)
    with suppress(ChildError, TimeoutError):
        await asyncio.wait_for(workflow.run_child(chain, 2, duration_s), 0.2)
    crawler = await workflow.start_child(crawling, timeout=0.1)
    with suppress(ChildError):
        await crawler.result()
    await undo_crawl(0, crawler.id)
    first = workflow.run_child(continuations, 2, 0)
    second = workflow.run_child(fan_out, count, duration_s)
    return sum(await asyncio.gather(first, second)) - 1


@workflow.define
async def exclusive_user(resource: str, continuation_count: int) -> int:
    """Only a limit on its runs keeps their attempts from overlapping."""
    await hold_resource(resource)
    return workflow.continue_as_new(resource, continuation_count - 1) if continuation_count else 0


@workflow.define
async def crawling() -> None:
    await crawl(0, 0.5)


@workflow.define
async def order(nested: bool) -> int:
    """Fails until it is retried."""
    if nested:
        return await workflow.run_child(order, False)
    workflow.set_tags("ordered")
    workflow.set_attributes(ordered_at=workflow.now())

    async def pack_items():
        results = [await process_value(3, 0.05), await process_value(4)]
        return _sum_values(results) + await workflow.run_child(chain, 2, 0)

    packing = asyncio.create_task(pack_items())
    try:
        return _sum_values([await authorize(2)]) + await packing
    finally:
        await packing  # so that a retry can reuse results that follow the failure


@workflow.define
async def approval() -> int:
    return await request_approval()


@workflow.define
async def poison_task() -> str:
    try:
        await crash_worker()
    except ActivityError as error:
        return error.type
    return "survived"


@workflow.define
async def buggy() -> None:
    await process_value(0)
    raise ZeroDivisionError("injected")


@workflow.define
class Mailbox:
    """Collects messages until one is "end", and returns them in the order of their delivery.

    A message has the form "sender:sequence number".
    """

    def __init__(self, messages_per_run: int, messages: list[str]) -> None:
        self.messages = messages
        self.max_count = len(messages) + messages_per_run

    async def run(self, messages_per_run: int, messages: list[str]) -> list[str]:
        background_steps = asyncio.create_task(self._run_background_steps())
        await workflow.wait_until(lambda: "end" in messages or len(self.messages) >= self.max_count)
        await workflow.handlers_finished()
        background_steps.cancel()
        if "end" not in messages:
            workflow.continue_as_new(messages_per_run, self.messages)
        return self.messages

    async def _run_background_steps(self) -> None:
        """Adds timer and activity events, which race with updates."""
        for _ in range(2):
            await asyncio.sleep(0.15)
            await process_value(0)

    @workflow.signal
    def put(self, message: str) -> None:
        self.messages.append(message)

    @workflow.update
    async def add(self, message: str, delayed: bool) -> int:
        self.messages.append(message)
        index = len(self.messages) - 1
        if message.startswith("bug"):
            raise ZeroDivisionError("injected")
        if delayed:
            await process_value(index)
        return index

    @add.validator
    def _validate_add(self, message: str, delayed: bool) -> None:
        if message.startswith("invalid"):
            raise Declined("injected")

    @workflow.query
    def contents(self) -> list[str]:
        return self.messages


@workflow.define
async def signal_sender(mailbox_id: str, count: int) -> int:
    mailbox = workflow.handle(mailbox_id)
    await asyncio.gather(
        *(mailbox.signal("put", f"signal_sender:{number}") for number in range(count))
    )
    return count


@workflow.define
async def result_awaiter(mailbox_id: str) -> list[str]:
    return await workflow.handle(mailbox_id, workflow=Mailbox).result()


@workflow.define
async def mailbox_parent(mailbox_id: str) -> list[str]:
    return await workflow.run_child(Mailbox, 100, [], id=mailbox_id)
