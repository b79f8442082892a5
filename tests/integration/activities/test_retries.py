"""Retries and failures, through the whole engine."""

import asyncio
import itertools
import threading

import pytest

from perdure import Failure, Retry, WorkflowFailed, activity, workflow
from tests.integration.activities.support import (
    FAST_RETRY,
    build_caller,
    list_event_types,
    wait_for_activity,
)


async def test_attempts_back_off_share_a_key_and_do_not_grow_the_history(engine):
    starts = []

    @activity.define(retry=Retry(initial=0.02, backoff=2))
    async def flaky() -> int:
        info = activity.info()
        starts.append((info.idempotency_key, asyncio.get_running_loop().time()))
        if info.attempt < 4:
            raise ConnectionError
        return info.attempt

    @workflow.define
    async def call_twice() -> list[int]:
        return [await flaky(), await flaky()]

    async with engine(flaky, call_twice) as client:
        handle = await client.start(call_twice)
        assert await handle.result() == [4, 4]
        assert (await list_event_types(handle)).count("ActivityTaskStarted") == 2
    keys, times = zip(*starts, strict=True)
    assert len(set(keys[:4])) == len(set(keys[4:])) == 1 and keys[0] != keys[4]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times[:4])]
    assert all(gap >= minimum for gap, minimum in zip(gaps, [0.02, 0.04, 0.08], strict=True))


@pytest.mark.parametrize(
    ("options", "attempts"),
    [
        ({"retry": FAST_RETRY}, 3),
        ({"retry": Retry(initial=0.01, never=(OSError,))}, 1),
        ({"retry": FAST_RETRY, "idempotent": False}, 1),
    ],
)
async def test_the_workflow_gets_the_error_of_the_last_attempt(embedded_engine, options, attempts):
    calls = []

    @activity.define(**options)
    def always_fail() -> None:
        calls.append(1)
        raise ConnectionError("refused")

    async with embedded_engine(always_fail, caller := build_caller(always_fail)) as client:
        error = await client.run(caller)
    assert (error["type"], error["message"], len(calls)) == ("ConnectionError", "refused", attempts)
    assert "in always_fail" in error["traceback"]


async def test_at_most_once_applies_when_only_the_workers_definition_sets_it(embedded_engine):
    calls = []

    @activity.define(idempotent=False)
    async def pay() -> None:
        calls.append(1)
        raise ConnectionError

    async with embedded_engine(
        pay, caller := build_caller(activity.named("pay", retry=FAST_RETRY))
    ) as client:
        assert (await client.run(caller))["type"] == "ConnectionError"
    assert calls == [1]


class Declined(Failure):
    def __init__(self, card, *, reason):
        super().__init__(f"{card} was declined", {"lock": threading.Lock()})
        self.reason = reason


async def test_a_failure_with_a_custom_constructor_and_unserializable_details_keeps_its_class(
    engine,
):
    calls = []

    @activity.define
    async def charge() -> None:
        calls.append(1)
        raise Declined("visa", reason="expired")

    async with engine(charge, caller := build_caller(charge)) as client:
        with pytest.raises(WorkflowFailed) as caught:
            await client.run(caller)
    cause = caught.value.__cause__
    assert (type(cause), cause.reason, calls) == (Declined, "expired", [1])


@pytest.mark.parametrize(
    "value", [threading.Lock(), "x" * 3_000_000], ids=["unserializable", "large"]
)
async def test_a_result_that_cannot_be_stored_fails_without_a_retry(embedded_engine, value):
    calls = []

    @activity.define
    async def fetch():
        calls.append(1)
        return value

    async with embedded_engine(fetch, caller := build_caller(fetch)) as client:
        error = await client.run(caller)
    assert (error["type"], calls) == ("PayloadError", [1]) and "fetch" in error["message"]


class ReversingCodec:
    def encode(self, data):
        return data[::-1]

    decode = encode


REVERSING_CODEC = ReversingCodec()


@pytest.mark.parametrize("codec", [None, f"{__name__}:REVERSING_CODEC"])
async def test_the_next_attempt_resumes_from_the_last_heartbeat(embedded_engine, codec):
    proceed = asyncio.Event()

    @activity.define(retry=FAST_RETRY)
    async def copy(rows: int) -> list[int]:
        if copied_count := activity.info().last_heartbeat:
            return [copied_count, rows]
        activity.heartbeat(1, progress=0.25)
        await proceed.wait()
        activity.heartbeat(2)
        activity.heartbeat(3)
        raise ConnectionError

    async with embedded_engine(copy, caller := build_caller(copy, 4), codec=codec) as client:
        handle = await client.start(caller)
        await wait_for_activity(handle, state="running", progress=0.25, heartbeat=1)
        proceed.set()
        assert await handle.result() == [3, 4]


async def test_large_inputs_and_results_go_through_blob_storage(embedded_engine, tmp_path):
    @activity.define
    def double(text: str) -> str:
        return text * 2

    caller, blobs = build_caller(double, "x" * 2_000), tmp_path / "blobs"
    async with embedded_engine(double, caller, blob_url=str(blobs), payload_limit=1024) as client:
        assert await client.run(caller) == "x" * 4_000
    assert any(blobs.iterdir())
