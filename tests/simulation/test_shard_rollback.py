"""When one shard rolls back, no run waits for ever for what that shard has lost."""

import asyncio
from itertools import count

import pytest

from perdure import WorkflowFailed
from perdure.coordinator import dependency_auditor
from perdure.shared.protocol import keys
from tests.simulation.run import ROLLBACK_LOG_PREFIX, simulate_script
from tests.support.checkers import app
from tests.support.checkers.invariants import Invariant

# The store has forgotten attempts that ran, with their numbers and their permits.
LOST_BY_ROLLBACK = (Invariant.COMMIT_FIRST, Invariant.NO_OVERLAP)


def assert_live(run_script):
    violations = simulate_script(run_script, shard_count=2).violations
    unexpected = [
        violation
        for violation in violations
        if violation.invariant not in LOST_BY_ROLLBACK
        and not violation.detail.startswith(ROLLBACK_LOG_PREFIX)
        and "exceeds LimitPolicy" not in violation.detail
    ]
    assert unexpected == []


def get_shard(workflow_id):
    return keys.compute_shard_index(workflow_id, 2)


def find_id_in_other_shard(workflow_id):
    return next(id for id in map(str, count()) if get_shard(id) != get_shard(workflow_id))


def snapshot_shard(cluster, workflow_id):
    """Returns a function that rolls the workflow's shard back to its present state."""
    store, commit_count = cluster.store, len(cluster.store.journal)
    return lambda: store.roll_back(len(store.journal) - commit_count, [get_shard(workflow_id)])


@pytest.mark.parametrize("newer_run_count", [0, 5])
def test_a_parent_fails_if_its_child_is_lost(newer_run_count, monkeypatch):
    monkeypatch.setattr(dependency_auditor, "RUNS_PER_TICK", 0)

    async def run_script(cluster, client):
        roll_back = snapshot_shard(cluster, "child")
        parent = await client.start(app.mailbox_parent, "child", id=find_id_in_other_shard("child"))
        await asyncio.sleep(3)
        for _ in range(newer_run_count):
            await client.start(app.chain, 1, 0, delay=20)
        roll_back()
        with pytest.raises(WorkflowFailed, match="workflow child was terminated") as raised:
            await parent.result()
        assert "lost when its shard" in str(raised.value.__cause__.__cause__)

    assert_live(run_script)


def test_a_run_fails_if_the_workflow_that_it_awaits_is_lost():
    async def run_script(cluster, client):
        roll_back = snapshot_shard(cluster, "id")
        await client.start(app.Mailbox, 9, [], id="id")
        awaiter = await client.start(app.result_awaiter, "id", id=find_id_in_other_shard("id"))
        await asyncio.sleep(3)
        roll_back()
        with pytest.raises(WorkflowFailed, match="workflow id"):
            await awaiter.result()

    assert_live(run_script)


def test_a_run_gets_a_result_whose_subscription_is_lost():
    async def run_script(cluster, client):
        mailbox = await client.start(app.Mailbox, 9, [], id="id")
        roll_back = snapshot_shard(cluster, "id")
        awaiter = await client.start(app.result_awaiter, "id", id=find_id_in_other_shard("id"))
        await asyncio.sleep(3)
        roll_back()
        await mailbox.signal(app.Mailbox.put, "end")
        assert await awaiter.result() == ["end"]

    assert_live(run_script)


def test_a_parent_gets_a_result_whose_notification_it_has_lost():
    async def run_script(cluster, client):
        parent = await client.start(app.mailbox_parent, "child", id=find_id_in_other_shard("child"))
        await asyncio.sleep(3)
        roll_back = snapshot_shard(cluster, parent.id)
        await client.handle("child").signal(app.Mailbox.put, "end")
        await asyncio.sleep(3)
        roll_back()
        assert await parent.result() == ["end"]

    assert_live(run_script)


@pytest.mark.parametrize("lost_side", ["limiter", "run"])
@pytest.mark.parametrize("snapshot_s", [0, 1])
def test_runs_get_their_permits(lost_side, snapshot_s):
    async def run_script(cluster, client):
        limiter_id = keys.LIMIT_PREFIX + "one"
        run_id = find_id_in_other_shard(limiter_id)
        lost_id = limiter_id if lost_side == "limiter" else run_id
        roll_back = snapshot_shard(cluster, lost_id)
        await client.start(app.fan_out, 3, 3, "one", id=run_id)
        if snapshot_s:
            await asyncio.sleep(snapshot_s)
            roll_back = snapshot_shard(cluster, lost_id)
        await asyncio.sleep(4)
        roll_back()
        assert await client.run(app.fan_out, 2, 0, "one") == 1

    assert_live(run_script)
