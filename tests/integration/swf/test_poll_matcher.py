"""Races between a claim and its response, which an HTTP client cannot time precisely enough."""

import asyncio
import random

import pytest

from perdure.coordinator import Coordinator
from perdure.shared.messaging.channel import MessageChannel
from perdure.shared.protocol.decisions import ScheduleActivityTask
from perdure.shared.protocol.messages import AttemptResult, RouteRegistration, SlotUpdate
from perdure.shared.protocol.requests import ReportActivity, ReportDecision, Start
from perdure.shared.protocol.value_types import ActivitySpec, Route, RunSpec
from perdure.shared.runtime import Runtime, Timing
from perdure.shared.storage.store_reader import StoreReader
from perdure.shared.storage.stores.sqlite import SqliteStore
from perdure.shared.transport.hub import Hub
from perdure.starter.rpc.rpc_client import RpcClient
from perdure.swf import visibility
from perdure.swf.poll_matcher import PollMatcher
from tests.support.polling import wait_until

DECISION_ROUTE = Route("decision", "default", "", domain="d")
ACTIVITY_ROUTE = Route("activity", "default", "", domain="d")
RUN_SPEC = RunSpec("flow", "1", domain="d")


class Harness:
    def __init__(self):
        timing = Timing(heartbeat_interval_s=0.02, resend_interval_s=0.04, member_timeout_s=60)
        hub, runtime, store = Hub(), Runtime(timing=timing), SqliteStore(":memory:")
        self.reader = StoreReader(store)
        self.coordinator = Coordinator(
            store, hub.connect(), runtime, name="c", shards=3, single_coordinator=True
        )
        self.rpc_client = RpcClient(hub.connect(), runtime)
        self.matcher = PollMatcher(hub.connect(), runtime, "endpoint", 60)

    async def send_request(self, request_type, workflow_id, *fields):
        return await self.rpc_client.send_request(
            request_type(self.rpc_client.generate_id(), workflow_id, *fields)
        )

    async def poll_for_task(self, route, error_type=None):
        async with self.matcher.poll_for_task(route, "poller") as (task, _):
            if error_type:
                raise error_type(task.task_token)
            return task.task_token


@pytest.fixture
async def harness():
    harness = Harness()
    await harness.coordinator.start()
    await harness.rpc_client.open()
    await harness.matcher.start()
    yield harness
    await harness.matcher.stop()
    await harness.rpc_client.close()
    await harness.coordinator.stop()
    await harness.reader.store.close()


async def test_a_claimed_task_that_is_not_delivered_goes_to_the_next_poller(harness):
    async def poll_after_failed_delivery(route):
        with pytest.raises(ConnectionError) as undelivered:
            await harness.poll_for_task(route, error_type=ConnectionError)
        return undelivered.value.args[0], await harness.poll_for_task(route)

    await harness.send_request(Start, "w", RUN_SPEC)
    stale_token, task_token = await poll_after_failed_delivery(DECISION_ROUTE)
    decisions = [ScheduleActivityTask("a", ActivitySpec("step", idempotent=False))]
    assert (await harness.send_request(ReportDecision, "w", stale_token, decisions)).error_code
    assert not (await harness.send_request(ReportDecision, "w", task_token, decisions)).error_code
    stale_token, task_token = await poll_after_failed_delivery(ACTIVITY_ROUTE)
    assert (await harness.send_request(ReportActivity, "w", stale_token, "completed")).error_code
    assert not (await harness.send_request(ReportActivity, "w", task_token, "completed")).error_code


async def test_a_delivered_task_stays_with_its_poller_if_its_endpoint_loses_it(harness):
    async def poll_then_lose_task(route):
        task_token = await harness.poll_for_task(route)
        harness.matcher._held_tasks.clear()

        async def is_unassigned():
            _, [task] = await harness.reader.get_state("w")
            return not task.member

        await wait_until(is_unassigned, "the coordinator to notice the loss")
        return task_token

    send_report = harness.matcher._send_report
    harness.matcher._send_report = lambda r: type(r) is AttemptResult or send_report(r)
    await harness.send_request(Start, "w", RUN_SPEC)
    task_token = await poll_then_lose_task(DECISION_ROUTE)
    decisions = [ScheduleActivityTask("a", ActivitySpec("step"))]
    assert not (await harness.send_request(ReportDecision, "w", task_token, decisions)).error_code
    task_token = await poll_then_lose_task(ACTIVITY_ROUTE)
    assert not (await harness.send_request(ReportActivity, "w", task_token, "completed")).error_code


async def test_a_poll_can_be_cancelled_at_any_event_loop_iteration(harness):
    for iteration_count in range(40):
        workflow_id = f"w{iteration_count}"
        await harness.send_request(Start, workflow_id, RUN_SPEC)
        poll = asyncio.create_task(harness.poll_for_task(DECISION_ROUTE))
        for _ in range(iteration_count):
            await asyncio.sleep(0)
        task_token = await harness.poll_for_task(DECISION_ROUTE) if poll.cancel() else poll.result()
        assert not (
            await harness.send_request(ReportDecision, workflow_id, task_token, [])
        ).error_code
    assert not poll.cancelled(), "the last poll should have had time to finish"


async def test_a_task_starts_once_however_many_frames_are_lost_or_duplicated(harness, monkeypatch):
    rng, send_now = random.Random(1), MessageChannel.send_now

    def send_unreliably(channel, address, batch):
        for _ in range(rng.choice([0, 1, 2])):
            send_now(channel, address, batch)

    async def run_decision_task():
        task_token = await harness.poll_for_task(DECISION_ROUTE)
        assert not (
            await harness.send_request(ReportDecision, task_token.workflow_id, task_token, [])
        ).error_code

    monkeypatch.setattr(MessageChannel, "send_now", send_unreliably)
    for round_index in range(4):
        workflow_ids = [f"w{round_index}-{index}" for index in range(5)]
        await asyncio.gather(
            *(harness.send_request(Start, workflow_id, RUN_SPEC) for workflow_id in workflow_ids),
            *(run_decision_task() for _ in workflow_ids),
        )
        assert [
            (await harness.reader.get_run(workflow_id)).last_event_id
            for workflow_id in workflow_ids
        ] == [4] * 5
    monkeypatch.undo()


@pytest.mark.parametrize("descending", [False, True])
async def test_a_scan_merges_shards_that_need_many_reads(harness, monkeypatch, descending):
    monkeypatch.setattr(visibility, "SCAN_BATCH_SIZE", 4)
    for index in range(200):
        await harness.send_request(Start, f"w{index}", RUN_SPEC)
    index_range = visibility.IndexRange("d", "open", b"0", b"9", descending)
    entries = [
        index_range.encode_entry(run)
        async for runs in visibility.scan_runs(harness.reader, index_range)
        for run in runs
    ]
    assert len(entries) == 200
    assert entries == sorted(set(entries), reverse=descending)


async def test_a_poll_announces_only_its_own_route_and_needs_no_heartbeat(harness, monkeypatch):
    matcher, sent = harness.matcher, []
    idle_routes = [Route("activity", f"idle-{index}", "", domain="d") for index in range(50)]
    idle_polls = [asyncio.create_task(harness.poll_for_task(route)) for route in idle_routes]
    await wait_until(lambda: len(matcher.routes) == 50, "a heartbeat with the idle routes")
    monkeypatch.setattr(matcher, "send_heartbeat", lambda: None)
    send = matcher.channel.send
    monkeypatch.setattr(matcher.channel, "send", lambda to, m: (sent.append(m), send(to, m)))

    await harness.send_request(Start, "w", RUN_SPEC)
    assert (await harness.poll_for_task(DECISION_ROUTE)).workflow_id == "w"
    updates = [message.routes for message in sent if type(message) is SlotUpdate]
    assert updates == [[RouteRegistration(DECISION_ROUTE, slots)] for slots in (1, 0)]
    monkeypatch.undo()
    for poll in idle_polls:
        poll.cancel()
