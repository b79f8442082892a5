"""The activity API inside a worker, and the results that the worker reports."""

import asyncio
import contextvars
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from perdure import Failure, activity
from perdure.shared.protocol.messages import (
    AttemptProgress,
    AttemptResult,
    CancelAttempt,
    TaskRejected,
)
from perdure.shared.protocol.task_tokens import decode_token
from tests.support.polling import wait_until
from tests.unit.activity_worker.harness import open_worker


def list_heartbeats(coordinator, task_token=None):
    return [
        report
        for report in coordinator.list_messages(AttemptProgress, task_token)
        if report.heartbeat
    ]


async def test_sync_activities_run_concurrently_in_threads():
    barrier = threading.Barrier(5, timeout=30)

    @activity.define
    def wait_at_barrier() -> int:
        return barrier.wait()

    async with open_worker(wait_at_barrier) as coordinator:
        assert sorted(
            await asyncio.gather(*(coordinator.get_result("wait_at_barrier") for _ in range(5)))
        ) == [*range(5)]


async def test_attempts_do_not_share_context_variables():
    counter = contextvars.ContextVar("counter", default=0)

    @activity.define
    def increment() -> int:
        counter.set(counter.get() + 1)
        return counter.get()

    async with open_worker(increment, concurrency=1) as coordinator:
        assert [await coordinator.get_result("increment") for _ in range(3)] == [1, 1, 1]


class CustomBaseException(BaseException):
    pass


@pytest.mark.parametrize("activity_name", ["sync", "async", "subtask"])
@pytest.mark.parametrize(
    "error",
    [
        SystemExit(3),
        KeyboardInterrupt(),
        CustomBaseException(),
        asyncio.CancelledError(),
        GeneratorExit(),
    ],
)
async def test_any_exception_fails_only_its_attempt(activity_name, error):
    async def raise_error():
        raise error

    @activity.define(name="sync")
    def in_thread() -> None:
        raise error

    @activity.define(name="async")
    async def on_loop() -> None:
        await raise_error()

    @activity.define
    async def subtask() -> None:
        await asyncio.gather(raise_error())

    async with open_worker(in_thread, on_loop, subtask, concurrency=1) as coordinator:
        for _ in range(2):
            report = await coordinator.run_activity(activity_name)
            assert report.status == "failed" and report.failure.retryable


async def test_a_traceback_starts_in_user_code():
    @activity.define
    def exit_with_message() -> None:
        sys.exit("no disk")

    async with open_worker(exit_with_message) as coordinator:
        failure = (await coordinator.run_activity("exit_with_message")).failure
    assert (failure.type, failure.message) == ("SystemExit", "no disk")
    assert (
        "in exit_with_message" in failure.traceback
        and "perdure/activity_worker" not in failure.traceback
    )


@pytest.mark.parametrize(
    ("name", "arguments", "expected_words"),
    [
        ("unserializable", [], "object"),
        ("oversized", [], "large|limit"),
        ("oversized", ["extra"], "argument"),
    ],
)
async def test_an_invalid_payload_is_not_retryable_and_names_the_activity(
    name, arguments, expected_words
):
    @activity.define
    def unserializable():
        return object()

    @activity.define
    async def oversized() -> str:
        return "x" * 3_000_000

    async with open_worker(unserializable, oversized) as coordinator:
        failure = (await coordinator.run_activity(name, *arguments)).failure
    assert not failure.retryable and name in failure.message
    assert any(word in failure.message for word in expected_words.split("|"))


async def test_info_describes_the_attempt():
    infos = []

    @activity.define
    def record_info() -> None:
        infos.append(activity.info())

    async with open_worker(record_info) as coordinator:
        report = await coordinator.run_activity("record_info", last_heartbeat='{"row": 7}')
    [info] = infos
    assert (info.workflow_id, info.attempt, info.idempotency_key) == ("order-1", 1, "key-1")
    assert info.last_heartbeat == {"row": 7}
    assert decode_token(info.token) == report.task_token


@dataclass
class Cursor:
    row: int


async def test_a_failed_attempt_reports_its_last_details_despite_throttling():
    @activity.define
    def scan() -> int:
        if cursor := activity.info().last_heartbeat_as(Cursor):
            return cursor.row
        for row in range(2_000):
            activity.heartbeat(Cursor(row))
        activity.heartbeat()
        raise OSError

    async with open_worker(scan) as coordinator:
        details = (await coordinator.run_activity("scan")).result
        assert len(list_heartbeats(coordinator)) < 100
        assert await coordinator.get_result("scan", last_heartbeat=details) == 1_999


async def test_the_last_throttled_heartbeat_is_sent_without_a_later_call():
    @activity.define
    async def heartbeat_twice() -> None:
        activity.heartbeat(1, progress=0.1)
        activity.heartbeat(2, progress=0.5)
        await asyncio.Event().wait()

    async with open_worker(heartbeat_twice) as coordinator:
        coordinator.dispatch("heartbeat_twice", heartbeat_timeout_ms=500)
        await wait_until(
            lambda: (
                ("2", 0.5)
                in [(report.details, report.progress) for report in list_heartbeats(coordinator)]
            )
        )


@pytest.mark.parametrize("mechanism", ["thread", "pool", "to_thread"])
async def test_a_heartbeat_from_another_thread_belongs_to_the_attempt_that_used_it(mechanism):
    @activity.define
    async def heartbeat_from_thread(label: int) -> None:
        if mechanism == "thread":
            threading.Thread(target=activity.heartbeat, args=[label]).start()
        elif mechanism == "pool":
            await asyncio.get_running_loop().run_in_executor(pool, activity.heartbeat, label)
        else:
            await asyncio.to_thread(activity.heartbeat, label)
        await asyncio.Event().wait()

    with ThreadPoolExecutor(1) as pool:
        async with open_worker(heartbeat_from_thread) as coordinator:
            task_tokens = [
                coordinator.dispatch("heartbeat_from_thread", label) for label in range(3)
            ]
            await wait_until(lambda: len(list_heartbeats(coordinator)) == 3)
            assert [
                json.loads(list_heartbeats(coordinator, token)[0].details) for token in task_tokens
            ] == [0, 1, 2]
            assert pool.submit(activity.info).result().workflow_id == ""


async def test_a_repeated_cancellation_does_not_interrupt_cleanup():
    steps, finish_cleanup = [], asyncio.Event()

    @activity.define
    async def work() -> None:
        try:
            steps.append("started")
            await asyncio.Event().wait()
        finally:
            steps.append("cancelled")
            activity.heartbeat()
            await finish_cleanup.wait()
            steps.append("cleaned up")

    async with open_worker(work) as coordinator:
        task_token = coordinator.dispatch("work")
        await wait_until(lambda: steps)
        for _ in range(2):
            coordinator.send(CancelAttempt(task_token))
            await coordinator.wait_for_heartbeats(2)
        assert not coordinator.list_messages(AttemptResult)
        finish_cleanup.set()
        assert (await coordinator.wait_for_message(AttemptResult)).status == "cancelled"
    assert steps == ["started", "cancelled", "cleaned up"]


async def test_a_cancelled_thread_holds_its_slot_until_it_ends():
    saw_cancellation, release = threading.Event(), threading.Event()

    @activity.define
    def delay_cancellation() -> None:
        while not activity.cancelled():
            time.sleep(0.005)
        saw_cancellation.set()
        release.wait(30)
        activity.heartbeat()

    async with open_worker(delay_cancellation, concurrency=1) as coordinator:
        task_token = coordinator.dispatch("delay_cancellation")
        await coordinator.wait_for_message(AttemptProgress)
        coordinator.send(CancelAttempt(task_token))
        await wait_until(saw_cancellation.is_set)
        await coordinator.wait_for_message(TaskRejected, coordinator.dispatch("delay_cancellation"))
        assert not coordinator.list_messages(AttemptResult)
        release.set()
        assert (await coordinator.wait_for_message(AttemptResult)).status == "cancelled"
        assert coordinator.worker.running_count == 0


async def test_complete_later_bypasses_except_exception_and_frees_the_slot():
    @activity.define
    async def defer() -> str:
        try:
            activity.complete_later()
        except Exception:
            return "swallowed"

    async with open_worker(defer, concurrency=1) as coordinator:
        assert [(await coordinator.run_activity("defer")).status for _ in range(2)] == [
            "deferred"
        ] * 2


async def test_a_business_failure_is_not_retryable():
    @activity.define
    async def decline() -> None:
        raise Failure("no funds", {"short": 5})

    async with open_worker(decline) as coordinator:
        failure = (await coordinator.run_activity("decline")).failure
    assert not failure.retryable and failure.message == "no funds"


async def test_an_activity_called_directly_can_heartbeat():
    @activity.define
    def resume() -> int:
        activity.heartbeat("halfway", progress=0.5)
        return activity.info().last_heartbeat or activity.info().attempt

    assert await resume() == 1


@pytest.mark.parametrize("progress", [-0.1, 50, float("nan")])
def test_progress_out_of_range_is_rejected(progress):
    with pytest.raises(ValueError, match="from 0 to 1"):
        activity.heartbeat(progress=progress)


@pytest.mark.parametrize("text", ["", "k6", "not a token", "é", "AAAA"])
def test_a_malformed_token_is_rejected(text):
    with pytest.raises(ValueError, match="not a task token"):
        decode_token(text)
