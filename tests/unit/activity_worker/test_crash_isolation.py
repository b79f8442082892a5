"""A worker starts suspected poison tasks one at a time, and names each in its heartbeat."""

import asyncio

from perdure import activity
from perdure.shared.protocol.messages import AttemptResult, CancelAttempt, MemberHeartbeat
from tests.support.polling import wait_until
from tests.unit.activity_worker.harness import open_worker


async def test_each_isolated_start_is_announced_before_the_task_runs():
    isolated_nonces = []

    @activity.define
    async def run_forever() -> None:
        isolated_nonces.append(coordinator.list_messages(MemberHeartbeat)[-1].isolated_nonce)
        await asyncio.Event().wait()

    async with open_worker(run_forever) as coordinator:
        tasks = [coordinator.build_task("run_forever") for _ in range(4)]
        for task in tasks:
            task.suspected_poison = True
            coordinator.send(task)
        await wait_until(lambda: isolated_nonces)
        coordinator.send(CancelAttempt(tasks[3].task_token))
        assert (
            await coordinator.wait_for_message(AttemptResult, tasks[3].task_token)
        ).status == "cancelled"
        await wait_until(
            lambda: (
                len(isolated_nonces) == 3
                and not coordinator.list_messages(MemberHeartbeat)[-1].isolated_nonce
            )
        )
    assert isolated_nonces == [task.task_token.nonce for task in tasks[:3]]


async def test_an_ordinary_task_does_not_wait_for_isolated_starts():
    started = []

    @activity.define
    async def run_forever(label: str) -> None:
        started.append(label)
        await asyncio.Event().wait()

    async with open_worker(run_forever) as coordinator:
        for _ in range(3):
            task = coordinator.build_task("run_forever", "suspected")
            task.suspected_poison = True
            coordinator.send(task)
        coordinator.dispatch("run_forever", "ordinary")
        await wait_until(lambda: len(started) == 4)
    assert started == ["ordinary", "suspected", "suspected", "suspected"]
