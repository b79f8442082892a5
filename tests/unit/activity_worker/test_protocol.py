"""The worker's protocol: slots, priority, task rejection, claims and results."""

import asyncio

import pytest

from perdure import activity
from perdure.shared.protocol.messages import (
    AttemptProgress,
    AttemptResult,
    CancelAttempt,
    CapacityAvailable,
    ClaimGranted,
    ClaimRequest,
    MemberHeartbeat,
    ResultAck,
    TaskRejected,
)
from perdure.shared.protocol.value_types import LimitPolicy
from tests.support.polling import wait_until
from tests.unit.activity_worker.harness import open_worker


class RecordingActivities:
    """Activities that record their calls. `blocking` returns only after `release` is set."""

    def __init__(self, **options):
        self.calls = []
        self.release = asyncio.Event()

        @activity.define(**options)
        async def blocking(label: int) -> int:
            self.calls.append(label)
            await self.release.wait()
            return label

        @activity.define
        async def instant(label: int) -> int:
            self.calls.append(label)
            return label

        self.app = [blocking, instant]


async def test_the_heartbeat_lists_each_type_on_each_queue_with_its_limit():
    async with open_worker(
        RecordingActivities(concurrency=2).app, queues=["a", "b"]
    ) as coordinator:
        heartbeat = await coordinator.wait_for_message(MemberHeartbeat)
    assert heartbeat.slots == 100
    slots_by_route = {
        (entry.route.queue, entry.route.name): entry.slots for entry in heartbeat.routes
    }
    limits = {"blocking": 2, "instant": None}
    assert slots_by_route == {
        (queue, name): limit for queue in "ab" for name, limit in limits.items()
    }


async def test_only_a_slow_attempt_sends_a_start_report():
    activities = RecordingActivities()
    async with open_worker(activities.app) as coordinator:
        fast, slow = coordinator.dispatch("instant", 1), coordinator.dispatch("blocking", 2)
        assert (await coordinator.wait_for_message(AttemptProgress, slow)).elapsed_ms >= 100
        assert coordinator.list_messages(AttemptResult, fast) and not coordinator.list_messages(
            AttemptProgress, fast
        )


@pytest.mark.parametrize(
    "options",
    [{"timeout_ms": 500}, {"queue_timeout_ms": 60_000}, {"limit": LimitPolicy("k", rate=1)}],
)
async def test_a_start_that_affects_a_timeout_or_a_rate_is_reported_immediately(options):
    async with open_worker(RecordingActivities().app) as coordinator:
        assert (
            await coordinator.wait_for_message(
                AttemptProgress, coordinator.dispatch("blocking", 1, **options)
            )
        ).elapsed_ms == 0


async def test_a_result_is_resent_until_acknowledged():
    async with open_worker(RecordingActivities().app) as coordinator:
        task_token = coordinator.dispatch("instant", 1)
        await wait_until(lambda: len(coordinator.list_messages(AttemptResult, task_token)) >= 3)
        assert coordinator.list_messages(MemberHeartbeat)[-1].task_tokens == [task_token]
        coordinator.send(ResultAck([task_token.nonce]))
        await wait_until(lambda: not coordinator.list_messages(MemberHeartbeat)[-1].task_tokens)
        result_count = len(coordinator.list_messages(AttemptResult))
        await coordinator.wait_for_heartbeats(4)
        assert len(coordinator.list_messages(AttemptResult)) == result_count


async def test_a_duplicated_task_runs_once():
    activities = RecordingActivities()
    async with open_worker(activities.app) as coordinator:
        task = coordinator.build_task("blocking", 1)
        for _ in range(2):
            coordinator.send(task)
            await coordinator.wait_for_heartbeats(1)
        activities.release.set()
        await coordinator.wait_for_message(AttemptResult)
        coordinator.send(task)
        await coordinator.wait_for_heartbeats(2)
    assert activities.calls == [1]


async def test_queued_tasks_start_by_priority_and_then_arrival():
    activities = RecordingActivities()
    activities.release.set()
    async with open_worker(activities.app, concurrency=1) as coordinator:
        for label, priority in enumerate([0, 5, -3, 5, 9]):
            coordinator.dispatch("blocking" if label % 2 else "instant", label, priority=priority)
        await wait_until(lambda: len(activities.calls) == 5)
    assert activities.calls == [4, 1, 3, 0, 2]


async def test_surplus_tasks_are_rejected_even_after_many_instant_tasks():
    activities = RecordingActivities()
    async with open_worker(activities.app, concurrency=10) as coordinator:
        for label in range(1000):
            coordinator.dispatch("instant", label)
        slow = [coordinator.dispatch("blocking", label) for label in range(100)]
        rejections = await wait_until(
            lambda: coordinator.list_messages(TaskRejected),
            predicate=lambda reports: reports and reports[-1].task_token == slow[-1],
        )
        assert {report.task_token for report in rejections} >= set(slow[10:])
        await wait_until(lambda: coordinator.worker.running_count == 10)
        await coordinator.wait_for_heartbeats(1)
        coordinator.received.clear()
        await coordinator.wait_for_heartbeats(3)
        assert not coordinator.list_messages(CapacityAvailable)
        activities.release.set()
        await coordinator.wait_for_message(CapacityAvailable)


async def test_a_type_at_its_limit_does_not_block_another():
    activities = RecordingActivities(concurrency=2)
    async with open_worker(activities.app) as coordinator:
        task_tokens = [coordinator.dispatch("blocking", label, priority=9) for label in range(5)]
        assert await coordinator.get_result("instant", 7) == 7
        await wait_until(lambda: len(coordinator.list_messages(TaskRejected)) == 3)
        assert [
            report.task_token for report in coordinator.list_messages(TaskRejected)
        ] == task_tokens[2:]
        assert activities.calls == [0, 1, 7]


@pytest.mark.parametrize(
    ("definition_idempotent", "call_idempotent"), [(False, True), (True, False)]
)
async def test_a_non_idempotent_task_waits_for_its_own_claim(
    definition_idempotent, call_idempotent
):
    activities = RecordingActivities(idempotent=definition_idempotent)
    async with open_worker(activities.app) as coordinator:
        task_token = coordinator.dispatch("blocking", 1, idempotent=call_idempotent)
        claim_id = (await coordinator.wait_for_message(ClaimRequest)).claim_id
        coordinator.send(ClaimGranted(task_token, claim_id + 1, 5))
        await wait_until(lambda: len(coordinator.list_messages(ClaimRequest)) >= 3)
        assert not activities.calls and {
            request.claim_id for request in coordinator.list_messages(ClaimRequest)
        } == {claim_id}
        coordinator.send(ClaimGranted(task_token, claim_id, 5))
        coordinator.send(ClaimGranted(task_token, claim_id, 5))
        activities.release.set()
        await coordinator.wait_for_message(AttemptResult)
    assert activities.calls == [1]


async def test_a_rejected_claim_frees_its_slot():
    activities = RecordingActivities(idempotent=False)
    async with open_worker(activities.app, concurrency=1) as coordinator:
        task_token = coordinator.dispatch("blocking", 1)
        await coordinator.wait_for_message(ClaimRequest)
        coordinator.send(CancelAttempt(task_token))
        assert (await coordinator.wait_for_message(AttemptResult)).status == "cancelled"
        await coordinator.get_result("instant", 2)
    assert activities.calls == [2]


@pytest.mark.parametrize("cancel_first", [True, False])
async def test_a_task_cancelled_before_it_starts_never_starts(cancel_first):
    activities = RecordingActivities()
    async with open_worker(activities.app) as coordinator:
        task = coordinator.build_task("instant", 1)
        if not cancel_first:
            coordinator.send(task)
        coordinator.send(CancelAttempt(task.task_token))
        assert (await coordinator.wait_for_message(AttemptResult)).status == "cancelled"
        coordinator.send(ResultAck([task.task_token.nonce]))
        coordinator.send(task)
        await coordinator.get_result("instant", 2)
    assert activities.calls == [2]


async def test_a_cancellation_after_the_result_changes_nothing():
    async with open_worker(RecordingActivities().app) as coordinator:
        report = await coordinator.run_activity("instant", 1)
        coordinator.send(CancelAttempt(report.task_token))
        await coordinator.wait_for_heartbeats(2)
        assert {result.status for result in coordinator.list_messages(AttemptResult)} == {
            "completed"
        }


async def test_a_drain_rejects_new_tasks_and_waits_for_results_to_be_committed():
    activities = RecordingActivities()
    async with open_worker(activities.app) as coordinator:
        task_token = coordinator.dispatch("blocking", 1)
        await wait_until(lambda: activities.calls)
        drain_task = asyncio.create_task(coordinator.worker.drain(60))
        await wait_until(lambda: coordinator.list_messages(MemberHeartbeat)[-1].state == "draining")
        await coordinator.wait_for_message(TaskRejected, coordinator.dispatch("instant", 2))
        activities.release.set()
        assert (await coordinator.wait_for_message(AttemptResult, task_token)).status == "completed"
        await coordinator.wait_for_heartbeats(2)
        assert not drain_task.done()
        coordinator.send(ResultAck([task_token.nonce]))
        await drain_task


async def test_a_drain_cancels_attempts_after_its_timeout_and_reports_their_details():
    @activity.define
    async def run_forever() -> None:
        activity.heartbeat("first")
        activity.heartbeat("last")
        await asyncio.Event().wait()

    async with open_worker(run_forever) as coordinator:
        task_token = coordinator.dispatch("run_forever")
        await coordinator.wait_for_message(AttemptProgress)
        drain_task = asyncio.create_task(coordinator.worker.drain(0))
        report = await coordinator.wait_for_message(AttemptResult)
        assert (report.status, report.result) == ("cancelled", '"last"')
        coordinator.send(ResultAck([task_token.nonce]))
        await drain_task


async def test_an_unlisted_task_is_cancelled_only_if_it_has_not_arrived_and_then_never_starts():
    activities = RecordingActivities()
    async with open_worker(activities.app) as coordinator:
        running, late = coordinator.dispatch("blocking", 1), coordinator.build_task("instant", 2)
        for task_token in running, late.task_token:
            coordinator.send(CancelAttempt(task_token, "unlisted"))
        report = await coordinator.wait_for_message(AttemptResult, late.task_token)
        coordinator.send(ResultAck([late.task_token.nonce]))
        coordinator.send(late)
        await coordinator.wait_for_heartbeats(2)
        activities.release.set()
        assert (await coordinator.wait_for_message(AttemptResult, running)).status == "completed"
    assert (report.status, activities.calls) == ("cancelled", [1])
